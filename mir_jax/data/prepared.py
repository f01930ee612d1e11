"""A dataset as a self-contained TFDS directory: all its splits as tiles, from which whole scenes are read back."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rasterio.windows import Window

from mir_jax.data.checks import resolve_input_spec
from mir_jax.data.grid import Grid
from mir_jax.data.image_base import Image
from mir_jax.data.labels import Labels
from mir_jax.data.scenes import Dataset, Scene
from mir_jax.data.tile_store import read_tiles, write_tiles
from mir_jax.data.tiles import TileExtractor, Tiles
from mir_jax.errors import InputError
from mir_jax.legend import IGNORE, NO_DATA, LabelScheme
from mir_jax.runtime.atomic_write import write_atomically
from mir_jax.validation import parse_record

_TILE_SIDE = 512


@dataclass(frozen=True, kw_only=True)
class _Manifest:
    """The contents of `scenes.json`."""

    scheme: LabelScheme
    resolution: float | None
    shapes: dict[str, list[tuple[int, int]]]  # of each split's scenes
    names: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    photographs: bool = False
    band_names: tuple[str, ...] = ()
    scales: tuple[float, ...] = ()
    offsets: tuple[float, ...] = ()


def prepare_output_directory(output_directory: Path) -> None:
    """Raise `InputError` if `output_directory` exists, and otherwise create its parents."""
    if output_directory.exists():
        raise InputError(f"{output_directory} exists already. Choose a new directory.")
    output_directory.parent.mkdir(parents=True, exist_ok=True)


def write_prepared_dataset(dataset: Dataset, output_directory: Path) -> None:
    """Write every split of `dataset` to `output_directory`, which must not exist."""
    prepare_output_directory(output_directory)
    input_spec = resolve_input_spec(dataset, None, input_check=False)
    extractors = {
        split: TileExtractor(dataset, split, input_spec, _TILE_SIDE, _TILE_SIDE, keep_all=True)
        for split in dataset.splits
    }
    with write_atomically(output_directory) as staging_directory:
        write_tiles(staging_directory, extractors)
        manifest = _Manifest(
            scheme=dataset.scheme,
            resolution=input_spec.resolution,
            shapes={split: extractor.create_index()["shapes"].tolist() for split, extractor in extractors.items()},
            names={split: [scene.path.name for scene in scenes] for split, scenes in dataset.splits.items()},
            photographs=dataset.photographs,
            band_names=input_spec.band_names,
            scales=input_spec.scales,
            offsets=input_spec.offsets,
        )
        (staging_directory / "scenes.json").write_text(json.dumps(dataclasses.asdict(manifest)))


@dataclass(frozen=True, kw_only=True)
class _PreparedScene(Scene, Labels):
    tiles: Tiles
    index: int
    grid: Grid
    manifest: _Manifest
    file_name: str
    description: str  # for messages

    @property
    def path(self) -> Path:
        return Path(self.file_name)

    def open_image(self, bands: Sequence[int] | None = None) -> Image:
        return _PreparedImage(self, bands)

    def open_labels(self, image: Image, grid: Grid) -> Labels:
        return self

    def read(self, window: Window) -> np.ndarray:
        labels = self.tiles.read_window(self.index, window)["labels"]
        return np.where(labels == NO_DATA, np.uint8(IGNORE), labels)

    def compute_fingerprint(self, digests: dict[Path, str]) -> str:
        return f"{self.tiles.digest} {self.index}"


class _PreparedImage(Image):
    def __init__(self, scene: _PreparedScene, bands: Sequence[int] | None) -> None:
        self.scene = scene
        self.name = scene.description
        self.native_grid = self.grid = scene.grid
        self.dtype = scene.tiles.dtype
        self.source_band_names = scene.manifest.band_names
        self.source_scales = scene.manifest.scales
        self.source_offsets = scene.manifest.offsets
        self._select_bands(bands, [False] * len(scene.tiles.mean))

    @property
    def resolution(self) -> float | None:
        return self.scene.manifest.resolution

    def read_native(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        tile = self.scene.tiles.read_window(self.scene.index, window)
        return tile["image"][np.subtract(self.bands, 1)], tile["labels"] != NO_DATA


def open_prepared_dataset(directory: Path) -> Dataset:
    """Open a `directory` that `write_prepared_dataset` wrote."""
    manifest_path = directory / "scenes.json"
    if not manifest_path.is_file():
        raise InputError(f"{directory} is a TFDS directory, but not one of mir-jax's: it has no {manifest_path.name}.")
    manifest = parse_record(_Manifest, json.loads(manifest_path.read_text()), manifest_path)
    splits = {}
    for split, shapes in manifest.shapes.items():
        tiles = read_tiles(directory, split)
        file_names = manifest.names.get(split) or [str(index + 1) for index in range(len(shapes))]
        splits[split] = [
            _PreparedScene(
                tiles=tiles,
                index=index,
                grid=Grid(*shape),
                manifest=manifest,
                file_name=file_names[index],
                description=f"{directory} ({split} scene {index + 1})",
            )
            for index, shape in enumerate(shapes)
        ]
    return Dataset(path=directory, scheme=manifest.scheme, bands=None, splits=splits, photographs=manifest.photographs)

"""Cut scenes into square tiles, with an index that says what each tile holds."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from rasterio.windows import Window

from mir_jax.data.inputs import InputSpec
from mir_jax.data.scenes import Dataset
from mir_jax.legend import IGNORE, NO_DATA


class Tile(TypedDict):
    """One tile. Padding and nodata have zeros in `image`, and `NO_DATA` in `labels`."""

    image: np.ndarray  # (band, y, x)
    labels: np.ndarray  # (y, x)


@dataclass(frozen=True)
class Tiles:
    """One split's tiles, in memory or on disk."""

    source: Sequence[Tile]
    index: Mapping[str, np.ndarray]  # as `TileExtractor.create_index` returns it; the keys are a stored format
    side: int
    dtype: np.dtype

    @property
    def label_counts(self) -> np.ndarray:
        """Pixel counts, indexed [tile, label]: background, then the dataset's classes."""
        return self.index["pixels"]

    @property
    def ignored_counts(self) -> np.ndarray:
        """Each tile's count of pixels that hold data but no label."""
        return self.index["ignored"]

    @property
    def tile_origins(self) -> np.ndarray:
        """Each tile's scene index, top and left, sorted."""
        return self.index["places"]

    @property
    def scene_shapes(self) -> np.ndarray:
        """Each scene's height and width."""
        return self.index["shapes"]

    @property
    def mean(self) -> np.ndarray:
        """Each band's mean over the pixels that hold data."""
        return self.index["mean"]

    @property
    def std(self) -> np.ndarray:
        """Each band's standard deviation over the pixels that hold data."""
        return self.index["std"]

    @property
    def digest(self) -> str:
        """A hash of every tile's pixels and labels."""
        return str(self.index["digest"])

    def read_window(self, scene_index: int, window: Window, tile_mask: np.ndarray | None = None) -> Tile:
        """Stitch any window of a scene from its tiles. What no tile covers is nodata.

        Args:
            scene_index: The scene's index in its split.
            window: In the scene's pixels.
            tile_mask: If given, only the tiles where it is true are read.
        """
        (top, bottom), (left, right) = window.toranges()
        shape = (window.height, window.width)
        result = Tile(image=np.zeros((len(self.mean), *shape), self.dtype), labels=np.full(shape, NO_DATA, np.uint8))
        for i in range(*np.searchsorted(self.tile_origins[:, 0], [scene_index, scene_index + 1])):
            _, y, x = self.tile_origins[i]
            intersects = top - self.side < y < bottom and left - self.side < x < right
            if intersects and (tile_mask is None or tile_mask[i]):
                tile = self.source[i]
                in_tile = np.s_[..., max(0, top - y) : bottom - y, max(0, left - x) : right - x]
                in_window = np.s_[..., max(0, y - top) : y + self.side - top, max(0, x - left) : x + self.side - left]
                result["image"][in_window] = tile["image"][in_tile]
                result["labels"][in_window] = tile["labels"][in_tile]
        return result


class TileExtractor:
    """Cuts one split into tiles, and accumulates their index."""

    def __init__(
        self, dataset: Dataset, split: str, input_spec: InputSpec, crop: int, stride: int, *, keep_all: bool = False
    ) -> None:
        """Read each scene's header, and list the windows.

        Args:
            dataset: The scenes and their label scheme.
            split: The split to cut.
            input_spec: The bands, units and resolution at which scenes are read.
            crop: A tile's side in pixels.
            stride: The distance between the origins of adjacent tiles.
            keep_all: Whether to keep tiles that have no label.
        """
        self.dataset = dataset
        self.scenes = dataset.get_split(split)
        self.input_spec = input_spec
        self.crop = crop
        self.keep_all = keep_all
        self.band_count = len(input_spec.bands)
        self.windows: list[tuple[int, Window]] = []  # each with its scene's index
        self._scene_shapes = []
        dtypes = []
        for scene_index, scene in enumerate(self.scenes):
            with input_spec.open(scene.open_image, dataset.bands) as image:
                self.windows += [(scene_index, window) for window in image.grid.get_tile_windows(crop, stride)]
                self._scene_shapes.append(image.grid.shape)
                dtypes.append(image.dtype)
        dtype = np.result_type(*dtypes)
        self.dtype = dtype if dtype.itemsize <= 2 else np.dtype(np.float32)
        self._counted_labels = [*range(len(dataset.scheme.classes) + 1), IGNORE]
        self._label_counts: list[np.ndarray] = []
        self._tile_origins: list[tuple[int, int, int]] = []
        self._digest = hashlib.sha256()
        self._valid_count = 0
        self._sums = np.zeros(self.band_count)
        self._squared_sums = np.zeros(self.band_count)

    def iterate_tiles(
        self, windows: Sequence[tuple[int, Window]], advance: Callable[[], None] = lambda: None
    ) -> Iterator[Tile]:
        """Yield the tiles of `windows`, the next part of `self.windows`. `advance` is called for each window."""
        for scene_index, scene_windows in itertools.groupby(windows, lambda item: item[0]):
            scene = self.scenes[scene_index]
            with self.input_spec.open(scene.open_image, self.dataset.bands) as image:
                label_source = scene.open_labels(image, image.grid)
                for _, window in scene_windows:
                    advance()
                    labels = label_source.read(window)
                    if self.keep_all or (labels != IGNORE).any():
                        self._tile_origins.append((scene_index, window.row_off, window.col_off))
                        yield self._create_tile(*image.read(window), labels)

    def _create_tile(self, pixels: np.ndarray, valid: np.ndarray, labels: np.ndarray) -> Tile:
        padding = [(0, self.crop - size) for size in valid.shape]
        if not valid.all():
            pixels = np.where(valid, pixels, 0)
            labels = np.where(valid, labels, np.uint8(NO_DATA))
        image = np.pad(pixels.astype(self.dtype), [(0, 0), *padding])
        labels = np.pad(labels, padding, constant_values=NO_DATA)
        self._label_counts.append(np.bincount(labels.ravel(), minlength=256)[self._counted_labels])
        values = image.reshape(self.band_count, -1).astype(np.float64)
        self._valid_count += int(valid.sum())
        self._sums += values.sum(1)
        self._squared_sums += np.einsum("bn,bn->b", values, values)
        self._digest.update(image.tobytes() + labels.tobytes())
        return Tile(image=image, labels=labels)

    def create_index(self) -> dict[str, np.ndarray]:
        """Return the index of the tiles that have been yielded."""
        mean = self._sums / max(1, self._valid_count)
        variance = self._squared_sums / max(1, self._valid_count) - mean**2
        label_counts = np.array(self._label_counts, np.int64).reshape(-1, len(self._counted_labels))
        return {
            "pixels": label_counts[:, :-1],
            "ignored": label_counts[:, -1],
            "places": np.array(self._tile_origins, np.int64).reshape(-1, 3),
            "shapes": np.array(self._scene_shapes),
            "mean": mean,
            "std": np.sqrt(np.where(variance > 1e-10 * mean**2, variance, 0)),  # less than that is rounding error
            "digest": np.array(self._digest.hexdigest()),
        }


def extract_tiles(dataset: Dataset, input_spec: InputSpec, crop: int, stride: int, split: str = "train") -> Tiles:
    """Cut a split's labelled tiles into memory. The parameters are those of `TileExtractor`."""
    extractor = TileExtractor(dataset, split, input_spec, crop, stride)
    source = list(extractor.iterate_tiles(extractor.windows))
    return Tiles(source, extractor.create_index(), crop, extractor.dtype)

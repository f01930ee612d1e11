"""A dataset as scenes, each an image with its labels, and the scenes of a `dataset.toml`."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from mir_jax.data.grid import Grid, format_bounds
from mir_jax.data.image_base import Image
from mir_jax.data.images import RasterImage
from mir_jax.data.labels import FileLabels, Labels
from mir_jax.data.patterns import is_vector_file, list_vector_files, match_pattern
from mir_jax.data.projection import Georeference
from mir_jax.data.raster_labels import RasterLabels
from mir_jax.data.rasters import open_raster
from mir_jax.data.spec import SPLITS, Entry, check_entry, pair_images_with_labels, read_spec
from mir_jax.errors import InputError, make_unknown_name_error
from mir_jax.legend import LabelScheme

if TYPE_CHECKING:  # At run time it is imported only for polygons, because its libraries are slow to import.
    from mir_jax.data.polygon_labels import ProjectedPolygons


class Scene(ABC):
    """One source image and its labels."""

    @property
    @abstractmethod
    def path(self) -> Path:
        """The file that identifies the scene to the user."""

    @property
    def label_source(self) -> Hashable | None:
        """A key that is equal for scenes whose labels come from the same file and layer."""
        return None

    @abstractmethod
    def open_image(self, bands: Sequence[int] | None = None) -> Image:
        """Open `bands` of the image, counted from 1. The default is all except alpha bands."""

    @abstractmethod
    def open_labels(self, image: Image, grid: Grid) -> Labels:
        """Open the labels on `grid`, which is the native or the resampled grid of the open `image`."""

    @abstractmethod
    def compute_fingerprint(self, digests: dict[Path, str]) -> str:
        """Return text that changes whenever the pixels or labels may have. `digests` caches each file's digest."""


@dataclass(frozen=True, kw_only=True)
class FileScene(Scene):
    """A scene of a `dataset.toml`."""

    images: tuple[Path, ...]
    label_file: Path
    area: Path | None
    entry: Entry
    scheme: LabelScheme
    split: str
    nodata: float | None = None

    @property
    def path(self) -> Path:
        return self.images[0]

    @property
    def label_source(self) -> Hashable:
        return self.label_file.resolve(), self.entry.layer

    def open_image(self, bands: Sequence[int] | None = None) -> RasterImage:
        return RasterImage(self.images, bands, nodata=self.nodata)

    def open_labels(self, image: Image, grid: Grid) -> Labels:
        labels = self.open_label_file(image, grid)
        area = self.read_area(image)
        if area is None:
            return labels
        from mir_jax.data.polygon_labels import AreaLabels

        return AreaLabels(labels, area, grid)

    def open_label_file(self, image: Image, grid: Grid) -> FileLabels:
        """Like `open_labels(image, grid)`, but without applying `area`."""
        if not is_vector_file(self.label_file):
            return RasterLabels(self.label_file, self.scheme, image, grid)
        from mir_jax.data.polygon_labels import PolygonLabels

        return PolygonLabels(self.label_file, self.entry, self.scheme, Georeference.from_image(image), grid)

    def read_area(self, image: Image) -> ProjectedPolygons | None:
        """Return the polygons of `area` on the open `image`, or None if the entry has no area."""
        if self.area is None:
            return None
        from mir_jax.data.polygon_labels import read_area

        return read_area(self.area, self.entry, Georeference.from_image(image))

    def list_files(self) -> list[Path]:
        """Return every file that the scene is read from."""
        with self.open_image() as image:
            files = image.files
        if is_vector_file(self.label_file):
            files += list_vector_files(self.label_file)
        else:
            with open_raster(self.label_file) as raster:
                files += map(Path, raster.files)
        return files + (list_vector_files(self.area) if self.area else [])

    def compute_fingerprint(self, digests: dict[Path, str]) -> str:
        files = [file for file in self.list_files() if file.is_file()]
        for file in set(files) - digests.keys():
            with file.open("rb") as stream:
                digests[file] = hashlib.file_digest(stream, "sha256").hexdigest()
        # A subdataset's variable is not in its file's digest.
        variables = [str(path).rpartition('"')[2] for path in (*self.images, self.label_file) if '"' in str(path)]
        options = replace(self.entry, images="", labels="", area=None)
        return repr(([digests[file] for file in files], variables, options, self.nodata))


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A label scheme, and scenes by split."""

    path: Path
    scheme: LabelScheme
    bands: Sequence[int] | None
    splits: Mapping[str, Sequence[Scene]]  # only those that have scenes
    photographs: bool = False

    def get_split(self, name: str) -> Sequence[Scene]:
        """Return the scenes of the split `name`, or raise `InputError` if it has none."""
        if name not in SPLITS:
            raise make_unknown_name_error("split", name, SPLITS)
        if name not in self.splits:
            alternative = "" if name == "train" else ", or choose another --split"
            raise InputError(f"{self.path} has no [[{name}]] entry. Add one{alternative}.")
        return self.splits[name]


def read_dataset_file(path: str | Path, problems: list[str] | None = None, only: str | None = None) -> Dataset:
    """Read a `dataset.toml`, and match the files that it names.

    Args:
        path: The file, or its directory.
        problems: If given, the error of a faulty entry is appended here and the entry is skipped.
        only: If given, the one split to read. The files of the other splits need not exist.
    """
    file = Path(path, "dataset.toml") if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise InputError(f"{file} does not exist. A dataset is a dataset.toml or its directory; `mir init` writes one.")
    spec = read_spec(file)
    scheme = spec.create_scheme()
    splits: dict[str, list[Scene]] = {}
    for split in SPLITS:
        for entry in getattr(spec, split) if only in (None, split) else ():
            try:
                scenes = _create_scenes(file.parent, entry, scheme, split, spec.nodata)
                splits.setdefault(split, []).extend(scenes)
            except InputError as error:
                if problems is None:
                    raise InputError(f"{file}: {error}") from error
                problems.append(str(error))
    return Dataset(path=file, scheme=scheme, bands=spec.bands, splits=splits, photographs=spec.photographs)


def _create_scenes(
    directory: Path, entry: Entry, scheme: LabelScheme, split: str, nodata: float | None
) -> list[FileScene]:
    check_entry(entry, scheme)
    area = match_pattern(directory, entry.area).get(()) if entry.area else None
    if entry.area and not area:
        raise InputError(f"The area {directory / entry.area} does not exist. It must be one file, with no *.")
    return [
        FileScene(images=images, label_file=labels, area=area, entry=entry, scheme=scheme, split=split, nodata=nodata)
        for images, labels in pair_images_with_labels(directory, entry)
    ]


def check_label_overlap(scenes: Sequence[Scene]) -> None:
    """Raise the first error that `list_overlap_problems` finds in `scenes`, as an `InputError`."""
    problems = list_overlap_problems(scenes)
    if problems:
        raise InputError(problems[0])


def list_overlap_problems(scenes: Sequence[Scene]) -> list[str]:
    """Describe each label file that touches none of its `scenes`, and each area that touches none in some split.

    Either usually means a wrong file or a wrong CRS.
    """
    problems: dict[tuple[Path, str], str | None] = {}  # None once the file is known to touch an image
    for scene in scenes:
        if not isinstance(scene, FileScene):
            continue
        keys = [(scene.label_file, ""), *([(scene.area, scene.split)] if scene.area else [])]
        unresolved_keys = [key for key in keys if problems.get(key, "") is not None]
        if not unresolved_keys:
            continue
        with scene.open_image() as image:
            for path, split in unresolved_keys:
                source = scene.read_area(image) if split else scene.open_label_file(image, image.native_grid)
                if source is None or source.overlaps_image():
                    problems[path, split] = None
                elif (path, split) not in problems:
                    subject = f"The area {path} touches none of its {split}" if split else f"{path} touches none of its"
                    problems[path, split] = (
                        f"{subject} images. It covers {source.format_extent()}, and {image.name} covers "
                        f"{_format_image_extent(image)}. Check the file and its CRS."
                    )
    return [problem for problem in problems.values() if problem]


def _format_image_extent(image: Image) -> str:
    georeference = Georeference.from_image(image)
    return format_bounds(georeference.compute_bounds(), georeference.crs)

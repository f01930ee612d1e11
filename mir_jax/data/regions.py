"""Divide scenes' labels into regions, each of which can be trained on or scored, but never both.

A region is one polygon, one connected patch of a sparse label raster, or the remaining labels of one spatial block.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from rasterio.windows import Window
from scipy import ndimage

from mir_jax.data.grid import Grid
from mir_jax.data.image_base import Image
from mir_jax.data.labels import Labels
from mir_jax.data.scenes import Dataset, Scene
from mir_jax.legend import IGNORE

_BLOCKS_PER_SIDE = 4
BLOCK_COUNT = _BLOCKS_PER_SIDE**2  # a scene's region ids are its blocks, and then its polygons or patches
_MAX_PATCH_GRID_SIDE = 4096  # patches are traced on a grid of at most this many cells a side
_MAX_SPARSE_FRACTION = 0.5  # a label raster is sparse if less than this fraction of it has a class


@dataclass(frozen=True, kw_only=True)
class Region:
    """One region of one scene."""

    scene_index: int
    id: int  # within the scene
    block: int  # the block that holds its centroid
    label_counts: np.ndarray  # of its pixels that hold data: background, then the dataset's classes
    digest: str  # of its pixels' positions and values, so it does not depend on file names or formats


def _get_cell_indices(window: Window, grid: Grid, cell_shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column of each pixel of `window` in a grid of `cell_shape` on the same ground as `grid`."""
    rows, columns = (
        (2 * np.arange(*span) + 1) * cell_count // (2 * size)
        for span, cell_count, size in zip(window.toranges(), cell_shape, grid.shape, strict=True)
    )
    return rows[:, None], columns


def _get_blocks(rows: np.ndarray, columns: np.ndarray, grid: Grid) -> np.ndarray:
    return rows * _BLOCKS_PER_SIDE // grid.height * _BLOCKS_PER_SIDE + columns * _BLOCKS_PER_SIDE // grid.width


def _trace_patches(labels: Labels, grid: Grid) -> np.ndarray | None:
    """Number the connected patches of each class from 0, with -1 elsewhere. Return None if `labels` are dense."""
    cell_labels = np.zeros(np.minimum(grid.shape, _MAX_PATCH_GRID_SIDE), np.uint8)
    class_pixel_count = 0
    for strip in grid.iterate_strips():
        strip_labels = labels.read(strip)
        has_class = (strip_labels > 0) & (strip_labels != IGNORE)
        class_pixel_count += int(np.count_nonzero(has_class))
        if class_pixel_count >= _MAX_SPARSE_FRACTION * grid.height * grid.width:
            return None
        rows, columns = np.nonzero(has_class)
        cell_rows, cell_columns = _get_cell_indices(strip, grid, cell_labels.shape)
        cell_labels[cell_rows[rows, 0], cell_columns[columns]] = strip_labels[rows, columns]
    patches = np.full(cell_labels.shape, -1, np.int32)
    for label in np.unique(cell_labels[cell_labels > 0]):
        components, _ = ndimage.label(cell_labels == label, np.ones((3, 3)))
        patches = np.where(components > 0, components + patches.max(), patches)
    return patches


class _RegionReader:
    """Reads a scene's labels and region ids on one grid. The ids are the same on every grid."""

    def __init__(self, scene: Scene, image: Image, grid: Grid) -> None:
        self.labels = scene.open_labels(image, grid)
        self.grid = grid
        self.patches = None
        if self.labels.read_polygon_indices(Window(0, 0, 1, 1)) is None:
            self.patches = _trace_patches(scene.open_labels(image, image.native_grid), image.native_grid)

    def read_ids(self, window: Window) -> np.ndarray:
        rows, columns = np.ogrid[window.toslices()]
        blocks = _get_blocks(rows, columns, self.grid)
        if self.patches is None:
            indices = self.labels.read_polygon_indices(window)
        else:
            indices = self.patches[_get_cell_indices(window, self.grid, self.patches.shape)]
        return blocks if indices is None else np.where(indices >= 0, indices + BLOCK_COUNT, blocks)


def _list_scene_regions(dataset: Dataset, scene: Scene, scene_index: int) -> list[Region]:
    label_count = len(dataset.scheme.classes) + 1
    totals: dict[int, np.ndarray] = {}  # the sums of the rows, columns and first band, and then the label counts
    with scene.open_image(dataset.bands) as image:
        grid = image.native_grid
        reader = _RegionReader(scene, image, grid)
        for strip in grid.iterate_strips():
            labels = reader.labels.read(strip)
            if (labels == IGNORE).all():
                continue
            pixels, valid = image.read(strip)
            is_counted = valid & (labels != IGNORE)
            rows, columns = np.nonzero(is_counted)
            ids = reader.read_ids(strip)[is_counted]
            id_count = ids.max(initial=0) + 1
            counts = np.bincount(ids * label_count + labels[is_counted], minlength=id_count * label_count)
            sums = [np.bincount(ids, x, id_count) for x in (rows + strip.row_off, columns, pixels[0][is_counted])]
            table = np.column_stack([*sums, counts.reshape(id_count, label_count)])
            for region_id in np.flatnonzero(table[:, 3:].any(1)).tolist():
                totals[region_id] = totals.get(region_id, 0) + table[region_id]
    regions = []
    for region_id, total in sorted(totals.items()):
        label_counts = total[3:].astype(np.int64)
        centroid = (total[:2] / label_counts.sum()).astype(int)
        digest = hashlib.sha256(np.append(total[:3], label_counts.sum()).astype("<f8").tobytes()).hexdigest()[:12]
        block = int(_get_blocks(centroid[0], centroid[1], grid))
        regions.append(
            Region(scene_index=scene_index, id=region_id, block=block, label_counts=label_counts, digest=digest)
        )
    return regions


def list_regions(dataset: Dataset, split: str = "train") -> list[Region]:
    """Return the regions of `split` that have a labelled pixel with data, ordered by scene and id."""
    scenes = enumerate(dataset.get_split(split))
    return [region for index, scene in scenes for region in _list_scene_regions(dataset, scene, index)]


@dataclass(frozen=True)
class _MaskedLabels(Labels):
    reader: _RegionReader
    region_ids: tuple[int, ...]

    def read(self, window: Window) -> np.ndarray:
        is_selected = np.isin(self.reader.read_ids(window), self.region_ids)
        return np.where(is_selected, self.reader.labels.read(window), np.uint8(IGNORE))


@dataclass(frozen=True)
class _MaskedScene(Scene):
    """A scene whose labels are ignored outside some regions."""

    scene: Scene
    region_ids: tuple[int, ...]

    @property
    def path(self) -> Path:
        return self.scene.path

    def open_image(self, bands: Sequence[int] | None = None) -> Image:
        return self.scene.open_image(bands)

    def open_labels(self, image: Image, grid: Grid) -> Labels:
        return _MaskedLabels(_RegionReader(self.scene, image, grid), self.region_ids)

    def compute_fingerprint(self, digests: dict[Path, str]) -> str:
        return f"{self.scene.compute_fingerprint(digests)} regions {self.region_ids}"


def select_regions(dataset: Dataset, regions: Sequence[Region], **split_masks: np.ndarray) -> Dataset:
    """Return `dataset` with splits that each have only some of the training split's regions.

    Args:
        dataset: Its splits that `split_masks` does not name are kept.
        regions: What `list_regions` returned for its training split.
        **split_masks: For each split to create, a boolean for each of `regions`.
    """
    scenes = dataset.get_split("train")
    region_counts = np.bincount([region.scene_index for region in regions])
    splits = dict(dataset.splits)
    for split, mask in split_masks.items():
        ids_by_scene: dict[int, list[int]] = {}
        for index in np.flatnonzero(mask).tolist():
            ids_by_scene.setdefault(regions[index].scene_index, []).append(regions[index].id)
        splits[split] = [
            scenes[index] if len(ids) == region_counts[index] else _MaskedScene(scenes[index], tuple(ids))
            for index, ids in ids_by_scene.items()
        ]
    return replace(dataset, splits=splits)

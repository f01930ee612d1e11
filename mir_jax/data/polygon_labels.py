"""Polygons as labels: projected onto an image, and rasterized one window at a time."""

import functools
from collections import Counter
from pathlib import Path

import numpy as np
import shapely
from rasterio import features, windows
from rasterio.crs import CRS
from rasterio.windows import Window

from mir_jax.data.grid import Grid, transform_points
from mir_jax.data.labels import FileLabels, Labels, format_label_extent, make_unlisted_labels_error
from mir_jax.data.polygons import PolygonLayer, read_polygons, split_into_polygons
from mir_jax.data.projection import (
    EARTH_RADIUS,
    Footprint,
    Georeference,
    check_transformation,
    compute_footprints,
    compute_x_period,
    wrap_to_nearest,
)
from mir_jax.data.spec import Entry
from mir_jax.errors import InputError
from mir_jax.legend import IGNORE, LabelScheme, normalize_label_code

_MAX_SEGMENT_PIXELS = 32  # An edge is straight in the file's CRS, so it is divided before it is transformed.
_MAX_SUBPIXEL_SIDE = 3  # in pixels: the largest polygon that is tested for containing no pixel centre


class ProjectedPolygons:
    """The polygons of a layer that are near one image, in the coordinates of its grid.

    Args:
        layer: The polygons.
        stated_crs: The entry's `crs`.
        georeference: The image's georeference.
    """

    def __init__(self, layer: PolygonLayer, stated_crs: str | None, georeference: Georeference) -> None:
        self.layer = layer
        self.georeference = georeference
        self.crs = layer.resolve_crs(stated_crs, georeference)
        if self.crs is None and layer.bounds and not georeference.grid.is_georeferenced:
            self.footprints = []
            # QGIS draws an image with no georeference below y = 0.
            y_sign = -1 if layer.bounds[1] + layer.bounds[3] < 0 else 1
            selections = [(shapely.transform(layer.pieces, lambda xy: xy * [1, y_sign]), layer.polygon_indices)]
        else:
            check_transformation(layer.path, self.crs, georeference.crs)
            self.footprints = compute_footprints(georeference, self.crs)
            selections = [self._select_pieces(footprint) for footprint in self.footprints]
        pieces = np.concatenate([layer.pieces[:0], *(pieces for pieces, _ in selections)])
        polygon_indices = np.concatenate([layer.polygon_indices[:0], *(indices for _, indices in selections)])
        order = np.argsort(polygon_indices, kind="stable")
        self.pieces = pieces[order]
        self.polygon_indices = polygon_indices[order]
        self.tree = shapely.STRtree(self.pieces)

    def _select_pieces(self, footprint: Footprint) -> tuple[np.ndarray, np.ndarray]:
        """Return the pieces in `footprint`, in the grid's coordinates, and their polygon indices."""
        box = shapely.box(*footprint.padded_bounds)
        piece_indices = self.layer.tree.query(box)
        pieces = self.layer.pieces[piece_indices]
        polygon_indices = self.layer.polygon_indices[piece_indices]
        if not len(pieces):
            return pieces, polygon_indices
        if self.crs is None or (self.crs == self.georeference.crs and not self.georeference.control_points):
            if footprint.x_offset:
                pieces = shapely.transform(pieces, lambda xy: xy - [footprint.x_offset, 0])
            return pieces, polygon_indices
        # Far from the image, its CRS may be undefined or discontinuous.
        is_crossing = ~shapely.contains(box, shapely.envelope(pieces))
        pieces[is_crossing] = shapely.intersection(pieces[is_crossing], box)
        pieces, parent_indices = split_into_polygons(pieces)
        if not len(pieces):
            return pieces, polygon_indices[:0]
        if footprint.pixel_size:
            pieces = shapely.segmentize(pieces, _MAX_SEGMENT_PIXELS * footprint.pixel_size)
        return self._transform_pieces(pieces, self.crs, footprint.center_x), polygon_indices[parent_indices]

    def _transform_pieces(self, pieces: np.ndarray, crs: CRS, center_x: float) -> np.ndarray:
        points, piece_indices = shapely.get_coordinates(pieces, return_index=True)
        points = transform_points(crs, self.georeference.crs, *points.T).T
        period = compute_x_period(self.georeference.crs)
        is_continuous = np.isfinite(points).all()
        if is_continuous and period:
            first_xs = points[np.searchsorted(piece_indices, piece_indices), 0]
            points[:, 0] = wrap_to_nearest(points[:, 0], wrap_to_nearest(first_xs, center_x, period), period)
        if is_continuous:
            x_steps = np.abs(np.diff(points[:, 0]))[np.diff(piece_indices) == 0]
            is_continuous = x_steps.max(initial=0) < (period / 2 if period else 2 * EARTH_RADIUS)
        if not is_continuous:
            raise InputError(
                f"Polygons of {self.layer.path} near an image cross the edge of the domain of that image's CRS. "
                "Clip the layer to the image, and export it in the image's CRS."
            )
        return shapely.set_coordinates(pieces.copy(), self.georeference.convert_to_grid(points))

    def overlaps_image(self) -> bool:
        """Return whether some polygon shares an area with the image."""
        grid = self.georeference.grid
        corners = [(0, 0), (grid.width, 0), (grid.width, grid.height), (0, grid.height)]
        outline = shapely.Polygon([grid.transform @ corner for corner in corners])
        candidates = self.pieces[self.tree.query(outline, predicate="intersects")]
        return any(not outline.touches(piece) for piece in candidates)

    def format_extent(self) -> str:
        """Return the layer's extent, for a message."""
        return format_label_extent(self.layer.bounds, self.crs, self.georeference.crs)

    def rasterize(self, grid: Grid, window: Window, values: np.ndarray, fill: int, *, subpixel: bool) -> np.ndarray:
        """Give each pixel the value of the smallest polygon that contains its centre.

        Args:
            grid: The image's native or resampled grid.
            window: The pixels of `grid` to return.
            values: The value of each of the layer's polygons. The result has its type.
            fill: The value of a pixel in no polygon.
            subpixel: Whether a polygon that contains no pixel centre labels the pixel that it lies in, if that is
                in no other polygon.
        """
        result = np.full((window.height, window.width), fill, values.dtype)
        padded_window = Window(window.col_off - 1, window.row_off - 1, window.width + 2, window.height + 2)
        piece_indices = np.sort(self.tree.query(shapely.box(*grid.get_bounds(padded_window))))
        shapes = self.pieces[piece_indices]
        if subpixel:
            subpixel_indices = piece_indices[_find_subpixel_pieces(self, grid)[piece_indices]]
            shapes = np.concatenate([shapely.point_on_surface(self.pieces[subpixel_indices]), shapes])
            piece_indices = np.concatenate([subpixel_indices, piece_indices])
        if len(shapes):
            pairs = zip(shapes, values[self.polygon_indices[piece_indices]].tolist(), strict=True)
            features.rasterize(pairs, out=result, transform=windows.transform(window, grid.transform))
        return result


_project_polygons = functools.lru_cache(maxsize=4)(ProjectedPolygons)


@functools.lru_cache(maxsize=4)
def _find_subpixel_pieces(polygons: ProjectedPolygons, grid: Grid) -> np.ndarray:
    """Return a mask of the pieces whose polygon is small and contains the centre of no pixel of `grid`."""
    west, south, east, north = shapely.bounds(polygons.pieces).T
    corners = np.array([~grid.transform @ (x, y) for x in (west, east) for y in (south, north)])
    minima = corners.min(axis=0)
    is_subpixel = (corners.max(axis=0) - minima < _MAX_SUBPIXEL_SIDE).all(axis=0)
    first_centers = np.ceil(minima - 0.5) + 0.5
    for offset in np.ndindex(_MAX_SUBPIXEL_SIDE, _MAX_SUBPIXEL_SIDE):
        xs, ys = grid.transform @ tuple(first_centers[:, is_subpixel] + np.reshape(offset, (2, 1)))
        is_subpixel[is_subpixel] = ~shapely.contains_xy(polygons.pieces[is_subpixel], xs, ys)
    return ~np.isin(polygons.polygon_indices, polygons.polygon_indices[~is_subpixel])


class PolygonLabels(FileLabels):
    """The labels that a polygon layer gives one image.

    Args:
        path: The vector file.
        entry: Its entry in `dataset.toml`.
        scheme: The meaning of the field's values.
        georeference: The image's georeference.
        grid: The image's native or resampled grid, on which labels are read.
    """

    def __init__(self, path: Path, entry: Entry, scheme: LabelScheme, georeference: Georeference, grid: Grid) -> None:
        layer = read_polygons(path, entry.layer, entry.field, entry.crs)
        self.grid = grid
        self.polygons = _project_polygons(layer, entry.crs, georeference)
        self.fill = 0 if entry.unlabelled == "background" else IGNORE
        self.polygon_labels = np.ones(len(layer.value_indices), np.uint8)
        if entry.field:
            label_indices = scheme.get_label_indices()
            codes = [normalize_label_code(value) for value in layer.values]
            unlisted_counts: Counter = Counter()
            for code, feature_count in zip(codes, layer.feature_counts, strict=True):
                if code not in label_indices:
                    unlisted_counts[code] += feature_count
            if unlisted_counts:
                raise make_unlisted_labels_error(path, unlisted_counts, "polygons")
            self.polygon_labels = np.array([label_indices[code] for code in codes], np.uint8)[layer.value_indices]

    def read(self, window: Window) -> np.ndarray:
        return self.polygons.rasterize(self.grid, window, self.polygon_labels, self.fill, subpixel=self.fill == IGNORE)

    def read_polygon_indices(self, window: Window) -> np.ndarray:
        indices = np.arange(len(self.polygon_labels), dtype=np.int32)
        return self.polygons.rasterize(self.grid, window, indices, -1, subpixel=self.fill == IGNORE)

    def overlaps_image(self) -> bool:
        bounds = self.polygons.layer.bounds
        if bounds is None or any(footprint.overlaps(bounds) for footprint in self.polygons.footprints):
            return True
        return self.polygons.overlaps_image()

    def format_extent(self) -> str:
        return self.polygons.format_extent()


def read_area(path: Path, entry: Entry, georeference: Georeference) -> ProjectedPolygons:
    """Read the `area` file of `entry` for one image. The entry's `crs` applies if the file's own is unusable."""
    try:
        stated_crs = "image" if entry.crs == "image" else None
        layer = read_polygons(path, None, None, stated_crs)
        return _project_polygons(layer, stated_crs if layer.crs else entry.crs, georeference)
    except InputError:
        return _project_polygons(read_polygons(path, None, None, entry.crs), entry.crs, georeference)


class AreaLabels(Labels):
    """Labels that are IGNORE outside an area.

    Args:
        labels: The labels inside the area.
        area: The area's polygons.
        grid: The grid that `labels` is read on.
    """

    def __init__(self, labels: Labels, area: ProjectedPolygons, grid: Grid) -> None:
        self.labels = labels
        self.area = area
        self.grid = grid

    def _read_area_mask(self, window: Window) -> np.ndarray:
        values = np.ones(len(self.area.layer.value_indices), np.uint8)
        return self.area.rasterize(self.grid, window, values, 0, subpixel=False)

    def read(self, window: Window) -> np.ndarray:
        return np.where(self._read_area_mask(window), self.labels.read(window), np.uint8(IGNORE))

    def read_polygon_indices(self, window: Window) -> np.ndarray | None:
        indices = self.labels.read_polygon_indices(window)
        return None if indices is None else np.where(self._read_area_mask(window), indices, np.int32(-1))

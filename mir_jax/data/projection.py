"""Relate an image's pixels to the CRS of its labels, across the antimeridian and at the poles too."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
from rasterio import warp
from rasterio._err import CPLE_AppDefinedError, CPLE_NotSupportedError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import GCPTransformer

from mir_jax.data.grid import Grid, transform_points
from mir_jax.data.image_base import Image
from mir_jax.errors import InputError

type Bounds = tuple[float, float, float, float]  # west, south, east, north

EARTH_RADIUS = 6_378_137.0
_CYLINDRICAL_PROJECTIONS = {"merc", "webmerc", "eqc", "cea", "mill"}
_MAX_BLOCK_METRES = 4e6  # Within a block of this size, a projection is continuous and nearly linear.
_MAX_BLOCKS_PER_SIDE = 16
_CELLS_PER_SIDE = 16


@dataclass(frozen=True)
class Georeference:
    """An image's native grid, and its control points if it has those instead of a geotransform."""

    grid: Grid
    crs: CRS | None
    control_points: tuple[tuple[float, float, float, float], ...] = ()  # row, column, x, y

    @classmethod
    def from_image(cls, image: Image) -> Georeference:
        """Return the georeference of `image`."""
        grid = image.native_grid
        points, points_crs = image.gcps
        if grid.is_georeferenced or len(points) < 3:
            return cls(grid, grid.crs)
        return cls(grid, points_crs, tuple((point.row, point.col, point.x, point.y) for point in points))

    def convert_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return the (x, y) in `crs` of each (column, row) in `pixels`."""
        if not self.control_points:
            return np.column_stack(self.grid.transform @ tuple(pixels.T))
        with self._create_transformer() as transformer:
            return np.column_stack(transformer.xy(pixels[:, 1], pixels[:, 0], offset="ul"))

    def compute_bounds(self) -> Bounds:
        """Return the bounds of the image's corners in `crs`."""
        corners = np.array(list(itertools.product((0, self.grid.width), (0, self.grid.height))), float)
        xs, ys = self.convert_pixels(corners).T.tolist()
        return min(xs), min(ys), max(xs), max(ys)

    def convert_to_grid(self, points: np.ndarray) -> np.ndarray:
        """Return `points`, given in `crs`, in the coordinates of `grid`. With control points, those are pixels."""
        if not self.control_points or not len(points):
            return points
        with self._create_transformer() as transformer:
            rows, columns = transformer.rowcol(points[:, 0], points[:, 1], op=float)
        return np.column_stack([columns, rows])

    def _create_transformer(self) -> GCPTransformer:
        points = np.array(self.control_points)
        period = compute_x_period(self.crs)
        if period:
            points[:, 2] = wrap_to_nearest(points[:, 2], points[0, 2], period)
        return GCPTransformer([GroundControlPoint(*point) for point in points.tolist()])


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The extent of one block of an image in another CRS."""

    bounds: Bounds
    padded_bounds: Bounds  # certain to contain the block, although its edges are curves in that CRS
    pixel_size: float  # a lower estimate, in that CRS's units
    center_x: float  # in the image's CRS
    x_offset: float = 0.0  # the multiple of the CRS's period that was added to the bounds

    def overlaps(self, bounds: Bounds) -> bool:
        """Return whether the block's bounds and `bounds` share an area."""
        return all(self.bounds[axis] < bounds[axis + 2] and bounds[axis] < self.bounds[axis + 2] for axis in (0, 1))


def check_transformation(path: Path, crs: CRS | None, image_crs: CRS | None) -> None:
    """Raise `InputError` if there is no transformation between the `crs` of the labels in `path` and `image_crs`."""
    if crs is None or crs == image_crs:
        return
    try:
        with rasterio.Env(), contextlib.suppress(CPLE_AppDefinedError):  # The point may be outside the domain.
            warp.transform(image_crs, crs, [0], [0])
    except CPLE_NotSupportedError as error:
        raise InputError(
            f"There is no transformation from the CRS of {path} ({str(crs)[:60]}) to its image's "
            f"({str(image_crs)[:60]}), as for a local CRS or another planet's. Give both files the same CRS "
            'or, for polygons that are already in the image\'s coordinates, add crs = "image" to the entry.'
        ) from error


@functools.lru_cache(maxsize=64)
def compute_x_period(crs: CRS | None) -> float | None:
    """Return the x distance of 360 degrees of longitude if `crs` is geographic or cylindrical, else None."""
    if not crs:
        return None
    if crs.is_geographic:
        return round(math.tau / crs.units_factor[1], 6)
    parameters = crs.to_dict()
    if parameters.get("proj") not in _CYLINDRICAL_PROJECTIONS:
        return None
    ellipsoid = {key: parameters[key] for key in ("R", "a", "b", "rf", "ellps", "datum") if key in parameters}
    xs = transform_points(CRS.from_dict(proj="longlat", **ellipsoid), crs, np.arange(4.0), np.zeros(4))[0]
    return 360 * float(np.median(np.diff(xs)))  # The median skips a step across the projection's edge.


def wrap_to_nearest(xs: np.ndarray, reference: np.ndarray | float, period: float) -> np.ndarray:
    """Add to each of `xs` the multiple of `period` that brings it nearest to `reference`."""
    return xs + period * np.round((reference - xs) / period)


def compute_footprints(georeference: Georeference, crs: CRS | None) -> list[Footprint]:
    """Return the image's extent in `crs`.

    Args:
        georeference: The image's georeference.
        crs: The CRS of the result. None means the coordinates of the image's grid.

    Returns:
        One footprint for each block of the image that lies in the domain of `crs`. If x is periodic in `crs`,
        each is repeated one period to the west and to the east.
    """
    if crs is None or (crs == georeference.crs and not georeference.control_points):
        bounds = georeference.grid.get_bounds()
        blocks = [(np.array(bounds), np.array(bounds), 0.0, (bounds[0] + bounds[2]) / 2)]
    else:
        blocks = list(_transform_blocks(georeference, crs))
    period = compute_x_period(crs)
    return [
        Footprint(
            bounds=_shift_bounds(bounds, x_offset),
            padded_bounds=_shift_bounds(padded_bounds, x_offset),
            pixel_size=pixel_size,
            center_x=center_x,
            x_offset=x_offset,
        )
        for x_offset in ((0.0, -period, period) if period else (0.0,))
        for bounds, padded_bounds, pixel_size, center_x in blocks
    ]


def _shift_bounds(bounds: np.ndarray, x_offset: float) -> Bounds:
    west, south, east, north = bounds.tolist()
    return west + x_offset, south, east + x_offset, north


def _transform_blocks(georeference: Georeference, crs: CRS) -> Iterator[tuple[np.ndarray, np.ndarray, float, float]]:
    """Yield the bounds, padded bounds, pixel size and centre x of each block, from a lattice of points on it."""
    block_counts = _count_blocks(georeference)
    block_size = np.array([georeference.grid.width, georeference.grid.height]) / block_counts
    steps = np.arange(-1, _CELLS_PER_SIDE + 2) / _CELLS_PER_SIDE
    lattice = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    is_inside = ((lattice >= 0) & (lattice <= 1)).all(axis=1)
    period = compute_x_period(crs)
    for block_index in itertools.product(*map(range, block_counts)):
        image_points = georeference.convert_pixels((lattice + block_index) * block_size)
        points = transform_points(georeference.crs, crs, *image_points.T).T
        is_finite = np.isfinite(points).all(axis=1)
        if not (is_finite & is_inside).any():
            continue
        center_x = float(image_points[len(lattice) // 2, 0])
        points = points[is_finite]
        if period:
            points[:, 0] = wrap_to_nearest(points[:, 0], points[len(points) // 2, 0], period)
        bounds = _compute_bounds(points[is_inside[is_finite]], crs)
        padded_bounds = _compute_bounds(points, crs)
        pixel_size = float((padded_bounds[2:] - padded_bounds[:2]).min() / block_size.max())
        yield bounds, padded_bounds, pixel_size, center_x


def _compute_bounds(points: np.ndarray, crs: CRS) -> np.ndarray:
    """Return the bounds of `points`, extended to the pole if they surround it."""
    bounds = np.concatenate([points.min(axis=0), points.max(axis=0)])
    period = compute_x_period(crs) if crs.is_geographic else None
    if period and bounds[2] - bounds[0] > period / 2:
        if bounds[1] + bounds[3] > 0:
            return np.array([-period / 2, bounds[1], period / 2, period / 4])
        return np.array([-period / 2, -period / 4, period / 2, bounds[3]])
    return bounds


def _count_blocks(georeference: Georeference) -> np.ndarray:
    """Return the number of blocks along the image's width and height."""
    crs = georeference.crs
    if not crs or not (crs.is_geographic or crs.is_projected):
        return np.ones(2, int)
    metres_per_unit = crs.units_factor[1] * (EARTH_RADIUS if crs.is_geographic else 1)
    grid = georeference.grid
    corners = georeference.convert_pixels(np.array([[0, 0], [grid.width, 0], [0, grid.height]], float))
    lengths = np.linalg.norm(corners[1:] - corners[0], axis=1) * metres_per_unit
    return np.clip(np.ceil(lengths / _MAX_BLOCK_METRES), 1, _MAX_BLOCKS_PER_SIDE).astype(int)

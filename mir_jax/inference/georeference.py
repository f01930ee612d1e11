"""The coordinates and the true ground area of a map's pixels."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import Affine, GCPTransformer

from mir_jax.data.grid import Grid

_CELL_METRES = 1000
_MAX_CELLS_PER_SIDE = 200


@dataclass(frozen=True)
class Georeference:
    """An image's grid, with the control points and RPCs that locate it if the grid has no transform."""

    grid: Grid
    control_points: Sequence[GroundControlPoint] = ()
    control_point_crs: CRS | None = None
    rpcs: RPC | None = None

    @property
    def uses_control_points(self) -> bool:
        return not self.grid.is_georeferenced and bool(self.control_points)

    @property
    def crs(self) -> CRS | None:
        """The CRS of `transform_pixels`' result."""
        if self.uses_control_points:
            return self.control_point_crs or None
        return (self.grid.crs or None) if self.grid.is_georeferenced else None

    def get_raster_options(self) -> dict[str, Any]:
        """Return the keywords of `rasterio.open` that copy this georeference."""
        if self.uses_control_points:
            return {"gcps": self.control_points, "crs": self.control_point_crs or CRS(), "rpcs": self.rpcs}
        transform = self.grid.transform if self.grid.is_georeferenced else None
        return {"transform": transform, "crs": self.grid.crs, "rpcs": self.rpcs}

    def transform_pixels(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return x and y, of shape (2, count), of `columns` and `rows`. They are NaN if the control points fit nothing.

        Without any georeference y is the negated row, which is where QGIS draws such an image.
        """
        if not self.uses_control_points:
            transform = self.grid.transform if self.grid.is_georeferenced else Affine.scale(1, -1)
            return np.array(transform @ (columns, rows))
        try:
            with rasterio.Env(), GCPTransformer(self._unwrapped_control_points) as transformer:
                return np.array(transformer.xy(rows, columns, offset="ul"))
        except CPLE_BaseError, ValueError:
            return np.full((2, len(columns)), np.nan)

    @functools.cached_property
    def _unwrapped_control_points(self) -> list[GroundControlPoint]:
        """The control points, with longitudes made continuous if a gap of over 180 degrees divides them."""
        longitudes = np.sort([point.x for point in self.control_points])
        gaps = np.diff(longitudes, append=longitudes[-1])
        if not (self.crs and self.crs.is_geographic and gaps.max() > 180):
            return list(self.control_points)
        last_western = longitudes[gaps.argmax()]
        return [
            GroundControlPoint(point.row, point.col, point.x + 360 * (point.x <= last_western), point.y)
            for point in self.control_points
        ]

    def measure_pixel_areas(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the square metres of the pixels centred at `columns` and `rows`, or NaN where that is unknown."""
        if not self.crs:
            return np.full(len(columns), np.nan)
        is_local = not (self.crs.is_projected or self.crs.is_geographic)
        if not self.uses_control_points and not is_local:
            areas = self.grid.measure_pixel_areas(columns, rows)
            return np.where(np.isnan(areas), (self.grid.resolution or np.nan) ** 2, areas)
        across = self.transform_pixels(columns + 0.5, rows) - self.transform_pixels(columns - 0.5, rows)
        down = self.transform_pixels(columns, rows + 0.5) - self.transform_pixels(columns, rows - 0.5)
        square_units = np.abs(across[0] * down[1] - across[1] * down[0])
        if is_local:
            unit_name, unit_metres = self.crs.units_factor
            return square_units * (np.nan if unit_name == "unknown" else unit_metres**2)
        side = math.sqrt(square_units[0])
        if not side > 0:
            return np.full(len(columns), np.nan)
        aligned_grid = Grid(1, 1, self.crs, Affine.scale(side, -side))
        centres = ~aligned_grid.transform @ tuple(self.transform_pixels(columns, rows))
        return aligned_grid.measure_pixel_areas(*centres) * square_units / side**2


class PixelAreas:
    """The ground area of every pixel of a map, taken as constant within cells of about a kilometre.

    Attributes:
        is_metric: Whether areas are in square metres. Otherwise each pixel has area 1.
    """

    def __init__(self, georeference: Georeference) -> None:
        grid = georeference.grid
        [central_area] = georeference.measure_pixel_areas(np.array([grid.width / 2]), np.array([grid.height / 2]))
        self.is_metric = bool(central_area > 0)
        cell_side = _CELL_METRES / math.sqrt(central_area) if self.is_metric else math.inf
        self._row_edges = _split_axis(grid.height, cell_side)
        self._column_edges = _split_axis(grid.width, cell_side)
        self._cell_areas = np.ones((1, 1))
        if self.is_metric:
            centres = [(edges[:-1] + edges[1:]) / 2 for edges in (self._column_edges, self._row_edges)]
            columns, rows = np.meshgrid(*centres)
            areas = georeference.measure_pixel_areas(columns.ravel(), rows.ravel())
            self._cell_areas = np.nan_to_num(areas, nan=central_area).reshape(rows.shape)
        totals = self._cell_areas * np.outer(np.diff(self._row_edges), np.diff(self._column_edges))
        self._summed_areas = np.pad(totals.cumsum(0).cumsum(1), ((1, 0), (1, 0)))

    def sum_by_value(self, values: np.ndarray, top: int) -> np.ndarray:
        """Return the area that each of the 256 byte values covers in `values`, whole rows from row `top`."""
        totals = np.zeros(256)
        edges = np.clip(self._row_edges - top, 0, len(values))
        for cell_row, (start, stop) in enumerate(itertools.pairwise(edges)):
            if start < stop:
                row_areas = np.repeat(self._cell_areas[cell_row], np.diff(self._column_edges))
                totals += sum(np.bincount(row, row_areas, 256) for row in values[start:stop])
        return totals

    def measure_rings(self, vertices: np.ndarray, ring_indices: np.ndarray) -> np.ndarray:
        """Return the area inside each closed ring that follows pixel edges.

        Args:
            vertices: The columns and rows of all the rings' vertices, of shape (count, 2).
            ring_indices: The ring of each vertex, ascending.
        """
        summed = self._interpolate_summed_areas(*vertices.T) if self.is_metric else vertices[:, 0] * vertices[:, 1]
        # Along a horizontal edge the summed area changes by the area between that edge and row 0.
        is_horizontal_edge = (np.diff(vertices[:, 1]) == 0) & (np.diff(ring_indices) == 0)
        return np.abs(np.bincount(ring_indices[1:], np.diff(summed) * is_horizontal_edge))

    def _interpolate_summed_areas(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the area of the rectangle between the origin and each point."""
        left, column_fraction = _locate_in_cells(self._column_edges, columns)
        top, row_fraction = _locate_in_cells(self._row_edges, rows)
        upper, lower = (
            self._summed_areas[row, left] * (1 - column_fraction) + self._summed_areas[row, left + 1] * column_fraction
            for row in (top, top + 1)
        )
        return upper * (1 - row_fraction) + lower * row_fraction


def _split_axis(size: int, cell_side: float) -> np.ndarray:
    cell_count = np.clip(math.ceil(size / cell_side), 1, min(size, _MAX_CELLS_PER_SIDE))
    return np.arange(cell_count + 1) * size // cell_count


def _locate_in_cells(edges: np.ndarray, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    indices = np.searchsorted(edges[1:-1], coordinates)
    return indices, (coordinates - edges[indices]) / np.diff(edges)[indices]

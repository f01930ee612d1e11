"""A raster's pixel grid: its georeference, its pixel size on the ground, and windows that cover it."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import rasterio
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.transform import Affine
from rasterio.windows import Window

_STRIP_PIXEL_COUNT = 2**23


@dataclass(frozen=True)
class Grid:
    """A raster's size and georeference."""

    height: int
    width: int
    crs: CRS | None = None
    transform: Affine = field(default_factory=Affine.identity)

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def is_georeferenced(self) -> bool:
        return not self.transform.is_identity

    def get_bounds(self, window: Window | None = None) -> tuple[float, float, float, float]:
        """Return the west, south, east and north bounds of `window`, or of the whole grid."""
        rows, columns = window.toranges() if window else ((0, self.height), (0, self.width))
        xs, ys = zip(*(self.transform @ (column, row) for column in columns for row in rows), strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    def matches(self, other: Grid) -> bool:
        """Return whether `other` has the same pixels, within 0.01 px. A missing CRS matches any CRS."""
        if self.shape != other.shape or (self.crs and other.crs and self.crs != other.crs):
            return False
        corners = [(0, 0), (self.width, 0), (0, self.height)]
        return all(math.dist(~other.transform @ (self.transform @ corner), corner) < 0.01 for corner in corners)

    @property
    def resolution(self) -> float | None:
        """The side in metres of a square with the ground area of the central pixel, or None if unknown."""
        edges = self._central_pixel_edges
        return None if edges is None else math.sqrt(np.linalg.norm(np.cross(*edges)))

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        """The ground height and width of the central pixel in metres, or None if unknown."""
        edges = self._central_pixel_edges
        return None if edges is None else (math.hypot(*edges[0]), math.hypot(*edges[1]))

    def measure_pixel_areas(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the ground area of pixels in square metres, or NaN where the CRS does not define it.

        Args:
            columns: The x pixel coordinates of the pixels' centres, of shape (count,).
            rows: Their y pixel coordinates.
        """
        return np.linalg.norm(np.cross(*self._measure_pixel_edges(columns, rows)), axis=-1)

    @functools.cached_property
    def _central_pixel_edges(self) -> np.ndarray | None:
        edges = self._measure_pixel_edges(np.array([self.width / 2 + 0.5]), np.array([self.height / 2 + 0.5]))[:, 0]
        if not np.isfinite(edges).all() and self.is_georeferenced and self.crs and self.crs.is_projected:
            # The centre is outside the projection's domain, so only the nominal pixel size is defined.
            transform = self.transform
            edges = np.array([[transform.b, transform.e, 0], [transform.a, transform.d, 0]])
            edges = edges * self.crs.linear_units_factor[1]
        return edges if np.linalg.norm(np.cross(*edges)) > 0 else None

    def _measure_pixel_edges(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the vertical and horizontal edge vectors of each pixel in metres, of shape (2, count, 3)."""
        if not (self.is_georeferenced and self.crs and (self.crs.is_projected or self.crs.is_geographic)):
            return np.full((2, len(columns), 3), np.nan)
        xs, ys = self.transform @ (
            np.concatenate([columns, columns, columns + 0.5, columns - 0.5]),
            np.concatenate([rows + 0.5, rows - 0.5, rows, rows]),
        )
        points = _to_geocentric(self.crs, xs, ys).reshape(2, 2, -1, 3)
        return points[:, 0] - points[:, 1]

    def scale_by(self, row_factor: float, column_factor: float | None = None) -> Grid:
        """Return a grid with the same extent and another pixel count.

        Args:
            row_factor: The ratio of the new height to this one.
            column_factor: The ratio of the new width to this one. The default is `row_factor`.
        """
        height = max(1, round(self.height * row_factor))
        width = max(1, round(self.width * (column_factor or row_factor)))
        transform = self.transform @ Affine.scale(self.width / width, self.height / height)
        return Grid(height, width, self.crs, transform)

    def get_row_window(self, top: int, row_count: int) -> Window:
        """Return the window of `row_count` whole rows from row `top`, clipped at the bottom edge."""
        return Window(0, top, self.width, min(row_count, self.height - top))

    def iterate_strips(self, max_pixel_count: int = _STRIP_PIXEL_COUNT) -> Iterator[Window]:
        """Cover the grid, top to bottom, with windows of whole rows and at most about `max_pixel_count` pixels."""
        row_count = max(1, max_pixel_count // self.width)
        return (self.get_row_window(top, row_count) for top in range(0, self.height, row_count))

    def get_tile_windows(self, side: int, stride: int | None = None) -> list[Window]:
        """Cover the grid with square windows. The last window on each axis ends at the edge.

        Args:
            side: The windows' height and width in pixels, clipped to the grid's.
            stride: The distance between windows. The default is `side`.
        """
        tops, lefts = ([*range(0, size - side, stride or side), max(0, size - side)] for size in self.shape)
        return [Window(left, top, min(side, self.width), min(side, self.height)) for top in tops for left in lefts]


def transform_points(source_crs: CRS, target_crs: CRS | str, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Reproject points, with NaN for each point that cannot be transformed.

    Args:
        source_crs: The CRS of `xs` and `ys`.
        target_crs: The CRS of the result.
        xs: The x coordinates, of shape (count,).
        ys: The y coordinates.

    Returns:
        The x and y coordinates, of shape (2, count).
    """
    try:
        with rasterio.Env():
            points = np.array(warp.transform(source_crs, target_crs, xs, ys))
    except CPLE_BaseError:  # One failed point fails the whole call, so bisect.
        if len(xs) == 1:
            return np.full((2, 1), np.nan)
        halves = zip(np.array_split(xs, 2), np.array_split(ys, 2), strict=True)
        return np.concatenate([transform_points(source_crs, target_crs, *half) for half in halves], axis=1)
    return np.where(np.isfinite(points).all(0), points, np.nan)


def _to_geocentric(crs: CRS, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Return (count, 3) Cartesian coordinates in metres on the ellipsoid of `crs`, which need not be the Earth's."""
    ellipsoid = re.search(r'(?:SPHEROID|ELLIPSOID)\["[^"]*",([^,]+),([^,\]]+)', crs.to_wkt())
    if ellipsoid is None:
        return np.full((len(xs), 3), np.nan)
    radius = float(ellipsoid[1])
    flattening = 1 / (float(ellipsoid[2]) or math.inf)  # WKT gives a sphere an inverse flattening of 0.
    geographic_crs = CRS.from_dict(proj="longlat", a=radius, b=radius * (1 - flattening))
    longitudes, latitudes = np.radians(transform_points(crs, geographic_crs, xs, ys))
    latitudes[np.abs(latitudes) > np.pi / 2 + 1e-9] = np.nan
    squared_eccentricity = flattening * (2 - flattening)
    normal_radii = radius / np.sqrt(1 - squared_eccentricity * np.sin(latitudes) ** 2)
    directions = [
        np.cos(latitudes) * np.cos(longitudes),
        np.cos(latitudes) * np.sin(longitudes),
        np.sin(latitudes) * (1 - squared_eccentricity),
    ]
    return (normal_radii * directions).T


def format_bounds(bounds: tuple[float, ...], crs: CRS | None) -> str:
    """Format west, south, east and north `bounds` in `crs` for an error message."""
    west, south, east, north = (f"{value:.8g}" for value in bounds)
    return f"x {west} to {east}, y {south} to {north}" + (f" in {crs.to_string()[:40]}" if crs else "")

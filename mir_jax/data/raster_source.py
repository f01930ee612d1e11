"""One file of a scene, read on the scene's grid."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader
from rasterio.transform import Affine
from rasterio.windows import Window

from mir_jax.data.grid import Grid, format_bounds
from mir_jax.data.rasters import ORIENTATIONS, get_grid, get_orientation_transform, get_palette, read_orientation
from mir_jax.errors import InputError

_COLOR_NAMES = ("red", "green", "blue", "nir")


class RasterSource:
    """The bands of one open raster, upright and with any colour table expanded to RGB.

    Args:
        path: The file or subdataset.
        raster: The open raster.
        nodata: The nodata value of bands that declare none.
        expand_palette: Whether a colour table is expanded. Otherwise its indices are the band's values.
    """

    def __init__(self, path: Path, raster: DatasetReader, nodata: float | None, *, expand_palette: bool) -> None:
        self.path = path
        self.raster = raster
        self.orientation = read_orientation(raster)
        self.grid = get_grid(raster)
        if ORIENTATIONS[self.orientation].transpose:
            self.grid = Grid(raster.width, raster.height, raster.crs)
        self.target_grid: Grid | None = None  # Set if the scene's grid is not `grid`.
        self.palette = get_palette(raster) if expand_palette else None
        self.mask_flags = raster.mask_flag_enums
        self.has_mask = self.mask_flags[0] == [MaskFlags.per_dataset]
        if self.palette is None:
            colors = [color.name if color.name in _COLOR_NAMES else "" for color in raster.colorinterp]
            self.band_names = [text or color for text, color in zip(raster.descriptions, colors, strict=True)]
            self.is_alpha = [color == ColorInterp.alpha for color in raster.colorinterp]
            self.dtypes = list(raster.dtypes)
            self.nodata_values = [nodata if value is None else value for value in raster.nodatavals]
            self.scales = list(raster.scales)
            self.offsets = list(raster.offsets)
        else:
            self.band_names = list(_COLOR_NAMES[:3])
            self.is_alpha = [False] * 3
            self.dtypes = ["uint8"] * 3
            self.nodata_values = [nodata if raster.nodata is None else None] * 3
            self.scales = [1.0] * 3
            self.offsets = [0.0] * 3

    def align_to(self, reference: RasterSource) -> None:
        """Read on the grid of `reference` from now on, by nearest neighbour."""
        grid = reference.grid
        if self.grid.matches(grid):
            return
        if not (self.grid.is_georeferenced and grid.is_georeferenced):
            raise InputError(
                f"{self.path} and {reference.path} are bands of one scene, but differ in size or georeference, and "
                "are not both georeferenced. Georeference both, or give them one size."
            )
        self.target_grid = grid
        if self._find_source_window(grid, Window(0, 0, grid.width, grid.height), margin=0) is None:
            raise InputError(
                f"{self.path} and {reference.path} are bands of one scene, but do not overlap. The first covers "
                f"{format_bounds(self.grid.get_bounds(), self.grid.crs)}, and the second covers "
                f"{format_bounds(grid.get_bounds(), grid.crs)}. Check the files and their CRSs."
            )

    def read(self, indexes: Sequence[int], window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Read a window of the scene's grid.

        Args:
            indexes: The bands, counted from 1. An alpha band that is not among them is a mask.
            window: The window.

        Returns:
            The pixels (band, row, column), and the validity (row, column) by the alpha band, the mask band and the
            file's extent. Pixels that GDAL matches to the nodata value have exactly that value.
        """
        if self.target_grid is not None:
            return self._read_aligned(indexes, self.target_grid, window)
        if self.orientation == 1:
            return self._read_stored(indexes, window)
        to_stored = ~get_orientation_transform(self.orientation, *self.raster.shape)
        left, top, right, bottom = map(round, Grid(*self.grid.shape, None, to_stored).get_bounds(window))
        pixels, valid = self._read_stored(indexes, Window(left, top, right - left, bottom - top))
        return ORIENTATIONS[self.orientation](pixels), ORIENTATIONS[self.orientation](valid)

    def _read_stored(self, indexes: Sequence[int], window: Window) -> tuple[np.ndarray, np.ndarray]:
        raster = self.raster
        if self.palette is not None:
            colors = np.take(self.palette.T, raster.read(1, window=window), axis=1, mode="clip")
            return colors[np.subtract(indexes, 1)], (colors[3] > 0) & (raster.read_masks(1, window=window) > 0)
        if len(set(self.dtypes)) == 1:
            pixels = raster.read(indexes, window=window)
        else:
            pixels = np.stack([raster.read(index, window=window) for index in indexes])
        valid = np.ones(pixels.shape[1:], bool)
        if self.has_mask:
            valid &= raster.read_masks(indexes[0], window=window) > 0
        for index, is_alpha in enumerate(self.is_alpha, 1):
            if is_alpha and index not in indexes:
                valid &= raster.read(index, window=window) > 0
        for band, index in zip(pixels, indexes, strict=True):
            flags = self.mask_flags[index - 1]
            nodata = self.nodata_values[index - 1]
            if not flags:  # The band has a mask of its own.
                valid &= raster.read_masks(index, window=window) > 0
            elif flags == [MaskFlags.nodata] and band.dtype.kind == "f" and nodata and abs(nodata) < 1e30:
                band[raster.read_masks(index, window=window) == 0] = nodata  # GDAL compares floats with a tolerance.
        return pixels, valid

    def _find_source_window(self, grid: Grid, window: Window, margin: int) -> Window | None:
        """Return the stored pixels under `window` of `grid`, with `margin` more on each side, or None if none are."""
        west, south, east, north = grid.get_bounds(window)
        if self.grid.crs and grid.crs and self.grid.crs != grid.crs:
            try:
                west, south, east, north = warp.transform_bounds(grid.crs, self.grid.crs, west, south, east, north)
            except CPLE_BaseError:
                return None
            if west > east:  # The window crosses the antimeridian.
                west, _, east, _ = self.grid.get_bounds()
        columns, rows = ~self.grid.transform @ (np.array([west, west, east, east]), np.array([south, north] * 2))
        if not np.isfinite([columns, rows]).all():
            return None
        left = max(0, math.floor(columns.min()) - margin)
        top = max(0, math.floor(rows.min()) - margin)
        right = min(self.grid.width, math.ceil(columns.max()) + margin)
        bottom = min(self.grid.height, math.ceil(rows.max()) + margin)
        return Window(left, top, right - left, bottom - top) if left < right and top < bottom else None

    def _read_aligned(self, indexes: Sequence[int], grid: Grid, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Warp pixel indices instead of values, so that GDAL applies no alpha band, overview or nodata value."""
        source_window = self._find_source_window(grid, window, margin=2) or Window(0, 0, 1, 1)
        pixels, valid = self._read_stored(indexes, source_window)
        source_indices = np.full((window.height, window.width), -1, np.int32)
        crs = grid.crs or self.grid.crs or CRS.from_epsg(3857)  # If neither has a CRS, any one serves for both.
        warp.reproject(
            np.arange(valid.size, dtype=np.int32).reshape(valid.shape),
            source_indices,
            src_transform=self.grid.transform @ Affine.translation(source_window.col_off, source_window.row_off),
            src_crs=self.grid.crs or crs,
            dst_transform=grid.transform @ Affine.translation(window.col_off, window.row_off),
            dst_crs=crs,
            dst_nodata=-1,
            tolerance=0.01,
        )
        aligned_pixels = pixels.reshape(len(pixels), -1).take(source_indices, axis=1)
        return aligned_pixels, valid.take(source_indices) & (source_indices >= 0)


def find_finest_source(sources: Sequence[RasterSource]) -> RasterSource:
    """Return the first of `sources` whose pixels are the smallest, within 1%."""
    if all(source.grid.matches(sources[0].grid) for source in sources[1:]):
        return sources[0]
    sizes = [source.grid.resolution or 0 for source in sources]
    if not all(sizes):
        sizes = [math.sqrt(abs(source.grid.transform.determinant)) for source in sources]
    return next(source for source, size in zip(sources, sizes, strict=True) if size <= 1.01 * min(sizes))

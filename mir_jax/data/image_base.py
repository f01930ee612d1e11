"""The interface of every image: selected bands, read one window at a time."""

import copy
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.windows import Window

from mir_jax.data import fill
from mir_jax.data.grid import Grid
from mir_jax.data.resampling import read_resampled
from mir_jax.data.units import UnitConversion, Units
from mir_jax.errors import InputError

MAX_BANDS = 512


class Image:
    """Selected bands of a scene. A subclass calls `_select`, sets the grids and `dtype`, and defines `read_native`."""

    name: str
    native_grid: Grid  # The source's grid.
    grid: Grid  # The grid that `read` takes windows of: `native_grid` itself, unless resampled.
    bands: tuple[int, ...]  # Counted from 1.
    source_band_count: int  # The source's bands, except any alpha band that is not selected.
    dtype: np.dtype  # Of the pixels that `read` returns.
    source_band_names: tuple[str, ...] = ()  # These three cover every band of the source, or are empty.
    source_scales: tuple[float, ...] = ()
    source_offsets: tuple[float, ...] = ()
    orientation = 1  # The EXIF orientation that has been applied.
    gcps: tuple[Sequence[GroundControlPoint], CRS | None] = ((), None)
    rpcs: RPC | None = None
    conversion: UnitConversion | None = None

    def _select_bands(self, bands: Sequence[int] | None, is_alpha: Sequence[bool]) -> None:
        """Select `bands`, or by default every band for which `is_alpha` is false."""
        data_bands = [band for band, alpha in enumerate(is_alpha, 1) if not alpha]
        self.bands = tuple(bands or data_bands)
        self.source_band_count = len({*data_bands, *self.bands})
        if not self.bands or not all(1 <= band <= len(is_alpha) for band in self.bands):
            raise InputError(f"{self.name} has bands 1 to {len(is_alpha)}, so bands {list(self.bands)} cannot be read.")
        if len(self.bands) > MAX_BANDS:
            raise InputError(
                f"{self.name} has {len(self.bands)} bands; the limit is {MAX_BANDS}. Select some with `bands`."
            )

    @property
    def resolution(self) -> float | None:
        """The ground resolution of the source in metres, or None if unknown."""
        return self.native_grid.resolution

    @property
    def band_names(self) -> tuple[str, ...]:
        """The name of each selected band, or "" for a band without one."""
        return tuple(self.source_band_names[band - 1] if self.source_band_names else "" for band in self.bands)

    @property
    def units(self) -> Units:
        """The scale and offset tags of the selected bands."""
        return Units(
            scales=tuple(self.source_scales[band - 1] if self.source_scales else 1.0 for band in self.bands),
            offsets=tuple(self.source_offsets[band - 1] if self.source_offsets else 0.0 for band in self.bands),
        )

    @property
    def fill_value(self) -> float | None:
        """The undeclared value that fills a border and is read as nodata, or None."""
        return None

    def read_native(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the stored values (band, row, column) in `window` of `native_grid`, and their validity."""
        raise NotImplementedError

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels (band, row, column) in `window` of `grid`, after any conversion, and their validity."""
        if self.grid is self.native_grid:
            return self._read_converted(window)
        return read_resampled(self._read_converted, self.native_grid.shape, self.grid.shape, len(self.bands), window)

    def _read_converted(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        pixels, valid = self.read_native(window)
        return (self.conversion.convert_pixels(pixels, valid, self.dtype) if self.conversion else pixels), valid

    def get_native_view(self) -> Self:
        """Return an image that shares this open source, and reads on `native_grid`."""
        if self.grid is self.native_grid:
            return self
        view = copy.copy(self)
        view.grid = self.native_grid
        return view

    def resample(self, row_factor: float, column_factor: float | None = None) -> None:
        """Read on `native_grid.scale_by(row_factor, column_factor)` from now on."""
        raise InputError(f"{self.name} is not at the model's ground resolution, and cannot be resampled.")

    def close(self) -> None:
        """Close any files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class FillDetectingImage(Image):
    """An image whose undeclared fill is nodata. A subclass defines `_read_declared`."""

    _detect_sentinels = False
    _border_groups: Sequence[tuple[list[int], bool]] = ()  # Indices into `bands`, and whether those bands are 8-bit.
    _has_georeference = False

    def _read_declared(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Like `read_native`, but with only the declared nodata invalid."""
        raise NotImplementedError

    def _read_group(self, indices: list[int], window: Window) -> tuple[np.ndarray, np.ndarray]:
        pixels, valid = self._read_declared(window)
        return (pixels if len(indices) == len(pixels) else pixels[indices]), valid

    def _detect_borders(self) -> list[tuple[list[int], float]]:
        borders = []
        for indices, is_8_bit in self._border_groups:
            value = fill.detect_border_value(
                functools.partial(self._read_group, indices),
                self.native_grid,
                len(indices),
                is_8_bit=is_8_bit,
                is_georeferenced=self._has_georeference,
            )
            if value is not None:
                borders.append((indices, value))
        return borders

    @functools.cached_property
    def _borders(self) -> list[tuple[list[int], float]]:
        return self._detect_borders()

    @property
    def fill_value(self) -> float | None:
        return self._borders[0][1] if self._borders else None

    def read_native(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        borders = self._borders  # Detect first: a PNG decodes only forwards.
        pixels, valid = self._read_declared(window)
        if self._detect_sentinels and pixels.dtype.kind in "if":
            valid = valid & ~fill.find_sentinel_pixels(pixels)
        for indices, value in borders:
            valid = valid & ~fill.find_equal_pixels(pixels, indices, value)
        return pixels, valid

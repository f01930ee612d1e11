"""Imagery, read one window at a time from rasters or from an array."""

import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
from rasterio.windows import Window

from mir_jax.data import fill
from mir_jax.data.band_names import create_band_names
from mir_jax.data.grid import Grid
from mir_jax.data.image_base import FillDetectingImage
from mir_jax.data.raster_source import RasterSource, find_finest_source
from mir_jax.data.rasters import (
    has_georeference,
    open_variables,
    translate_read_errors,
)

# Training opens a large scene once for each shard, and detecting its border reads a part of every row of blocks.
_large_image_borders: dict[Hashable, list[tuple[list[int], float]]] = {}


class ArrayImage(FillDetectingImage):
    """An array as an image. NaN pixels, and pixels that are masked in all bands, are nodata.

    Args:
        array: The pixels, of shape (band, row, column).
        bands: The bands to read, counted from 1. The default is all.
        detect_fill: Whether undeclared fill values are nodata too, as they are in a file.
    """

    def __init__(self, array: np.ndarray, bands: Sequence[int] | None = None, *, detect_fill: bool = False) -> None:
        self.name = "The array"
        self.dtype = array.dtype
        self.native_grid = self.grid = Grid(*array.shape[1:])
        self._select_bands(bands, [False] * len(array))
        self.array = array if self.bands == tuple(range(1, len(array) + 1)) else array[np.subtract(self.bands, 1)]
        self._detect_sentinels = detect_fill
        if detect_fill and not np.ma.isMaskedArray(array):
            self._border_groups = [(list(range(len(self.bands))), array.dtype == np.uint8)]

    def _read_declared(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        part = self.array[:, *window.toslices()]
        pixels = np.ma.getdata(part)
        return pixels, fill.find_finite_pixels(pixels) & ~np.ma.getmaskarray(part).all(0)


class RasterImage(FillDetectingImage):
    """One raster, or a stack of rasters whose bands follow one another and are aligned to the finest grid.

    Args:
        paths: The files or subdatasets. A container of variables stands for all of them.
        bands: The bands to read, counted from 1 across the files. The default is all except alpha bands.
        nodata: The nodata value of bands that declare none. It turns the detection of undeclared fill off.
    """

    def __init__(
        self, paths: Sequence[Path], bands: Sequence[int] | None = None, *, nodata: float | None = None
    ) -> None:
        self.name = " + ".join(map(str, paths))
        self._lock = threading.Lock()  # Closing a file while another thread reads it would crash GDAL.
        variables = [variable for path in paths for variable in open_variables(path)]
        sources = [RasterSource(path, raster, nodata, expand_palette=len(variables) == 1) for path, raster in variables]
        self.rasters = [source.raster for source in sources]
        finest = find_finest_source(sources)
        for source in sources:
            source.align_to(finest)
        self.native_grid = self.grid = finest.grid
        self.orientation = finest.orientation
        self.gcps = finest.raster.gcps
        self.rpcs = finest.raster.rpcs
        self.source_band_names = create_band_names([s.path for s in sources], [s.band_names for s in sources])
        self.source_scales = tuple(scale for source in sources for scale in source.scales)
        self.source_offsets = tuple(offset for source in sources for offset in source.offsets)
        self._select_bands(bands, [is_alpha for source in sources for is_alpha in source.is_alpha])

        all_bands = [(source, index) for source in sources for index in range(1, len(source.dtypes) + 1)]
        self._selected = [all_bands[band - 1] for band in self.bands]
        self.dtype = self._stored_dtype = np.result_type(*(s.dtypes[index - 1] for s, index in self._selected))
        self._indices_by_source = defaultdict[RasterSource, list[int]](list)
        for position, (source, _) in enumerate(self._selected):
            self._indices_by_source[source].append(position)
        self._nodata_groups = self._group_nodata_bands()
        self._has_georeference = has_georeference(finest.raster)
        is_photograph = finest.raster.driver in ("JPEG", "WEBP") and not self._has_georeference
        self._detect_sentinels = nodata is None
        if self._detect_sentinels and not is_photograph and not any(source.has_mask for source in sources):
            self._border_groups = self._group_border_bands()

    @property
    def files(self) -> list[Path]:
        """Every file that GDAL reads, including world files, masks and a VRT's sources."""
        return list(dict.fromkeys(Path(file) for raster in self.rasters for file in raster.files))

    def _group_bands(self) -> dict[Hashable, list[int]]:
        """Group indices into `bands` by product: each multi-band file, and the one-band files of each dtype."""
        groups = defaultdict[Hashable, list[int]](list)
        for position, (source, _) in enumerate(self._selected):
            groups[source if len(source.dtypes) > 1 else source.dtypes[0]].append(position)
        return groups

    def _group_nodata_bands(self) -> list[tuple[list[int], float]]:
        """Return (indices into `bands`, value) pairs. A pixel is nodata if all bands of any pair have its value."""
        groups = defaultdict[tuple[Hashable, float], list[int]](list)
        for product, positions in self._group_bands().items():
            for position in positions:
                source, index = self._selected[position]
                value = source.nodata_values[index - 1]
                if value is not None and abs(value) < fill.MAX_MAGNITUDE:
                    dtype = np.dtype(source.dtypes[index - 1])
                    # A valid pixel can have 0, or any 8-bit value, in one of its bands.
                    is_ambiguous = value == 0 or dtype == np.uint8
                    value = float(dtype.type(value)) if dtype.kind == "f" else value
                    groups[(product,) if is_ambiguous else position, value].append(position)
        return [(positions, value) for (_, value), positions in groups.items()]

    def _group_border_bands(self) -> list[tuple[list[int], bool]]:
        groups = [positions for positions in self._group_bands().values() if len(positions) >= 3]
        dtypes = [source.dtypes[index - 1] for source, index in self._selected]
        return [
            (positions, all(dtypes[position] == "uint8" for position in positions))
            for positions in groups or [list(range(len(self.bands)))]
        ]

    def _detect_borders(self) -> list[tuple[list[int], float]]:
        value_count = self.native_grid.height * self.native_grid.width * len(self.bands)
        if not self._border_groups or value_count <= fill.SMALL_IMAGE_VALUE_COUNT:
            return super()._detect_borders()
        versions = [(file, file.stat().st_size, file.stat().st_ctime_ns) for file in self.files if file.exists()]
        key = (self.name, self.bands, *versions)
        if key not in _large_image_borders:
            _large_image_borders[key] = super()._detect_borders()
        return _large_image_borders[key]

    def _read_declared(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        with self._lock, translate_read_errors(self.name):
            parts = [
                source.read([self._selected[position][1] for position in positions], window)
                for source, positions in self._indices_by_source.items()
            ]
        pixels, valid = parts[0]
        if len(parts) > 1:
            pixels = np.empty((len(self.bands), *valid.shape), self._stored_dtype)
            for positions, (source_pixels, source_valid) in zip(self._indices_by_source.values(), parts, strict=True):
                pixels[positions] = source_pixels
                valid &= source_valid
        valid &= fill.find_finite_pixels(pixels)
        for positions, value in self._nodata_groups:
            valid &= ~fill.find_equal_pixels(pixels, positions, value)
        return pixels, valid

    def resample(self, row_factor: float, column_factor: float | None = None) -> None:
        self.grid = self.native_grid.scale_by(row_factor, column_factor)

    def close(self) -> None:
        with self._lock:
            for raster in self.rasters:
                raster.close()

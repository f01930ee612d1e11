"""Write a Cloud Optimized GeoTIFF or a PNG from top to bottom, and verify it.

Both formats can only be copied from another raster, so the rows first go to plain GeoTIFFs: one for the full
resolution and one for each overview. GDAL does not report every failed write, so every resolution of the result is
read back and compared with a checksum of its pixels. The overviews are computed here because GDAL's own builder
dereferences a null pointer when the disk is full.
"""

import contextlib
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.windows import Window

from mir_jax.inference.outputs import translate_library_errors

_BLOCK_WIDTH = 512
_BLOCK_HEIGHT = 128
_MAX_OVERVIEW_SIDE = 512  # Of the smallest overview. This is the COG driver's block size.
_READ_BYTES = 2**24
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 2**28,
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # Overrides a user's EMPTY_DIR, which would hide the overview files.
    "GDAL_PAM_ENABLED": True,
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,  # The optimized reader ignores truncation.
}


@dataclass(frozen=True, kw_only=True)
class RasterProfile:
    """Everything about a raster except its pixels."""

    shape: tuple[int, int, int]  # (bands, height, width)
    dtype: np.dtype
    nodata: float
    georeference: Mapping[str, Any]  # Keywords of `rasterio.open`: crs, transform, gcps and rpcs.
    tags: Mapping[str, str]
    downsample: Callable[[np.ndarray], np.ndarray]  # Halves the even height and width of (bands, height, width).
    colors: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    band_descriptions: tuple[str, ...] = ()


def downsample_nearest(pixels: np.ndarray) -> np.ndarray:
    """Return the first pixel of each 2 x 2 block of `pixels`."""
    return pixels[:, ::2, ::2]


def downsample_average(pixels: np.ndarray) -> np.ndarray:
    """Return the mean of the values that are not NaN in each 2 x 2 block of `pixels`, or NaN if all are."""
    corners = [pixels[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]
    total = (corners[0] + corners[1]) + (corners[2] + corners[3])
    incomplete = np.isnan(total)
    mean = total / 4
    if incomplete.any():
        values = np.ma.masked_invalid([corner[incomplete] for corner in corners])
        mean[incomplete] = values.mean(axis=0).filled(np.nan)
    return mean


def _update_checksums(checksums: list[int], pixels: np.ndarray) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(band), value) for band, value in zip(pixels, checksums, strict=True)]


def _ignore_missing_georeference() -> warnings.catch_warnings:
    return warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning)


class _Level:
    """One resolution of the raster, as a plain GeoTIFF."""

    def __init__(self, path: Path, shape: tuple[int, ...], profile: RasterProfile, **georeference: Any) -> None:
        band_count, height, width = shape
        self.path = path
        self.shape = shape
        self.checksums = [0] * band_count
        self.row_count = 0
        self.unpaired_rows = np.empty((band_count, 0, width), profile.dtype)
        self.raster = rasterio.open(
            path,
            "w",
            "GTiff",
            width,
            height,
            band_count,
            dtype=profile.dtype,
            nodata=profile.nodata,
            tiled=True,
            blockxsize=_BLOCK_WIDTH,
            blockysize=_BLOCK_HEIGHT,
            compress="zstd",
            zstd_level=1,
            bigtiff="if_safer",
            sparse_ok=True,  # Otherwise closing an interrupted file would first fill in all of its blocks.
            **georeference,
        )

    def append_rows(self, pixels: np.ndarray) -> None:
        self.raster.write(pixels, window=Window(0, self.row_count, pixels.shape[2], pixels.shape[1]))
        self.checksums = _update_checksums(self.checksums, pixels)
        self.row_count += pixels.shape[1]

    def pair_rows(self, pixels: np.ndarray) -> np.ndarray:
        """Return the appended rows that complete 2 x 2 blocks. An odd last row or column is repeated."""
        if self.unpaired_rows.size:
            pixels = np.concatenate([self.unpaired_rows, pixels], axis=1)
        row_padding = pixels.shape[1] % 2 if self.row_count == self.shape[1] else 0
        column_padding = pixels.shape[2] % 2
        paired_count = (pixels.shape[1] + row_padding) // 2 * 2
        self.unpaired_rows = pixels[:, paired_count:].copy()
        if row_padding or column_padding:
            pixels = np.pad(pixels, ((0, 0), (0, row_padding), (0, column_padding)), "edge")
        return pixels[:, :paired_count]

    def verify_pixels(self, raster: Any) -> None:
        """Raise `OSError` unless the open `raster` holds exactly the rows that were appended."""
        band_count, height, width = self.shape
        if (raster.count, *raster.shape) != self.shape:
            raise OSError("its size does not read back as written")
        row_bytes = band_count * width * self.unpaired_rows.itemsize
        row_step = max(1, _READ_BYTES // row_bytes // _BLOCK_HEIGHT) * _BLOCK_HEIGHT
        checksums = [0] * band_count
        for top in range(0, height, row_step):
            pixels = raster.read(window=Window(0, top, width, min(row_step, height - top)))
            checksums = _update_checksums(checksums, pixels)
        if checksums != self.checksums:
            raise OSError("its pixels do not read back as written")


class RasterWriter:
    """A raster that receives its rows in order. Every method raises `OSError` if a write failed.

    Args:
        path: The `.tif`, `.tiff` or `.png` file to create.
        scratch_directory: Holds the plain GeoTIFFs until `finish` returns.
        profile: The raster's size, georeference and metadata.
    """

    def __init__(self, path: Path, scratch_directory: Path, profile: RasterProfile) -> None:
        self._path = path
        self._profile = profile
        self._scratch_directory = scratch_directory
        self._is_png = path.suffix.lower() == ".png"
        self._levels: list[_Level] = []
        with self._configure_gdal(), _ignore_missing_georeference():
            self._create_levels()

    def append_rows(self, pixels: np.ndarray) -> None:
        """Write `pixels`, the next rows, of shape (bands, rows, width)."""
        with self._configure_gdal():
            for level in self._levels:
                level.append_rows(pixels)
                if level is self._levels[-1]:
                    break
                pixels = self._profile.downsample(level.pair_rows(pixels))
                if not pixels.size:
                    break

    def finish(self) -> None:
        """Create the file from the appended rows, and verify its pixels, overviews and metadata."""
        self.close()
        plain_path = self._levels[0].path
        with self._configure_gdal(), _ignore_missing_georeference(), rasterio.open(plain_path) as plain:
            if len(plain.overviews(1)) != len(self._levels) - 1:
                raise OSError("its overviews do not read back as written")
            if self._is_png:
                rasterio.shutil.copy(plain, self._path, driver="PNG", write_metadata_as_text=True)
            else:
                options = {"compress": "deflate", "bigtiff": "if_safer", "num_threads": "all_cpus"}
                rasterio.shutil.copy(plain, self._path, driver="COG", overviews="force_use_existing", **options)
            self._verify_file(plain)
        for level in self._levels:
            level.path.unlink()

    def close(self) -> None:
        """Close the plain GeoTIFFs."""
        with self._configure_gdal():
            for level in self._levels:
                level.raster.close()

    @contextlib.contextmanager
    def _configure_gdal(self) -> Iterator[None]:
        # rasterio raises SystemError where GDAL fails without a message.
        errors = (rasterio.errors.RasterioError, CPLE_BaseError, SystemError)
        with translate_library_errors(self._scratch_directory, errors), rasterio.Env(**_GDAL_OPTIONS):
            yield

    def _create_levels(self) -> None:
        profile = self._profile
        band_count, height, width = profile.shape
        path = self._scratch_directory / f"plain-{zlib.crc32(bytes(self._path)):08x}.tif"
        self._levels.append(_Level(path, profile.shape, profile, **profile.georeference))
        while not self._is_png and max(height, width) > _MAX_OVERVIEW_SIDE:
            height = (height + 1) // 2
            width = (width + 1) // 2
            path = Path(f"{path}.ovr")  # GDAL follows a chain of .ovr files.
            self._levels.append(_Level(path, (band_count, height, width), profile))
        raster = self._levels[0].raster
        raster.update_tags(**profile.tags)
        if profile.colors:
            raster.write_colormap(1, profile.colors)
        if profile.band_descriptions:
            raster.descriptions = profile.band_descriptions

    def _verify_file(self, plain: Any) -> None:
        with rasterio.open(self._path) as raster:
            has_metadata = (
                self._profile.tags.keys() <= raster.tags().keys()
                and raster.transform == plain.transform
                and bool(raster.crs or raster.gcps[1]) == bool(self._profile.georeference.get("crs"))
                and len(raster.overviews(1)) == len(self._levels) - 1
            )
            if not has_metadata:
                raise OSError("its metadata do not read back as written")
            self._levels[0].verify_pixels(raster)
        for index, level in enumerate(self._levels[1:]):
            with rasterio.open(self._path, overview_level=index) as overview:
                level.verify_pixels(overview)

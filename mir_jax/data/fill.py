"""Recognize fill values that a file does not declare as nodata.

Some values are never measurements. Others, such as 0 and 255, are also what clipped shadows and highlights become,
so they count as fill only where they form a border.
"""

import functools
from collections.abc import Sequence

import numpy as np
from rasterio.windows import Window

from mir_jax.data.grid import Grid
from mir_jax.data.resampling import WindowReader

MAX_MAGNITUDE = 1e30  # Below float32's limit, its rounded forms such as 3.4e38, and NetCDF's default of 9.97e36.
SMALL_IMAGE_VALUE_COUNT = 2**23  # An image with at most this many values is examined whole.

_SENTINELS = (-9999, -32767, -32768, -99999, -999999)
_BORDER_VALUES = (0, -1, -99, -999, 9999, 32767, 65535)
_SAMPLED_ROW_COUNT = 17


def find_finite_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return where every band of `pixels` (band, row, column) is finite and below `MAX_MAGNITUDE`."""
    if pixels.dtype.kind != "f":
        return np.ones(pixels.shape[1:], bool)
    limit = np.float32(MAX_MAGNITUDE)
    return (pixels.min(0) > -limit) & (pixels.max(0) < limit)


def find_equal_pixels(pixels: np.ndarray, indices: Sequence[int], value: float) -> np.ndarray:
    """Return where all the bands `indices` of `pixels` equal `value`."""
    value = int(value) if pixels.dtype.kind in "iu" and float(value).is_integer() else value  # Avoids a cast.
    return functools.reduce(np.logical_and, (pixels[index] == value for index in indices))


def find_sentinel_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return where the smallest band of `pixels` (band, row, column) holds a value such as -9999."""
    minimum = pixels.min(0)
    is_sentinel = minimum <= max(_SENTINELS)
    is_sentinel[is_sentinel] = np.isin(minimum[is_sentinel], _SENTINELS)
    return is_sentinel


def detect_border_value(
    read: WindowReader, grid: Grid, band_count: int, *, is_8_bit: bool, is_georeferenced: bool
) -> float | None:
    """Return the value that fills a border of the image in all bands, or None.

    Args:
        read: Reads a window of the bands to examine.
        grid: The image's grid.
        band_count: The number of bands that `read` returns.
        is_8_bit: Whether the bands are 8-bit.
        is_georeferenced: Whether the image is georeferenced. If not, an 8-bit white border is a picture's background.
    """
    candidates: tuple[int, ...] = _BORDER_VALUES
    if is_8_bit:
        candidates = (0, 255) if is_georeferenced else (0,)
    is_whole = grid.height * grid.width * band_count <= SMALL_IMAGE_VALUE_COUNT
    if is_whole:
        pixels, valid = read(grid.get_row_window(0, grid.height))
        values = _list_uniform_values(_get_perimeter(pixels), _get_perimeter(valid), candidates)
    else:
        rows, columns = ((0, size // 2, size - 1) for size in grid.shape)
        probes = [Window(column, row, 1, 1) for row in rows for column in columns]
        values = _list_uniform_values(*_read_windows(read, probes), candidates)
        if values:
            tops = np.linspace(0, grid.height - 1, _SAMPLED_ROW_COUNT).astype(int).tolist()
            pixels, valid = _read_windows(read, [grid.get_row_window(top, 1) for top in tops])
    return next((float(value) for value in values if _is_border(pixels, valid, value, is_8_bit, is_whole)), None)


def _read_windows(read: WindowReader, windows: list[Window]) -> tuple[np.ndarray, np.ndarray]:
    pixels, valid = zip(*map(read, windows), strict=True)
    return np.concatenate(pixels, axis=1), np.concatenate(valid)


def _get_perimeter(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array[..., 0, :], array[..., -1, :], array[..., 0], array[..., -1]], axis=-1)


def _list_uniform_values(pixels: np.ndarray, valid: np.ndarray, candidates: tuple[int, ...]) -> list[int]:
    """Return the `candidates` that some valid pixel has in all bands."""
    values = pixels[0][valid & (pixels == pixels[0]).all(0)]
    return [candidate for candidate in candidates if (values == candidate).any()]


def _is_border(pixels: np.ndarray, valid: np.ndarray, value: int, is_8_bit: bool, is_whole: bool) -> bool:
    """Tell fill from clipping. Fill ends abruptly and lies outside the data; clipping fades, and occurs anywhere."""
    is_fill = valid & (pixels == value).all(0)
    is_data = valid & ~is_fill
    is_multiband = len(pixels) >= 3
    if not is_data.any():
        return not is_whole or (is_multiband and not is_8_bit)
    if is_whole:
        perimeter_fraction = _get_perimeter(is_fill).mean()
    else:
        perimeter_fraction = (is_fill[[0, -1]].mean() + is_fill[:, [0, -1]].mean()) / 2
    if perimeter_fraction < 0.02:
        return False
    if perimeter_fraction >= 0.25 and is_multiband and value <= 0 and not (is_8_bit and _is_dark(pixels, is_data)):
        return True  # Lossy compression or resampling may have blurred its edge.

    is_enclosed = _find_enclosed_pixels(is_data, axis=1)
    if is_multiband:  # A single band can be 0 between objects, as heights are, so it needs the stricter test.
        is_enclosed &= _find_enclosed_pixels(is_data, axis=0)
    max_enclosed_fraction = (0.5 if is_8_bit else 1) if is_multiband else 0.2
    if (is_fill & is_enclosed).sum() > max_enclosed_fraction * is_fill.sum():
        return False
    padded = np.pad(is_fill & ~is_enclosed, 1)
    is_adjacent = padded[1:-1, :-2] | padded[1:-1, 2:] | padded[:-2, 1:-1] | padded[2:, 1:-1]
    if not (is_adjacent & is_data).any():
        return True
    min_contrast = 0.5 if value > 0 else 0.15 if is_8_bit else 0.05
    edge_distance = _compute_median_distance(pixels[:, is_adjacent & is_data], value)
    return edge_distance >= min_contrast * _compute_median_distance(pixels[:, is_data], value)


def _find_enclosed_pixels(is_data: np.ndarray, axis: int) -> np.ndarray:
    """Return the pixels that have data on both sides along `axis`."""
    has_data_before = np.logical_or.accumulate(is_data, axis)
    has_data_after = np.flip(np.logical_or.accumulate(np.flip(is_data, axis), axis), axis)
    return has_data_before & has_data_after


def _is_dark(pixels: np.ndarray, is_data: np.ndarray) -> bool:
    """Return whether 8-bit data is so dark, as stretched water is, that black is one of its ordinary values."""
    return _compute_median_distance(pixels[:, is_data], 0) < 16


def _compute_median_distance(pixels: np.ndarray, value: int) -> float:
    """Return the median over `pixels` (band, count) of the largest difference between a band and `value`."""
    return float(np.median(np.abs(pixels.astype(np.float32) - value).max(0)))

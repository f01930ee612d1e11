"""Resample imagery from its full-resolution pixels.

GDAL's resampled reads depend on how a file is saved: they use overviews, and weight bands by a band tagged alpha.
These functions compute the same area average and bilinear interpolation from the valid pixels alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from rasterio.windows import Window

type WindowReader = Callable[[Window], tuple[np.ndarray, np.ndarray]]  # Returns the pixels and their validity.

_CHUNK_VALUE_COUNT = 2**23


@dataclass(frozen=True)
class _AxisKernel:
    """The source pixels that each output pixel on one axis is computed from. Arrays have shape (tap, output)."""

    start: int  # The first source pixel.
    size: int
    indices: np.ndarray  # Relative to `start`.
    weights: np.ndarray
    overlaps: np.ndarray  # Whether the source pixel overlaps the output pixel.


def _create_kernel(start: int, stop: int, source_size: int, target_size: int) -> _AxisKernel:
    ratio = source_size / target_size
    edges = np.arange(start, stop + 1) * source_size / target_size
    centres = (edges[:-1] + edges[1:]) / 2 - 0.5
    first_indices = np.floor(edges[:-1] if ratio > 1 else centres).astype(int)
    indices = first_indices + np.arange(math.ceil(ratio) + 1)[:, None]
    overlaps = (np.minimum(indices + 1, edges[1:]) - np.maximum(indices, edges[:-1])).clip(0)
    weights = overlaps / ratio if ratio > 1 else 1 - np.abs(indices - centres)
    is_used = weights.any(1)
    indices = indices[is_used].clip(0, source_size - 1)
    first = int(indices.min())
    size = int(indices.max()) + 1 - first
    return _AxisKernel(first, size, indices - first, weights[is_used].astype(np.float32), overlaps[is_used] > 0)


def _apply_kernels(values: np.ndarray, rows: _AxisKernel, columns: _AxisKernel, *, mask: bool = False) -> np.ndarray:
    """Return the weighted sums of `values` or, if `mask`, whether any overlapping value is true."""
    for axis, kernel in ((-2, rows), (-1, columns)):
        all_weights = kernel.overlaps if mask else kernel.weights
        all_weights = all_weights[..., None] if axis == -2 else all_weights
        total = values.take(kernel.indices[0], axis) * all_weights[0]
        for indices, weights in zip(kernel.indices[1:], all_weights[1:], strict=True):
            total += values.take(indices, axis) * weights
        values = total
    return values


def read_resampled(
    read: WindowReader, source_shape: tuple[int, int], target_shape: tuple[int, int], band_count: int, window: Window
) -> tuple[np.ndarray, np.ndarray]:
    """Read a window of a resampled image. An axis that shrinks is averaged, and one that grows is interpolated.

    Args:
        read: Reads a window of the source.
        source_shape: The source's height and width.
        target_shape: The height and width of the whole resampled image.
        band_count: The number of bands that `read` returns.
        window: The window of the resampled image.

    Returns:
        The pixels in the source's dtype, and their validity. A pixel is valid if it overlaps a valid source pixel.
    """
    (top, bottom), (left, right) = window.toranges()
    columns = _create_kernel(left, right, source_shape[1], target_shape[1])
    values_per_row = band_count * max(columns.size, window.width) * max(1, source_shape[0] / target_shape[0])
    row_count = max(1, int(_CHUNK_VALUE_COUNT / values_per_row))
    pixel_chunks = []
    valid_chunks = []
    for row in range(top, bottom, row_count):
        rows = _create_kernel(row, min(row + row_count, bottom), source_shape[0], target_shape[0])
        pixels, valid = read(Window(columns.start, rows.start, columns.size, rows.size))
        if valid.all():
            values = _apply_kernels(pixels, rows, columns)
            valid_chunks.append(np.ones(values.shape[1:], bool))
        else:
            values = _apply_kernels(np.where(valid, pixels, 0), rows, columns)
            values /= np.maximum(_apply_kernels(valid, rows, columns), 1e-20)
            valid_chunks.append(_apply_kernels(valid, rows, columns, mask=True))
        pixel_chunks.append((values if pixels.dtype.kind == "f" else np.floor(values + 0.5)).astype(pixels.dtype))
    return np.concatenate(pixel_chunks, axis=1), np.concatenate(valid_chunks)

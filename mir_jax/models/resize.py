"""Resampling as `torch.nn.functional.interpolate` does it: half-pixel centers and no antialiasing."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

# "smooth" is bilinear, but averages when it downsamples. "adaptive" is `adaptive_avg_pool2d`.
Interpolation = Literal["bilinear", "bicubic", "smooth", "adaptive"]


def create_resize_matrix(
    input_size: int, output_size: int, interpolation: Interpolation = "bilinear"
) -> Float[np.ndarray, "output input"]:
    """Return the weight of each input sample in each output sample, along one axis. Edge samples repeat.

    Args:
        input_size: The number of input samples.
        output_size: The number of output samples.
        interpolation: The resampling filter.
    """
    if interpolation == "smooth" and output_size < input_size:
        weights = create_resize_matrix(output_size, input_size).T
        return weights / weights.sum(1, keepdims=True)
    if interpolation == "adaptive":
        bins = np.arange(output_size)[:, None]
        samples = np.arange(input_size)
        inside = ((samples + 1) * output_size > bins * input_size) & (samples * output_size < (bins + 1) * input_size)
        return (inside / inside.sum(1, keepdims=True)).astype(np.float32)
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers).astype(int)[:, None] + np.arange(-1, 3)
    distance = np.abs(taps - centers[:, None])
    if interpolation == "bicubic":  # Keys' kernel with a = -0.75; jax.image uses -0.5
        inner = (1.25 * distance - 2.25) * distance * distance + 1
        outer = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
        weights = np.where(distance <= 1, inner, outer)
    else:
        weights = np.maximum(1 - distance, 0)
    matrix = np.zeros((output_size, input_size), np.float32)
    np.add.at(matrix, (np.arange(output_size)[:, None], taps.clip(0, input_size - 1)), weights)
    return matrix


def resize(x: Float[Array, "b h w c"], size: tuple[int, ...], interpolation: Interpolation = "bilinear") -> Array:
    """Resize the feature map `x` to `size` (height, width) with the filter `interpolation`, in the dtype of `x`."""
    if x.shape[1:3] == size:
        return x
    batch_size, height, width, channel_count = x.shape
    row_matrix = create_resize_matrix(height, size[0], interpolation).astype(x.dtype)
    column_matrix = create_resize_matrix(width, size[1], interpolation).astype(x.dtype)
    # Resizing the columns takes one small product per row, so it is done where there are fewer rows.
    if size[0] < height:
        x = _multiply_left(row_matrix, x.reshape(batch_size, height, -1))
        return _multiply_left(column_matrix, x.reshape(batch_size, -1, width, channel_count))
    x = _multiply_left(column_matrix, x).reshape(batch_size, height, -1)
    return _multiply_left(row_matrix, x).reshape(batch_size, *size, channel_count)


def compute_grid_shape(images: Array, stride: int) -> tuple[int, int]:
    """Return the height and width of the grid with `stride` that covers the (batch, y, x, band) `images`."""
    return -(-images.shape[1] // stride), -(-images.shape[2] // stride)


def compute_coverage(masks: Bool[Array, "b h w k"], feature_map: Array) -> Array:
    """Return the fraction of each cell of `feature_map` that each of `masks` covers."""
    return resize(masks.astype(jnp.float32), feature_map.shape[1:3], "adaptive")


def upsample_logits(logits: Float[Array, "b k h w"], size: tuple[int, ...]) -> Array:
    """Resize `logits` to `size` (height, width). Classes precede pixels, so that sums over classes vectorize."""
    row_matrix = create_resize_matrix(logits.shape[2], size[0])
    column_matrix = create_resize_matrix(logits.shape[3], size[1])
    return _multiply_left(row_matrix, jnp.matmul(logits, column_matrix.T, precision="highest"), "highest")


def _multiply_left(matrix: np.ndarray, x: Array, precision: str | None = None) -> Array:
    """Multiply each matrix in `x` by `matrix` from the left. Unlike `einsum`, this transposes nothing."""
    return jnp.matmul(jnp.broadcast_to(matrix, (*x.shape[:-2], *matrix.shape)), x, precision=precision)

"""3x3 convolutions with up to five times fewer multiplications (Lavin and Gray, 2016), for float32 on a CPU.

A tile of `tile_size + 2` inputs per side gives `tile_size` outputs per side. With dilation, a tile's pixels are
`dilation` apart.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mir_jax.models.kernels.primitives import materialize

# Interpolation points for each tile size, besides infinity. The relative errors are 1e-6, 3e-6 and 2e-5.
_POINTS = {4: (0, 1, -1, 0.5, -2), 5: (0, 1, -1, 0.5, -2, -0.5), 7: (0, 1, 0.5, -0.75, 1.5, -1.5, -3, -1 / 3)}
_MAX_RELATIVE_COST = 0.75


def select_tile_size(x: Array, kernel: Array, dilation: int) -> int | None:
    """Return the fastest tile size for convolving `x` with `kernel` at `dilation`, or None if none gains enough."""
    # The largest size gains only if one tile covers the map.
    sizes = (size for size in _POINTS if size < max(_POINTS) or _count_tiles(x, dilation, size) == [1, 1])
    cost, tile_size = min((_estimate_relative_cost(x, kernel, dilation, size), size) for size in sizes)
    return tile_size if cost < _MAX_RELATIVE_COST else None


def convolve_winograd(
    x: Float[Array, "b h w i"], kernel: Float[Array, "3 3 i o"], dilation: int, tile_size: int
) -> Array:
    """Compute a zero-padded convolution with stride 1.

    Args:
        x: The float32 input.
        kernel: Its axes are (y, x, input channel, output channel).
        dilation: The distance between the kernel's taps.
        tile_size: 4, 5 or 7.
    """
    batch_size, height, width, input_width = x.shape
    row_count, column_count = _count_tiles(x, dilation, tile_size)
    input_size = tile_size + 2
    span = tile_size * dilation
    input_transform = np.linalg.inv(_create_vandermonde(tile_size, input_size)).T
    output_transform = _create_vandermonde(tile_size, tile_size).T

    # A tile that covers its axis has only padding beyond its outputs, which is neither stored nor summed.
    padding = (
        (0, span - size) if count == 1 else (dilation, (count + 1) * span - size - dilation)
        for count, size in ((row_count, height), (column_count, width))
    )
    x = materialize(jnp.pad(x, ((0, 0), *padding, (0, 0))))
    for count, inner_size in ((row_count, dilation * x[0, 0].size), (column_count, dilation * input_width)):
        x = x.reshape(-1, count + (count > 1), tile_size, inner_size)
        matrix = input_transform if count > 1 else input_transform[:, 1:-1]
        taps = [x[:, i // tile_size : i // tile_size + count, i % tile_size] for i in range(matrix.shape[1])]
        x = _combine_linearly(matrix, taps)

    kernel_transform = np.einsum("ay,bx->bayx", *[_create_vandermonde(tile_size, 3)] * 2).astype(np.float32)
    kernel = materialize(kernel_transform.reshape(-1, 9) @ kernel.reshape(9, -1))  # compiles faster than sums
    y = materialize(x.reshape(input_size**2, -1, input_width) @ kernel.reshape(input_size**2, input_width, -1))
    y = _combine_linearly(output_transform, jnp.unstack(y.reshape(input_size, -1, dilation * y.shape[-1])), 1)
    y = _combine_linearly(output_transform, jnp.unstack(y.reshape(input_size, batch_size * row_count, -1)), 1)
    return y.reshape(batch_size, row_count * span, column_count * span, -1)[:, :height, :width]


def _create_vandermonde(tile_size: int, power_count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS[tile_size], power_count, increasing=True), np.eye(power_count)[-1]])


def _combine_linearly(matrix: np.ndarray, parts: Sequence[Array], axis: int = 0) -> Array:
    """Multiply `matrix` by the vector `parts`, along a new `axis`. Skipping zeros would double the compile time."""
    columns = np.expand_dims(matrix.T.astype(np.float32), tuple(range(2, 2 + parts[0].ndim - axis)))
    first, *others = (column * jnp.expand_dims(part, axis) for column, part in zip(columns, parts, strict=True))
    return materialize(sum(others, first))


def _count_tiles(x: Array, dilation: int, tile_size: int) -> list[int]:
    return [math.ceil(size / dilation / tile_size) for size in x.shape[1:3]]


def _estimate_relative_cost(x: Array, kernel: Array, dilation: int, tile_size: int) -> float:
    """The reference form costs 1. The two terms, fitted to timings, are for transforming the map and the kernel."""
    tile_count = math.prod(_count_tiles(x, dilation, tile_size)) * dilation**2
    product_ratio = tile_count * (tile_size + 2) ** 2 / (9 * math.prod(x.shape[1:3]))
    return product_ratio * (1 + 100 / min(kernel.shape[2:]) + 50 / (len(x) * tile_count))

"""Optimization barriers, padding and reductions that the other kernels are built from."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mir_jax.models.kernels.switches import is_kernel_enabled

# Activations have one row per pixel. LLVM vectorizes such loops, but not loops with a reshape fused into them.
Rows = Float[Array, "n c"]
Vector = Float[Array, "c"]
FeatureMap = Float[Array, "b h w c"]
_MAX_GROUP_SIZE = 16  # the longest sum that LLVM unrolls, and therefore vectorizes across the columns


def materialize(x: Any) -> Any:
    """Compute the arrays in `x` once and store them in their own dtype; likewise their gradients.

    Without this barrier, XLA's CPU backend recomputes a chain of operations inside each of its consumers.
    The reference form is the identity.
    """
    return jax.lax.optimization_barrier(x) if is_kernel_enabled("barriers") else x


def to_float32(x: Array) -> Array:
    """Cast `x` to float32."""
    return x.astype(jnp.float32)


def pad_trailing_axes(x: Array, *sizes: int) -> Array:
    """Append zeros to the last `len(sizes)` axes of `x` until they have `sizes`."""
    shape = (*x.shape[: x.ndim - len(sizes)], *sizes)
    if shape == x.shape:
        return x
    return jnp.pad(x, [(0, new_size - size) for new_size, size in zip(shape, x.shape, strict=True)])


def sum_columns(x: Rows) -> Vector:
    """Sum each column of `x` in float32.

    XLA's CPU backend traverses one column at a time, so the optimized form first adds the rows in small groups.
    """
    x = to_float32(x)
    while is_kernel_enabled("column_sums"):
        group_size = max(size for size in range(1, _MAX_GROUP_SIZE + 1) if len(x) % size == 0)
        if group_size == 1:
            break
        x = materialize(x.reshape(-1, group_size, x.shape[1]).sum(1))
    return x.sum(0)


def add_residual(x: Rows, branch: Rows, factors: Float[Array, "b"]) -> Rows:
    """Return `x + factor * branch` in the dtype of `x`.

    Args:
        x: The rows of `b` samples, one sample after another.
        branch: The output of the residual branch.
        factors: Each sample's drop path factor.
    """
    row_factors = materialize(jnp.repeat(factors, len(x) // len(factors)))
    return materialize((x + branch * row_factors[:, None]).astype(x.dtype))


def concatenate_channels(parts: list[Array]) -> Array:
    """Concatenate `parts` along their last axis, without fusing their producers into the copy."""
    return materialize(jnp.concatenate(materialize(parts), axis=-1))


def extract_patches(x: FeatureMap, size: int) -> tuple[Array, tuple[int, int, int]]:
    """Zero-pad `x` to a multiple of `size` and split it into square patches.

    Returns:
        One row per patch, ordered (y, x, channel), and the patch grid's (batch size, height, width).
    """
    batch_size, height, width, channel_count = x.shape
    row_count = -(-height // size)
    column_count = -(-width // size)
    x = pad_trailing_axes(x, row_count * size, column_count * size, channel_count)
    patches = materialize(x.reshape(-1, size, column_count, size * channel_count).swapaxes(1, 2))
    return patches.reshape(-1, size * size * channel_count), (batch_size, row_count, column_count)

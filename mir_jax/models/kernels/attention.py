"""Swin's window attention. Padding, shifting and partitioning are one gather through index tables."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mir_jax.models.kernels.primitives import Rows, materialize

WINDOW_SIZE = 7
_SLOT_COUNT = WINDOW_SIZE**2
_REGION_PENALTY = -100.0
# One-hot relative offsets along one axis: [query, key, offset].
_OFFSETS = np.eye(2 * WINDOW_SIZE - 1, dtype=np.float32)[
    np.arange(WINDOW_SIZE)[:, None] - np.arange(WINDOW_SIZE) + WINDOW_SIZE - 1
]


class WindowLayout(NamedTuple):
    """The assignment of a feature map's tokens to windows."""

    tokens: Array | np.ndarray  # [window, slot]: the token's index, or -1 for padding
    slots: Array | np.ndarray  # [token]: its window and slot
    regions: Array | np.ndarray  # [window, slot]: slots attend to one another only within a region


def create_window_layout(height: int, width: int, shift: int) -> WindowLayout:
    """Pad a `height` x `width` token grid to a multiple of the window, roll it by `shift`, and partition it."""
    padded_shape = [size + -size % WINDOW_SIZE for size in (height, width)]

    def partition_grid(grid: np.ndarray) -> np.ndarray:
        windows = grid.reshape(len(grid) // WINDOW_SIZE, WINDOW_SIZE, -1, WINDOW_SIZE).swapaxes(1, 2)
        return windows.reshape(-1, _SLOT_COUNT).astype(np.int32)

    grid = np.full(padded_shape, -1)
    grid[:height, :width] = np.arange(height * width).reshape(height, width)
    tokens = partition_grid(np.roll(grid, (-shift, -shift), (0, 1)))
    slots = np.argwhere(tokens >= 0)[np.argsort(tokens[tokens >= 0])].astype(np.int32)
    wrapped_rows, wrapped_columns = (np.arange(size) >= size - shift for size in padded_shape)
    return WindowLayout(tokens, slots, partition_grid(2 * wrapped_rows[:, None] + wrapped_columns))


def apply_window_attention(
    query: Rows, key: Rows, value: Rows, bias_table: Float[Array, "169 heads"], layout: WindowLayout
) -> Rows:
    """Return softmax(query . key + position bias - 100 between regions) . value within each window.

    Args:
        query: One row per token, one sample after another, already scaled.
        key: The same tokens' keys. Padding has zero keys.
        value: The same tokens' values. Padding has zero values.
        bias_table: Each head's bias for each relative position.
        layout: One sample's windows.
    """
    bias = _expand_position_bias(bias_table)
    query, key, value = (_gather_windows(x, layout, len(bias)) for x in (query, key, value))
    penalty = jnp.where(layout.regions[:, None, :, None] == layout.regions[:, None, None, :], 0.0, _REGION_PENALTY)
    weights = jax.nn.softmax(jnp.einsum("bwhqd,bwhkd->bwhqk", query, key) + bias + penalty).astype(value.dtype)
    return _gather_tokens(jnp.einsum("bwhqk,bwhkd->bwhqd", weights, value), layout)


def _expand_position_bias(table: Array) -> Float[Array, "heads 49 49"]:
    """Select each pair of slots' entry by one-hot products, whose gradient needs no scatter."""
    square = table.reshape(2 * WINDOW_SIZE - 1, 2 * WINDOW_SIZE - 1, -1)
    bias = jnp.einsum("yYa,xXb,abh->hyxYX", _OFFSETS, _OFFSETS, square, precision="highest")
    return materialize(bias).reshape(-1, _SLOT_COUNT, _SLOT_COUNT)


def _gather_rows(rows: Float[Array, "b n d"], indices: Array | np.ndarray) -> Float[Array, "b m d"]:
    """Select the same `indices` from each sample. With a copy of them per sample, XLA needs no transpose."""
    gather = jax.vmap(lambda x, index: x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False))
    return gather(materialize(rows), materialize(jnp.broadcast_to(indices.ravel(), (len(rows), indices.size))))


def _gather_windows(x: Array, layout: WindowLayout, head_count: int) -> Float[Array, "b windows heads slots d"]:
    indices = layout.tokens[:, None] * head_count + np.arange(head_count)[:, None]
    rows = _gather_rows(
        x.reshape(-1, len(layout.slots) * head_count, x.shape[1] // head_count), jnp.maximum(indices, 0)
    )
    rows = materialize(jnp.where(materialize(indices.reshape(-1, 1) >= 0), rows, 0))
    return rows.reshape(len(rows), *indices.shape, -1)


def _gather_tokens(windows: Array, layout: WindowLayout) -> Rows:
    batch_size, _, head_count, slot_count, depth = windows.shape
    indices = (layout.slots[:, :1] * head_count + np.arange(head_count)) * slot_count + layout.slots[:, 1:]
    return materialize(_gather_rows(windows.reshape(batch_size, -1, depth), indices)).reshape(-1, head_count * depth)

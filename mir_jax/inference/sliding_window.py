"""Predict a scene of any size in strips.

A cell is one pixel of the network's coarse logits. Windows start on cell boundaries, so their logits are blended at
that resolution, which costs far less than blending at full resolution. The blend is upsampled once.
"""

import functools
import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from rasterio.windows import Window

from mir_jax.data.grid import Grid
from mir_jax.data.image_base import Image
from mir_jax.errors import InputError
from mir_jax.inference.windows import WindowModel
from mir_jax.legend import NO_DATA
from mir_jax.models.resize import upsample_logits
from mir_jax.runtime.prefetch import prefetch_map

# The pixels that are upsampled in one call.
_BLOCK_HEIGHT = 128
_BLOCK_WIDTH = 2048
_NATIVE_STRIP_HEIGHT = 256

type CellRows = tuple[np.ndarray, np.ndarray]  # Logits (channel, cell row, cell column), and their pixels' validity.


@dataclass(frozen=True)
class Strip:
    """Whole rows of a map."""

    window: Window
    channels: np.ndarray  # (row, column): the most probable channel, or NO_DATA.
    probabilities: np.ndarray | None  # (channel, row, column): NaN at nodata pixels.


def get_default_overlap(side: int, stride: int) -> float:
    """Return the overlap in pixels for windows of `side` pixels. Blending needs two shared cells of `stride` pixels."""
    return min(max(side / 8, 2 * stride), side / 2)


def compute_window_offsets(cell_count: int, side: int, overlap: int) -> list[int]:
    """Return the offsets of the fewest evenly spaced windows that cover one axis.

    Args:
        cell_count: The length of the axis, in cells.
        side: The length of a window, in cells.
        overlap: The minimum overlap of adjacent windows, in cells.
    """
    gap_count = max(0, math.ceil((cell_count - side) / (side - overlap)))
    return [index * (cell_count - side) // gap_count for index in range(gap_count + 1)] if gap_count else [0]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _classify_block(
    coarse_logits: jax.Array, stride: int, predicts_background: bool, with_probabilities: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Return the channels and probabilities of a block of `coarse_logits`, without its margin of one cell."""
    size = (coarse_logits.shape[1] * stride, coarse_logits.shape[2] * stride)
    logits = upsample_logits(coarse_logits[None], size)[0, :, stride:-stride, stride:-stride]
    if not predicts_background:
        logits = logits.at[0].set(-jnp.inf)
    max_logits = logits[0]
    channels = jnp.zeros(logits.shape[1:], jnp.uint8)
    for channel in range(1, len(logits)):  # Far faster than argmax on a CPU.
        channels = jnp.where(logits[channel] > max_logits, jnp.uint8(channel), channels)
        max_logits = jnp.maximum(max_logits, logits[channel])
    return channels, jax.nn.softmax(logits, axis=0) if with_probabilities else None


class SlidingWindowPredictor:
    """Predicts whole scenes by blending overlapping windows.

    Args:
        model: The model.
        overlap: The overlap of adjacent windows: a fraction of the window if below 1, else pixels.
        tta: Whether to average over flips and rotations.
        probabilities: Whether strips hold probabilities.
    """

    def __init__(
        self, model: WindowModel, *, overlap: float | None = None, tta: bool = False, probabilities: bool = False
    ) -> None:
        self.model = model
        self.tta = tta
        self.probabilities = probabilities
        self._window_cells = model.side // model.stride
        overlap = get_default_overlap(model.side, model.stride) if overlap is None else overlap
        overlap_pixels = overlap * model.side if overlap < 1 else overlap
        if not 0 <= overlap_pixels < model.side:
            raise InputError(
                f"--overlap must be a fraction from 0 to below 1, or fewer than {model.side} pixels, not {overlap:g}."
            )
        self._overlap_cells = min(math.ceil(overlap_pixels / model.stride), self._window_cells - 1)
        # A window's weight falls towards its edges, where it has the least context, so the map has no seams.
        indices = np.arange(self._window_cells, dtype=np.float32)
        ramp = np.minimum(indices, indices[::-1]) + 0.5
        self._weights = np.outer(ramp, ramp)

    def iterate_strips(self, image: Image) -> Generator[Strip]:
        """Yield the map of `image` on its native grid, top to bottom."""
        strips = self._upsample_rows(image.grid, self._blend_windows(image))
        yield from strips if image.grid is image.native_grid else _resample_to_native_grid(strips, image)

    def classify_window(self, logits: np.ndarray) -> np.ndarray:
        """Return the channels (row, column) of one whole window, from its coarse `logits`."""
        grid = Grid(self.model.side, self.model.side)
        strips = self._upsample_rows(grid, iter([(logits, np.ones(grid.shape, bool))]))
        return np.concatenate([strip.channels for strip in strips])

    def _blend_windows(self, image: Image) -> Iterator[CellRows]:
        """Yield rows of blended logits as soon as no later window overlaps them."""
        stride = self.model.stride
        side = self._window_cells
        row_count = math.ceil(image.grid.height / stride)
        column_count = math.ceil(image.grid.width / stride)
        tops = compute_window_offsets(row_count, side, self._overlap_cells)
        lefts = compute_window_offsets(column_count, side, self._overlap_cells)
        finished_row_counts = iter(np.diff([*tops, row_count]).tolist())
        pending_masks = deque[np.ndarray]()

        def iterate_windows() -> Iterator[tuple[int, np.ndarray | None, np.ndarray | None]]:
            """Yield the windows that hold data, tagged with their left cell, and a marker after each row of them."""
            row_windows = [image.grid.get_row_window(top * stride, side * stride) for top in tops]
            for pixels, valid in prefetch_map(image.read, row_windows):
                pending_masks.append(valid)
                for left in lefts:
                    columns = np.s_[..., left * stride : (left + side) * stride]
                    if valid[columns].any():
                        yield left, pixels[columns], valid[columns]
                yield 0, None, None

        # The weighted sum of each channel, followed by the sum of the weights.
        sums = np.zeros((len(self.model.legend.values) + 1, side, max(column_count, side)), np.float32)
        for left, logits in self.model.iterate_logits(iterate_windows(), tta=self.tta):
            if logits is not None:
                sums[:-1, :, left : left + side] += logits * self._weights
                sums[-1, :, left : left + side] += self._weights
                continue
            count = next(finished_row_counts)
            blended = sums[:-1, :count, :column_count] / np.maximum(sums[-1, :count, :column_count], 1e-9)
            sums[:, : side - count] = sums[:, count:].copy()
            sums[:, side - count :] = 0
            yield blended, pending_masks.popleft()[: count * stride]

    def _upsample_rows(self, grid: Grid, cell_rows: Iterator[CellRows]) -> Iterator[Strip]:
        """Upsample each row of cells once the row below it is known. The cells at the scene's edges are repeated."""
        block_rows = _BLOCK_HEIGHT // self.model.stride
        strip_height = block_rows * self.model.stride
        logits, valid = next(cell_rows)
        logits = np.concatenate([logits[:, :1], logits], axis=1)
        for top in range(0, grid.height, strip_height):
            while logits.shape[1] < block_rows + 2:
                next_rows = next(cell_rows, None)
                if next_rows is None:
                    break
                logits = np.concatenate([logits, next_rows[0]], axis=1)
                valid = np.concatenate([valid, next_rows[1]])
            window = grid.get_row_window(top, strip_height)
            channels, probabilities = self._classify_rows(logits[:, : block_rows + 2], window)
            yield _create_masked_strip(window, channels, probabilities, valid[:strip_height])
            logits = logits[:, block_rows:]
            valid = valid[strip_height:]

    def _classify_rows(self, logits: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the channels and probabilities of `window`, from `logits` that start one cell above it."""
        stride = self.model.stride
        block_rows = _BLOCK_HEIGHT // stride
        block_columns = _BLOCK_WIDTH // stride
        _, row_count, column_count = logits.shape
        padded = np.pad(
            logits, ((0, 0), (0, block_rows + 2 - row_count), (1, 1 + -column_count % block_columns)), "edge"
        )
        options = (stride, self.model.legend.predicts_background, self.probabilities)
        blocks = [
            _classify_block(padded[..., left : left + block_columns + 2], *options)
            for left in range(0, column_count, block_columns)
        ]
        return jax.tree.map(
            lambda *parts: np.concatenate(parts, axis=-1)[..., : window.height, : window.width], *blocks
        )


def _create_masked_strip(
    window: Window, channels: np.ndarray, probabilities: np.ndarray | None, valid: np.ndarray
) -> Strip:
    channels[~valid] = NO_DATA
    if probabilities is not None:
        probabilities[:, ~valid] = np.nan
    return Strip(window, channels, probabilities)


def _resample_to_native_grid(strips: Iterator[Strip], image: Image) -> Iterator[Strip]:
    """Give each native pixel the class at its centre, and apply the native nodata mask."""
    rows, columns = (
        ((np.arange(native_size) + 0.5) * size / native_size).astype(int)
        for native_size, size in zip(image.native_grid.shape, image.grid.shape, strict=True)
    )
    for strip in strips:
        start, stop = np.searchsorted(rows, strip.window.toranges()[0]).tolist()
        for top in range(start, stop, _NATIVE_STRIP_HEIGHT):
            window = image.native_grid.get_row_window(top, min(_NATIVE_STRIP_HEIGHT, stop - top))
            index = (..., rows[top : top + window.height, None] - strip.window.row_off, columns)
            probabilities = None if strip.probabilities is None else strip.probabilities[index]
            _, valid = image.read_native(window)
            yield _create_masked_strip(window, strip.channels[index], probabilities, valid)

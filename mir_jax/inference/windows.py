"""Run a model on a stream of windows. Batch shapes are fixed, so a new scene compiles nothing."""

import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from mir_jax.data.augmentation import get_transforms
from mir_jax.features.extraction import BatchedForward
from mir_jax.models.compute import create_compute_config
from mir_jax.models.layers import Params
from mir_jax.models.network import EncodedImages, Network, apply_network, pad_class_capacity
from mir_jax.models.resize import create_resize_matrix
from mir_jax.runtime import sharding
from mir_jax.runtime.prefetch import prefetch_map
from mir_jax.store.model import ModelState

type WindowData = tuple[np.ndarray, np.ndarray]  # Pixels (band, row, column) and their validity (row, column).


def _compute_outputs(network: Network, params: Params, images: EncodedImages) -> tuple[jax.Array, jax.Array | None]:
    outputs = apply_network(network, params, images)
    return outputs.logits, outputs.responses


class WindowModel:
    """A model on this host's devices, which computes the coarse logits of windows in batches.

    Args:
        model: The model.
        precision: The compute precision.
    """

    def __init__(self, model: ModelState, precision: str = "auto") -> None:
        self.legend = model.metadata.legend
        self.input_spec = model.metadata.input_spec
        self.side: int = model.metadata.settings.crop
        network = model.metadata.create_network(create_compute_config(precision, training=False))
        self.stride = network.stride
        network, params = pad_class_capacity(network, model.params)
        self.forward = BatchedForward(_compute_outputs, network, params, self.input_spec, self.side)

    def compute_responses(self, pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Return the token responses (step, interaction, row, column) of one window, or an empty array if none.

        Args:
            pixels: The window's pixels (band, row, column), at most `side` on each side.
            valid: Their validity (row, column).
        """
        _, responses = self.forward([self._pad_window(pixels)], [self._pad_window(valid)])
        if responses is None:
            return np.empty(0)
        height, width = valid.shape
        resize_matrix = create_resize_matrix(responses.shape[-1], self.side)
        return resize_matrix[:height] @ responses[0] @ resize_matrix[:width].T

    def iterate_logits[Tag](
        self, windows: Iterable[tuple[Tag, np.ndarray | None, np.ndarray | None]], *, tta: bool = False
    ) -> Iterator[tuple[Tag, np.ndarray | None]]:
        """Yield `(tag, logits)` for each window, in order. Logits have shape (channel, cell row, cell column).

        Args:
            windows: `(tag, pixels, valid)` triples, at most `side` on each side. A triple whose pixels are None is a
                marker, and its logits are None.
            tta: Whether to average over all the flips and rotations that suit the imagery.
        """
        transforms = get_transforms(self.input_spec.photographs)[: None if tta else 1]

        def iterate_views() -> Iterator[tuple[Tag, WindowData | None]]:
            for tag, pixels, valid in windows:
                if pixels is None or valid is None:
                    yield from itertools.repeat((tag, None), len(transforms))
                    continue
                padded_pixels = self._pad_window(pixels)
                padded_valid = self._pad_window(valid)
                yield from ((tag, (transform(padded_pixels), transform(padded_valid))) for transform in transforms)

        batches = self._iterate_batches(iterate_views())
        results = prefetch_map(self._compute_batch, batches, sharding.get_concurrent_call_count())
        for views in itertools.batched(itertools.chain.from_iterable(results), len(transforms), strict=True):
            tag = views[0][0]
            restored = [
                transform.apply_inverse(logits)
                for (_, logits), transform in zip(views, transforms, strict=True)
                if logits is not None
            ]
            yield tag, sum(restored[1:], restored[0]) / len(transforms) if restored else None

    def _pad_window(self, array: np.ndarray) -> np.ndarray:
        """Pad `array` to `side`. Partial cells are mirrored, as constant padding would resemble a road or a shore."""
        if array.shape[-2:] == (self.side, self.side):
            return array
        band_padding = [(0, 0)] * (array.ndim - 2)
        array = np.pad(array, band_padding + [(0, -size % self.stride) for size in array.shape[-2:]], "symmetric")
        return np.pad(array, band_padding + [(0, self.side - size) for size in array.shape[-2:]])

    def _iterate_batches[Tag](
        self, views: Iterator[tuple[Tag, WindowData | None]]
    ) -> Iterator[list[tuple[Tag, WindowData | None]]]:
        """Group `views` into full batches of windows. A long run of markers ends a batch early, to bound memory."""
        batch: list[tuple[Tag, WindowData | None]] = []
        window_count = 0
        for tag, data in views:
            batch.append((tag, data))
            window_count += data is not None
            if window_count == self.forward.batch_size or len(batch) > 2 * self.forward.batch_size + 8:
                yield batch
                batch = []
                window_count = 0
        yield batch

    def _compute_batch[Tag](self, batch: list[tuple[Tag, WindowData | None]]) -> list[tuple[Tag, np.ndarray | None]]:
        windows = [data for _, data in batch if data is not None]
        logits = iter(self.forward(*zip(*windows, strict=True))[0] if windows else [])
        channel_count = len(self.legend.values)
        return [(tag, None if data is None else next(logits)[:channel_count]) for tag, data in batch]

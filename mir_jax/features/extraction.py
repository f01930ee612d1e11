"""Apply a frozen network to batches of raw windows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from mir_jax.features.cache import active_encoder_cache
from mir_jax.models.network import (
    ENCODER_KEY,
    EncodedImages,
    Network,
    cast_for_inference,
    encode_images,
    normalize_images,
    use_network_precision,
)
from mir_jax.models.params import Params
from mir_jax.runtime.sharding import DeviceMesh, get_inference_batch_size, jit


class Normalization(Protocol):
    """The part of an `InputSpec` that the forward pass needs."""

    @property
    def mean(self) -> Sequence[float]: ...

    @property
    def std(self) -> Sequence[float]: ...

    @property
    def storage_dtype(self) -> np.dtype: ...


def _encode_raw_pixels(
    network: Network, params: Params, mean_and_std: jax.Array, pixels: jax.Array, valid: jax.Array
) -> EncodedImages:
    return encode_images(network, params, normalize_images(pixels, valid, *mean_and_std))


@functools.lru_cache(maxsize=16)
def _create_program(function: Callable, network: Network) -> Any:
    def apply_function(*arguments: Any) -> Any:
        with use_network_precision(network):
            return function(network, *arguments)

    return jit(apply_function)


class BatchedForward:
    """Applies a function of a frozen network to fixed-size batches, sharded over this process's devices.

    The encoder is a separate program, so that it is compiled once for all functions and class counts.

    Args:
        function: Called as `function(network, head parameters, encoded images, *extra arrays)`.
        network: The network.
        params: Its parameters, or those that `function` needs together with the encoder's.
        input_spec: The normalization and the dtype of the raw pixels.
        window_size: The side of each window in pixels.
    """

    def __init__(
        self, function: Callable, network: Network, params: Params, input_spec: Normalization, window_size: int
    ) -> None:
        self.batch_size = get_inference_batch_size(window_size)
        self.storage_dtype = input_spec.storage_dtype
        self.mesh = DeviceMesh(self.batch_size)
        head_params = self.mesh.replicate(cast_for_inference(network, params))
        encoder_params = {ENCODER_KEY: head_params.pop(ENCODER_KEY, {})}
        mean_and_std = self.mesh.replicate(np.array([input_spec.mean, input_spec.std], np.float32))
        encoder_program = _create_program(_encode_raw_pixels, network.remove_heads())
        self._cache = active_encoder_cache.get()  # read here, because calls come from other threads
        self._encode = functools.partial(encoder_program, encoder_params, mean_and_std)
        self._apply_function = functools.partial(_create_program(function, network), head_params)

    def __call__(self, pixels: Any, valid: Any, *extra_arrays: Any) -> Any:
        """Return the function's result as NumPy arrays. Each argument has at most `batch_size` items.

        Args:
            pixels: Each window's raw pixels (band, y, x).
            valid: Each window's mask of valid pixels.
            extra_arrays: Further arguments of the function.
        """
        raw = self._pad_batch(pixels).astype(self.storage_dtype, copy=False)
        mask = self._pad_batch(valid)

        def encode_batch() -> EncodedImages:
            return self._encode(*self.mesh.shard((raw, mask)))

        encoded = self._cache.get_or_encode(raw, mask, encode_batch) if self._cache else encode_batch()
        outputs = self._apply_function(encoded, *self.mesh.shard(tuple(map(self._pad_batch, extra_arrays))))
        return jax.tree.map(lambda x: np.asarray(x)[: len(pixels)], outputs)

    def _pad_batch(self, items: Any) -> np.ndarray:
        return np.stack([*items, *[items[-1]] * (self.batch_size - len(items))])

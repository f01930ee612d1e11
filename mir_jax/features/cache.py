"""Reuse a frozen encoder's outputs in memory, among fits that read the same windows."""

import contextlib
import contextvars
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

_MAX_BYTES = 2**30


class EncoderCache:
    """Encoder outputs by the content of their batch. Once it is full, nothing is added: the passes repeat in order."""

    def __init__(self) -> None:
        self._outputs: dict[bytes, Any] = {}
        self._byte_count = 0

    def get_or_encode(self, pixels: np.ndarray, valid: np.ndarray, encode: Callable[[], Any]) -> Any:
        """Return the outputs for the batch `pixels` with the mask `valid`, calling `encode` if they are not cached."""
        key = hashlib.sha256(pixels.tobytes() + valid.tobytes()).digest()
        if key in self._outputs:
            return self._outputs[key]
        outputs = encode()
        self._byte_count += sum(leaf.nbytes for leaf in jax.tree.leaves(outputs))
        if self._byte_count <= _MAX_BYTES:
            self._outputs[key] = outputs
        return outputs


active_encoder_cache: contextvars.ContextVar[EncoderCache | None] = contextvars.ContextVar("cache", default=None)


@contextlib.contextmanager
def cache_encoder_outputs() -> Iterator[None]:
    """Share one cache among the `BatchedForward`s created in the block, which must all have the same encoder."""
    token = active_encoder_cache.set(EncoderCache())
    try:
        yield
    finally:
        active_encoder_cache.reset(token)

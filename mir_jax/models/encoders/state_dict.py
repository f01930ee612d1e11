"""Read the tensors of a PyTorch state dict."""

import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from mir_jax.errors import InputError
from mir_jax.models.params import Params


def rename_tensors(
    state_dict: Mapping[str, np.ndarray], rules: Sequence[tuple], unused_pattern: str
) -> dict[str, np.ndarray]:
    """Return the tensors in float32 under new names.

    Args:
        state_dict: The tensors by name.
        rules: Each (pattern, replacement) is applied to every name, in order.
        unused_pattern: Tensors whose new name matches it are dropped.
    """
    tensors = {}
    for name, tensor in state_dict.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        if not re.search(unused_pattern, name):
            tensors[name] = tensor.astype(np.float32, copy=False)
    return tensors


class TensorReader:
    """Returns each tensor once, and records the mismatches for `check_complete`."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.remaining = dict(tensors)
        self.missing: list[str] = []

    def read_tensor(self, name: str, *shape: int) -> np.ndarray:
        """Return the tensor `name`, or zeros if it is missing or does not have `shape`."""
        tensor = self.remaining.pop(name, None)
        if tensor is None or tensor.shape != shape:
            self.missing.append(name if tensor is None else f"{name} (shape {tensor.shape}, expected {shape})")
            return np.zeros(shape, np.float32)
        return tensor

    def read_norm(self, name: str, width: int) -> Params:
        """Return the scale and bias of the norm layer `name`, which has `width` channels."""
        return {"scale": self.read_tensor(f"{name}.weight", width), "bias": self.read_tensor(f"{name}.bias", width)}

    def read_linear(self, name: str, input_width: int, output_width: int) -> Params:
        """Return the (`input_width`, `output_width`) kernel and the bias of the linear layer `name`."""
        return {
            "kernel": self.read_tensor(f"{name}.weight", output_width, input_width).T,
            "bias": self.read_tensor(f"{name}.bias", output_width),
        }

    def check_complete(self) -> None:
        """Raise an InputError if any tensor was missing, had the wrong shape or was not read."""
        problems = {"missing or have the wrong shape": self.missing, "not used": sorted(self.remaining)}
        messages = [
            f"{len(names)} tensors are {problem}, such as {', '.join(names[:3])}"
            for problem, names in problems.items()
            if names
        ]
        if messages:
            raise InputError("; ".join(messages))


def stack_blocks(blocks: Sequence[Params]) -> Params:
    """Stack the parameters of `blocks` on a new first axis, as a scan stores them."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *blocks)


def adapt_stem_kernel(rgb_kernel: np.ndarray, band_count: int) -> np.ndarray:
    """Repeat the (y, x, 3, output) `rgb_kernel` over `band_count` bands, scaled to keep its response to gray input."""
    if band_count < 3:
        return np.repeat(rgb_kernel.sum(2, keepdims=True) / band_count, band_count, axis=2)
    source_bands = np.arange(band_count) % 3
    return rgb_kernel[:, :, source_bands] / np.bincount(source_bands)[source_bands, None].astype(np.float32)

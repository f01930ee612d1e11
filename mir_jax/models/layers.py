"""Layers that encoders and heads share, with PyTorch's conventions instead of Flax's."""

from dataclasses import dataclass, field
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mir_jax.models.compute import ComputeConfig
from mir_jax.models.kernels.grouped_convolution import ChannelLayout
from mir_jax.models.kernels.normalization import apply_layer_norm
from mir_jax.models.kernels.primitives import Rows, to_float32
from mir_jax.models.params import BIAS, NORM_BIAS, NORM_SCALE, ParameterGroup, Params, declare_parameter

# "stored" uses the running statistics. "batch" uses the batch's and updates the running ones. "renormalised" gives
# the result of "stored" with the gradient of "batch" (Ioffe, 2017).
BatchNormMode = Literal["stored", "batch", "renormalised"]


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """A network's outputs for a batch. XLA computes only the fields that are used."""

    logits: Any  # (batch, channel, y, x); a method receives them at the labels' resolution
    coarse: Any = None  # the logits at the head's stride
    maps: Any = None  # the encoder's feature maps, each (batch, y, x, channel)
    stages: Any = None  # the same maps before any final ReLU
    features: Any = None  # (batch, y, x, channel): the input of the classifiers or the SegTokens
    auxiliary: Any = None  # the logits of an auxiliary head, which is used only in training
    responses: Any = None  # (batch, step, interaction, y, x): each SegToken summed over its channels
    statistics: Params = field(default_factory=dict)  # the next values of batch norm's running statistics


class KernelAndBias(nn.Module):
    """Declares and returns a kernel of `shape` in `kernel_group`, and its bias."""

    shape: tuple[int, ...]
    kernel_group: ParameterGroup

    @nn.compact
    def __call__(self) -> tuple[Array, Array]:
        kernel = declare_parameter(self, "kernel", self.shape, self.kernel_group)
        return kernel, declare_parameter(self, "bias", self.shape[-1:], BIAS)


class LayerNorm(nn.Module):
    """Normalizes each row, whose channels are in `layout` if one is given, then applies GELU if `activate`."""

    epsilon: float = 1e-5
    activate: bool = False
    layout: ChannelLayout | None = None

    @nn.compact
    def __call__(self, x: Rows) -> Rows:
        width = self.layout.width if self.layout else x.shape[-1]
        scale = declare_parameter(self, "scale", (width,), NORM_SCALE)
        bias = declare_parameter(self, "bias", (width,), NORM_BIAS)
        if self.layout:
            scale = self.layout.arrange_channels(scale)
            bias = self.layout.arrange_channels(bias)
        return apply_layer_norm(x, scale, bias, self.epsilon, width, self.activate)


def normalize_vectors(x: Array, axis: int = -1) -> Array:
    """Scale `x` to unit length along `axis`, in float32. A zero vector stays zero and has a finite gradient."""
    x = to_float32(x)
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis, keepdims=True) + 1e-12)


def draw_drop_path_factors(
    key: Array | None, max_rate: float, block_count: int, sample_count: int
) -> Float[Array, "blocks 2 samples"]:
    """Draw the factor on each block's two residual branches for each sample.

    Args:
        key: The random key. With None, every factor is 1.
        max_rate: The drop rate of the last block. Rates rise linearly from 0.
        block_count: The number of blocks.
        sample_count: The number of samples.
    """
    shape = (block_count, 2, sample_count)
    if key is None:
        return jnp.ones(shape)
    keep_rates = 1 - np.linspace(0, max_rate, block_count, dtype=np.float32)[:, None, None]
    return jax.random.bernoulli(key, keep_rates, shape) / keep_rates


def scan_blocks(block: type[nn.Module], length: int, compute_config: ComputeConfig) -> Any:
    """Return a module class that applies `length` copies of `block`, with their parameters stacked on axis 0.

    Args:
        block: Maps (carry, input) to (carry, output).
        length: The number of blocks.
        compute_config: Decides unrolling and rematerialization.
    """
    return nn.scan(
        nn.remat(block) if compute_config.rematerialise else block,
        variable_axes={"params": 0, "statistics": 0},
        split_rngs={"params": True},
        length=length,
        unroll=length if compute_config.unroll else 1,
    )

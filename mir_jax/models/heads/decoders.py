"""The standard decoders, which turn the encoder's feature maps into one map. Widths are given for `width = 512`."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from mir_jax.models.convolution import ConvNormActivation
from mir_jax.models.kernels.convolution import convolve
from mir_jax.models.kernels.primitives import FeatureMap
from mir_jax.models.layers import BatchNormMode
from mir_jax.models.params import CONVOLUTION_KERNEL, declare_parameter
from mir_jax.models.resize import resize


class Decoder(nn.Module):
    """Maps a list of feature maps to one feature map."""

    width_divisor: ClassVar[int] = 1
    width: int
    batch_norm_mode: BatchNormMode

    @nn.nowrap
    def apply_convolution(self, name: str, kernel_size: int, x: FeatureMap, dilation: int = 1) -> Array:
        """Apply a new `ConvNormActivation` called `name`, with `kernel_size` and `dilation`, to `x`."""
        width = self.width // self.width_divisor
        return ConvNormActivation(width, kernel_size, self.batch_norm_mode, dilation=dilation, name=name)(x)


class ASPP(Decoder):
    """DeepLab-v3's atrous spatial pyramid pooling (Chen et al., 2017), 256 channels wide as in MiB."""

    width_divisor: ClassVar[int] = 2

    @nn.compact
    def __call__(self, maps: list[Array]) -> Array:
        x = maps[-1]
        branches = [self.apply_convolution("point", 1, x)]
        branches += [self.apply_convolution(f"rate{rate}", 3, x, rate) for rate in (6, 12, 18)]
        pooled = self.apply_convolution("pool", 1, resize(x, (1, 1), "adaptive"))
        return self.merge_branches(jnp.concatenate([*branches, jnp.broadcast_to(pooled, branches[0].shape)], axis=-1))

    @nn.nowrap
    def merge_branches(self, x: FeatureMap) -> Array:
        """Project the concatenated branches `x` to the decoder's width."""
        return self.apply_convolution("merge", 1, x)


class SignedASPP(ASPP):
    """As in PIFS, with no final norm or ReLU: after a ReLU, any mean of features is similar to all of them."""

    @nn.nowrap
    def merge_branches(self, x: FeatureMap) -> Array:
        shape = (1, 1, x.shape[-1], self.width // self.width_divisor)
        return convolve(x, declare_parameter(self, "kernel", shape, CONVOLUTION_KERNEL))


class PyramidPooling(Decoder):
    """PSPNet's pyramid pooling (Zhao et al., 2017), 512 channels wide."""

    @nn.compact
    def __call__(self, maps: list[Array]) -> Array:
        x = maps[-1]
        branches = [
            resize(self.apply_convolution(f"pool{size}", 1, resize(x, (size, size), "adaptive")), x.shape[1:3])
            for size in (1, 2, 3, 6)
        ]
        return self.apply_convolution("merge", 3, jnp.concatenate([x, *branches], axis=-1))


class UPerDecoder(Decoder):
    """UPerNet's decoder (Xiao et al., 2018): pyramid pooling on top of a feature pyramid, 512 channels wide."""

    @nn.compact
    def __call__(self, maps: list[Array]) -> Array:
        x = PyramidPooling(self.width, self.batch_norm_mode, name="top")(maps)
        levels = [x]
        for i in reversed(range(len(maps) - 1)):
            x = self.apply_convolution(f"lateral{i}", 1, maps[i]) + resize(x, maps[i].shape[1:3])
            levels.insert(0, self.apply_convolution(f"level{i}", 3, x))
        levels = [resize(level, x.shape[1:3]) for level in levels]
        return self.apply_convolution("merge", 3, jnp.concatenate(levels, axis=-1))

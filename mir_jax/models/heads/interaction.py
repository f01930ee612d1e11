"""The interaction blocks of MiR's head, which mix a SegToken with the features (section 3.2 of the paper).

The paper leaves the block's layers open. `Interaction` is StructToken's point-wise extraction block, the only reading
that gives both figures of the paper's Table 6. `LiteralInteraction` follows the paper's wording instead.
"""

from dataclasses import replace

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from mir_jax.models.kernels.dense import apply_dense
from mir_jax.models.kernels.gelu import apply_gelu
from mir_jax.models.kernels.grouped_convolution import ChannelLayout
from mir_jax.models.kernels.primitives import add_residual, materialize
from mir_jax.models.layers import KernelAndBias, LayerNorm
from mir_jax.models.params import CONVOLUTION_KERNEL, FLOAT32_KERNEL

TOKEN_WIDTH = 7


def _declare_pointwise(name: str, source: ChannelLayout, target: ChannelLayout) -> tuple[Array, Array]:
    return KernelAndBias((source.width, target.width), CONVOLUTION_KERNEL, name=name)()


def _apply_pointwise(x: Array, source: ChannelLayout, target: ChannelLayout, weights: tuple[Array, Array]) -> Array:
    """Apply a 1x1 convolution from the layout `source` to the layout `target`."""
    kernel, bias = weights
    kernel = source.arrange_channels(target.arrange_channels(kernel.astype(x.dtype)), 0)
    return apply_dense(x, kernel, target.arrange_channels(bias))


def _apply_grouped(x: Array, layout: ChannelLayout, name: str) -> Array:
    """Apply a 3x3 convolution within each group of `layout`."""
    kernel, bias = KernelAndBias((3, 3, layout.group_size, layout.width), FLOAT32_KERNEL, name=name)()
    return layout.convolve_groups(x, kernel, bias)


def _apply_feed_forward(x: Array, narrow: ChannelLayout, expansion: int, drop_factors: Array) -> Array:
    """Expand each channel to a group, convolve within it, and project back. The layers belong to the calling module."""
    wide = replace(narrow, group_size=expansion)
    hidden = _apply_pointwise(x, narrow, wide, _declare_pointwise("conv1", narrow, wide))
    hidden = LayerNorm(activate=True, layout=wide, name="norm1")(hidden)
    hidden = LayerNorm(activate=True, layout=wide, name="norm2")(_apply_grouped(hidden, wide, "conv2"))
    hidden = _apply_pointwise(hidden, wide, narrow, _declare_pointwise("conv3", wide, narrow))
    return apply_gelu(add_residual(x, LayerNorm(layout=narrow, name="norm3")(hidden), drop_factors))


class Projection(nn.Module):
    """A 1x1, a depthwise 3x3 and a 1x1 convolution, each followed by a norm."""

    layout: ChannelLayout

    @nn.compact
    def __call__(self, x: Array, preceding: tuple[Array, Array] | None = None) -> Array:
        """`preceding` is the kernel and bias of a 1x1 convolution to apply first. It is folded into `conv1`."""
        layout = self.layout
        kernel, bias = _declare_pointwise("conv1", layout, layout)
        if preceding is not None:
            preceding_kernel, preceding_bias = preceding
            bias = jnp.matmul(preceding_bias, kernel, precision="highest") + bias
            kernel = apply_dense(
                layout.arrange_channels(preceding_kernel.astype(x.dtype)),
                layout.arrange_channels(layout.arrange_channels(kernel), 0),
            )[:, : layout.width]
        x = _apply_pointwise(x, layout, layout, (kernel, bias))
        x = LayerNorm(1e-6, activate=True, layout=layout, name="norm1")(x)
        x = LayerNorm(1e-6, activate=True, layout=layout, name="norm2")(_apply_grouped(x, layout, "conv2"))
        x = _apply_pointwise(x, layout, layout, _declare_pointwise("conv3", layout, layout))
        return LayerNorm(1e-6, layout=layout, name="norm3")(x)


class Interaction(nn.Module):
    """Variant A: mixes the token's channels with the features', then refines both. Returns both, and the token."""

    layout: ChannelLayout

    @nn.compact
    def __call__(self, x: Array, drop_factors: Array) -> tuple[Array, Array]:
        mix = _declare_pointwise("mix", self.layout, self.layout)
        mixed = Projection(self.layout, name="proj_out")(Projection(self.layout, name="proj_in")(x), mix)
        x = _apply_feed_forward(add_residual(x, mixed, drop_factors[0]), self.layout, 4, drop_factors[1])
        return x, x[:, :TOKEN_WIDTH]


class FeedForward(nn.Module):
    """Variant B's feed-forward network, which takes and returns unpadded channels."""

    grid_shape: tuple[int, int]

    @nn.compact
    def __call__(self, x: Array, drop_factors: Array) -> Array:
        layout = ChannelLayout(x.shape[1], 1, self.grid_shape)
        return _apply_feed_forward(materialize(layout.arrange_channels(x)), layout, 6, drop_factors)[:, : layout.width]


class LiteralInteraction(Interaction):
    """Variant B: a residual 1x1 convolution, then one feed-forward network for the token and one for the features."""

    @nn.compact
    def __call__(self, x: Array, drop_factors: Array) -> tuple[Array, Array]:
        layout = self.layout
        mixed = _apply_pointwise(x, layout, layout, _declare_pointwise("mix", layout, layout))
        x = add_residual(x, mixed, drop_factors[0])
        token = FeedForward(layout.grid_shape, name="for_token")(x[:, :TOKEN_WIDTH], drop_factors[1])
        features = FeedForward(layout.grid_shape, name="for_features")(
            x[:, TOKEN_WIDTH : layout.width], drop_factors[1]
        )
        return materialize(layout.arrange_channels(jnp.concatenate([token, features], axis=1))), token

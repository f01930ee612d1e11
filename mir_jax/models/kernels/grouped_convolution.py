"""3x3 convolutions in groups of a few channels, which XLA computes slowly on a CPU.

The optimized form is a sum of shifted products. It vectorizes across the groups if the channels are ordered
(chunk of 16 groups, channel in the group, group in the chunk). Its automatic gradient is very slow, so both
gradients are written out.
"""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mir_jax.models.kernels.dense import add_bias
from mir_jax.models.kernels.primitives import Rows, materialize, pad_trailing_axes, to_float32
from mir_jax.models.kernels.switches import is_kernel_enabled

_LANE_COUNT = 16


@dataclass(frozen=True)
class ChannelLayout:
    """The order of `group_count` x `group_size` channels in an activation with one row per pixel.

    Parameters are stored in the reference layout: unpadded, and ordered (group, channel in the group). The optimized
    layout pads the groups with zeros to a multiple of 16, which suits vector units and tensor cores.
    """

    group_count: int
    group_size: int
    grid_shape: tuple[int, int]  # the height and width of each sample

    @property
    def width(self) -> int:
        """The number of real channels."""
        return self.group_count * self.group_size

    @property
    def padded_width(self) -> int:
        """The number of channels in the activation."""
        is_padded = is_kernel_enabled("channel_padding") or is_kernel_enabled("shifted_convolution")
        return self.width + is_padded * (-self.group_count % _LANE_COUNT) * self.group_size

    def arrange_channels(self, x: Array, axis: int = -1) -> Array:
        """Convert `axis` of `x` from the reference layout to the activation's layout."""
        axis %= x.ndim
        trailing_shape = x.shape[axis + 1 :]
        padded = pad_trailing_axes(x, self.padded_width, *trailing_shape)
        if self.group_size == 1 or not is_kernel_enabled("shifted_convolution"):
            return padded
        chunks = materialize(padded).reshape(*x.shape[:axis], -1, _LANE_COUNT, self.group_size, *trailing_shape)
        return materialize(chunks.swapaxes(axis + 1, axis + 2)).reshape(padded.shape)

    def convolve_groups(self, x: Rows, kernel: Float[Array, "3 3 m width"], bias: Float[Array, "width"]) -> Rows:
        """Convolve the activation `x` within each group. `kernel` and `bias` are in the reference layout."""
        kernel = self.arrange_channels(kernel)
        if is_kernel_enabled("shifted_convolution"):
            kernel = jnp.moveaxis(kernel.reshape(3, 3, self.group_size, -1, self.group_size, _LANE_COUNT), 3, 0)
            y = _convolve_shifted(x.reshape(-1, *self.grid_shape, len(kernel), self.group_size, _LANE_COUNT), kernel)
        else:
            y = convolve_grouped(x.reshape(-1, *self.grid_shape, x.shape[1]), kernel)
        return add_bias(y.reshape(x.shape), self.arrange_channels(bias))


def convolve_grouped(x: Float[Array, "b h w i"], kernel: Float[Array, "3 3 m o"]) -> Float[Array, "b h w o"]:
    """The reference form: XLA's zero-padded convolution of `x` in groups of `m` input channels, in the dtype of `x`."""
    return jax.lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (1, 1),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


def _pad_border(x: Array) -> Array:
    padded = materialize(jnp.pad(materialize(x.reshape(*x.shape[:3], -1)), ((0, 0), (1, 1), (1, 1), (0, 0))))
    return materialize(padded.reshape(*padded.shape[:3], *x.shape[3:]))


def _sum_shifted_products(padded: Array, kernel: Array) -> Array:
    height = padded.shape[1] - 2
    width = padded.shape[2] - 2
    kernel = materialize(kernel)
    products = (
        to_float32(padded[:, dy : dy + height, dx : dx + width, :, channel, None]) * kernel[:, dy, dx, channel]
        for dy, dx, channel in itertools.product(range(3), range(3), range(padded.shape[4]))
    )
    return materialize(sum(products, jnp.zeros(())).astype(padded.dtype))


@jax.custom_vjp
def _convolve_shifted(
    x: Float[Array, "b h w chunks m 16"], kernel: Float[Array, "chunks 3 3 m m 16"]
) -> Float[Array, "b h w chunks m 16"]:
    """The axes of `kernel` are (chunk, y, x, input channel, output channel, group)."""
    return _sum_shifted_products(_pad_border(x), kernel)


def _convolve_forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    padded = _pad_border(x)
    return _sum_shifted_products(padded, kernel), (padded, kernel)


def _convolve_backward(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    padded, kernel = residuals
    batch_size, height, width, chunk_count, group_size, _ = gradient.shape

    def accumulate_row(y: Array, totals: list[Array]) -> list[Array]:
        """One row's products stay in the cache. A plain reduction would store those of all rows first."""
        inputs = to_float32(jax.lax.dynamic_slice_in_dim(padded, y, 3, axis=1)[..., None, :])
        row = to_float32(jax.lax.dynamic_slice_in_dim(gradient, y, 1, axis=1)[..., None, :, :])
        return [
            sum((inputs[:, :, column + dx] * row[:, :, column] for column in range(width)), total)
            for dx, total in enumerate(totals)
        ]

    zeros = jnp.zeros((batch_size, 3, chunk_count, group_size, group_size, _LANE_COUNT))
    totals = jax.lax.fori_loop(0, height, accumulate_row, [zeros] * 3)
    d_kernel = jnp.stack(materialize([total.sum(0) for total in totals])).swapaxes(0, 2)
    d_x = _sum_shifted_products(_pad_border(gradient), kernel[:, ::-1, ::-1].swapaxes(3, 4))
    return materialize((d_x, d_kernel))


_convolve_shifted.defvjp(_convolve_forward, _convolve_backward)

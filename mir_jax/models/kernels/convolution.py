"""Dense convolutions and max pooling of (batch, y, x, channel) maps, with PyTorch's padding."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mir_jax.models.kernels.dense import add_bias, apply_dense, multiply_transposed
from mir_jax.models.kernels.primitives import FeatureMap, materialize
from mir_jax.models.kernels.switches import is_kernel_enabled
from mir_jax.models.kernels.winograd import convolve_winograd, select_tile_size


def convolve(x: FeatureMap, kernel: Array, bias: Array | None = None, *, stride: int = 1, dilation: int = 1) -> Array:
    """Compute a zero-padded convolution in the dtype of `x`.

    Args:
        x: The input map.
        kernel: A square kernel of odd size, with axes (y, x, input channel, output channel).
        bias: Added to each output pixel.
        stride: The distance between output pixels.
        dilation: The distance between the kernel's taps.
    """
    center = len(kernel) // 2
    if center == 0 or dilation >= max(x.shape[1:3]):  # only the center tap reaches a pixel
        x = x[:, ::stride, ::stride]
        y = apply_dense(x.reshape(-1, x.shape[-1]), kernel[center, center]).reshape(*x.shape[:3], -1)
    else:
        function = _convolve_optimized if is_kernel_enabled("convolution_gradient") else _convolve_forward
        y = function(x, materialize(kernel.astype(x.dtype)), stride, dilation)
    return y if bias is None else add_bias(y.reshape(-1, len(bias)), bias).reshape(y.shape)


def apply_max_pool(x: FeatureMap) -> Array:
    """Take the maximum of `x` over 3x3 windows with stride 2.

    This is the only form: jax2onnx converts a channels-last `reduce_window` to an invalid graph.
    """
    for axis in (1, 2):
        padded = jnp.pad(x, [(1, 1) if i == axis else (0, 0) for i in range(4)], constant_values=-jnp.inf)
        taps = (jax.lax.slice_in_dim(padded, i, i + x.shape[axis], 2, axis) for i in range(3))
        x = functools.reduce(jnp.maximum, taps)
    return x


def _convolve_reference(x: Array, kernel: Array, stride: int, dilation: int) -> Array:
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(len(kernel) // 2 * dilation,) * 2] * 2,
        rhs_dilation=(dilation, dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def _convolve_forward(x: Array, kernel: Array, stride: int, dilation: int) -> Array:
    """Select the fastest enabled algorithm for these shapes."""
    if x.dtype == jnp.float32 and stride == 1 and len(kernel) == 3:
        tile_size = select_tile_size(x, kernel, dilation)
        if tile_size and is_kernel_enabled("winograd"):
            return convolve_winograd(x, kernel, dilation, tile_size)
        is_mostly_padding = x.shape[-1] >= 64 and dilation < min(x.shape[1:3]) <= 4 * dilation
        if is_mostly_padding and is_kernel_enabled("dilated_convolution"):
            return _convolve_without_padding(x, kernel, dilation)
    # XLA's CPU backend convolves only in float32, but has bfloat16 matrix products.
    if x.dtype == jnp.bfloat16 and x.shape[-1] >= 128 and is_kernel_enabled("im2col_convolution"):
        y = _extract_neighborhoods(x, len(kernel), stride, dilation) @ kernel.reshape(-1, kernel.shape[-1])
        return y.reshape(len(x), -(-x.shape[1] // stride), -1, kernel.shape[-1])
    return _convolve_reference(x, kernel, stride, dilation)


def _extract_neighborhoods(x: Array, size: int, stride: int, dilation: int) -> Array:
    """Return each output pixel's inputs as one row, ordered as a kernel's first three axes (im2col)."""
    _, height, width, _ = x.shape
    offsets = range(0, size * dilation, dilation)
    padded = materialize(jnp.pad(x, ((0, 0), *[(size // 2 * dilation,) * 2] * 2, (0, 0))))
    taps = [padded[:, dy : dy + height : stride, dx : dx + width : stride] for dy in offsets for dx in offsets]
    return materialize(jnp.concatenate(taps, axis=-1)).reshape(-1, len(taps) * x.shape[-1])


def _convolve_without_padding(x: Array, kernel: Array, dilation: int, axis: int = 1) -> Array:
    """Compute a 3x3 convolution that multiplies no padding, along `axis` and then recursively along the next.

    The center tap multiplies the sum of a pixel's three inputs, and the outer taps correct the difference. Two pixels
    that reach only each other have the same sum, so they need three products instead of four, as in Karatsuba's rule.
    """
    if axis == 3:
        return (materialize(x).reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:3], -1)
    size = x.shape[axis]
    # The range of the first pixels of such pairs.
    pair_start = min(max(size - 2 * dilation, 0), dilation)
    pair_stop = min(max(size - dilation, 0), dilation)

    def select_ranges(y: Array, *ranges: tuple[int, int | None]) -> Array:
        return jnp.concatenate([jax.lax.slice_in_dim(y, start, stop, axis=axis) for start, stop in ranges], axis)

    def pad_axis(y: Array, before: int, after: int) -> Array:
        return jnp.pad(y, [(before, after) if i == axis else (0, 0) for i in range(4)])

    def apply_tap(y: Array, tap: Array) -> Array:
        return _convolve_without_padding(y, tap, dilation, axis + 1)

    leading = select_ranges(x, (0, size - dilation))
    trailing = select_ranges(x, (dilation, size))
    unique_range = (0, pair_start + dilation)
    sums = materialize(x + pad_axis(leading, dilation, 0) + pad_axis(trailing, 0, dilation))
    center = apply_tap(select_ranges(sums, unique_range, (pair_stop + dilation, size)), kernel[1])
    return materialize(
        select_ranges(center, unique_range, (pair_start, pair_stop), (pair_start + dilation, None))
        + pad_axis(apply_tap(leading, kernel[0] - kernel[1]), dilation, 0)
        + pad_axis(apply_tap(trailing, kernel[2] - kernel[1]), 0, dilation)
    )


def _convolve_backward(stride: int, dilation: int, residuals: tuple[Array, Array], gradient: Array) -> tuple:
    """Inside a scan, XLA's CPU backend computes its own convolution gradients with unvectorized loops."""
    x, kernel = residuals
    gradient = materialize(gradient)
    neighborhoods = _extract_neighborhoods(x, len(kernel), stride, dilation)
    d_kernel = multiply_transposed(neighborhoods, gradient.reshape(-1, kernel.shape[-1]))
    padding = [(0, 0, 0), *((0, (size - 1) % stride, stride - 1) for size in x.shape[1:3]), (0, 0, 0)]
    upsampled = materialize(jax.lax.pad(gradient, jnp.zeros((), gradient.dtype), padding))
    d_x = _convolve_forward(upsampled, materialize(kernel[::-1, ::-1].swapaxes(2, 3)), 1, dilation)
    return materialize(d_x), materialize(d_kernel.reshape(kernel.shape))


_convolve_optimized = jax.custom_vjp(_convolve_forward, nondiff_argnums=(2, 3))
_convolve_optimized.defvjp(
    lambda x, kernel, stride, dilation: (_convolve_forward(x, kernel, stride, dilation), (x, kernel)),
    _convolve_backward,
)

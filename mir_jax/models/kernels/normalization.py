"""Layer normalization, and the per-channel affine map of batch normalization."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mir_jax.models.kernels.gelu import apply_exact_gelu, compute_gelu_derivative, compute_gelu_value
from mir_jax.models.kernels.primitives import Rows, Vector, materialize, sum_columns, to_float32
from mir_jax.models.kernels.switches import is_kernel_enabled

# Far above any gradient of real pixels, and small enough that the square of a sum over a batch fits in float32.
MAX_NORM_GRADIENT = 1e10


def apply_layer_norm(x: Rows, scale: Vector, bias: Vector, epsilon: float, width: int, activate: bool) -> Rows:
    """Normalize each row. The optimized form saves only `x` and two numbers per row for the gradient.

    Padding and nodata stay exactly zero in an untrained network, whose biases are zero. Each norm multiplies the
    gradient of a zero row by `epsilon ** -0.5`, which overflows in a deep network, so the gradient of `x` is clipped.

    Args:
        x: The rows to normalize. The result has their dtype.
        scale: The factor of each channel.
        bias: The offset of each channel.
        epsilon: Added to the variance.
        width: The number of real channels. Any others are padding, and must be zero in `x`, `scale` and `bias`.
        activate: Whether to apply GELU to the result.
    """
    if is_kernel_enabled("layer_norm"):
        return _apply_layer_norm_optimized(x, scale, bias, epsilon, width, activate)
    x = _clip_in_backward_pass(x)
    mean, inverse_std = _compute_row_statistics(x, epsilon, width)
    z = (to_float32(x) - mean[:, None]) * inverse_std[:, None] * scale + bias
    return materialize((apply_exact_gelu(z) if activate else z).astype(x.dtype))


def scale_and_shift(x: Rows, scale: Vector, shift: Vector) -> Rows:
    """Return `x * scale + shift` in the dtype of `x`."""
    function = _scale_shift_optimized if is_kernel_enabled("scale_shift_gradient") else _scale_shift_reference
    return function(x, *materialize((scale, shift)))


def _clip_gradient(gradient: Array) -> Array:
    return jnp.clip(gradient, -MAX_NORM_GRADIENT, MAX_NORM_GRADIENT)


@jax.custom_vjp
def _clip_in_backward_pass(x: Array) -> Array:
    return x


_clip_in_backward_pass.defvjp(lambda x: (x, None), lambda _, gradient: (_clip_gradient(gradient),))


def _compute_row_statistics(x: Array, epsilon: float, width: int) -> tuple[Array, Array]:
    x = to_float32(x)
    mean, mean_square = materialize((x.sum(1) / width, (x * x).sum(1) / width))
    return mean, jax.lax.rsqrt(jnp.maximum(mean_square - mean * mean, 0) + epsilon)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _apply_layer_norm_optimized(
    x: Array, scale: Array, bias: Array, epsilon: float, width: int, activate: bool
) -> Array:
    return _layer_norm_forward(x, scale, bias, epsilon, width, activate)[0]


def _layer_norm_forward(x: Array, scale: Array, bias: Array, epsilon: float, width: int, activate: bool) -> tuple:
    vectors = materialize((*_compute_row_statistics(x, epsilon, width), scale, bias))
    mean, inverse_std, scale, bias = vectors
    z = (to_float32(x) - mean[:, None]) * inverse_std[:, None] * scale + bias
    return materialize((compute_gelu_value(z, x.dtype) if activate else z).astype(x.dtype)), (x, vectors)


def _layer_norm_backward(epsilon: float, width: int, activate: bool, residuals: tuple, gradient: Array) -> tuple:
    x, vectors = residuals
    mean, inverse_std, scale, bias = jax.lax.optimization_barrier(vectors)  # or XLA stores the forward pass's values

    def normalize_input(copy_index: int) -> Array:
        """Each loop recomputes a copy that XLA cannot merge with the others, so that none is stored."""
        mean_copy, _ = materialize((mean, jnp.float32(copy_index)))
        return (to_float32(x) - mean_copy[:, None]) * inverse_std[:, None]

    if activate:
        gradient = (gradient * compute_gelu_derivative(normalize_input(0) * scale + bias, x.dtype)).astype(x.dtype)
    d_z = to_float32(materialize(gradient))
    shift, stretch = materialize(((d_z * scale).sum(1) / width, (d_z * normalize_input(1) * scale).sum(1) / width))
    d_x = inverse_std[:, None] * (d_z * scale - shift[:, None] - normalize_input(2) * stretch[:, None])
    return materialize((_clip_gradient(d_x).astype(x.dtype), sum_columns(d_z * normalize_input(3)), sum_columns(d_z)))


_apply_layer_norm_optimized.defvjp(_layer_norm_forward, _layer_norm_backward)


def _scale_shift_reference(x: Array, scale: Array, shift: Array) -> Array:
    return materialize((x * scale + shift).astype(x.dtype))


def _scale_shift_backward(residuals: tuple[Array, Array], gradient: Array) -> tuple:
    x, scale = residuals
    gradient = materialize(gradient)
    return (gradient * scale).astype(x.dtype), sum_columns(to_float32(gradient) * x), sum_columns(gradient)


_scale_shift_optimized = jax.custom_vjp(_scale_shift_reference)
_scale_shift_optimized.defvjp(
    lambda x, scale, shift: (_scale_shift_reference(x, scale, shift), (x, scale)), _scale_shift_backward
)

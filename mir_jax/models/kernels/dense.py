"""Affine maps of rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mir_jax.models.kernels.primitives import Rows, Vector, materialize, sum_columns
from mir_jax.models.kernels.switches import is_kernel_enabled

_CHUNK_SIZE = 1024  # rows


def apply_dense(
    x: Float[Array, "n i"], kernel: Float[Array, "i o"], bias: Float[Array, "o"] | None = None
) -> Float[Array, "n o"]:
    """Return `x @ kernel + bias` in the dtype of `x`."""
    multiply = _multiply_with_joint_gradients if is_kernel_enabled("matmul_gradient") else jnp.matmul
    y = multiply(x, materialize(kernel.astype(x.dtype)))
    return y if bias is None else add_bias(y, bias)


def add_bias(x: Rows, bias: Vector) -> Rows:
    """Add `bias` to every row of `x`, keeping the dtype of `x`."""
    add = _add_bias_optimized if is_kernel_enabled("bias_gradient") else _add_bias_reference
    return add(x, materialize(bias))


def multiply_transposed(left: Float[Array, "n i"], right: Float[Array, "n o"]) -> Float[Array, "i o"]:
    """Return `left.T @ right`. The optimized form multiplies chunks of rows that fit the CPU's cache."""
    if not is_kernel_enabled("chunked_product") or len(left) <= _CHUNK_SIZE or len(left) % _CHUNK_SIZE:
        return jax.lax.dot_general(left, right, (((0,), (0,)), ((), ())))
    products = jax.lax.dot_general(
        left.reshape(-1, _CHUNK_SIZE, left.shape[1]),
        right.reshape(-1, _CHUNK_SIZE, right.shape[1]),
        (((1,), (1,)), ((0,), (0,))),
        preferred_element_type=jnp.float32,
    )
    total = sum_columns(materialize(products).reshape(len(products), -1))
    return total.reshape(products.shape[1:]).astype(left.dtype)


@jax.custom_vjp
def _multiply_with_joint_gradients(x: Array, kernel: Array) -> Array:
    """Both gradients are computed together, so that the output gradient can be freed."""
    return x @ kernel


def _multiply_backward(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    gradient = materialize(gradient)
    return materialize((jnp.einsum("no,io->ni", gradient, kernel), multiply_transposed(x, gradient)))


_multiply_with_joint_gradients.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _multiply_backward)


def _add_bias_reference(x: Array, bias: Array) -> Array:
    return (x + bias).astype(x.dtype)


def _add_bias_backward(_: None, gradient: Array) -> tuple[Array, Array]:
    gradient = materialize(gradient)
    return materialize((gradient, sum_columns(gradient)))


_add_bias_optimized = jax.custom_vjp(_add_bias_reference)
_add_bias_optimized.defvjp(lambda x, bias: (_add_bias_reference(x, bias), None), _add_bias_backward)

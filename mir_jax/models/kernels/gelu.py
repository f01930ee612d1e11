"""GELU and its derivative."""

import functools
import math
from collections.abc import Callable
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mir_jax.models.kernels.primitives import Rows, materialize, to_float32
from mir_jax.models.kernels.switches import is_kernel_enabled

_SATURATION = 4.0  # beyond this magnitude, GELU is 0 or its input to within 2e-4


def apply_gelu(x: Rows) -> Rows:
    """Apply GELU, exact to within the rounding of `x`. The optimized form saves only `x` for the gradient."""
    if is_kernel_enabled("gelu_gradient"):
        return _apply_gelu_optimized(x)
    return materialize(apply_exact_gelu(to_float32(x)).astype(x.dtype))


def apply_exact_gelu(z: Array) -> Array:
    """Apply the reference form of GELU to the float32 array `z`."""
    return z * _compute_normal_cdf(z)


def compute_gelu_value(z: Array, dtype: np.dtype) -> Array:
    """Return GELU of the float32 array `z`, accurate to the rounding of `dtype`."""
    return z * _approximate_cdf(z) if _uses_polynomial(dtype) else apply_exact_gelu(z)


def compute_gelu_derivative(z: Array, dtype: np.dtype) -> Array:
    """Return GELU's derivative at the float32 array `z`, accurate to the rounding of `dtype`."""
    if _uses_polynomial(dtype):
        return _approximate_derivative(z)
    return _compute_normal_cdf(z) + z * jnp.exp(-0.5 * z * z) * (2 * math.pi) ** -0.5


def _compute_normal_cdf(z: Array) -> Array:
    return 0.5 + 0.5 * jax.lax.erf(z * math.sqrt(0.5))


def _uses_polynomial(dtype: np.dtype) -> bool:
    """A short polynomial is within the rounding of bfloat16, and cheaper than `erf`."""
    return dtype == jnp.bfloat16 and is_kernel_enabled("polynomial_gelu")


def _fit_odd_polynomial(function: Callable[[float], float], term_count: int) -> Callable[[Array], Array]:
    """Fit a `function` that is odd about (0, 1/2), 0 below `-_SATURATION` and 1 above `_SATURATION`."""
    nodes = np.cos(np.linspace(0, np.pi / 2, 200, endpoint=False))
    targets = [0.5, *(function(_SATURATION * node) - 0.5 for node in nodes[1:])]
    weights = np.array([1e3] + [1] * 199)  # the end points must be exact, because they multiply large inputs
    powers = nodes[:, None] ** np.arange(2 * term_count - 1, 0, -2)
    coefficients = np.linalg.lstsq(powers * weights[:, None], targets * weights)[0].tolist()

    def evaluate_polynomial(z: Array) -> Array:
        t = jax.lax.clamp(-1.0, z * (1 / _SATURATION), 1.0)
        return 0.5 + t * functools.reduce(lambda total, coefficient: total * (t * t) + coefficient, coefficients)

    return evaluate_polynomial


_approximate_cdf = _fit_odd_polynomial(NormalDist().cdf, 8)
_approximate_derivative = _fit_odd_polynomial(lambda z: NormalDist().cdf(z) + z * NormalDist().pdf(z), 9)


@jax.custom_vjp
def _apply_gelu_optimized(x: Array) -> Array:
    return materialize(compute_gelu_value(to_float32(x), x.dtype).astype(x.dtype))


def _gelu_backward(x: Array, gradient: Array) -> tuple[Array]:
    one = jax.lax.optimization_barrier(jnp.float32(1))  # prevents XLA from storing the forward pass's `erf`
    return (materialize((gradient * compute_gelu_derivative(to_float32(x) * one, x.dtype)).astype(x.dtype)),)


_apply_gelu_optimized.defvjp(lambda x: (_apply_gelu_optimized(x), x), _gelu_backward)

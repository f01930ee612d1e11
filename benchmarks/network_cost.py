"""A network's parameter count, operation count and inference time, with random weights."""

import math
import time
from statistics import median
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from mir_jax.models.compute import create_compute_config
from mir_jax.models.kernels import disable_cpu_kernels
from mir_jax.models.layers import Params
from mir_jax.models.network import Network, cast_for_inference, compute_logits, count_parameters, get_parameter_shapes
from mir_jax.runtime import sharding
from mir_jax.runtime.allocator import retain_freed_memory

_CONSTANT_LEAVES = {"variance": 1, "spread": 1, "refinements": 4}  # by name; a random value would be invalid
_TIMED_CALL_COUNT = 5


class NetworkCost(NamedTuple):
    parameter_count: int
    mac_count: float  # multiply-accumulates in the plain matrix products and convolutions, for one image
    seconds: float  # the median for one image


def generate_random_params(network: Network) -> Params:
    rng = np.random.default_rng(0)

    def generate_leaf(path: tuple, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key in _CONSTANT_LEAVES:
            return np.full(leaf.shape, _CONSTANT_LEAVES[path[-1].key], np.float32)
        return 0.05 * rng.standard_normal(leaf.shape, np.float32)

    return jax.tree.map_with_path(generate_leaf, get_parameter_shapes(network))


def count_matmul_flops(jaxpr: Jaxpr) -> float:
    """Count the operations in the matrix products and convolutions of `jaxpr`, or return NaN if a `while` has any."""
    total = 0.0
    for equation in jaxpr.eqns:
        primitive = equation.primitive.name
        if primitive == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            input_shape = equation.invars[0].aval.shape
            total += 2 * equation.outvars[0].aval.size * math.prod(input_shape[axis] for axis in contracted_axes)
        elif primitive == "conv_general_dilated":
            kernel_shape = equation.invars[1].aval.shape  # with the output channels last
            total += 2 * equation.outvars[0].aval.size * math.prod(kernel_shape[:-1])
        body_count = sum(map(count_matmul_flops, jaxprs_in_params(equation.params)))
        if body_count:
            total += math.nan if primitive == "while" else body_count * equation.params.get("length", 1)
    return total


def measure_network_cost(backbone: str, head: str, step_count: int, crop: int) -> NetworkCost:
    """Measure inference on one RGB image, at the default precision.

    Args:
        backbone: A key of `BACKBONES`.
        head: A key of `HEADS`.
        step_count: The number of steps, each of one class.
        crop: The image's side in pixels.
    """
    sharding.configure_jax()
    network = Network(backbone, head, (1,) * step_count, crop, 3, create_compute_config("auto", training=False))
    params = generate_random_params(network)
    image = np.zeros((1, crop, crop, 3), np.float32)
    with disable_cpu_kernels():
        flop_count = count_matmul_flops(jax.make_jaxpr(compute_logits, static_argnums=0)(network, params, image).jaxpr)

    forward = sharding.jit(compute_logits, static_argnums=0)
    device_params = jax.device_put(cast_for_inference(network, params))
    durations = []
    with retain_freed_memory():
        for _ in range(1 + _TIMED_CALL_COUNT):  # The first call compiles.
            start = time.perf_counter()
            forward(network, device_params, image).block_until_ready()
            durations.append(time.perf_counter() - start)
    return NetworkCost(count_parameters(network), flop_count / 2, median(durations[1:]))

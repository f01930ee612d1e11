"""Parameter groups: how a module tells shared code to initialize, decay and cast each of its parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.traverse_util import flatten_dict
from jaxtyping import Array

Params = dict[str, Any]  # a nested dict of arrays
# Takes the shape of the leaf, the shape of one block's tensor in it, and a generator. NumPy draws the values,
# because XLA takes longer to compile a draw.
Initializer = Callable[[tuple[int, ...], tuple[int, ...], np.random.Generator], np.ndarray]


def _fill_zeros(shape: tuple[int, ...], _: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return np.zeros(shape, np.float32)


def _fill_ones(shape: tuple[int, ...], _: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return np.ones(shape, np.float32)


def _draw_small_normal(shape: tuple[int, ...], _: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * 0.02


def _draw_he_normal(shape: tuple[int, ...], block_shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(block_shape[:-1]))


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    """The treatment of a parameter."""

    initializer: Initializer
    weight_decay: bool = True
    low_precision: bool = False  # only used in the compute dtype, so that frozen copies can be stored in it
    running_statistic: bool = False  # updated by the forward pass instead of a gradient
    stacked: bool = False  # its first axis indexes the blocks of a scan; `scan_blocks` sets this

    def initialize_leaf(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Return the float32 initial value of a leaf of `shape`, drawn from `rng`."""
        return self.initializer(shape, shape[1:] if self.stacked else shape, rng)


BIAS = ParameterGroup(initializer=_fill_zeros)
EMBEDDING = ParameterGroup(initializer=_draw_small_normal)  # also small matrices that are used in float32
POSITION_BIAS = replace(EMBEDDING, weight_decay=False)
TRANSFORMER_KERNEL = replace(EMBEDDING, low_precision=True)
FLOAT32_KERNEL = ParameterGroup(initializer=_draw_he_normal)
CONVOLUTION_KERNEL = replace(FLOAT32_KERNEL, low_precision=True)
NORM_SCALE = ParameterGroup(initializer=_fill_ones, weight_decay=False)
NORM_BIAS = replace(BIAS, weight_decay=False)
RUNNING_MEAN = replace(NORM_BIAS, running_statistic=True)
RUNNING_VARIANCE = replace(NORM_SCALE, running_statistic=True)


class DeclaredParameter(struct.PyTreeNode, nn.meta.AxisMetadata):
    """The Flax metadata box that carries a parameter's group out of `Module.init`."""

    value: Any
    group: ParameterGroup = struct.field(pytree_node=False)

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> "DeclaredParameter":
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict) -> "DeclaredParameter":
        return self.replace(group=replace(self.group, stacked=True))

    def remove_axis(self, index: int, params: dict) -> "DeclaredParameter":
        return self.replace(group=replace(self.group, stacked=False))


def declare_parameter(module: nn.Module, name: str, shape: tuple[int, ...], group: ParameterGroup) -> Array:
    """Declare a parameter and return its value. `network.initialize_missing_params` draws initial values.

    Args:
        module: The module that owns the parameter.
        name: The leaf's name, which is part of the stored format.
        shape: The leaf's shape, without the axis that a scan adds.
        group: Its treatment.
    """
    return cast(Array, module.param(name, lambda _: DeclaredParameter(jnp.zeros(shape), group)))  # Flax unboxes it


def collect_declarations(tree: Params) -> dict[tuple[str, ...], DeclaredParameter]:
    """Flatten the parameter `tree` that `Module.init` returned, and check that every leaf has a group."""
    declarations = flatten_dict(tree)
    for path, leaf in declarations.items():
        if not isinstance(leaf, DeclaredParameter):
            raise TypeError(f"The parameter {'/'.join(path)} has no group. Create it with `declare_parameter`.")
    return declarations

"""One optimizer update, as one jitted function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from mir_jax.legend import NO_DATA
from mir_jax.methods.base import GradientMethod, LossTerms
from mir_jax.methods.inputs import BatchInputs, Step, UpdateInputs
from mir_jax.models.network import Network, get_weight_decay_mask, merge_params, normalize_images, use_network_precision
from mir_jax.models.params import Params
from mir_jax.runtime.sharding import DeviceMesh, jit


class TrainState(NamedTuple):
    """The arrays that an update changes."""

    params: Params
    optimizer: Any
    method_state: Params = {}  # noqa: RUF012


class StepConstants(NamedTuple):
    """The arrays that are constant during a step."""

    teacher: Params | None
    mean: Array | np.ndarray
    std: Array | np.ndarray
    key: Array | np.ndarray  # raw key data
    rates: Any = 1.0  # each subtree's multiple of the learning rate: a prefix of the parameter tree
    frozen_params: Params = {}  # noqa: RUF012


def create_optimizer(weight_decay: float, network: Network) -> optax.GradientTransformation:
    """Create AdamW without its learning rate, which is an argument of the update so that all schedules share a program.

    Args:
        weight_decay: The decoupled weight decay.
        network: Its parameter groups say which leaves decay.
    """
    mask = functools.partial(get_weight_decay_mask, network)
    return optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(weight_decay, mask))


def compute_loss_terms(
    network: Network,
    method: GradientMethod,
    step: Step,
    state: TrainState,
    constants: StepConstants,
    batch: dict,
    key: Array | None,
) -> tuple[LossTerms, Params]:
    """Return the method's loss terms on a batch, and batch norm's next statistics.

    Args:
        network: The student.
        method: Defines the objective.
        step: The step being learned.
        state: The trainable parameters and the method's state.
        constants: The teacher, the normalization and the frozen parameters.
        batch: Raw "image" (batch, band, y, x) and "labels", and optionally "supports" with the same two keys.
        key: Enables drop path and dropout.
    """

    def normalize_tiles(tiles: dict) -> tuple[Array, Array]:
        valid = tiles["labels"] != NO_DATA
        return normalize_images(tiles["image"], valid, constants.mean, constants.std), tiles["labels"]

    images, labels = normalize_tiles(batch)
    supports = None
    if batch.get("supports"):
        supports = normalize_tiles(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch["supports"]))
    inputs = BatchInputs(
        step=step,
        network=network,
        params=merge_params(constants.frozen_params, state.params),
        teacher=constants.teacher,
        method_state=state.method_state,
        key=key,
        images=images,
        labels=labels,
        supports=supports,
    )
    return method.compute_objective(inputs)


def create_update(
    network: Network,
    method: GradientMethod,
    step: Step,
    optimizer: optax.GradientTransformation,
    mesh: DeviceMesh,
    microbatch_count: int = 1,
) -> Any:
    """Create the jitted function from (state, constants, batch, learning rate) to (next state, loss terms).

    It donates the state, and derives its random key from the iteration number.

    Args:
        network: The student.
        method: Defines the objective.
        step: The step being learned.
        optimizer: Turns gradients into update directions.
        mesh: The devices.
        microbatch_count: The batch is processed in this many parts, whose gradients are averaged.
    """

    def apply_update(
        state: TrainState, constants: StepConstants, batch: dict, learning_rate: Array
    ) -> tuple[TrainState, LossTerms]:
        iteration = optax.tree_utils.tree_get(state.optimizer, "count")
        key = jax.random.fold_in(jax.random.wrap_key_data(jnp.asarray(constants.key)), iteration)

        def compute_loss(params: Params, batch: dict, key: Array) -> tuple[Array, tuple[LossTerms, Params]]:
            trial_state = state._replace(params=params)
            terms, statistics = compute_loss_terms(network, method, step, trial_state, constants, batch, key)
            return sum(terms.values(), jnp.zeros(())), (terms, statistics)

        def compute_penalty(params: Params) -> tuple[Array, LossTerms]:
            terms = method.compute_penalties(params, state.method_state)
            return sum(terms.values(), jnp.zeros(())), terms

        compute_gradients = functools.partial(jax.grad(compute_loss, has_aux=True), state.params)
        gradients, (terms, statistics) = _average_over_microbatches(compute_gradients, batch, key, microbatch_count)
        penalty_gradients, penalties = jax.grad(compute_penalty, has_aux=True)(state.params)
        total_gradients = optax.tree_utils.tree_add(gradients, penalty_gradients) if penalties else gradients
        directions, optimizer_state = optimizer.update(total_gradients, state.optimizer, state.params)
        changes = jax.tree.map(
            lambda factor, subtree: optax.tree_utils.tree_scale(-learning_rate * factor, subtree),
            constants.rates,
            directions,
        )
        params = merge_params(optax.apply_updates(state.params, changes), statistics)
        inputs = UpdateInputs(iteration=iteration + 1, gradients=gradients, before=state.params, after=params)
        next_state = TrainState(params, optimizer_state, method.after_update(state.method_state, inputs))
        terms |= penalties
        return next_state, {"loss": sum(terms.values()), **terms}

    def update(*arguments: Any) -> tuple[TrainState, LossTerms]:
        with use_network_precision(network):
            return apply_update(*arguments)

    return jit(update, training=True, donate_argnums=0, out_shardings=mesh.replicated)


def _average_over_microbatches(function: Callable, batch: dict, key: Array, microbatch_count: int) -> Any:
    """Average `function(microbatch, key)` over sequential microbatches, each weighted by its valid pixel count."""
    if microbatch_count == 1:
        return function(batch, key)
    pixel_counts = jnp.maximum((batch["labels"] != NO_DATA).sum((1, 2)), 1e-6)

    def evaluate_microbatch(index: Array | int) -> Any:
        def select_tiles(x: Array) -> Array:
            """Take every nth tile, so that each device keeps a shard."""
            return x.reshape(-1, microbatch_count, *x.shape[1:])[:, index]

        # An episode needs all of its supports, so they are not split.
        microbatch = batch | {name: select_tiles(batch[name]) for name in ("image", "labels")}
        result = function(microbatch, jax.random.fold_in(key, index))
        return optax.tree_utils.tree_scale(select_tiles(pixel_counts).sum() / pixel_counts.sum(), result)

    zeros = optax.tree_utils.tree_zeros_like(jax.eval_shape(evaluate_microbatch, 0))
    return jax.lax.fori_loop(
        0, microbatch_count, lambda index, total: optax.tree_utils.tree_add(total, evaluate_microbatch(index)), zeros
    )

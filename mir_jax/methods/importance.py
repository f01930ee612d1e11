"""EWC, PI and RW, as defined in MiB's released code: penalize each old parameter's change by its importance.

The keys of the method state are stored in checkpoints, and those of the memory in models.
"""

import functools
import operator
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from mir_jax.methods.base import BaseMethod, LossTerms
from mir_jax.methods.finetune import FineTune
from mir_jax.methods.inputs import StepInputs, UpdateInputs
from mir_jax.models.layers import Params
from mir_jax.models.network import Network, get_parameter_groups, merge_params


def normalize_min_max(tree: Params, network: Network) -> Params:
    """Rescale each tensor of `tree` to the range [0, 1].

    Args:
        tree: Values for a subset of the parameters of `network`.
        network: Declares which leaves stack the tensors of a scan's blocks. Each block is rescaled separately.
    """
    groups = get_parameter_groups(network)

    def normalize_leaf(path: tuple, leaf: np.ndarray) -> np.ndarray:
        group: Any = functools.reduce(operator.getitem, (entry.key for entry in path), groups)
        axes = tuple(range(1 if group.stacked else 0, leaf.ndim))
        minimum = leaf.min(axes, keepdims=True)
        maximum = leaf.max(axes, keepdims=True)
        return (leaf - minimum) / (maximum - minimum + np.float32(1e-8))

    return jax.tree.map_with_path(normalize_leaf, tree)


def _fill_missing_leaves(tree: Params, params: Params, fill_value: float = 0) -> Params:
    """Extend `tree` to the structure of `params` with leaves of `fill_value`."""
    return merge_params(jax.tree.map(lambda leaf: np.full_like(leaf, fill_value), params), tree)


@dataclass(frozen=True, kw_only=True)
class ImportanceRegularizedMethod(FineTune):
    """Cross-entropy, plus `penalty_weight * sum(importance * (params - initial_params) ** 2)`.

    Attributes:
        penalty_weight: The weight of the penalty. A parameter that the step adds has importance 0.
    """

    penalty_weight: float = 500.0

    @abstractmethod
    def compute_importance(self, memory: Params, network: Network) -> Params:
        """Return the importance of each old parameter of `network`, from the previous step's `memory`."""

    @abstractmethod
    def initialize_accumulators(self, inputs: StepInputs) -> Params:
        """Return the method state from which `after_step` computes the next memory."""

    def get_first_step_method(self) -> BaseMethod:
        return replace(self, penalty_weight=type(self).penalty_weight)

    def before_step(self, inputs: StepInputs) -> tuple[Params, Params]:
        method_state = {"start": inputs.params, **self.initialize_accumulators(inputs)}
        if not inputs.step.is_first:
            importance = self.compute_importance(inputs.memory, inputs.network)
            method_state["importance"] = _fill_missing_leaves(importance, inputs.params)
        return inputs.params, method_state

    def compute_penalties(self, params: Params, method_state: Params) -> LossTerms:
        if "importance" not in method_state:
            return {}

        def compute_penalty(importance: Array, value: Array, initial_value: Array) -> Scalar:
            return (importance * jnp.square(value - initial_value)).sum()

        penalties = jax.tree.map(compute_penalty, method_state["importance"], params, method_state["start"])
        return {"penalty": self.penalty_weight * jnp.stack(jax.tree.leaves(penalties)).sum()}


@dataclass(frozen=True, kw_only=True)
class EWC(ImportanceRegularizedMethod):
    """Elastic weight consolidation (Kirkpatrick et al., 2017).

    The importance is the diagonal Fisher information. It starts at 1, carries over between steps, and each update
    sets `fisher = 0.9 * gradient**2 + 0.1 * fisher`.
    """

    required_memory_keys: ClassVar[tuple[str, ...]] = ("fisher",)

    def compute_importance(self, memory: Params, network: Network) -> Params:
        return normalize_min_max(memory["fisher"], network)

    def initialize_accumulators(self, inputs: StepInputs) -> Params:
        return {"fisher": _fill_missing_leaves(inputs.memory.get("fisher", {}), inputs.params, 1)}

    def after_update(self, method_state: Params, inputs: UpdateInputs) -> Params:
        def update_fisher(fisher: Array, gradient: Array) -> Array:
            return 0.9 * gradient * gradient + 0.1 * fisher

        return method_state | {"fisher": jax.tree.map(update_fisher, method_state["fisher"], inputs.gradients)}

    def after_step(self, inputs: StepInputs, method_state: Params) -> tuple[Params, Params]:
        return inputs.params, {"fisher": method_state["fisher"]}


@dataclass(frozen=True, kw_only=True)
class PathIntegral(ImportanceRegularizedMethod):
    """Synaptic intelligence (Zenke et al., 2017).

    A parameter's gain is its contribution to the decrease of the loss, `sum(-gradient * update)`. Each step adds
    `max(0, gain / displacement**2)` to the importance.
    """

    required_memory_keys = ("path",)

    def compute_importance(self, memory: Params, network: Network) -> Params:
        return normalize_min_max(memory["path"], network)

    def initialize_accumulators(self, inputs: StepInputs) -> Params:
        return {"gain": _fill_missing_leaves({}, inputs.params)}

    def after_update(self, method_state: Params, inputs: UpdateInputs) -> Params:
        def update_gain(gain: Array, gradient: Array, before: Array, after: Array) -> Array:
            return gain + gradient * (before - after)

        gains = jax.tree.map(update_gain, method_state["gain"], inputs.gradients, inputs.before, inputs.after)
        return method_state | {"gain": gains}

    def after_step(self, inputs: StepInputs, method_state: Params) -> tuple[Params, Params]:
        def update_total(total: np.ndarray, gain: np.ndarray, end: np.ndarray, start: np.ndarray) -> np.ndarray:
            return total + np.maximum(0, gain / (np.square(end - start) + np.float32(1e-20)))

        totals = _fill_missing_leaves(inputs.memory.get("path", {}), inputs.params)
        totals = jax.tree.map(update_total, totals, method_state["gain"], inputs.params, method_state["start"])
        return inputs.params, {"path": totals}


@dataclass(frozen=True, kw_only=True)
class RiemannianWalk(EWC):
    """Riemannian walk (Chaudhry et al., 2018).

    The importance is EWC's plus a score, which sums `-gradient * displacement / (fisher * displacement**2 / 2)`.
    After a step, the score is clipped at 0 and averaged with the previous step's.

    Attributes:
        interval: The number of updates over which each displacement is measured.
    """

    required_memory_keys = ("fisher", "score")
    penalty_weight: float = 100.0
    interval: int = 10

    def compute_importance(self, memory: Params, network: Network) -> Params:
        fisher = super().compute_importance(memory, network)
        return jax.tree.map(np.add, fisher, normalize_min_max(memory["score"], network))

    def initialize_accumulators(self, inputs: StepInputs) -> Params:
        scores = _fill_missing_leaves({}, inputs.params)
        return super().initialize_accumulators(inputs) | {"score": scores, "snapshot": inputs.params}

    def after_update(self, method_state: Params, inputs: UpdateInputs) -> Params:
        state = super().after_update(method_state, inputs)
        is_interval_end = inputs.iteration % self.interval == 0

        def update_score(score: Array, gradient: Array, fisher: Array, snapshot: Array, value: Array) -> Array:
            increment = gradient * (snapshot - value) / (0.5 * fisher * jnp.square(value - snapshot) + 1e-8)
            return score + jnp.where(is_interval_end, increment, 0)

        def update_snapshot(snapshot: Array, value: Array) -> Array:
            return jnp.where(is_interval_end, value, snapshot)

        snapshots = state["snapshot"]
        scores = jax.tree.map(update_score, state["score"], inputs.gradients, state["fisher"], snapshots, inputs.after)
        return state | {"score": scores, "snapshot": jax.tree.map(update_snapshot, snapshots, inputs.after)}

    def after_step(self, inputs: StepInputs, method_state: Params) -> tuple[Params, Params]:
        scores = jax.tree.map(lambda score: np.maximum(score, 0), method_state["score"])
        previous_scores = merge_params(scores, inputs.memory.get("score", {}))
        mean_scores = jax.tree.map(lambda score, previous: (score + previous) / 2, scores, previous_scores)
        return inputs.params, {"fisher": method_state["fisher"], "score": mean_scores}

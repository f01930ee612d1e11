"""The step interface, and its implementation for methods that train by gradient descent.

The records that the hooks receive are in `inputs.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Scalar

from mir_jax.methods.inputs import BatchInputs, LossInputs, Step, StepInputs, UpdateInputs
from mir_jax.models.layers import BatchNormMode, Outputs, Params
from mir_jax.models.network import Network, apply_network
from mir_jax.models.registry import HEADS, HeadKind
from mir_jax.models.resize import compute_coverage, upsample_logits

LossTerms = dict[str, Scalar]  # named and weighted. The loop minimizes their sum, and logs each.


class FeatureBatch(NamedTuple):
    """The features of sampled pixels."""

    features: np.ndarray  # (sample, feature)
    labels: np.ndarray  # a channel, or IGNORE
    weights: np.ndarray  # the total weight of the pixels that each sample represents; 0 for padding


class StepContext(Protocol):
    """One step's inputs, and the operations on its tiles that a method can run."""

    step: Step
    network: Network  # with the step's channels
    previous: Params  # the previous step's weights, or the pretrained ones
    memory: Params  # what the previous step returned
    seed: int

    def count_labels(self) -> np.ndarray:
        """Return the pixel count of each of the 256 labels, as channels, in the data that the step may know of."""

    def sample_features(
        self, function: Callable, network: Network, params: Params, label_weights: np.ndarray
    ) -> Iterator[FeatureBatch]:
        """Make one pass over a sample of the tiles, and yield the features of a sample of their pixels.

        Args:
            function: `function(network, params, encoded_images, coordinates)` returns (batch, sample, feature).
            network: Passed to `function`.
            params: Passed to `function`.
            label_weights: The expected total weight of the samples of each of the 256 labels.
        """

    def create_step_inputs(self) -> StepInputs:
        """Initialize the step's new parameters as the recipe says, and return the inputs of the step hooks."""

    def run_updates(
        self, method: "GradientMethod", params: Params, method_state: Params, teacher: Params | None
    ) -> tuple[Params, Params]:
        """Run the training loop, from any checkpoint, and return the final `params` and `method_state`."""


@dataclass(frozen=True, kw_only=True)
class BaseMethod(ABC):
    """A method: a frozen dataclass whose fields are its hyperparameters."""

    supported_head_kinds: ClassVar[tuple[HeadKind, ...]] = ("tokens", "linear")
    required_top_head: ClassVar[str | None] = None  # if set, its classes go in this head, which is stacked on any other
    defaults: ClassVar[Mapping[str, Any]] = {}  # options, where they differ from the defaults of `Settings`
    required_memory_keys: ClassVar[tuple[str, ...]] = ()  # a later step is refused if the memory lacks one

    @abstractmethod
    def fit_step(self, context: StepContext) -> tuple[Params, Params]:
        """Learn one step from `context`, and return the parameters and the memory to store."""

    def uses_gradient_updates(self, step: Step) -> bool:
        """Return whether `step` runs the training loop. A step that does not is cheap enough to cross-validate."""
        return False

    def get_first_step_method(self) -> "BaseMethod":
        """Return the simplest method that gives the same first step, so that experiments can share that step."""
        return self


@dataclass(frozen=True, kw_only=True)
class GradientMethod(BaseMethod):
    """A method that the training loop runs.

    Its `method_state` is a tree of arrays that lasts for one step. Its memory is stored with the model.
    """

    teacher: ClassVar[Literal["previous", "started"] | None] = "previous"  # "started" is what `before_step` returned
    frozen_subtrees: ClassVar[tuple[str, ...]] = ()  # the names of subtrees that no update changes
    learning_rate: ClassVar[float | None] = None  # the default, if it is not the backbone's

    def fit_step(self, context: StepContext) -> tuple[Params, Params]:
        inputs = context.create_step_inputs()
        params, method_state = self.before_step(inputs)
        if self.uses_gradient_updates(context.step):
            teacher = None
            if self.teacher and not context.step.is_first:
                teacher = context.previous if self.teacher == "previous" else params
            params, method_state = context.run_updates(self, params, method_state, teacher)
        return self.after_step(replace(inputs, params=params), method_state)

    @abstractmethod
    def compute_objective(self, x: BatchInputs) -> tuple[LossTerms, Params]:
        """Return the losses on the batch `x`, and batch norm's next statistics."""

    def compute_penalties(self, params: Params, method_state: Params) -> LossTerms:
        """Return further loss terms of `params`, whose gradient is not passed to `after_update`."""
        return {}

    def before_step(self, x: StepInputs) -> tuple[Params, Params]:
        """Return the initial parameters and the initial `method_state`."""
        return x.params, {}

    def after_update(self, method_state: Params, x: UpdateInputs) -> Params:
        """Return the `method_state` after the update `x`."""
        return method_state

    def after_step(self, x: StepInputs, method_state: Params) -> tuple[Params, Params]:
        """Return the parameters and the memory to store, given the final `method_state`."""
        return x.params, {}

    def uses_gradient_updates(self, step: Step) -> bool:
        return True

    def get_support_count(self) -> int:
        """Return how many further tiles of each class a batch has as its `supports`."""
        return 0

    def get_batch_norm_mode(self, step: Step) -> BatchNormMode:
        """Return the statistics that batch norm uses in the updates of `step`."""
        return "batch"

    def get_learning_rate_factor(self, step: Step, iteration: int, iterations: int) -> float:
        """Return the fraction of the peak rate: MMSegmentation's linear warm-up and decay, scaled for short runs.

        Args:
            step: The step.
            iteration: From 0.
            iterations: The step's length.
        """
        warm_up_iterations = min(1500, iterations / 10)
        return (1 - iteration / iterations) * min(1, 1e-6 + iteration / warm_up_iterations * (1 - 1e-6))


@dataclass(frozen=True, kw_only=True)
class Method(GradientMethod):
    """A gradient method that is defined by losses on the outputs of the student and the teacher."""

    @abstractmethod
    def losses(self, x: LossInputs) -> LossTerms:
        """Return the named, weighted loss terms on the batch `x`."""

    def compute_objective(self, x: BatchInputs) -> tuple[LossTerms, Params]:
        image_size = x.labels.shape[1:]

        def apply_at_full_resolution(network: Network, params: Params, key: Array | None) -> Outputs:
            outputs = apply_network(network, params, x.images, key)
            return replace(outputs, logits=upsample_logits(outputs.logits, image_size))

        student = apply_at_full_resolution(x.network, x.params, x.key)
        teacher = None
        if x.teacher is not None:
            is_previous = self.teacher == "previous"
            teacher_network = x.network.teacher if is_previous else x.network.clone(batch_norm_mode="stored")
            teacher = apply_at_full_resolution(teacher_network, x.teacher, None)
        inputs = LossInputs(
            step=x.step,
            labels=x.labels,
            student=student,
            teacher=teacher,
            params=x.params,
            method_state=x.method_state,
            key=None if x.key is None else jax.random.fold_in(x.key, 2),
        )
        terms = self.losses(inputs)
        if student.auxiliary is not None:
            auxiliary_inputs = replace(inputs, student=Outputs(logits=upsample_logits(student.auxiliary, image_size)))
            weight = HEADS[x.network.head].auxiliary_loss_weight
            terms["auxiliary"] = weight * auxiliary_inputs.cross_entropy(unbiased=True)
        return terms, student.statistics


def get_new_channels(network: Network) -> range:
    """Return the output channels that the last step of `network` added."""
    return range(sum(network.step_class_counts[:-1]) + 1, sum(network.step_class_counts) + 1)


def compute_class_coverage(labels: Array, channels: range, feature_map: Array) -> Array:
    """Return the fraction of each cell of `feature_map` whose `labels` are each of `channels`: (batch, y, x, k)."""
    return compute_coverage(labels[..., None] == np.array(channels), feature_map)

"""Cosine prototypes: weight imprinting (Qi et al., 2018), and PIFS (Cermelli et al., 2021), which then fine-tunes."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mir_jax.losses import distillation_among_old
from mir_jax.methods.base import BaseMethod, LossTerms, Method, compute_class_coverage
from mir_jax.methods.inputs import LossInputs, Step, StepInputs
from mir_jax.models.layers import BatchNormMode, Params, normalize_vectors
from mir_jax.models.network import EncodedImages, Network, apply_network, merge_params

MAX_BASE_TILE_COUNT = 1024  # The first step's prototypes are averaged over at most this many tiles.
MAX_DISTILLATION_LOSS = 10  # As in PIFS's released code, a weighted term above this is dropped from its update.


def _sum_unit_features(network: Network, params: Params, images: EncodedImages, labels: Array) -> Array:
    """Sum the L2-normalized features over each channel's pixels. The shape is (tile, channel, feature)."""
    features = apply_network(network, params, images).features
    coverage = compute_class_coverage(labels, range(sum(network.step_class_counts) + 1), features)
    return jnp.einsum("byxk,byxd->bkd", coverage, normalize_vectors(features))


@dataclass(frozen=True, kw_only=True)
class Imprint(Method):
    """Train the first step. A later class's weights are its prototype: the normalized mean of its shots' features.

    Attributes:
        imprint_base: Whether the second step also replaces the first step's weights with prototypes, which the
            papers do not. Trained weights need only rank their classes, so their cosine with every feature can be
            low, and an imprinted class then has the largest logit nearly everywhere.
    """

    supported_head_kinds = ("cosine",)
    defaults: ClassVar = {"head": "pifs"}
    imprint_base: bool = True

    def get_first_step_method(self) -> BaseMethod:
        return Imprint()

    def losses(self, inputs: LossInputs) -> LossTerms:
        return {"ce": inputs.cross_entropy(unbiased=True)}

    def uses_gradient_updates(self, step: Step) -> bool:
        return step.is_first

    def before_step(self, inputs: StepInputs) -> tuple[Params, Params]:
        """In a later step, imprint the new classes. Every shot has the same weight, whatever its area."""
        if inputs.step.is_first:
            return inputs.params, {}
        tile_sums = inputs.map_tiles(_sum_unit_features, inputs.params)
        class_sums = []
        for channel, shots in inputs.shots.items():
            shot_sums = np.stack([tile_sums[tile_indices, channel].sum(0) for tile_indices in shots])
            class_sums.append(normalize_vectors(jnp.asarray(shot_sums)).sum(0))
        prototypes = np.asarray(normalize_vectors(jnp.stack(class_sums)))
        head = {f"output{len(inputs.network.step_class_counts)}": {"weights": prototypes.T}}
        if self.imprint_base and "base" in inputs.memory:
            head["output1"] = {"weights": inputs.memory["base"]}
        return merge_params(inputs.params, {"head": head}), {}

    def after_step(self, inputs: StepInputs, method_state: Params) -> tuple[Params, Params]:
        """After the first step, store its prototypes. A channel without pixels keeps its trained weights."""
        if not inputs.step.is_first:
            return inputs.params, {}
        class_sums = inputs.map_tiles(_sum_unit_features, inputs.params, max_tile_count=MAX_BASE_TILE_COUNT).sum(0)
        prototypes = normalize_vectors(jnp.asarray(class_sums))
        trained_weights = inputs.params["head"]["output1"]["weights"]
        return inputs.params, {"base": np.where(class_sums.any(1), prototypes.T, trained_weights)}


@dataclass(frozen=True, kw_only=True)
class PIFS(Imprint):
    """Imprint, then fine-tune on the shots under batch renormalization, with the imprinted model as the teacher.

    Shots need not label the old classes, so the cross-entropy is MiB's, as in the authors' runs with background shift.

    Attributes:
        distill_weight: The weight of the distillation loss, which is first divided by the channel count.
        later_rate: The learning rate of later steps, as a fraction of the first step's.
    """

    teacher = "started"
    distill_weight: float = 10.0
    later_rate: float = 0.1

    def losses(self, inputs: LossInputs) -> LossTerms:
        terms = super().losses(inputs)
        if inputs.teacher is not None:
            teacher_logits = inputs.teacher.logits
            pixel_losses = distillation_among_old(inputs.student.logits, teacher_logits) / teacher_logits.shape[1]
            loss = self.distill_weight * inputs.reduce_distillation_loss(pixel_losses)
            terms["kd"] = jnp.where(loss > MAX_DISTILLATION_LOSS, 0, loss)
        return terms

    def uses_gradient_updates(self, step: Step) -> bool:
        return True

    def get_batch_norm_mode(self, step: Step) -> BatchNormMode:
        return "batch" if step.is_first else "renormalised"

    def get_learning_rate_factor(self, step: Step, iteration: int, iteration_count: int) -> float:
        factor = super().get_learning_rate_factor(step, iteration, iteration_count)
        return factor if step.is_first else factor * self.later_rate

"""LwF, ILT and LwF-MC: distillation without a model of the background, as defined in MiB's released code."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from mir_jax.losses import distillation_among_old, masked_mean
from mir_jax.methods.base import BaseMethod, LossTerms, Method
from mir_jax.methods.finetune import FineTune
from mir_jax.methods.inputs import LossInputs
from mir_jax.models.layers import to_float32


@dataclass(frozen=True, kw_only=True)
class LwF(Method):
    """Learning without forgetting (Li and Hoiem, 2017): cross-entropy, and distillation over the old channels.

    Attributes:
        distill_weight: The weight of the distillation loss, which is first divided by the old channel count.
    """

    distill_weight: float = 100.0

    def get_first_step_method(self) -> BaseMethod:
        return FineTune()

    def losses(self, inputs: LossInputs) -> LossTerms:
        terms = {"ce": inputs.cross_entropy()}
        if inputs.teacher is not None:
            pixel_losses = distillation_among_old(inputs.student.logits, inputs.teacher.logits)
            terms["kd"] = self.distill_weight * inputs.reduce_distillation_loss(pixel_losses) / inputs.step.num_old
        return terms


@dataclass(frozen=True, kw_only=True)
class ILT(LwF):
    """Incremental learning techniques (Michieli and Zanuttigh, 2019): LwF, and feature distillation.

    Attributes:
        feature_weight: The weight of the mean squared difference between the two backbones' last feature maps.
    """

    feature_weight: float = 100.0

    def losses(self, inputs: LossInputs) -> LossTerms:
        terms = super().losses(inputs)
        if inputs.teacher is not None:
            difference = to_float32(inputs.student.maps[-1]) - inputs.teacher.maps[-1]
            squared_error = masked_mean(jnp.square(difference).mean(-1), inputs.get_valid_cells(difference))
            terms["features"] = self.feature_weight * squared_error
        return terms


@dataclass(frozen=True, kw_only=True)
class LwFMC(Method):
    """iCaRL's multi-class LwF (Rebuffi et al., 2017): binary cross-entropies, summed over the channels.

    Attributes:
        distill_weight: The weight of the term whose targets are the teacher's sigmoids.
    """

    distill_weight: float = 10.0

    def losses(self, inputs: LossInputs) -> LossTerms:
        logits = inputs.student.logits
        label_targets = jax.nn.one_hot(inputs.labels, logits.shape[1], axis=1)
        label_losses = optax.sigmoid_binary_cross_entropy(logits, label_targets).sum(1)
        terms = {"ce": masked_mean(label_losses, inputs.labelled)}
        if inputs.teacher is not None:
            old_logits = logits[:, : inputs.step.num_old]
            pixel_losses = optax.sigmoid_binary_cross_entropy(old_logits, jax.nn.sigmoid(inputs.teacher.logits)).sum(1)
            terms["kd"] = self.distill_weight * inputs.reduce_distillation_loss(pixel_losses)
        return terms

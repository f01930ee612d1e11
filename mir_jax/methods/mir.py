"""MiR's losses (Sun et al., 2025, section 3.4). Its network is the head `segtoken`."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Scalar

from mir_jax.losses import compute_hard_pixel_mean, compute_teacher_confidence, cross_entropy, masked_mean
from mir_jax.methods.base import BaseMethod, LossTerms
from mir_jax.methods.inputs import LossInputs
from mir_jax.methods.mib import MiB


@dataclass(frozen=True, kw_only=True)
class MiR(MiB):
    """MiB's losses (equations 2 to 5), with hard pixel mining and distillation weighted by the teacher's confidence.

    Attributes:
        ce_weight: The weight of both the mean cross-entropy and the hard pixel term.
        distill_weight: The weight of the distillation loss, which is not divided by the old channel count.
        split_background: Whether new classes are initialized from the background's weights.
        hard_pixels: Whether hard pixels are mined. If not, the hard pixel term is the mean cross-entropy.
        hard_fraction: The minimum number of hard pixels, as a fraction of the batch's valid pixels. The default
            gives the paper's K = 131,072 at its batch of four 512 x 512 tiles.
        first_threshold: In the first step, every pixel of a new class beyond this threshold is hard.
        later_threshold: The same for later steps.
        threshold_on: Whether the thresholds are losses, as in the paper, or probabilities, as in MMSegmentation.
    """

    ce_weight: float = 0.5
    split_background: bool = False
    hard_pixels: bool = True
    hard_fraction: float = 1 / 8
    first_threshold: float = 0.9
    later_threshold: float = 0.5
    threshold_on: Literal["loss", "probability"] = "loss"

    def get_first_step_method(self) -> BaseMethod:
        if not self.hard_pixels:
            return MiB(ce_weight=2 * self.ce_weight).get_first_step_method()
        return replace(
            self,
            distill_weight=MiR.distill_weight,
            split_background=MiR.split_background,
            later_threshold=MiR.later_threshold,
        )

    def losses(self, inputs: LossInputs) -> LossTerms:
        pixel_losses = cross_entropy(inputs.student.logits, inputs.labels, inputs.step.num_old)
        mean_loss = masked_mean(pixel_losses, inputs.labelled)
        hard_loss = self._compute_hard_pixel_loss(inputs, pixel_losses) if self.hard_pixels else mean_loss
        terms = {"ce": self.ce_weight * mean_loss, "hard": self.ce_weight * hard_loss}
        if inputs.teacher is not None:
            weights = compute_teacher_confidence(inputs.teacher.logits) if inputs.step.use_confidence_weighting else 1.0
            terms["kd"] = self.distill_weight * inputs.distillation(weights)
        return terms

    def _compute_hard_pixel_loss(self, inputs: LossInputs, pixel_losses: Array) -> Scalar:
        threshold = self.first_threshold if inputs.teacher is None else self.later_threshold
        if self.threshold_on == "probability":
            threshold = -math.log(threshold)
        min_count = (self.hard_fraction * inputs.valid.sum()).astype(jnp.int32)
        is_new_class = inputs.labelled & (inputs.labels >= inputs.step.num_old)
        return compute_hard_pixel_mean(pixel_losses, is_new_class, min_count, threshold)

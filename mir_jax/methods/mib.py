"""MiB: modelling the background (Cermelli et al., 2020)."""

from dataclasses import dataclass

from mir_jax.methods.base import BaseMethod, LossTerms, Method
from mir_jax.methods.finetune import FineTune
from mir_jax.methods.inputs import LossInputs, StepInputs
from mir_jax.models.layers import Params
from mir_jax.models.network import Network
from mir_jax.models.registry import HEADS


def split_background(params: Params, network: Network) -> Params:
    """Initialize the last step's classes so that they and the background divide its old probability equally.

    Args:
        params: The parameters of `network`. In a first step they are returned unchanged.
        network: The student, including its new classes.
    """
    if len(network.step_class_counts) == 1:
        return params
    split_head = HEADS[network.head].split_background
    return params | {"head": split_head(params["head"], network.step_class_counts)}


@dataclass(frozen=True, kw_only=True)
class MiB(Method):
    """Unbiased cross-entropy and distillation, in which background stands for any class that a step does not label.

    Attributes:
        ce_weight: The weight of the cross-entropy.
        distill_weight: The weight of the distillation loss, which is first divided by the old channel count.
        split_background: Whether new classes are initialized from the background's weights.
    """

    ce_weight: float = 1.0
    distill_weight: float = 10.0
    split_background: bool = True

    def get_first_step_method(self) -> BaseMethod:
        return FineTune() if self.ce_weight == 1 else MiB(ce_weight=self.ce_weight)

    def losses(self, inputs: LossInputs) -> LossTerms:
        terms = {"ce": self.ce_weight * inputs.cross_entropy(unbiased=True)}
        if inputs.teacher is not None:
            terms["kd"] = self.distill_weight * inputs.distillation() / inputs.step.num_old
        return terms

    def before_step(self, inputs: StepInputs) -> tuple[Params, Params]:
        params = split_background(inputs.params, inputs.network) if self.split_background else inputs.params
        return params, {}

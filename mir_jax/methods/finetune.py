"""Fine-tuning, the lower bound: nothing protects the old classes."""

from dataclasses import dataclass

from mir_jax.methods.base import LossTerms, Method
from mir_jax.methods.inputs import LossInputs


@dataclass(frozen=True, kw_only=True)
class FineTune(Method):
    """Plain cross-entropy, which erases an old class wherever it is labelled as background."""

    supported_head_kinds = ("tokens", "linear", "cosine")
    teacher = None

    def losses(self, inputs: LossInputs) -> LossTerms:
        return {"ce": inputs.cross_entropy()}

"""The methods by name. To add one, write its class and add it to `METHODS`, here or in your own program."""

from mir_jax.methods.base import BaseMethod, GradientMethod, Method, StepContext
from mir_jax.methods.ehnet import CANet, EHNet
from mir_jax.methods.finetune import FineTune
from mir_jax.methods.importance import EWC, PathIntegral, RiemannianWalk
from mir_jax.methods.imprint import PIFS, Imprint
from mir_jax.methods.inputs import BatchInputs, LossInputs, Step, StepInputs, UpdateInputs
from mir_jax.methods.lwf import ILT, LwF, LwFMC
from mir_jax.methods.mib import MiB
from mir_jax.methods.mir import MiR
from mir_jax.methods.missnet import MiSSNet
from mir_jax.methods.plop import PLOP
from mir_jax.methods.quick import Quick

METHODS: dict[str, type[BaseMethod]] = {
    "mir": MiR,
    "quick": Quick,
    "finetune": FineTune,
    "lwf": LwF,
    "lwf-mc": LwFMC,
    "ilt": ILT,
    "ewc": EWC,
    "pi": PathIntegral,
    "rw": RiemannianWalk,
    "mib": MiB,
    "plop": PLOP,
    "missnet": MiSSNet,
    "ehnet": EHNet,
    "canet": CANet,
    "pifs": PIFS,
    "imprint": Imprint,
}

__all__ = [
    "METHODS",
    "BaseMethod",
    "BatchInputs",
    "GradientMethod",
    "LossInputs",
    "Method",
    "MiB",
    "MiR",
    "Quick",
    "Step",
    "StepContext",
    "StepInputs",
    "UpdateInputs",
]

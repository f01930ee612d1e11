"""`load`: open a stored model."""

from pathlib import Path

from mir_jax.config import Precision
from mir_jax.inference.model import Model
from mir_jax.runtime.context import configure_runtime


@configure_runtime()
def load(path: str | Path, *, precision: Precision = "auto") -> Model:
    """Open a model.

    Args:
        path: A step directory, or a run directory for its last finished step.
        precision: What it computes in. "auto" is bfloat16 where the hardware has it.
    """
    return Model(path, precision)

"""The options that decide how a network is computed on this machine."""

from dataclasses import dataclass

from mir_jax.runtime.sharding import has_fast_bfloat16, is_cpu_backend


@dataclass(frozen=True, kw_only=True)
class ComputeConfig:
    """How a network is computed. No field changes the parameters, or the result beyond rounding."""

    dtype: str = "float32"  # of activations and matmul operands; parameters and statistics are float32
    unroll: bool = False  # unroll the scans: faster to run, slower to compile
    rematerialise: bool = False  # save only each block's input, and recompute the rest for the gradient


def create_compute_config(precision: str, *, training: bool = True, rematerialise: bool = False) -> ComputeConfig:
    """Select the compute options for this machine.

    Args:
        precision: A dtype's name, or "auto" for bfloat16 where the hardware supports it.
        training: Whether gradients are computed. On a CPU, the only cost of a rolled scan is stacking the residuals
            for its gradient, so inference does not unroll.
        rematerialise: Whether to recompute each block in the backward pass, to save memory.
    """
    if precision == "auto":
        precision = "bfloat16" if has_fast_bfloat16() else "float32"
    unroll = (training or not is_cpu_backend()) and not rematerialise
    return ComputeConfig(dtype=precision, unroll=unroll, rematerialise=rematerialise)

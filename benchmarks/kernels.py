"""Measure the gain of each optimized kernel, by disabling it alone in a whole workload that uses it.

    python -m benchmarks.kernels [WORKLOAD ...] [--kernels NAME,...] [--precision bfloat16]

The two programs run alternately. The gain is the median ratio of their times, minus 1. Several kernels joined by "+"
are disabled together. Compiled programs are cached, so `--rounds 0` can compile them before a timed run.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from mir_jax.methods import MiR, Step
from mir_jax.models.compute import ComputeConfig
from mir_jax.models.kernels.switches import KERNEL_NAMES, disable_cpu_kernels, is_kernel_enabled
from mir_jax.models.network import (
    Network,
    cast_for_inference,
    compute_logits,
    initialize_missing_params,
    merge_params,
    pad_class_capacity,
)
from mir_jax.runtime import sharding
from mir_jax.runtime.context import configure_runtime
from mir_jax.training.update import StepConstants, TrainState, create_optimizer, create_update


@dataclass(frozen=True)
class Workload:
    """A first step's update, or a forward pass."""

    training: bool
    backbone: str
    head: str
    crop: int
    batch_size: int
    class_count: int = 2


WORKLOADS = {
    "swin-update": Workload(True, "swin-t", "segtoken", 256, 2),
    "resnet-update": Workload(True, "resnet-50", "deeplabv3", 256, 2),
    "ehnet-forward": Workload(False, "resnet-50", "ehnet", 320, 1, class_count=10),
}


def create_runner(
    workload: Workload, precision: str, disabled: list[Any], *, unroll: bool = False
) -> Callable[[], Any]:
    """Compile a workload, and return a function that runs it once.

    Args:
        workload: The network and the batch.
        precision: The compute dtype.
        disabled: The names of the kernels that run in their reference form.
        unroll: Whether to unroll the scans, as training does. Compiling then takes several times as long.
    """
    compute_config = ComputeConfig(dtype=precision, unroll=unroll)
    network = Network(workload.backbone, workload.head, (workload.class_count,), workload.crop, 3, compute_config)
    params = initialize_missing_params(network, {}, 0)
    rng = np.random.default_rng(0)
    shape = (workload.batch_size, workload.crop, workload.crop)
    mesh = sharding.DeviceMesh(workload.batch_size, limit=1)
    with disable_cpu_kernels(*disabled) if disabled else nullcontext():
        if not workload.training:
            if workload.head == "ehnet":  # two passes, which is too few for any mask to converge early
                params = merge_params(params, {"head": {"pool": {"refinements": np.float32([1])}}})
            network, params = pad_class_capacity(network, cast_for_inference(network, params))
            arguments = mesh.replicate((params, rng.standard_normal((*shape, 3), np.float32)))
            forward = sharding.jit(lambda *arrays: compute_logits(network, *arrays)).lower(*arguments).compile()
            return lambda: forward(*arguments)

        optimizer = create_optimizer(0.01, network)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(optimizer.init, params))
        state = mesh.replicate(TrainState(params, zeros))
        constants = mesh.replicate(StepConstants(None, np.float32(128), np.float32(64), np.uint32([0, 0])))
        images = rng.integers(0, 256, (shape[0], 3, *shape[1:]), np.uint8)
        batch = mesh.shard({"image": images, "labels": rng.integers(0, workload.class_count + 1, shape, np.uint8)})
        update = create_update(network.clone(batch_norm_mode="batch"), MiR(), Step(num_old=1), optimizer, mesh)
        update = update.lower(state, constants, batch, np.float32(1e-6)).compile()

    def run_update() -> Any:
        nonlocal state
        state, _ = update(state, constants, batch, np.float32(1e-6))
        return state

    return run_update


def measure_seconds(run: Callable[[], Any]) -> float:
    """Return the wall time of one call of `run`."""
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def compare_runners(optimized: Callable[[], Any], reference: Callable[[], Any], round_count: int) -> str:
    """Run `optimized` and `reference` alternately, `round_count` times after a warm-up, and describe the gain."""
    pairs = [(measure_seconds(optimized), measure_seconds(reference)) for _ in range(round_count + 1)][1:]
    lower, median, upper = np.percentile([100 * (slow / fast - 1) for fast, slow in pairs], [25, 50, 75])
    seconds = statistics.median(fast for fast, _ in pairs)
    return f"{seconds:.4f} s, gain {median:+.1f}% (quartiles {lower:+.1f} to {upper:+.1f})"


def main() -> None:
    """Print one line for each workload and kernel."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="default: all")
    parser.add_argument("--kernels", help="comma-separated names; default: all that this backend uses")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--crop", type=int, help="overrides the workloads' tile size")
    parser.add_argument("--unroll", action="store_true", help="unroll the scans, as training does")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    names = arguments.kernels.split(",") if arguments.kernels else list(filter(is_kernel_enabled, KERNEL_NAMES))
    if unknown := set("+".join(names).split("+")) - set(KERNEL_NAMES):
        parser.error(f"unknown kernels {sorted(unknown)}; choose from {', '.join(KERNEL_NAMES)}")
    for workload_name in arguments.workloads or WORKLOADS:
        workload = replace(WORKLOADS[workload_name], crop=arguments.crop or WORKLOADS[workload_name].crop)
        optimized = create_runner(workload, arguments.precision, [], unroll=arguments.unroll)
        for name in names:
            reference = create_runner(workload, arguments.precision, name.split("+"), unroll=arguments.unroll)
            if arguments.rounds:
                result = compare_runners(optimized, reference, arguments.rounds)
                print(f"{workload_name} {arguments.precision} {name}: {result}", flush=True)


if __name__ == "__main__":
    with configure_runtime():
        main()

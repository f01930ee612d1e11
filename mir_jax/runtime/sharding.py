"""Everything that depends on the devices: the mesh, compiler options and batch sizes of each backend."""

import contextlib
import functools
import importlib.util
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mir_jax.errors import InputError

CompilerOptions = dict[str, bool | int | str]

_CPU_OPTIONS: CompilerOptions = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_enable_fast_min_max": True,
    # Only matmuls go to YNNPACK, and sums are not rewritten as trees: both would store their inputs in float32.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}
# For an update, autotuning Triton's matmuls against cuBLAS's adds minutes of compilation and gains 7%.
_GPU_TRAINING_OPTIONS: CompilerOptions = {"xla_gpu_enable_triton_gemm": False}
# Sharded autotuning waits for every process, including one that found the program in its own cache and never compiles.
_GPU_MULTIPROCESS_OPTIONS: CompilerOptions = {"xla_gpu_shard_autotuning": False}
_AMPERE_COMPUTE_CAPABILITY = 8


def configure_jax() -> None:
    """Disable asynchronous dispatch on the CPU. Call this before JAX first computes.

    With it, a program allocates its scratch memory before the previous program has freed its own.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def is_cpu_backend() -> bool:
    """Return whether JAX computes on the CPU."""
    return jax.default_backend() == "cpu"


def expects_cpu() -> bool:
    """Return whether JAX will compute on the CPU, without initializing its backend."""
    return jax.config.jax_platforms == "cpu" or not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def has_fast_bfloat16() -> bool:
    """Return whether the devices multiply bfloat16 matrices in hardware."""
    if is_cpu_backend():
        cpu_info = Path("/proc/cpuinfo")
        return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    is_nvidia_gpu = capability.replace(".", "").isdigit()
    return not is_nvidia_gpu or float(capability) >= _AMPERE_COMPUTE_CAPABILITY


@functools.cache
def _get_compiler_options(training: bool) -> CompilerOptions:
    """Return the backend's options that this release of XLA accepts. None changes a result beyond rounding."""
    requested_options: CompilerOptions = {}
    if is_cpu_backend():
        requested_options |= _CPU_OPTIONS
    if jax.default_backend() == "gpu" and training:
        requested_options |= _GPU_TRAINING_OPTIONS
    if jax.default_backend() == "gpu" and jax.process_count() > 1:
        requested_options |= _GPU_MULTIPROCESS_OPTIONS
    supported_options: CompilerOptions = {}
    for name, value in requested_options.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            jax.jit(lambda: (), compiler_options={name: value}).lower().compile()
            supported_options[name] = value
    return supported_options


def jit(function: Callable, *, training: bool = False, **options: Any) -> Any:
    """Apply `jax.jit` with the compiler options of this backend.

    Args:
        function: The function to compile.
        training: Whether `function` is an optimizer update.
        **options: Passed to `jax.jit`.
    """
    return jax.jit(function, compiler_options=_get_compiler_options(training), **options)


def get_queue_depth() -> int:
    """Return how many updates the host dispatches ahead. On a CPU each would only hold its scratch memory."""
    return 0 if is_cpu_backend() else 2


def get_inference_batch_size(crop: int) -> int:
    """Return the batch size for windows of side `crop`: what fits a CPU's cache, or what saturates an accelerator."""
    device_batch_size = min(16, (512 // crop) ** 2) if is_cpu_backend() else 8 * 512**2 // crop**2
    return jax.local_device_count() * max(1, device_batch_size)


def get_concurrent_call_count() -> int:
    """Return how many inference batches to run at once. A second one uses a CPU's idle time between operations."""
    return 2 if is_cpu_backend() and jax.local_device_count() == 1 else 1


class DeviceMesh:
    """Data parallelism: a batch is sharded over as many devices as divide it, and all else is replicated.

    Args:
        batch_size: The global batch size.
        limit: The maximum number of devices to use in each process.
        all_processes: Span the devices of every process, not only the local ones.

    Attributes:
        count: The number of devices in the mesh.
        idle: The number of available devices outside the mesh.
        replicated: The sharding that puts a copy on every device.
    """

    def __init__(self, batch_size: int, limit: float = math.inf, *, all_processes: bool = False) -> None:
        process_indices = range(jax.process_count()) if all_processes else [jax.process_index()]
        self._process_count = len(process_indices)
        if batch_size % self._process_count:
            raise InputError(
                f"--batch-size divided by --accumulate is {batch_size}, "
                f"but must be a multiple of the {self._process_count} processes."
            )
        devices_by_process = [jax.local_devices(index) for index in process_indices]
        process_batch_size = batch_size // self._process_count
        max_device_count = int(min(limit, *map(len, devices_by_process)))
        device_count = max(count for count in range(1, max_device_count + 1) if process_batch_size % count == 0)
        devices = [device for process_devices in devices_by_process for device in process_devices[:device_count]]
        mesh = Mesh(np.array(devices), ("batch",))
        self.count = len(devices)
        self.idle_device_count = sum(map(len, devices_by_process)) - self.count
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self._batch_sharding = NamedSharding(mesh, PartitionSpec("batch"))

    def get_process_rows(self, batch_size: int) -> slice:
        """Return the rows of a global batch of `batch_size` that this process passes to `shard`."""
        row_count = batch_size // self._process_count
        start = jax.process_index() % self._process_count * row_count
        return slice(start, start + row_count)

    def shard(self, batch: Any) -> Any:
        """Split this process's rows of `batch` over its devices, along the first axis."""
        return self._put_on_devices(batch, self._batch_sharding)

    def replicate(self, tree: Any) -> Any:
        """Copy `tree` to every device. The result shares no buffer with `tree`, so it is safe to donate."""
        return self._put_on_devices(jax.tree.map(np.array, tree), self.replicated)

    def _put_on_devices(self, tree: Any, sharding: NamedSharding) -> Any:
        if self._process_count > 1:
            return jax.make_array_from_process_local_data(sharding, tree)
        return jax.device_put(tree, sharding)

    def __str__(self) -> str:
        description = f"{self.count} x {jax.local_devices()[0].device_kind}"
        return f"{description} in {self._process_count} processes" if self._process_count > 1 else description

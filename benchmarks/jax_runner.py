"""The cases in mir-jax. This needs only JAX, Flax, Optax and jaxtyping."""

import math
import time

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import MEAN, STD, Case, CompiledCase
from benchmarks.network_cost import count_matmul_flops, generate_random_params
from mir_jax.methods import MiR, Step
from mir_jax.models.compute import create_compute_config
from mir_jax.models.heads import casm
from mir_jax.models.layers import Params
from mir_jax.models.network import Network, cast_for_inference, compute_logits, normalize_images, pad_class_capacity
from mir_jax.models.resize import upsample_logits
from mir_jax.runtime import sharding
from mir_jax.training.update import StepConstants, TrainState, create_optimizer, create_update

sharding.configure_jax()


def compile_case(case: Case, precision: str) -> CompiledCase:
    """Compile `case` for one device. `precision` is a value of `--precision`."""
    compute_config = create_compute_config(precision, training=case.training)
    network = Network(case.backbone, case.head, (1,) * case.step_count, case.crop, 3, compute_config)
    mesh = sharding.DeviceMesh(case.batch_size, limit=1)
    return _compile_update(case, network, mesh) if case.training else _compile_inference(case, network, mesh)


def _compile_traced(traced: jax.stages.Traced) -> tuple[jax.stages.Compiled, float]:
    """Return the compiled program, and the seconds that lowering and compiling took."""
    start = time.perf_counter()
    return traced.lower().compile(), time.perf_counter() - start


def _compile_update(case: Case, network: Network, mesh: sharding.DeviceMesh) -> CompiledCase:
    images, labels = mesh.shard(case.generate_batch())
    batch = {"image": images, "labels": labels}
    params = mesh.replicate(generate_random_params(network))
    teacher_params = None
    if case.step_count > 1:
        teacher_params = cast_for_inference(network.teacher, generate_random_params(network.teacher))
    constants = mesh.replicate(StepConstants(teacher_params, MEAN, STD, np.uint32([0, 0]), np.float32(1)))
    optimizer = create_optimizer(0.01, network)
    state = TrainState(params, mesh.replicate(optimizer.init(params)))
    learning_rate = np.float32(6e-5)
    update = create_update(
        network.clone(batch_norm_mode="batch"), MiR(), Step(num_old=case.step_count), optimizer, mesh
    )
    traced = update.trace(state, constants, batch, learning_rate)
    compiled, compile_seconds = _compile_traced(traced)

    def run_update() -> object:
        nonlocal state
        state, terms = compiled(state, constants, batch, learning_rate)
        return terms

    return CompiledCase(run_update, compile_seconds, count_matmul_flops(traced.jaxpr.jaxpr))


def _compile_inference(case: Case, network: Network, mesh: sharding.DeviceMesh) -> CompiledCase:
    # EHNet runs all five passes, as in PyTorch, because when a mask converges depends on the weights.
    casm.CONVERGENCE_TOLERANCE = 0
    images, labels = mesh.shard(case.generate_batch())
    network, params = pad_class_capacity(network, cast_for_inference(network, generate_random_params(network)))
    params = mesh.replicate(params)

    def classify_pixels(params: Params, images: jax.Array) -> jax.Array:
        inputs = normalize_images(images, jnp.ones(labels.shape, bool), MEAN, STD)
        coarse_logits = compute_logits(network, params, inputs)[:, : case.step_count + 1]
        return upsample_logits(coarse_logits, labels.shape[1:]).argmax(1).astype(jnp.uint8)

    traced = sharding.jit(classify_pixels).trace(params, images)
    compiled, compile_seconds = _compile_traced(traced)
    return CompiledCase(lambda: compiled(params, images), compile_seconds, count_matmul_flops(traced.jaxpr.jaxpr))


def synchronize_device(result: object) -> None:
    jax.block_until_ready(result)


def get_peak_device_bytes() -> int | None:
    """Return the accelerator's peak memory use, or None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def measure_matmul_throughput(precision: str) -> float:
    """Return the floating-point operations a second in one large matrix product at `precision`."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), create_compute_config(precision).dtype)
    square_matrix = jax.jit(lambda matrix: jnp.matmul(matrix, matrix, precision="highest"))
    best_seconds = math.inf
    for _ in range(10):
        start = time.perf_counter()
        square_matrix(matrix).block_until_ready()
        best_seconds = min(best_seconds, time.perf_counter() - start)
    return 2 * side**3 / best_seconds

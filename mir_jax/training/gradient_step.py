"""Set up the devices, the data and the jitted update for a step's training loop, and run it."""

import itertools
from collections.abc import Iterator

import jax
import numpy as np

from mir_jax.data.loader import Batch, TileReader, iterate_batches
from mir_jax.methods.base import GradientMethod, LossTerms
from mir_jax.models.compute import create_compute_config
from mir_jax.models.layers import Params
from mir_jax.models.network import cast_for_inference, merge_params, partition_params
from mir_jax.models.registry import BACKBONES
from mir_jax.results import TrainingRecord
from mir_jax.runtime.allocator import trim_heap
from mir_jax.runtime.console import log
from mir_jax.runtime.sharding import DeviceMesh
from mir_jax.store.run import Run
from mir_jax.training.loop import run_loop
from mir_jax.training.recipes import create_recipe
from mir_jax.training.step_plan import StepPlan
from mir_jax.training.update import StepConstants, TrainState, create_optimizer, create_update


def _iterate_sharded_batches(
    plan: StepPlan, method: GradientMethod, mesh: DeviceMesh, seed: int, iterations: range
) -> Iterator[Batch]:
    input_spec = plan.metadata.input_spec
    reader = TileReader(
        plan.tiles,
        plan.tile_indices,
        plan.label_table,
        photographs=input_spec.photographs,
        random_crop=input_spec.photographs or plan.settings.cropping == "random",
        storage_dtype=input_spec.storage_dtype,
    )
    batches = iterate_batches(
        reader,
        batch_size=plan.settings.batch_size,
        seed=seed,
        start=iterations.start,
        stop=iterations.stop,
        support_count=method.get_support_count(),
        rows=mesh.get_process_rows(plan.settings.batch_size),
    )
    return map(mesh.shard, batches)


def run_updates(
    plan: StepPlan,
    method: GradientMethod,
    params: Params,
    method_state: Params,
    teacher: Params | None,
    *,
    key_data: np.ndarray,
    data_seed: int,
    run: Run | None,
) -> tuple[Params, Params, TrainingRecord]:
    """Run a step's updates, and return the final `params`, the final `method_state`, and a record.

    Args:
        plan: The step.
        method: Supplies the objective and the hooks.
        params: The initial parameters.
        method_state: The initial state of the method.
        teacher: The teacher's parameters, if there is one.
        key_data: The raw random key of dropout and drop path.
        data_seed: Decides the order and augmentation of the tiles.
        run: Holds the checkpoints to resume from, and receives new ones. With None, nothing is written.
    """
    settings = plan.settings
    input_spec = plan.metadata.input_spec
    mesh = DeviceMesh(settings.batch_size // settings.accumulate, all_processes=True)
    compute_config = create_compute_config(settings.precision, rematerialise=settings.rematerialise == "on")
    network = plan.metadata.create_network(compute_config).clone(batch_norm_mode=method.get_batch_norm_mode(plan.step))

    trainable_params, frozen_params = partition_params(params, method.frozen_subtrees)
    optimizer = create_optimizer(settings.weight_decay, network)
    optimizer_shapes = jax.eval_shape(optimizer.init, trainable_params)
    state = TrainState(
        trainable_params, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), optimizer_shapes), method_state
    )
    completed_count = 0
    if run:
        completed_count, state = run.restore_checkpoint(plan.number, state)
    state = mesh.replicate(state)
    constants = mesh.replicate(
        StepConstants(
            teacher and cast_for_inference(network, teacher),
            np.array(input_spec.mean, np.float32),
            np.array(input_spec.std, np.float32),
            key_data,
            create_recipe(settings).compute_rate_factors(trainable_params, plan.number),
            cast_for_inference(network, frozen_params),
        )
    )

    iterations = range(completed_count, settings.count_iterations(len(plan.tile_indices)))
    peak_rate = settings.learning_rate or method.learning_rate or BACKBONES[settings.backbone].learning_rate
    resume_note = f" Resuming after iteration {completed_count}." if completed_count else ""
    log(f"{plan}, {iterations.stop} iterations, {compute_config.dtype} on {mesh}.{resume_note}")
    if mesh.idle_device_count:
        log(f"{mesh.idle_device_count} devices are idle. To use all, make --batch-size a multiple of their number.")

    update = create_update(network, method, plan.step, optimizer, mesh, settings.accumulate)
    batches = _iterate_sharded_batches(plan, method, mesh, data_seed, iterations)
    if iterations:
        first_batch = next(batches)
        batches = itertools.chain([first_batch], batches)
        update = update.lower(state, constants, first_batch, np.float32(0)).compile()
        trim_heap()

    def apply_update(state: TrainState, batch: Batch, iteration: int) -> tuple[TrainState, LossTerms, float]:
        rate = peak_rate * method.get_learning_rate_factor(plan.step, iteration - 1, iterations.stop)
        state, terms = update(state, constants, batch, np.float32(rate))
        return state, terms, rate

    state, record = run_loop(apply_update, state, batches, iterations, plan, run)
    record["precision"] = compute_config.dtype
    record["devices"] = str(mesh)
    return merge_params(frozen_params, state.params), state.method_state, record

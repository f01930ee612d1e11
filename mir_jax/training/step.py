"""Run one planned step of any method."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np

from mir_jax.features.extraction import BatchedForward
from mir_jax.methods.base import FeatureBatch, GradientMethod, get_new_channels
from mir_jax.methods.inputs import StepInputs
from mir_jax.models.compute import create_compute_config
from mir_jax.models.layers import Params
from mir_jax.models.network import Network, initialize_missing_params
from mir_jax.results import TrainingRecord
from mir_jax.runtime.console import log
from mir_jax.store.model import ModelState
from mir_jax.store.run import Run
from mir_jax.training import gradient_step, tile_pass
from mir_jax.training.loop import check_finite
from mir_jax.training.recipes import create_recipe
from mir_jax.training.step_plan import StepPlan

_RECORDED_LIBRARIES = ("mir-jax", "jax", "flax", "optax")


class _StepContext:
    """Implements `methods.base.StepContext`, which documents it."""

    def __init__(self, plan: StepPlan, model: ModelState, run: Run | None) -> None:
        self.step = plan.step
        self.network = plan.metadata.create_network(create_compute_config(plan.settings.precision, training=False))
        self.previous = model.params
        self.memory = model.memory
        self.seed = plan.settings.seed
        self.record = TrainingRecord(iterations=0, precision=self.network.compute_config.dtype)
        self._plan = plan
        self._run = run
        self._seeds = np.random.SeedSequence([self.seed, plan.number]).generate_state(5)

    def count_labels(self) -> np.ndarray:
        # A protocol's tiles are biased towards the new classes, so all tiles count. With shots, no more is known.
        return tile_pass.count_labels(self._plan, self._plan.tile_indices if self._plan.shots else slice(None))

    def sample_features(
        self, function: Callable, network: Network, params: Params, label_weights: np.ndarray
    ) -> Iterator[FeatureBatch]:
        return tile_pass.sample_features(self._plan, self._create_forward(function, network, params), label_weights)

    def create_step_inputs(self) -> StepInputs:
        plan = self._plan
        if not plan.uses_gradient_updates:
            log(f"{plan}, with no updates.")
        params = initialize_missing_params(self.network, self.previous, int(self._seeds[0]))
        return StepInputs(
            step=self.step,
            network=self.network,
            params=create_recipe(plan.settings).initialize_params(params, plan.number, int(self._seeds[4])),
            previous=self.previous,
            memory=self.memory,
            rng=np.random.default_rng([self.seed, plan.number]),
            map_tiles=self._map_tiles,
            shots=self._get_shot_rows(),
        )

    def run_updates(
        self, method: GradientMethod, params: Params, method_state: Params, teacher: Params | None
    ) -> tuple[Params, Params]:
        params, method_state, self.record = gradient_step.run_updates(
            self._plan,
            method,
            params,
            method_state,
            teacher,
            key_data=self._seeds[1:3],
            data_seed=int(self._seeds[3]),
            run=self._run,
        )
        return params, method_state

    def _create_forward(self, function: Callable, network: Network, params: Params) -> BatchedForward:
        return BatchedForward(function, network, params, self._plan.metadata.input_spec, self._plan.settings.crop)

    def _map_tiles(self, function: Callable, params: Params, max_tile_count: int | None = None) -> Any:
        return tile_pass.map_tiles(self._plan, self._create_forward(function, self.network, params), max_tile_count)

    def _get_shot_rows(self) -> dict[int, list[np.ndarray]]:
        plan = self._plan
        label_counts = plan.tiles.label_counts[plan.tile_indices]
        shot_rows = {}
        for channel, name in zip(get_new_channels(self.network), plan.class_names, strict=True):
            if plan.shots:
                shot_rows[channel] = [np.searchsorted(plan.tile_indices, shot) for shot in plan.shots[name]]
            else:
                shot_rows[channel] = [np.flatnonzero(label_counts[:, plan.label_channels == channel].any(1))]
        return shot_rows


def fit_step(plan: StepPlan, model: ModelState, run: Run | None = None) -> ModelState:
    """Learn one step, and return the new model, which is not yet scored or stored.

    Args:
        plan: The step.
        model: The previous step's model, or only pretrained weights. It is not changed.
        run: Receives checkpoints and metrics. With None, nothing is written.
    """
    start_time = time.monotonic()
    context = _StepContext(plan, model, run)
    params, memory = plan.method.fit_step(context)
    check_finite((params, memory), context.record["iterations"])
    record = context.record
    record["seconds"] = time.monotonic() - start_time
    record["versions"] = {name: version(name) for name in _RECORDED_LIBRARIES}
    return ModelState(replace(plan.metadata, training=record), params, memory)

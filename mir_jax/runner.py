"""Run a job's steps in a run directory: resume, score and store each."""

import contextlib
import functools
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mir_jax.config import Settings
from mir_jax.data.checks import check_scenes
from mir_jax.data.scenes import Dataset
from mir_jax.data.tile_store import load_training_tiles
from mir_jax.errors import InputError, make_unknown_name_error
from mir_jax.features.cache import cache_encoder_outputs
from mir_jax.inference.evaluation import find_unpredicted_classes
from mir_jax.inference.sliding_window import SlidingWindowPredictor
from mir_jax.inference.windows import WindowModel
from mir_jax.legend import check_class_names
from mir_jax.results import ShotRecord, StepResult, TrainResult
from mir_jax.runtime import processes
from mir_jax.runtime.console import log
from mir_jax.scenario import split_classes_into_steps
from mir_jax.step_scoring import StepScorer
from mir_jax.store.model import ModelState, read_metadata, read_model, write_model
from mir_jax.store.run import Run, check_request, open_run
from mir_jax.training.job import plan_job
from mir_jax.training.metric_writer import open_metric_writer
from mir_jax.training.step import fit_step
from mir_jax.training.step_plan import StepPlan

ClassSelection = Sequence[str] | str | None  # names, or one text of names separated by commas


def _select_classes(selection: ClassSelection, dataset: Dataset, known_names: list[str]) -> list[str]:
    """Return the names to learn. The default is those of `dataset` that are not among the model's `known_names`."""
    listed_names = dataset.scheme.classes
    check_class_names([*known_names, *listed_names])
    if selection is None:
        if set(listed_names) <= set(known_names):
            raise InputError(
                f"The model already has every class of {dataset.path}. Add the new class to its [classes]."
            )
        return [name for name in listed_names if name not in known_names]
    if isinstance(selection, str):
        selection = [selection] if selection in listed_names else selection.split(",")
    names = [unicodedata.normalize("NFC", name if name in listed_names else name.strip()) for name in selection]
    for name in names or [""]:
        if name in known_names:
            raise InputError(f"The model already has the class {name!r}. Name only new classes in --classes.")
        if name not in listed_names:
            raise make_unknown_name_error("class", name, listed_names)
        if names.count(name) > 1:
            raise InputError(f"The class {name!r} is named twice in --classes.")
    return names


def _get_checked_pixel_counts(plan: StepPlan, dataset: Dataset) -> dict[str, np.ndarray]:
    """Return, for each class that the model must predict on its training labels, its pixel count in every tile."""
    names = plan.metadata.legend.names
    label_counts = plan.tiles.label_counts[:, 1:]
    if plan.shots:
        names = list(plan.class_names)
        label_counts = label_counts * np.isin(np.arange(len(label_counts)), plan.tile_indices)[:, None]
    columns = zip(dataset.scheme.classes, label_counts.T, strict=True)
    return {name: pixel_counts for name, pixel_counts in columns if name in names and pixel_counts.any()}


def _list_shots(plan: StepPlan, dataset: Dataset) -> list[ShotRecord]:
    scenes = dataset.get_split("train")
    return [
        {"class": name, "shot": number, "image": scenes[scene].path.name, "scene": scene, "top": top, "left": left}
        for name, shots in plan.shots.items()
        for number, shot in enumerate(shots, 1)
        for scene, top, left in plan.tiles.tile_origins[shot].tolist()
    ]


def _run_step(plan: StepPlan, model: ModelState, dataset: Dataset, scorer: StepScorer, run: Run) -> ModelState:
    """Fit, score and store one step."""
    for map_class in plan.metadata.legend.channel_classes[-len(plan.class_names) :]:
        label_value = dataset.scheme.get_map_value(map_class.name)
        if label_value not in (None, map_class.value):
            log(f"The value {label_value} is taken, so {map_class.name!r} is {map_class.value} in the maps.")
    model = fit_step(plan, model, run)

    predictor = SlidingWindowPredictor(WindowModel(model, plan.settings.precision))
    record = model.metadata.training
    record["scores"] = scores = scorer.score(plan, predictor)
    checked_pixel_counts = _get_checked_pixel_counts(plan, dataset)
    record["never_predicted"] = find_unpredicted_classes(predictor, plan.tiles, dataset.scheme, checked_pixel_counts)
    if plan.shots:
        record["shots"] = _list_shots(plan, dataset)

    with open_metric_writer(run.run_directory, plan.number, record["iterations"]) as write_metrics:
        means = {f"{scores['split']}/miou_{name}": value for name, value in scores["miou"].items() if value is not None}
        write_metrics(record["iterations"], means, scores=scores)
    processes.run_on_primary_process(lambda: write_model(run.get_step_directory(plan.number), model))
    return model


def run_steps(
    parent: ModelState | None,
    dataset: Dataset,
    run_directory: Path,
    *,
    classes: ClassSelection,
    setting: str | None,
    settings: Settings,
    input_check: bool,
    parent_directory: Path | None = None,
) -> TrainResult:
    """Check everything, and then run the steps that `run_directory` does not have yet.

    Args:
        parent: The model to add classes to, with its memory, or None to start a new one.
        dataset: The training data.
        run_directory: New, empty, or an earlier run of the same request.
        classes: The classes to learn, in order. None is all that `parent` lacks.
        setting: How many classes each step adds. None is one step.
        settings: The settings of all steps.
        input_check: Whether to refuse imagery that is unlike the training data.
        parent_directory: Where `parent` is stored, for the report.
    """
    names = _select_classes(classes, dataset, parent.metadata.legend.names if parent else [])
    step_classes = split_classes_into_steps(names, setting)
    settings = replace(settings, protocol=settings.protocol or ("overlapped" if setting else None))
    request: Any = {"classes": step_classes, **settings.get_resume_key(), "parent": parent and parent.metadata.digest}
    if parent:
        del request["head"]  # the parent's digest implies it
    check_request(run_directory, request)

    job = plan_job(parent, dataset, step_classes, settings, load_training_tiles, input_check=input_check)
    scorer = StepScorer(job)
    if scorer.uses_val:
        check_scenes(job.dataset, "val", read_images=True)
    check_scenes(job.dataset, "test")
    request["data"] = [job.tiles.digest, list(dataset.scheme.classes)]
    paths = {"dataset": dataset.path} | ({"model": parent_directory} if parent_directory else {})

    model = job.initial_model
    results: list[StepResult] = []
    encoder_cache = cache_encoder_outputs() if scorer.cross_validates else contextlib.nullcontext()
    with open_run(run_directory, request, paths) as run, encoder_cache:
        for plan in job.plans:
            step_directory = run.get_step_directory(plan.number)
            if processes.run_on_primary_process(step_directory.exists):
                log(f"Step {plan.number} is finished already.")
                model = read_model(step_directory, memory=True)
            else:
                model = _run_step(plan, model, job.dataset, scorer, run)
            processes.run_on_primary_process(functools.partial(run.drop_checkpoints, plan.number))
            record = read_metadata(step_directory).training
            results.append({"step": plan.number, "classes": list(plan.class_names), **record})
    for name in results[-1]["never_predicted"]:
        log(f"Warning: the model never predicts {name!r} on its own training labels. Train longer, or label more.")
    return TrainResult(model=str(step_directory), steps=results)

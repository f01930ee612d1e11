"""`report`: write one HTML page that compares runs."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mir_jax.data.dataset import open_dataset
from mir_jax.data.scenes import Dataset
from mir_jax.errors import InputError
from mir_jax.inference.evaluation import score_split
from mir_jax.inference.outputs import check_overwrite_allowed, write_output
from mir_jax.inference.sliding_window import SlidingWindowPredictor
from mir_jax.inference.windows import WindowModel
from mir_jax.reporting.page import SIGNATURE, RunSummary, render_report
from mir_jax.reporting.panels import Panel, PanelRow, render_labelled_scene, render_map, render_token_responses
from mir_jax.results import ReportResult, Scores
from mir_jax.runtime.console import log
from mir_jax.runtime.context import configure_runtime
from mir_jax.store.model import find_step_directory, list_finished_steps, read_metadata, read_model
from mir_jax.store.run import read_request
from mir_jax.training.metric_writer import read_metric_records

MAX_RUNS = 20
_MAX_SCENES = 3


@configure_runtime()
def report(
    runs: str | Path | Sequence[str | Path], out: str | Path, *, dataset: str | Path | None = None
) -> ReportResult:
    """Write one self-contained HTML page.

    Args:
        runs: One run directory or step directory, or up to 20.
        out: The `.html` file to write.
        dataset: The dataset that the pictures show. The default is the one that was trained on.
    """
    paths = list(dict.fromkeys(map(Path, [runs] if isinstance(runs, str | Path) else runs)))
    if not 1 <= len(paths) <= MAX_RUNS:
        raise InputError(f"A report compares 1 to {MAX_RUNS} runs, not {len(paths)}.")
    check_overwrite_allowed(Path(out), (".html", ".htm"), SIGNATURE, "report")
    root = os.path.commonpath([path.resolve().parent for path in paths])
    get_scores = functools.cache(_get_step_scores)  # Runs often share their earlier steps.
    summaries = [_summarize_run(path, str(path.resolve().relative_to(root)), get_scores) for path in paths]
    summaries = _unify_colors(summaries)
    shown_dataset = open_dataset(dataset) if dataset else _find_shown_dataset(paths)
    scene_rows: list[PanelRow] = []
    if shown_dataset:
        summaries, scene_rows = _render_scenes(paths, summaries, shown_dataset)
    write_output(Path(out), render_report(summaries, scene_rows))
    return {"report": str(out)}


def _list_lineage(path: Path, end_step: float = math.inf) -> dict[int, Path]:
    """Return the directories, by number, of the steps before `end_step` that led to the model at `path`.

    They include the steps of the runs that it was learned from, while those are at their recorded paths.
    """
    last_step = find_step_directory(path)
    is_run = last_step != path
    steps = list_finished_steps(path) if is_run else {len(read_metadata(path).legend.step_class_counts): path}
    steps = {number: directory for number, directory in steps.items() if number < end_step}
    request = read_request(last_step.parent)
    with contextlib.suppress(InputError, KeyError):
        parent_step = last_step.parent / request["paths"]["model"]
        if read_metadata(parent_step).digest == request["parent"] and min(steps) > 1:
            parent = parent_step.parent if read_request(parent_step.parent) else parent_step
            return _list_lineage(parent, min(steps)) | steps
    return steps


def _open_training_dataset(step_directory: Path) -> Dataset | None:
    run_directory = step_directory.parent
    with contextlib.suppress(InputError, KeyError):
        return open_dataset(run_directory / read_request(run_directory)["paths"]["dataset"])
    return None


def _get_step_scores(step_directory: Path) -> Scores:
    """Return a step's recorded scores or, if it skipped its dataset's `val` split, its scores on that split."""
    scores = read_metadata(step_directory).training["scores"]
    dataset = None if scores["split"] == "val" else _open_training_dataset(step_directory)
    if dataset and "val" in dataset.splits:
        try:
            return score_split(SlidingWindowPredictor(WindowModel(read_model(step_directory))), dataset, "val")
        except InputError as error:
            log(f"{step_directory} cannot be scored on val: {error}")
    return scores


def _summarize_run(path: Path, name: str, get_scores: Callable[[Path], Scores]) -> RunSummary:
    steps = _list_lineage(path)
    metric_records = [
        record
        for run_directory in dict.fromkeys(directory.parent for directory in steps.values())
        for record in read_metric_records(run_directory)
        if "loss" in record and record["step"] in steps and steps[record["step"]].parent == run_directory
    ]
    last_step = steps[max(steps)]
    metadata = read_metadata(last_step)
    request = read_request(last_step.parent)
    settings = {
        **metadata.settings.get_inherited_options(),
        **{key: request.get(key) for key in ("protocol", "shots", "confidence_weighting")},
        **{key: metadata.training.get(key) for key in ("iterations", "precision", "devices")},
        "parameters": metadata.parameter_count,
        **metadata.training.get("versions", {}),
    }
    scores = {number: get_scores(directory.resolve()) for number, directory in steps.items()}
    return RunSummary(
        name=name, legend=metadata.legend, scores=scores, settings=settings, metric_records=metric_records
    )


def _unify_colors(summaries: Sequence[RunSummary]) -> list[RunSummary]:
    """Give each class the colour that it has in the first run with it, because the page has one legend."""
    colors = {map_class.name: map_class.color for run in reversed(summaries) for map_class in run.legend.classes}
    unified = []
    for summary in summaries:
        classes = tuple(replace(map_class, color=colors[map_class.name]) for map_class in summary.legend.classes)
        unified.append(replace(summary, legend=replace(summary.legend, classes=classes)))
    return unified


def _find_shown_dataset(paths: Sequence[Path]) -> Dataset | None:
    for path in paths:
        if dataset := _open_training_dataset(find_step_directory(path)):
            return dataset
    log("The runs' dataset is not at its recorded path, so the page has no maps. Name it with --dataset.")
    return None


def _render_scenes(
    paths: Sequence[Path], summaries: Sequence[RunSummary], dataset: Dataset
) -> tuple[list[RunSummary], list[PanelRow]]:
    """Return `summaries` with their SegToken responses, and a row of image, labels and maps for each shown scene."""
    split = next((split for split in ("val", "test") if split in dataset.splits), "train")
    scenes = dataset.get_split(split)
    scenes = scenes[:: math.ceil(len(scenes) / _MAX_SCENES)]
    legend = max((summary.legend for summary in summaries), key=lambda legend: len(legend.classes))
    rows = [PanelRow(f"{split}: {scene.path.name}", render_labelled_scene(scene, dataset, legend)) for scene in scenes]
    completed_summaries = []
    for path, summary in zip(paths, summaries, strict=True):
        model = read_model(path)
        try:
            predictor = SlidingWindowPredictor(WindowModel(model))
            for scene, row in zip(scenes, rows, strict=True):
                row.panels.append(Panel(summary.name, render_map(predictor, scene, dataset, summary.legend)))
            summary = replace(summary, token_responses=render_token_responses(predictor.model, scenes[0], dataset))
        except InputError as error:
            log(f"{summary.name} has no maps on the page: {error}")
        completed_summaries.append(summary)
    return completed_summaries, rows

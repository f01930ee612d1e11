"""Score the steps of a job on labels that they were not trained on, or say why they cannot be scored."""

import functools
from dataclasses import replace

import numpy as np

from mir_jax.data.holdout import FOLD_COUNT, NO_FOLD, assign_folds
from mir_jax.data.regions import select_regions
from mir_jax.data.tiles import extract_tiles
from mir_jax.errors import InputError
from mir_jax.inference.evaluation import SPARSE_LABELS_NOTE, count_tile_pairs, score_split, summarize_pair_counts
from mir_jax.inference.sliding_window import SlidingWindowPredictor
from mir_jax.inference.windows import WindowModel
from mir_jax.metrics import create_empty_scores
from mir_jax.results import Scores
from mir_jax.runtime.console import log
from mir_jax.training.job import TrainingJob
from mir_jax.training.step import fit_step
from mir_jax.training.step_plan import StepPlan, plan_steps

_MAX_TILE_BYTES = 2**29  # cross-validation holds its tiles in memory
_VALIDATE_OFF = "No accuracy is shown, because of --validate off. Run `mir evaluate`."
_VAL_SKIPPED = "The val split was not scored. Run `mir evaluate --split val`, or add --validate on."
_NO_VAL = "No accuracy is shown, because all labels were trained on. Add a [[val]] entry or --holdout 0.2."
_TOO_FEW_REGIONS = (
    "No accuracy is shown: scoring needs two or more labels that each have several polygons. With one, false "
    "positives cannot be counted. Label examples of the other classes too, or run `mir evaluate` on other labels."
)


class StepScorer:
    """Scores each step on `val`, on held-out labels, or by cross-validation."""

    def __init__(self, job: TrainingJob) -> None:
        """Decide how the steps of `job` are scored. Nothing is computed yet."""
        self._job = job
        self._skip_reason = self._find_skip_reason()

    @property
    def uses_val(self) -> bool:
        """Whether the `val` split will be read."""
        return "val" in self._job.dataset.splits and not self._skip_reason

    @property
    def cross_validates(self) -> bool:
        """Whether the steps will be fitted again on each fold. No step then changes the encoder."""
        return not self.uses_val and not self._skip_reason

    def _find_skip_reason(self) -> str | None:
        job = self._job
        settings = job.settings
        if settings.validate == "off":
            return _VALIDATE_OFF
        if "val" in job.dataset.splits:
            # Mapping `val` can take ten times as long as embedding a few examples.
            is_quick = all(plan.number > 1 and plan.shots and not plan.uses_gradient_updates for plan in job.plans)
            return _VAL_SKIPPED if is_quick and settings.validate == "auto" and not settings.holdout else None
        tiles = job.tiles
        tile_bytes = len(tiles.tile_origins) * tiles.side**2 * len(tiles.mean) * tiles.dtype.itemsize
        is_costly = any(plan.uses_gradient_updates or plan.shots for plan in job.plans)
        return _NO_VAL if is_costly or not job.regions or tile_bytes > _MAX_TILE_BYTES else None

    def score(self, plan: StepPlan, predictor: SlidingWindowPredictor) -> Scores:
        """Return the scores of the step `plan`, whose model is `predictor`."""
        job = self._job
        legend = plan.metadata.legend
        if self._skip_reason:
            return create_empty_scores(legend, self._skip_reason)
        if self.uses_val:
            scores = score_split(predictor, job.dataset, "val")
            if not job.settings.holdout:
                return scores
        else:
            pair_counts = self._cross_validated_pair_counts[plan.number]
            scores = summarize_pair_counts(pair_counts, legend, job.dataset.scheme, "cross-validation")
        if np.count_nonzero(np.sum(scores["confusion"], axis=1)) < 2:
            return create_empty_scores(legend, _TOO_FEW_REGIONS)
        scores.pop("note", None)  # it counts the training labels as ignored
        if job.tiles.ignored_counts.sum() > job.tiles.label_counts.sum():
            scores["note"] = SPARSE_LABELS_NOTE
        return scores

    @functools.cached_property
    def _cross_validated_pair_counts(self) -> dict[int, np.ndarray]:
        """For each step number, the sum of `count_tile_pairs` over the folds. It is zero if a fold cannot be fitted."""
        job = self._job
        assert job.regions
        settings = job.settings
        metadata = job.initial_model.metadata
        pair_counts = {plan.number: np.zeros((256, 256), np.int64) for plan in job.plans}
        folds = assign_folds(job.dataset, job.regions)
        scored_counts = [
            region.label_counts for region, fold in zip(job.regions, folds, strict=True) if fold != NO_FOLD
        ]
        if np.count_nonzero(np.sum(scored_counts, axis=0)) < 2:
            return pair_counts
        for fold in np.intersect1d(folds, range(FOLD_COUNT)):
            dataset = select_regions(job.dataset, job.regions, train=folds != fold, val=folds == fold)
            tiles = extract_tiles(dataset, metadata.input_spec, settings.crop, settings.tile_stride)
            held_out_tiles = extract_tiles(dataset, metadata.input_spec, settings.crop, settings.crop, "val")
            model = job.initial_model
            try:
                for plan in plan_steps(metadata, [plan.class_names for plan in job.plans], dataset, tiles, settings):
                    model = fit_step(replace(plan, title=f"Fold {fold + 1} of step {plan.number}"), model)
                    predictor = SlidingWindowPredictor(WindowModel(model, settings.precision))
                    pair_counts[plan.number] += count_tile_pairs(predictor, held_out_tiles)
            except InputError as error:
                log(f"Cross-validation stopped, because half of the labels are too few: {error}")
                return {number: np.zeros_like(counts) for number, counts in pair_counts.items()}
        return pair_counts

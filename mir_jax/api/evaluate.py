"""`evaluate`: score a model on a dataset."""

from pathlib import Path

import numpy as np

from mir_jax.config import Precision
from mir_jax.data.checks import check_scenes, resolve_input_spec
from mir_jax.data.dataset import DatasetSource, open_dataset
from mir_jax.data.regions import list_regions, select_regions
from mir_jax.data.scenes import Dataset
from mir_jax.errors import InputError
from mir_jax.inference.evaluation import score_split
from mir_jax.inference.model import Model
from mir_jax.inference.sliding_window import SlidingWindowPredictor
from mir_jax.legend import check_class_names
from mir_jax.metrics import create_empty_scores
from mir_jax.results import Scores
from mir_jax.runtime import processes
from mir_jax.runtime.context import configure_runtime
from mir_jax.store.model import ModelMetadata

_SAME_LABELS = "The model was trained on these labels, so they cannot measure its accuracy."
_MAYBE_TRAINED_ON = (
    "These are the [[train]] entries. If the model was trained on them, this is no accuracy: "
    "list other labels under [[test]]."
)


def _open_split(source: DatasetSource, split: str | None) -> tuple[Dataset, str]:
    """Open `split`, or by default the first of test, val and train that the dataset has."""
    for candidate in [split] if split else ["test", "val", "train"]:
        dataset = open_dataset(source, only=candidate)
        if candidate in dataset.splits:
            break
    dataset.get_split(candidate)  # raises if it is missing
    return dataset, candidate


def _score_untrained_regions(predictor: SlidingWindowPredictor, metadata: ModelMetadata, dataset: Dataset) -> Scores:
    """Score the training split of `dataset`, without the regions that the model records having been trained on."""
    trained_digests = set(metadata.trained_regions.digests)
    regions = list_regions(dataset) if trained_digests else []
    is_untrained = np.array([region.digest not in trained_digests for region in regions], bool)
    notes = []
    if not is_untrained.all():
        untrained_counts = np.array([region.label_counts for region in regions])[is_untrained].sum(0)
        if np.count_nonzero(untrained_counts) < 2:
            return _get_recorded_scores(metadata)
        dataset = select_regions(dataset, regions, train=is_untrained)
        notes.append(f"{(~is_untrained).sum()} of {len(regions)} polygons or blocks were trained on, and are left out.")
    scores = score_split(predictor, dataset, "train")
    if metadata.trained_regions.is_complete:
        scores["split"] = "held-out"
    else:
        notes.append(_MAYBE_TRAINED_ON)
    if notes:
        scores["note"] = " ".join([*notes, scores.get("note", "")]).strip()
    return scores


def _get_recorded_scores(metadata: ModelMetadata) -> Scores:
    """Return the last step's cross-validated scores if it has any, for a dataset that the model was trained on."""
    scores = metadata.training.get("scores")
    if scores and scores["split"] == "cross-validation":
        note = f"{_SAME_LABELS} These are the scores of its last step's cross-validation. {scores.get('note', '')}"
        return scores | {"note": note.strip()}
    return create_empty_scores(metadata.legend, f"{_SAME_LABELS} Run `mir init` on other labels, and evaluate those.")


@configure_runtime()
def evaluate(
    model: str | Path | Model,
    dataset: DatasetSource,
    *,
    split: str | None = None,
    overlap: float | None = None,
    tta: bool = False,
    input_check: bool = True,
    picture: str | Path | None = None,
    precision: Precision = "auto",
) -> Scores:
    """Score a model on whole, stitched scenes.

    Args:
        model: A step directory, a run directory, or what `load` returned.
        dataset: A `dataset.toml`, its directory, a prepared TFDS directory, or what `open_dataset` returned.
        split: "train", "val" or "test". The default is "test", else "val", else the training entries without the
            polygons and blocks that the model was trained on.
        overlap: Of adjacent windows: a fraction if below 1, else pixels.
        tta: Whether to average over flips and rotations.
        input_check: Whether to refuse imagery that is unlike the model's training imagery.
        picture: A PNG to draw the first scene's image, truth and map in.
        precision: What the model computes in, unless it is loaded already.

    Returns:
        `iou` by class and `miou` (old, new, all) in percent, the scored `pixels`, and the `unscored` ones.
    """
    dataset, scored_split = _open_split(dataset, split)
    model = model if isinstance(model, Model) else Model(model, precision)
    predictor = SlidingWindowPredictor(model.windows, overlap=overlap, tta=tta)
    names = model.legend.names
    check_class_names([*names, *dataset.scheme.classes])
    if not set(names) & set(dataset.scheme.classes):
        raise InputError(f"{dataset.path} lists none of the model's classes ({', '.join(names)}). They match by name.")
    resolve_input_spec(dataset, model.metadata.input_spec, [scored_split], input_check=input_check)
    check_scenes(dataset, scored_split)
    if picture:
        from mir_jax.reporting.figures import draw_comparison  # matplotlib is slow to import

        scene = dataset.get_split(scored_split)[0]
        processes.run_on_primary_process(lambda: draw_comparison(predictor, dataset, scene, Path(picture)))
    if scored_split == "train" and not split:
        scores = _score_untrained_regions(predictor, model.metadata, dataset)
    else:
        scores = score_split(predictor, dataset, scored_split)
    if scores["split"] != "none" and not scores["pixels"]:
        raise InputError(
            f"The {scored_split} split of {dataset.path} has no pixel with data that is labelled with one of the "
            f"model's classes ({', '.join(names)}). Check its labels, any `area`, and the names in [classes]."
        )
    return scores

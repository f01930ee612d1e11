"""Confusion matrices, and the scores computed from them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mir_jax.legend import Legend
from mir_jax.results import MeanIoU, Scores


def count_label_pairs(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the exact (256, 256) counts of each pair of values in the uint8 arrays `truth` and `predicted`."""
    pairs = truth.astype(np.uint16) << 8 | predicted
    return np.bincount(pairs.ravel(), minlength=2**16).reshape(256, 256).astype(np.int64)


def compute_confusion_matrix(truth: np.ndarray, predicted: np.ndarray, channel_count: int) -> np.ndarray:
    """Return exact counts, indexed [true channel, predicted channel].

    Args:
        truth: The true channel of each pixel, as uint8.
        predicted: The predicted channel of each pixel, as uint8.
        channel_count: A pixel with either value at or above this is not counted.
    """
    return count_label_pairs(truth, predicted)[:channel_count, :channel_count]


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    numbers = [value for value in values if value is not None]
    return sum(numbers) / len(numbers) if numbers else None


def compute_mean_ious(iou: Mapping[str, float | None], old: Sequence[str], new: Sequence[str]) -> MeanIoU:
    """Average `iou` over the class names in `old`, in `new`, and in both."""
    return MeanIoU(
        old=compute_mean(iou[name] for name in old),
        new=compute_mean(iou[name] for name in new),
        all=compute_mean(iou[name] for name in (*old, *new)),
    )


def compute_ious(matrix: np.ndarray) -> list[float | None]:
    """Return the IoU in percent of each channel from 1 of the confusion `matrix`, or None if it has no true pixel."""
    true_counts = matrix.sum(1)
    intersection = np.diag(matrix)
    union = true_counts + matrix.sum(0) - intersection
    return [float(100 * intersection[i] / union[i]) if true_counts[i] else None for i in range(1, len(matrix))]


def compute_scores(matrix: np.ndarray, legend: Legend, split: str) -> Scores:
    """Compute IoU and its means. Background, and a class with no true pixel, are in no mean.

    Args:
        matrix: The confusion matrix.
        legend: Names its channels, and says which the last step added.
        split: What was scored.
    """
    names = legend.names
    iou = dict(zip(names, compute_ious(matrix), strict=True))
    old_class_count = len(names) - legend.step_class_counts[-1]
    return Scores(
        iou=iou,
        miou=compute_mean_ious(iou, names[:old_class_count], names[old_class_count:]),
        accuracy=float(100 * matrix.trace() / matrix.sum()) if matrix.any() else None,
        pixels=int(matrix.sum()),
        confusion=matrix.tolist(),
        split=split,
    )


def create_empty_scores(legend: Legend, note: str) -> Scores:
    """Return the scores of a model with `legend` that could not be scored. `note` gives the reason and the fix."""
    scores = compute_scores(np.zeros((len(legend.values),) * 2, np.int64), legend, "none")
    scores["note"] = note
    return scores

import numpy as np
import pytest

from mir_jax.legend import IGNORE, NO_DATA, LabelScheme, Legend
from mir_jax.metrics import compute_confusion_matrix, compute_scores

SCHEME = LabelScheme(classes={"a": (1,), "b": (2,), "c": (3,)})
LEGEND = Legend.create_empty(SCHEME).add_classes(["a", "b"], SCHEME).add_classes(["c"], SCHEME)


def test_means_exclude_background_and_absent_classes():
    truth, predicted = np.uint8([[0, 0, 1, 1, 1, 3, 3, IGNORE, 1], [0, 1, 1, 1, 2, 3, 0, 1, NO_DATA]])
    result = compute_scores(compute_confusion_matrix(truth, predicted, 4), LEGEND, "test")
    assert result["iou"] == {"a": 50.0, "b": None, "c": 50.0}
    assert (result["miou"], result["pixels"]) == ({"old": 50.0, "new": 50.0, "all": 50.0}, 7)


def test_counts_are_exact_past_int32():
    ones = np.ones((4097, 4097), np.uint8)
    result = compute_scores(200 * compute_confusion_matrix(ones, ones, 4), LEGEND, "test")
    assert result["pixels"] == 200 * 4097**2 > 2**31
    assert result["miou"] == {"old": pytest.approx(100), "new": None, "all": pytest.approx(100)}

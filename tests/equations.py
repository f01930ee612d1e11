"""A small batch, and NumPy reference implementations of the MiR paper's losses."""

import numpy as np

from mir_jax.legend import IGNORE, NO_DATA

_RNG = np.random.default_rng(0)
# The batch has background, two old classes and two new ones.
STUDENT_LOGITS = 2 * _RNG.standard_normal((2, 5, 6, 8), np.float32)
TEACHER_LOGITS = 2 * _RNG.standard_normal((2, 3, 6, 8), np.float32)
LABELS = _RNG.choice(np.uint8([0, 0, 3, 4, IGNORE, NO_DATA]), (2, 6, 8))


def softmax(logits):
    exponentials = np.exp(np.float64(logits))
    return exponentials / exponentials.sum(1, keepdims=True)


def compute_reference_cross_entropy(logits, labels, old_channel_count):
    probabilities = softmax(logits)
    losses = np.zeros(labels.shape)
    for (tile, row, column), label in np.ndenumerate(labels):
        if label < NO_DATA:
            pixel = probabilities[tile, :, row, column]
            losses[tile, row, column] = -np.log(pixel[label] if label else pixel[:old_channel_count].sum())
    return losses


def compute_reference_distillation(logits, teacher_logits):
    probabilities = softmax(logits)
    targets = softmax(teacher_logits)
    old_channel_count = teacher_logits.shape[1]
    background_term = targets[:, 0] * np.log(probabilities[:, 0] + probabilities[:, old_channel_count:].sum(1))
    class_terms = targets[:, 1:] * np.log(probabilities[:, 1:old_channel_count])
    return -(background_term + class_terms.sum(1))


def compute_reference_lwf_distillation(logits, teacher_logits):
    return -(softmax(teacher_logits) * np.log(softmax(logits[:, : teacher_logits.shape[1]]))).sum(1)


def compute_reference_confidence(teacher_logits):
    one_hot = np.eye(teacher_logits.shape[1])[0]
    return softmax(teacher_logits).var(1) / one_hot.var()


def compute_reference_hard_mean(losses, min_count, threshold):
    count = min(len(losses), max(min_count, (losses > threshold).sum()))
    return np.sort(losses)[::-1][:count].mean() if count else 0.0

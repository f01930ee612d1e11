"""Per-pixel segmentation losses, and the reductions that average them. Equation numbers are the MiR paper's.

Logits have background in channel 0, then the old classes, then the new ones. A label is a channel index, or
`IGNORE` or `NO_DATA`, which exceed every channel index.
"""

import jax
import jax.numpy as jnp
from jax.nn import logsumexp
from jaxtyping import Array, Bool, Float, Integer, Scalar

Logits = Float[Array, "b k h w"]
TeacherLogits = Float[Array, "b old h w"]
Labels = Integer[Array, "b h w"]
PixelValues = Float[Array, "b h w"]
PixelMask = Bool[Array, "b h w"]


def masked_mean(values: PixelValues, mask: PixelMask) -> Scalar:
    """Average `values` over the pixels of the whole batch where `mask` is true. An empty mask gives 0."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def cross_entropy(logits: Logits, labels: Labels, old_channel_count: int = 1) -> PixelValues:
    """Compute the unbiased cross-entropy of equations 2 and 4.

    Args:
        logits: The student's logits.
        labels: The target channels. A pixel labelled `IGNORE` or `NO_DATA` has loss 0.
        old_channel_count: The target of label 0 is the summed probability of this many leading channels.
            The default gives the plain cross-entropy.
    """
    channels = jnp.arange(logits.shape[1])[:, None, None]
    label_logits = jnp.where(labels[:, None] == channels, logits, 0).sum(1)
    target_logits = jnp.where(labels == 0, logsumexp(logits[:, :old_channel_count], axis=1), label_logits)
    return jnp.where(labels < logits.shape[1], logsumexp(logits, axis=1) - target_logits, 0)


def unbiased_distillation(logits: Logits, teacher_logits: TeacherLogits) -> PixelValues:
    """Compute the distillation loss of equations 3 and 5, without MiB's division by the old channel count.

    Args:
        logits: The student's logits. Its background and new classes are summed into one probability, whose
            target is the teacher's background.
        teacher_logits: The teacher's logits, for the old channels only.
    """
    old_channel_count = teacher_logits.shape[1]
    background_logits = jnp.logaddexp(logits[:, 0], logsumexp(logits[:, old_channel_count:], axis=1))
    targets = jax.nn.softmax(teacher_logits, axis=1)
    return (
        logsumexp(logits, axis=1)
        - targets[:, 0] * background_logits
        - (targets[:, 1:] * logits[:, 1:old_channel_count]).sum(1)
    )


def distillation_among_old(logits: Logits, teacher_logits: TeacherLogits) -> PixelValues:
    """Compute LwF's distillation loss: the cross-entropy between two softmaxes over the old channels.

    Args:
        logits: The student's logits. The new channels do not affect the result.
        teacher_logits: The teacher's logits, for the old channels only.
    """
    targets = jax.nn.softmax(teacher_logits, axis=1)
    log_probabilities = jax.nn.log_softmax(logits[:, : teacher_logits.shape[1]], axis=1)
    return -(targets * log_probabilities).sum(1)


def compute_teacher_confidence(teacher_logits: TeacherLogits) -> PixelValues:
    """Return the variance of the softmax of `teacher_logits`, divided by its maximum: 0 if uniform, 1 if one-hot."""
    channel_count = teacher_logits.shape[1]
    probabilities = jax.nn.softmax(teacher_logits, axis=1)
    return (channel_count * jnp.square(probabilities).sum(1) - 1) / (channel_count - 1)


def compute_hard_pixel_mean(
    losses: PixelValues, candidates: PixelMask, min_count: Integer[Array, ""] | int, threshold: float
) -> Scalar:
    """Average the k largest losses among the candidate pixels (online hard example mining).

    Non-negative floats are ordered as their bit patterns, so the k-th largest is found by a binary search on
    the bits. That needs only counts, which shard across devices and cost less than a sort. Pixels that tie with
    the k-th largest divide the remaining weight equally.

    Args:
        losses: Non-negative float32 losses. The selection has no gradient.
        candidates: The pixels that may be selected. If there are none, the result is 0.
        min_count: The minimum of k, unless there are fewer candidates.
        threshold: Every candidate whose loss exceeds this is selected.
    """
    values = jax.lax.stop_gradient(losses)
    count = jnp.minimum(candidates.sum(), jnp.maximum(min_count, (candidates & (values > threshold)).sum()))
    bits = jnp.where(candidates, jnp.maximum(jax.lax.bitcast_convert_type(values, jnp.int32), 0), -1)

    def set_next_bit(index: Array, prefix: Array) -> Array:
        trial = prefix | (1 << (30 - index))
        return jnp.where((bits >= trial).sum() >= count, trial, prefix)

    cutoff_bits = jax.lax.fori_loop(0, 31, set_next_bit, jnp.int32(0))
    is_above = bits > cutoff_bits
    is_tied = bits == cutoff_bits
    weights = is_above + is_tied * (count - is_above.sum()) / jnp.maximum(is_tied.sum(), 1)
    return (weights * losses).sum() / jnp.maximum(count, 1)

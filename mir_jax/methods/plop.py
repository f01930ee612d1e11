"""PLOP: pseudo-labels and local pooled-output distillation, or Local POD (Douillard et al., 2021)."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from mir_jax.legend import IGNORE
from mir_jax.losses import cross_entropy, masked_mean
from mir_jax.methods.base import BaseMethod, LossTerms, Method
from mir_jax.methods.finetune import FineTune
from mir_jax.methods.inputs import LossInputs, StepInputs
from mir_jax.methods.mib import split_background
from mir_jax.models.layers import Outputs, Params, to_float32
from mir_jax.models.network import EncodedImages, Network, compute_logits
from mir_jax.models.resize import resize, upsample_logits

BIN_COUNT = 100
MIN_ENTROPY_THRESHOLD = 0.001


def compute_pseudo_labels(teacher_logits: Array) -> tuple[Array, Array]:
    """Return each pixel's most probable channel in `teacher_logits`, and its entropy normalized to [0, 1]."""
    log_probabilities = jax.nn.log_softmax(teacher_logits, axis=1)
    entropy = -(jnp.exp(log_probabilities) * log_probabilities).sum(1) / math.log(teacher_logits.shape[1])
    return teacher_logits.argmax(1), entropy


def _compute_entropy_histograms(network: Network, params: Params, images: EncodedImages, labels: Array) -> Array:
    """Count the background and ignored pixels by (tile, teacher's channel, entropy bin)."""
    teacher_logits = upsample_logits(compute_logits(network.teacher, params, images), labels.shape[1:])
    channels, entropy = compute_pseudo_labels(teacher_logits)
    index_count = teacher_logits.shape[1] * BIN_COUNT
    indices = channels * BIN_COUNT + jnp.clip((entropy * BIN_COUNT).astype(jnp.int32), 0, BIN_COUNT - 1)
    indices = jnp.where((labels == 0) | (labels == IGNORE), indices, index_count)

    def count_indices(tile_indices: Array) -> Array:
        return jnp.bincount(tile_indices, length=index_count + 1)[:index_count].reshape(-1, BIN_COUNT)

    return jax.vmap(count_indices)(indices.reshape(len(labels), -1))


def compute_entropy_thresholds(histograms: np.ndarray) -> np.ndarray:
    """Return each channel's median entropy, or `MIN_ENTROPY_THRESHOLD` if that is larger.

    The released code intends the median, but accumulates bin indices instead of counts.

    Args:
        histograms: Pixel counts with shape (channel, bin). Values are interpolated linearly within a bin.
    """
    bin_edges = np.linspace(0, 1, BIN_COUNT + 1)
    medians = [np.interp(row.sum() / 2, [0, *row.cumsum()], bin_edges) if row.any() else 0 for row in histograms]
    return np.maximum(medians, MIN_ENTROPY_THRESHOLD).astype(np.float32)


def compute_local_pod(student_map: Array, teacher_map: Array, valid_cells: Array) -> Scalar:
    """Compute the batch mean of the Euclidean distance between two feature maps' Local POD embeddings.

    An embedding holds the row and column means of the squared map in each region of a 1x1, 2x2 and 4x4 grid.

    Args:
        student_map: Features with shape (batch, y, x, channel).
        teacher_map: Features of the same shape.
        valid_cells: A (batch, y, x) mask. Elsewhere the maps count as equal.
    """
    difference = jnp.square(to_float32(student_map)) - jnp.square(to_float32(teacher_map))
    difference = jnp.where(valid_cells[..., None], difference, 0)
    _, height, width, _ = difference.shape
    pooled_shapes = [shape for grid_size in (1, 2, 4) for shape in ((height, grid_size), (grid_size, width))]
    squares = jnp.stack([jnp.square(resize(difference, shape, "adaptive")).sum((1, 2, 3)) for shape in pooled_shapes])
    return jnp.sqrt(squares.sum(0) + 1e-12).mean()  # The distance can be 0, where the root's gradient is infinite.


def _compute_pseudo_label_loss(inputs: LossInputs, teacher: Outputs) -> Scalar:
    """Compute the cross-entropy with pseudo-labels, weighting each tile by the fraction that it accepts."""
    channels, entropy = compute_pseudo_labels(teacher.logits)
    is_unknown = (inputs.labels == 0) | ((inputs.labels == IGNORE) & inputs.step.labels_overrule)
    is_accepted = is_unknown & (entropy < jnp.asarray(inputs.method_state["thresholds"])[channels])
    labels = jnp.select([is_accepted, is_unknown], [channels, IGNORE], inputs.labels.astype(channels.dtype))
    accepted_fractions = is_accepted.sum((1, 2)) / jnp.maximum(is_unknown.sum((1, 2)), 1)
    tile_weights = jnp.where(is_unknown.any((1, 2)), accepted_fractions, 1)
    pixel_losses = tile_weights[:, None, None] * cross_entropy(inputs.student.logits, labels)
    return masked_mean(pixel_losses, inputs.labelled | is_unknown)


@dataclass(frozen=True, kw_only=True)
class PLOP(Method):
    """Replace background labels with the teacher's low-entropy predictions, and distil pooled feature maps.

    Attributes:
        feature_weight: The weight of Local POD on each backbone stage and on the decoder's features.
        logit_weight: The weight of Local POD on the coarse logits.
    """

    feature_weight: float = 0.01
    logit_weight: float = 0.0005

    def get_first_step_method(self) -> BaseMethod:
        return FineTune()

    def before_step(self, inputs: StepInputs) -> tuple[Params, Params]:
        method_state = {}
        if not inputs.step.is_first:
            histograms = inputs.map_tiles(_compute_entropy_histograms, inputs.previous).sum(0, np.int64)
            method_state["thresholds"] = compute_entropy_thresholds(histograms)
        return split_background(inputs.params, inputs.network), method_state

    def losses(self, inputs: LossInputs) -> LossTerms:
        if inputs.teacher is None:
            return {"ce": inputs.cross_entropy()}
        return {
            "ce": _compute_pseudo_label_loss(inputs, inputs.teacher),
            "pod": self._compute_pod_loss(inputs, inputs.teacher),
        }

    def _compute_pod_loss(self, inputs: LossInputs, teacher: Outputs) -> Scalar:
        """Average the weighted distances, and scale by the root of all channels over the new channels."""
        student_maps = [*inputs.student.stages, inputs.student.features]
        teacher_maps = [*teacher.stages, teacher.features]
        distances = [
            self.feature_weight * compute_local_pod(student_map, teacher_map, inputs.get_valid_cells(student_map))
            for student_map, teacher_map in zip(student_maps, teacher_maps, strict=True)
        ]
        # The new classes' logits are added to the background's, so that the channels match the teacher's.
        old_channel_count = inputs.step.num_old
        logits = jnp.moveaxis(inputs.student.coarse, 1, -1)
        folded_logits = logits[..., :old_channel_count].at[..., 0].add(logits[..., old_channel_count:].sum(-1))
        teacher_logits = jnp.moveaxis(teacher.coarse, 1, -1)
        logit_distance = compute_local_pod(folded_logits, teacher_logits, inputs.get_valid_cells(logits))
        distances.append(self.logit_weight * logit_distance)
        channel_count = logits.shape[-1]
        return math.sqrt(channel_count / (channel_count - old_channel_count)) * jnp.stack(distances).mean()

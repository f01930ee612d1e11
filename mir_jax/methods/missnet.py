"""MiSSNet (Xie et al., 2024): PLOP, with a memory of each class's features.

The released code normalizes only the student's features, and from step 3 indexes the covariances in the wrong
class order. Here both networks' features are normalized, and the covariances are indexed by channel.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from mir_jax.losses import masked_mean
from mir_jax.methods.base import BaseMethod, LossTerms, compute_class_coverage
from mir_jax.methods.inputs import LossInputs, StepInputs
from mir_jax.methods.plop import PLOP
from mir_jax.models.heads.classifier import concatenate_classifiers
from mir_jax.models.layers import Params, normalize_vectors, to_float32
from mir_jax.models.network import EncodedImages, Network, apply_network

STORED_VECTOR_COUNT = 512  # for each class; fixed, so that the memory does not grow with the data
SAMPLED_VECTOR_COUNT = 128  # for each class, in one update
TEMPERATURE = 0.1
VARIANCE_WEIGHT = 1.25


def _sum_class_features(network: Network, params: Params, images: EncodedImages, labels: Array) -> tuple[Array, Array]:
    """Return the (tile, channel, feature) sums of the decoder's features, and the (tile, channel) areas in cells."""
    features = apply_network(network, params, images).features
    coverage = compute_class_coverage(labels, range(sum(network.step_class_counts) + 1), features)
    return jnp.einsum("byxk,byxd->bkd", coverage, to_float32(features)), coverage.sum((1, 2))


def compute_statistics_loss(weights: Array, bias: Array, memory: Params, channels: Array) -> Scalar:
    """Compute the paper's CSR term: the cross-entropy of the classifiers on stored class statistics.

    For the class y, logit j is `w_j . mean_y + b_j + VARIANCE_WEIGHT * (w_j - w_y)' covariance_y (w_j - w_y)`.

    Args:
        weights: All classifiers' weights, with shape (feature, channel).
        bias: Their biases.
        memory: The `means` and `covariances` of the old channels.
        channels: The old channels to average over.
    """
    weight_differences = weights[None] - weights.T[channels, :, None]
    variances = (weight_differences * (jnp.asarray(memory["covariances"])[channels] @ weight_differences)).sum(1)
    logits = (jnp.asarray(memory["means"])[channels] @ weights + bias + VARIANCE_WEIGHT * variances) / TEMPERATURE
    return -jax.nn.log_softmax(logits)[jnp.arange(len(channels)), channels].mean()


def compute_similarity_distillation(student_features: Array, teacher_features: Array, vectors: Array) -> Array:
    """Compute the paper's LSD term for each cell: the KL divergence between similarities to stored vectors.

    Args:
        student_features: The decoder's features, with shape (batch, y, x, feature).
        teacher_features: The teacher's, of the same shape.
        vectors: Stored features of the old classes, with shape (vector, feature).
    """
    student_log_probabilities = jax.nn.log_softmax(normalize_vectors(student_features) @ vectors.T / TEMPERATURE)
    teacher_log_probabilities = jax.nn.log_softmax(normalize_vectors(teacher_features) @ vectors.T / TEMPERATURE)
    return (jnp.exp(teacher_log_probabilities) * (teacher_log_probabilities - student_log_probabilities)).sum(-1)


@dataclass(frozen=True, kw_only=True)
class MiSSNet(PLOP):
    """PLOP's losses, plus CSR and LSD. It needs a head with linear classifiers.

    Attributes:
        statistics_weight: The weight of CSR.
        similarity_weight: The weight of LSD. The released code's is 0.1, on a loss with its own factor of 0.1.
    """

    supported_head_kinds = ("linear",)
    defaults: ClassVar = {"head": "deeplabv3"}
    required_memory_keys = ("means", "covariances", "vectors")
    statistics_weight: float = 0.25
    similarity_weight: float = 0.01

    def get_first_step_method(self) -> BaseMethod:
        return MiSSNet()

    def before_step(self, inputs: StepInputs) -> tuple[Params, Params]:
        params, method_state = super().before_step(inputs)
        return params, method_state | inputs.memory

    def losses(self, inputs: LossInputs) -> LossTerms:
        terms = super().losses(inputs)
        if inputs.teacher is None:
            return terms
        old_channel_count = inputs.step.num_old
        channel_key, vector_key = jax.random.split(inputs.key)

        channels = jax.random.randint(channel_key, (len(inputs.labels),), 0, old_channel_count)
        weights, bias = concatenate_classifiers(inputs.params["head"])
        terms["csr"] = self.statistics_weight * compute_statistics_loss(weights, bias, inputs.method_state, channels)

        stored = jnp.asarray(inputs.method_state["vectors"])
        indices = jax.random.randint(vector_key, (old_channel_count, SAMPLED_VECTOR_COUNT, 1), 0, stored.shape[1])
        vectors = jnp.take_along_axis(stored, indices, axis=1).reshape(old_channel_count * SAMPLED_VECTOR_COUNT, -1)
        features = inputs.student.features
        cell_losses = compute_similarity_distillation(features, inputs.teacher.features, vectors)
        terms["lsd"] = self.similarity_weight * masked_mean(cell_losses, inputs.get_valid_cells(features))
        return terms

    def after_step(self, inputs: StepInputs, method_state: Params) -> tuple[Params, Params]:
        """Append each new channel's statistics to the memory. A vector is the mean feature in one tile."""
        sums, areas = inputs.map_tiles(_sum_class_features, inputs.params)
        memory = {key: list(inputs.memory.get(key, ())) for key in self.required_memory_keys}
        first_channel = 0 if inputs.step.is_first else inputs.step.num_old
        for channel in range(first_channel, sums.shape[1]):
            is_present = areas[:, channel] > 0
            if is_present.any():
                vectors = sums[is_present, channel] / areas[is_present, channel, None]
            else:  # Only the background can be absent from every tile. It gets one zero vector.
                vectors = sums[:1, channel]
            deviations = vectors - vectors.mean(0)
            memory["means"].append(vectors.mean(0))
            memory["covariances"].append(deviations.T @ deviations / max(1, len(vectors) - 1))
            memory["vectors"].append(vectors[np.resize(inputs.rng.permutation(len(vectors)), STORED_VECTOR_COUNT)])
        return inputs.params, {key: np.stack(rows) for key, rows in memory.items()}

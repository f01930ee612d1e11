"""EHNet (Shi et al., 2022), and CANet (Zhang et al., 2019) with stored embeddings.

The first step trains on episodes. Later steps only embed their shots.
"""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from mir_jax.errors import InputError
from mir_jax.legend import NO_DATA
from mir_jax.losses import masked_mean
from mir_jax.methods.base import BaseMethod, GradientMethod, LossTerms, get_new_channels
from mir_jax.methods.inputs import BatchInputs, Step, StepInputs
from mir_jax.models.convolution import apply_channel_dropout
from mir_jax.models.heads import casm, class_embedding
from mir_jax.models.heads.embedding_pool import (
    EmbeddingUpdateConfig,
    compute_capacity,
    compute_class_means,
    resize_pool,
    update_embedding_pool,
)
from mir_jax.models.layers import Params, to_float32
from mir_jax.models.network import EncodedImages, Network, compute_feature_maps, merge_params
from mir_jax.models.registry import HeadKind
from mir_jax.models.resize import upsample_logits

MAX_SESSION_COUNT = 3  # pseudo-sessions after the pseudo-base, in one episode
COMPARISON_COUNT = 4  # classes that each query is compared with
MASK_RESET_RATE = 0.7  # the probability that the second training pass starts from an empty mask
MAX_REFINEMENTS = 20


class _Shot(NamedTuple):
    class_index: int
    embedding: np.ndarray
    prototype: np.ndarray
    pixel_count: int


def _embed_regions(
    network: Network, params: Params, images: Array | EncodedImages, masks: Array
) -> tuple[Array, Array]:
    """Return the raw embedding and the prototype of each region in `masks`."""
    maps = compute_feature_maps(network, params, images)
    embeddings = class_embedding.compute_raw_embeddings(params["head"], maps, masks)
    return embeddings, class_embedding.compute_prototypes(params["head"]["pool"], maps, masks)


def _embed_new_classes(network: Network, params: Params, images: EncodedImages, labels: Array) -> tuple[Array, ...]:
    """Return the raw embedding, the prototype and the pixel count of each new class in each tile."""
    masks = labels[..., None] == np.array(get_new_channels(network))
    return *_embed_regions(network, params, images, masks), masks.sum((1, 2))


def _compute_feature_moments(network: Network, params: Params, images: EncodedImages, labels: Array) -> Array:
    x = to_float32(class_embedding.concatenate_middle_maps(compute_feature_maps(network, params, images)))
    return jnp.stack([x.mean((1, 2)), jnp.square(x).mean((1, 2))], axis=1)


def draw_pseudo_sessions(key: Array, class_count: int) -> Array:
    """Draw from `key` a session for each of `class_count` classes: 0 for at least two, and 1 to 3 for the rest."""
    keys = jax.random.split(key, 3)
    base_count = jax.random.randint(keys[0], (), 2, max(3, class_count))
    session_count = jax.random.randint(keys[1], (), 1, MAX_SESSION_COUNT + 1)
    ranks = jax.random.permutation(keys[2], class_count)
    return jnp.where(ranks < base_count, 0, 1 + (ranks - base_count) % session_count)


def draw_compared_classes(key: Array, present: Array) -> Array:
    """Draw the classes that each query is compared with: half present ones, then absent ones while there are any.

    Args:
        key: The random key.
        present: Whether each query (axis 0) contains each class (axis 1).
    """
    noise = jax.random.uniform(key, present.shape)
    count = min(COMPARISON_COUNT, present.shape[1])
    ranks = jnp.where(present, noise, 2).argsort(1).argsort(1)
    return (noise + jnp.where(present, 2 * (ranks >= max(1, count // 2)), 1)).argsort(1)[:, :count]


@dataclass(frozen=True, kw_only=True)
class EHNet(GradientMethod, EmbeddingUpdateConfig):
    """An episode is one batch, whose queries share the supports and the pseudo-sessions."""

    supported_head_kinds: ClassVar[tuple[HeadKind, ...]] = ("ehnet",)
    defaults: ClassVar = {"backbone": "resnet-50", "head": "ehnet", "crop": 320, "weight_decay": 0.0}
    teacher = None
    frozen_subtrees = ("backbone", "pool")
    learning_rate = 1e-4
    refinements: int = 4  # passes after the first
    episode_shots: int = 1
    base_shots: int | None = None  # embed the first step's classes from this many tiles instead of all
    dropout: float = 0.5
    prior: bool = True  # also compare the encoder's features directly, which the paper does not

    def __post_init__(self) -> None:
        if not (0 <= self.refinements <= MAX_REFINEMENTS and 0 <= self.dropout < 1):
            raise InputError(
                f"refinements must be from 0 to {MAX_REFINEMENTS}, and dropout from 0 to below 1, "
                f"not {self.refinements} and {self.dropout}."
            )
        if self.episode_shots < 1 or (self.base_shots is not None and self.base_shots < 1):
            raise InputError(
                f"episode_shots and base_shots must be at least 1, not {self.episode_shots} and {self.base_shots}."
            )

    def get_first_step_method(self) -> BaseMethod:
        return replace(self, refinements=EHNet.refinements)

    def uses_gradient_updates(self, step: Step) -> bool:
        return step.is_first

    def get_support_count(self) -> int:
        return self.episode_shots

    def get_learning_rate_factor(self, step: Step, iteration: int, iterations: int) -> float:
        """The paper's schedule: a factor of 0.9 after every 20 of its 200 epochs."""
        return 0.9 ** (10 * iteration // iterations)

    def before_step(self, x: StepInputs) -> tuple[Params, Params]:
        if not x.step.is_first:
            return x.params, {}
        head = x.params["head"]
        mean, mean_square = x.map_tiles(_compute_feature_moments, x.params, max_tile_count=256).mean(0)
        std = np.sqrt(np.maximum(mean_square - mean**2, 0))
        pool = jax.tree.map(np.zeros_like, head["pool"]) | {"centre": mean, "spread": std + std.mean() / 10 + 1e-6}
        # Residual blocks with no norms between them must start near the identity.
        branches = {name: {"kernel": head[name]["kernel"] / 10} for name in ("refine1b", "refine2b", "refine3b")}
        update = {"displacement": np.zeros_like(head["update"]["displacement"])}
        return merge_params(x.params, {"head": {"pool": pool, "update": update, **branches}}), {}

    def compute_objective(self, x: BatchInputs) -> tuple[LossTerms, Params]:
        assert x.key is not None
        session_key, class_key, query_key, refinement_key, reset_key = jax.random.split(x.key, 5)
        head = x.params["head"]
        pool = self._build_episode_pool(x, session_key)
        maps = compute_feature_maps(x.network, x.params, x.images)
        channels = np.arange(sum(x.network.step_class_counts)) + 1
        compared = draw_compared_classes(class_key, (x.labels[..., None] == channels).any((1, 2)))

        query = apply_channel_dropout(class_embedding.compute_query_features(head, maps), self.dropout, query_key)
        query_term = jnp.repeat(casm.compute_query_term(head, query), compared.shape[1], axis=0)
        prior = jax.vmap(lambda priors, indices: priors[indices])(class_embedding.compute_priors(pool, maps), compared)
        prior = prior.reshape(-1, *prior.shape[2:])
        vectors = class_embedding.get_class_vectors(pool)[compared.ravel()]
        features = casm.compare_with_classes(head, query_term, vectors, prior)
        compute_log_odds = casm.create_refinement(head, features, prior, self.dropout, refinement_key)
        mask = jax.lax.stop_gradient(casm.convert_to_mask(compute_log_odds(jnp.zeros_like(prior))))
        log_odds = compute_log_odds(mask * jax.random.bernoulli(reset_key, 1 - MASK_RESET_RATE, (len(mask), 1, 1, 1)))

        log_odds = upsample_logits(log_odds.reshape(*compared.shape, *log_odds.shape[1:]), x.labels.shape[1:])
        losses = optax.sigmoid_binary_cross_entropy(log_odds, x.labels[:, None] == compared[..., None, None] + 1)
        return {"ce": masked_mean(losses.mean(1), x.labels < NO_DATA)}, {}

    def _build_episode_pool(self, x: BatchInputs, key: Array) -> Params:
        """Embed the batch's supports, and add their classes to an empty pool in random pseudo-sessions."""
        head = x.params["head"]
        class_count = sum(x.network.step_class_counts)
        images, labels = x.supports
        class_indices = np.arange(len(labels)) % class_count
        masks = (labels == class_indices[:, None, None] + 1)[..., None]
        embeddings, prototypes = (part[:, 0] for part in _embed_regions(x.network, x.params, images, masks))
        shot_classes = jax.nn.one_hot(class_indices, class_count)
        sessions = draw_pseudo_sessions(key, class_count)

        def add_session(pool: Params, session: Array) -> tuple[Params, None]:
            session_classes = shot_classes * (sessions == session)
            return update_embedding_pool(self, head, pool, sessions < session, embeddings, session_classes), None

        pool = head["pool"] | {"prototypes": compute_class_means(prototypes, shot_classes) * self.prior}
        return jax.lax.scan(add_session, pool, jnp.arange(MAX_SESSION_COUNT + 1))[0]

    def after_step(self, x: StepInputs, method_state: Params) -> tuple[Params, Params]:
        head = x.params["head"]
        old_count = x.step.num_old - 1
        class_count = sum(x.network.step_class_counts)
        class_indices, embeddings, prototypes, pixel_counts = map(np.stack, zip(*self._embed_shots(x), strict=True))

        # With padded rows, the first step's program also serves the later steps.
        capacity = compute_capacity(class_count)
        padding = ((0, compute_capacity(len(embeddings)) - len(embeddings)), (0, 0))
        shot_classes = np.eye(capacity, dtype=np.float32)[class_indices]
        with jax.default_matmul_precision("highest"):
            pool = jax.jit(functools.partial(update_embedding_pool, self))(
                {name: subtree for name, subtree in head.items() if name.startswith(("gate", "update"))},
                resize_pool(head["pool"], old_count, capacity),
                np.arange(capacity) < old_count,
                np.pad(embeddings, padding),
                np.pad(shot_classes, padding),
            )
        pool = jax.device_get(pool)

        # A model that was trained without the prior has zero prototypes, and keeps them.
        uses_prior = self.prior if x.step.is_first else pool["prototypes"].any()
        weights = shot_classes * np.sqrt(pixel_counts, dtype=np.float32)[:, None]  # a small shot has less weight
        pool["prototypes"] = pool["prototypes"] + uses_prior * (weights / np.maximum(weights.sum(0), 1)).T @ prototypes
        pool = resize_pool(pool, class_count, class_count) | {"refinements": np.float32([self.refinements])}
        return merge_params(x.params, {"head": {"pool": pool}}), {}

    def _embed_shots(self, x: StepInputs) -> list[_Shot]:
        """Embed each shot of the new classes. They are sorted, so that not even rounding depends on their order."""
        embeddings, prototypes, pixel_counts = x.map_tiles(_embed_new_classes, x.params)
        shots = []
        for i, tile_groups in enumerate(x.shots.values()):
            if x.step.is_first and self.base_shots:
                tile_groups = list(x.rng.permutation(np.concatenate(tile_groups))[: self.base_shots, None])
            for tiles in tile_groups:
                pixel_count = pixel_counts[tiles, i].sum()
                weights = np.float32(pixel_counts[tiles, i] / pixel_count)
                embedding = weights @ embeddings[tiles, i]
                shots.append(_Shot(x.step.num_old - 1 + i, embedding, weights @ prototypes[tiles, i], pixel_count))
        return sorted(shots, key=lambda shot: (shot.class_index, shot.embedding.tobytes()))


@dataclass(frozen=True, kw_only=True)
class CANet(EHNet):
    """A class is the mean of its shots' masked means. With `update = "eaus"`, it also uses EHNet's update."""

    supported_head_kinds = ("canet",)
    defaults: ClassVar = {**EHNet.defaults, "head": "canet"}
    update: Literal["eaus", "linear", "none"] = "none"
    prior: bool = False

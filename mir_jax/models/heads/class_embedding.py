"""How EHNet and CANet embed a class from a masked image, as functions of the head's parameters."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mir_jax.models.kernels.convolution import convolve
from mir_jax.models.kernels.primitives import materialize, to_float32
from mir_jax.models.layers import normalize_vectors
from mir_jax.models.params import Params
from mir_jax.models.resize import compute_coverage, resize

DILATION = 2
_AREA_EPSILON = 5e-4


def concatenate_middle_maps(maps: list[Array]) -> Array:
    """Concatenate the last two of `maps` on the finer one's grid: a ResNet's second and third stages, at stride 8."""
    first, *others = maps[-2:]
    return materialize(jnp.concatenate([first, *(resize(x, first.shape[1:3]) for x in others)], axis=-1))


def compute_query_features(head: Params, maps: list[Array]) -> Array:
    """Project the encoder's `maps` with the layer "query" of the parameters `head`."""
    layer = head["query"]
    return jax.nn.relu(convolve(concatenate_middle_maps(maps), layer["kernel"], layer["bias"], dilation=DILATION))


def compute_raw_embeddings(head: Params, maps: list[Array], masks: Array) -> Float[Array, "b k d"]:
    """Embed each masked region: with EHNet's feature pyramid on the masked maps, or as CANet's masked mean.

    Args:
        head: The head's parameters.
        maps: The encoder's feature maps.
        masks: Boolean masks with axes (batch, y, x, region).
    """
    if "project" not in head:
        return _compute_masked_means(compute_query_features(head, maps), masks)
    level_means = []
    x = None
    for i in reversed(range(len(maps))):
        _, height, width, _ = maps[i].shape
        coverage = jnp.moveaxis(compute_coverage(masks, maps[i]), -1, 1)
        lateral = convolve(maps[i], head[f"lateral{i}"]["kernel"])[:, None] * coverage[..., None]
        lateral = lateral.reshape(-1, *lateral.shape[2:]) + head[f"lateral{i}"]["bias"]
        x = lateral if x is None else lateral + resize(x, (height, width))
        # The masked mean of a 3x3 convolution is its kernel applied to the means under the nine shifted masks.
        weights = coverage.reshape(-1, height, width) / (coverage.sum((2, 3)).reshape(-1, 1, 1) + _AREA_EPSILON)
        padded = jnp.pad(weights, ((0, 0), (1, 1), (1, 1)))
        shifted = jnp.stack([padded[:, dy : dy + height, dx : dx + width] for dy in (2, 1, 0) for dx in (2, 1, 0)], 1)
        taps = shifted.reshape(len(x), 9, -1) @ x.reshape(len(x), height * width, -1)
        level = head[f"level{i}"]
        level_means.append(taps.reshape(len(x), -1) @ level["kernel"].reshape(-1, x.shape[-1]) + level["bias"])
    embeddings = jnp.concatenate(level_means, axis=-1) @ head["project"]["kernel"] + head["project"]["bias"]
    return embeddings.reshape(len(masks), masks.shape[-1], -1)


def compute_prototypes(pool: Params, maps: list[Array], masks: Array) -> Float[Array, "b k d"]:
    """Return the mean direction under each of `masks` of the encoder's `maps`, standardized as `pool` specifies."""
    return _compute_masked_means(_standardize_features(pool, maps), masks)


def compute_priors(pool: Params, maps: list[Array]) -> Float[Array, "b k h w 2"]:
    """Return the cosine of each cell of `maps` with each prototype in `pool`, and its margin over the other prototypes.

    The paper has no such prior.
    """
    cosines = _standardize_features(pool, maps) @ normalize_vectors(pool["prototypes"]).T
    is_best = cosines.argmax(-1, keepdims=True) == jnp.arange(cosines.shape[-1])
    best = jnp.maximum(cosines.max(-1, keepdims=True), 0)
    second_best = jnp.maximum(jnp.where(is_best, 0, cosines).max(-1, keepdims=True), 0)
    return jnp.moveaxis(jnp.stack([cosines, cosines - jnp.where(is_best, second_best, best)], axis=-1), 3, 1)


def get_class_vectors(pool: Params) -> Array:
    """Return each class's category embedding in `pool`, followed by its hyper-class embedding if it has one."""
    return jnp.concatenate([pool[name] for name in ("category", "hyper") if name in pool], axis=-1)


def _compute_masked_means(x: Array, masks: Array) -> Array:
    coverage = compute_coverage(masks, x)
    return jnp.einsum("byxk,byxd->bkd", coverage, to_float32(x)) / (coverage.sum((1, 2))[..., None] + _AREA_EPSILON)


def _standardize_features(pool: Params, maps: list[Array]) -> Array:
    # The stored keys "centre" and "spread" hold the features' mean and standard deviation.
    return normalize_vectors((concatenate_middle_maps(maps) - pool["centre"]) / pool["spread"])

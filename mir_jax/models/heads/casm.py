"""EHNet's and CANet's head, which segments each class by comparing the image with its embedding (section 4.4).

The class-agnostic segmentation module (CASM) has CANet's layers. An episode calls its parts separately, so they are
functions of the head's parameters, which the module only declares.
"""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import relu
from jaxtyping import Array, Float

from mir_jax.models.convolution import apply_channel_dropout
from mir_jax.models.heads import embedding_pool
from mir_jax.models.heads.base import Head, HeadSpec
from mir_jax.models.heads.class_embedding import DILATION, compute_priors, compute_query_features, get_class_vectors
from mir_jax.models.kernels.convolution import convolve
from mir_jax.models.kernels.primitives import FeatureMap, materialize, to_float32
from mir_jax.models.layers import Outputs
from mir_jax.models.params import BIAS, CONVOLUTION_KERNEL, EMBEDDING, ParameterGroup, Params, declare_parameter
from mir_jax.models.resize import resize

ATROUS_RATES = (6, 12, 18)
PRIOR_SCALE = 4.0
PRIOR_GAIN = 20.0
CONVERGENCE_TOLERANCE = 1e-3  # refinement stops when no cell's probability changes by this much
Declarations = dict[str, tuple[tuple[int, ...], ParameterGroup]]  # each leaf's shape and group


def _apply_layer(head: Params, name: str, x: Array, dilation: int = 1) -> Array:
    return convolve(x, head[name]["kernel"], head[name]["bias"], dilation=dilation)


def compute_query_term(head: Params, query: FeatureMap) -> Array:
    """Apply to `query` its part of the layer "compare" in `head`. The result is the same for every class."""
    layer = head["compare"]
    return convolve(query, layer["kernel"][:, :, : query.shape[-1]], layer["bias"], dilation=DILATION)


def compare_with_classes(head: Params, query_term: FeatureMap, vectors: Float[Array, "b d"], prior: Array) -> Array:
    """Return F of equation 4 for a batch of (image, class) pairs.

    Args:
        head: The head's parameters.
        query_term: Each pair's `compute_query_term`.
        vectors: Each pair's class vector.
        prior: Each pair's prior, with axes (pair, y, x, 2).
    """
    _, height, width, channel_count = query_term.shape
    # The convolution of a tiled vector is the sum of those of its nine taps that do not fall on padding.
    taps = jnp.einsum("bd,yxdo->byxo", vectors, to_float32(head["compare"]["kernel"][:, :, channel_count:]))
    positions = (np.arange(size)[:, None] + DILATION * np.arange(-1, 2) for size in (height, width))
    row_mask, column_mask = (
        ((position >= 0) & (position < len(position))).astype(np.float32) for position in positions
    )
    class_term = jnp.einsum("hy,wx,byxo->bhwo", row_mask, column_mask, taps)
    return materialize(relu(query_term + class_term + PRIOR_SCALE * prior @ head["prior"]).astype(query_term.dtype))


def create_refinement(
    head: Params, features: FeatureMap, prior: Array, dropout_rate: float = 0.0, key: Array | None = None
) -> Callable[[Array], Array]:
    """Return equation 4 as a function from the previous mask (pair, y, x, 2) to the next mask's log-odds.

    Args:
        head: The head's parameters.
        features: The result of `compare_with_classes`.
        prior: Each pair's prior.
        dropout_rate: The rate of channel dropout, which drops the same channels in every pass.
        key: The key for dropout, or None for no dropout.
    """
    width = features.shape[-1]
    keys = [None] * 7 if key is None else jax.random.split(key, 7)
    ones = jnp.ones_like(features[:, :1, :1])
    input_mask, *branch_masks, pooled_mask, output_mask = (apply_channel_dropout(ones, dropout_rate, k) for k in keys)
    features = features * input_mask
    feature_kernel, mask_kernel = jnp.split(head["refine1a"]["kernel"], [width], axis=2)
    feature_term = materialize(convolve(features, feature_kernel, head["refine1a"]["bias"]))  # the same in every pass
    branch_kernel, pooled_kernel = jnp.split(head["merge"]["kernel"], [4 * width], axis=2)

    def compute_log_odds(mask: Array) -> Array:
        hidden = feature_term + convolve(mask.astype(features.dtype), mask_kernel)
        x = features + _apply_layer(head, "refine1b", relu(hidden))
        for block in ("refine2", "refine3"):
            x += _apply_layer(head, f"{block}b", relu(_apply_layer(head, f"{block}a", relu(x))))
        branches = [_apply_layer(head, "point", x)]
        branches += [_apply_layer(head, f"rate{rate}", x, rate) for rate in ATROUS_RATES]
        branches = [relu(branch) * keep for branch, keep in zip(branches, branch_masks, strict=True)]
        pooled = relu(_apply_layer(head, "overall", resize(x, (1, 1), "adaptive"))) * pooled_mask
        merged = convolve(jnp.concatenate(branches, axis=-1), branch_kernel)
        merged += convolve(pooled, pooled_kernel, head["merge"]["bias"])
        logits = to_float32(relu(merged) * output_mask) @ head["output"]["weights"] + head["output"]["bias"]
        return logits[..., 1] - logits[..., 0] + PRIOR_GAIN * prior[..., 1]

    return compute_log_odds


def convert_to_mask(log_odds: Array) -> Array:
    """Convert `log_odds` to the probabilities of background and foreground, on a new last axis."""
    return jax.nn.sigmoid(jnp.stack([-log_odds, log_odds], axis=-1))


def refine_masks(compute_log_odds: Callable[[Array], Array], shape: tuple[int, ...], max_passes: Array) -> Array:
    """Iterate from an empty mask. Each mask stops when it converges, so it does not depend on the rest of its batch.

    Args:
        compute_log_odds: The result of `create_refinement`.
        shape: The shape of the log-odds: (pair, y, x).
        max_passes: The largest number of passes.
    """

    def run_pass(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        pass_count, previous, is_active = state
        mask = convert_to_mask(previous) * (pass_count > 0)
        log_odds = jnp.where(is_active[:, None, None], compute_log_odds(mask), previous)
        change = jnp.abs(convert_to_mask(log_odds) - mask).max((1, 2, 3))
        return pass_count + 1, log_odds, change >= CONVERGENCE_TOLERANCE

    initial_state = (jnp.int32(0), jnp.zeros(shape), jnp.ones(shape[0], bool))
    return jax.lax.while_loop(lambda state: (state[0] < max_passes) & state[2].any(), run_pass, initial_state)[1]


class ParameterDict(nn.Module):
    """Declares parameters and returns them by name."""

    declarations: tuple  # the items of a `Declarations`

    @nn.compact
    def __call__(self) -> Params:
        return {name: declare_parameter(self, name, shape, group) for name, (shape, group) in self.declarations}


class CASMHead(Head):
    """A class's logit is its log-odds and the background's is 0: equation 5, with background below one half.

    If the parameters have a leaf `class_count`, the pool's remaining rows are padding, and are skipped.
    """

    hyper: bool = True  # EHNet's embeddings if true, else CANet's

    @nn.compact
    def __call__(self, images: Array, maps: list[Array], key: Array | None = None) -> Outputs:
        head = self.declare_params()
        pool = head["pool"]
        query_term = materialize(compute_query_term(head, compute_query_features(head, maps)))
        batch_size, *grid_shape, _ = query_term.shape
        row_count = sum(self.step_class_counts)
        vectors = jnp.asarray(get_class_vectors(pool))
        priors = jnp.moveaxis(compute_priors(pool, maps), 1, 0)
        max_passes = pool["refinements"][0].astype(jnp.int32) + 1

        def segment_class(row: Array, logits: Array) -> Array:
            features = compare_with_classes(head, query_term, jnp.tile(vectors[row], (batch_size, 1)), priors[row])
            log_odds = refine_masks(create_refinement(head, features, priors[row]), query_term.shape[:3], max_passes)
            return jax.lax.dynamic_update_index_in_dim(logits, log_odds, row, 0)

        class_count = self.get_variable("params", "class_count", row_count)
        logits = jax.lax.fori_loop(0, class_count, segment_class, jnp.zeros((row_count, batch_size, *grid_shape)))
        return Outputs(logits=jnp.pad(jnp.moveaxis(logits, 0, 1), ((0, 0), (1, 0), (0, 0), (0, 0))))

    @nn.nowrap
    def declare_params(self) -> Params:
        """Declare all parameters, and return them as a nested dict."""
        width = self.width // 2
        class_count = sum(self.step_class_counts)
        middle_width = sum(self.map_widths[-2:])
        embedding_width = self.width if self.hyper else width
        square_names = ("refine1b", "refine2a", "refine2b", "refine3a", "refine3b", *(f"rate{r}" for r in ATROUS_RATES))
        kernel_shapes: dict[str, tuple[int, ...]] = {
            "query": (3, 3, middle_width, width),
            "compare": (3, 3, width + embedding_width * (1 + self.hyper), width),
            "refine1a": (3, 3, width + 2, width),
            **dict.fromkeys(square_names, (3, 3, width, width)),
            **dict.fromkeys(("point", "overall"), (1, 1, width, width)),
            "merge": (1, 1, 5 * width, width),
        }
        pool_shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("raw", "category"), (class_count, embedding_width)),
            "prototypes": (class_count, middle_width),
            **dict.fromkeys(("centre", "spread"), (middle_width,)),
            "refinements": (1,),
        }
        if self.hyper:
            pool_shapes["hyper"] = (class_count, embedding_width)
            kernel_shapes["project"] = (len(self.map_widths) * width, embedding_width)
            for i, map_width in enumerate(self.map_widths):
                kernel_shapes[f"lateral{i}"] = (1, 1, map_width, width)
                kernel_shapes[f"level{i}"] = (3, 3, width, width)
            for branch in ("hyper", "category"):
                kernel_shapes[f"gate_{branch}1"] = (embedding_width, width)
                kernel_shapes[f"gate_{branch}2"] = (width, embedding_width)
        subtrees: dict[str, Declarations] = {
            "pool": {name: (shape, EMBEDDING) for name, shape in pool_shapes.items()},
            "update": dict.fromkeys(("phi", "psi", "displacement"), ((embedding_width, embedding_width), EMBEDDING)),
            "output": {"weights": ((width, 2), EMBEDDING), "bias": ((2,), BIAS)},
        }
        for name, shape in kernel_shapes.items():
            subtrees[name] = {"kernel": (shape, CONVOLUTION_KERNEL), "bias": (shape[-1:], BIAS)}
        head: Params = {name: ParameterDict(tuple(leaves.items()), name=name)() for name, leaves in subtrees.items()}
        return head | {"prior": declare_parameter(self, "prior", (2, width), EMBEDDING)}


def _pad_classes(head: Params, class_count: int) -> tuple[Params, int]:
    capacity = embedding_pool.compute_capacity(class_count)
    pool = embedding_pool.resize_pool(head["pool"], class_count, capacity)
    return head | {"pool": pool, "class_count": np.array(class_count, np.int32)}, capacity


EHNET_SPEC = HeadSpec(CASMHead, "ehnet", 8, encoder_stride=8, stages=3, pad_classes=_pad_classes)
CANET_SPEC = HeadSpec(partial(CASMHead, hyper=False), "canet", 8, encoder_stride=8, stages=3, pad_classes=_pad_classes)

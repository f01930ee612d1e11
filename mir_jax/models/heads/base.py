"""The head contract: the module's interface, and the spec through which shared code reaches it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mir_jax.models.compute import ComputeConfig
from mir_jax.models.kernels.primitives import to_float32
from mir_jax.models.layers import BatchNormMode
from mir_jax.models.params import Params
from mir_jax.models.resize import resize

# How a head represents a class, which decides the methods that can train it.
HeadKind = Literal["tokens", "linear", "cosine", "ehnet", "canet", "ridge"]
SHARED_RATE_FACTOR = 4.0  # the tuned recipe's multiple of the encoder's learning rate, for layers that all steps share


class Head(nn.Module):
    """Maps (images, feature maps, key) to `Outputs`. A new step adds leaves to its parameters."""

    step_class_counts: tuple[int, ...]  # the number of classes that each step added
    width: int
    crop: int  # of the first step
    map_strides: tuple[int, ...]  # of the feature maps, without dilation
    map_widths: tuple[int, ...]
    compute_config: ComputeConfig = ComputeConfig()
    batch_norm_mode: BatchNormMode = "stored"

    @nn.nowrap
    def initialize_jointly(self, shapes: Params, rng: np.random.Generator) -> Params:
        """Draw from `rng` the leaves of the tree `shapes` that their groups cannot initialize one at a time."""
        return {}

    def sample_features(self, images: Array, maps: list[Array], cells: Array) -> Array:
        """Return the inputs of the head's linear read-out at `cells` (batch, n, 2) of its logits' grid."""
        raise NotImplementedError(f"{type(self).__name__} has no linear read-out.")


@dataclass(frozen=True)
class HeadSpec:
    """A head's module, its requirements of the encoder, and its hooks. Hooks take the head's own parameter subtree."""

    module: Callable[..., Head]
    kind: HeadKind
    stride: int  # of its logits
    encoder_stride: int = 32  # an encoder that can dilate does so beyond this stride
    stages: int | None = None  # it reads only the first this many feature maps
    standardizes_maps: bool = False  # it mixes all maps in one linear layer, so they must have the same scale
    parameter_key: str = "head"  # of its subtree in the network's parameters
    stackable: bool = False  # it can add classes on top of another head
    auxiliary_loss_weight: float = 0.0  # of the cross-entropy of `Outputs.auxiliary`
    # (params, step class counts) -> params in which the last step's classes share the background's probability (MiB).
    split_background: Callable[[Params, tuple[int, ...]], Params] = lambda params, _: params
    # (params, step number, generator) -> the initial values of the tuned recipe.
    apply_tuned_initialization: Callable[[Params, int, np.random.Generator], Params] = lambda params, *_: params
    # (name of a direct child, step number) -> its multiple of the learning rate in the tuned recipe.
    get_tuned_rate_factor: Callable[[str, int], float] = lambda *_: SHARED_RATE_FACTOR
    # (params, class count) -> (params, larger class count), so that adding a class seldom needs a new program.
    pad_classes: Callable[[Params, int], tuple[Params, int]] | None = None


def combine_logits(
    base_logits: Float[Array, "b old y x"], stacked_logits: Float[Array, "b new h w"]
) -> Float[Array, "b k h w"]:
    """Replace channel 0 of `stacked_logits` with `base_logits`, shifted so that their maximum equals that channel."""
    stacked = jnp.moveaxis(stacked_logits, 1, -1)
    base = resize(to_float32(jnp.moveaxis(base_logits, 1, -1)), stacked.shape[1:3])
    base = base - base.max(-1, keepdims=True) + stacked[..., :1]
    return jnp.moveaxis(jnp.concatenate([base, stacked[..., 1:]], axis=-1), -1, 1)

"""The head that applies one linear or cosine classifier per step to a decoder's features."""

import math
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mir_jax.models.convolution import ConvNormActivation, apply_channel_dropout
from mir_jax.models.heads.base import SHARED_RATE_FACTOR, Head, HeadSpec
from mir_jax.models.heads.decoders import ASPP, Decoder
from mir_jax.models.kernels.primitives import FeatureMap, to_float32
from mir_jax.models.layers import Outputs, normalize_vectors
from mir_jax.models.params import BIAS, EMBEDDING, Params, declare_parameter

DROPOUT_RATE = 0.1
COSINE_SCALE = 10.0
NEW_CLASSIFIER_RATE_FACTOR = 10.0
_CLASSIFIER_PREFIXES = ("output", "side_output")  # the main and the auxiliary classifiers, followed by the step number


class Classifier(nn.Module):
    """One step's logits: an affine map or, if `cosine`, scaled cosine similarities (PIFS)."""

    class_count: int
    cosine: bool

    @nn.compact
    def __call__(self, x: FeatureMap) -> Float[Array, "b h w k"]:
        weights = declare_parameter(self, "weights", (x.shape[-1], self.class_count), EMBEDDING)
        if self.cosine:
            return COSINE_SCALE * normalize_vectors(x) @ normalize_vectors(weights, 0)
        return to_float32(x) @ weights + declare_parameter(self, "bias", (self.class_count,), BIAS)


class ClassifierHead(Head):
    """A decoder and the classifiers. If `auxiliary`, a second set of classifiers reads the penultimate feature map."""

    decoder: type[Decoder] = ASPP
    cosine: bool = False
    auxiliary: bool = False

    @nn.compact
    def __call__(self, images: Array, maps: list[Array], key: Array | None = None) -> Outputs:
        def classify_features(x: Array, branch: int) -> Array:
            x = apply_channel_dropout(x, DROPOUT_RATE, None if key is None else jax.random.fold_in(key, branch))
            logits = [
                Classifier(count + (step == 1), self.cosine, name=f"{_CLASSIFIER_PREFIXES[branch]}{step}")(x)
                for step, count in enumerate(self.step_class_counts, 1)
            ]
            return jnp.moveaxis(jnp.concatenate(logits, axis=-1), -1, 1)

        features = self.decoder(self.width, self.batch_norm_mode, name="decoder")(maps)
        auxiliary_logits = None
        if self.auxiliary:
            layer = ConvNormActivation(self.width // 2, 3, self.batch_norm_mode, name="side")
            auxiliary_logits = classify_features(layer(maps[max(len(maps) - 2, 0)]), 1)
        return Outputs(logits=classify_features(features, 0), features=features, auxiliary=auxiliary_logits)


def concatenate_classifiers(head: Params) -> tuple[Array, Array]:
    """Return the weights (feature, channel) and the biases of all steps in the parameters `head`."""
    step_count = sum(name.startswith("output") for name in head)
    classifiers = [head[f"output{step}"] for step in range(1, step_count + 1)]
    weights = jnp.concatenate([classifier["weights"] for classifier in classifiers], axis=1)
    return weights, jnp.concatenate([classifier["bias"] for classifier in classifiers])


def _split_background(head: Params, step_class_counts: tuple[int, ...]) -> Params:
    """The last step's classes copy the background's classifier, and all share its probability."""
    new_count = step_class_counts[-1]
    for prefix in _CLASSIFIER_PREFIXES:
        if f"{prefix}1" in head:
            first = jax.tree.map(np.array, head[f"{prefix}1"])
            first["bias"][0] -= math.log(new_count + 1)
            new = {name: np.repeat(leaf[..., :1], new_count, axis=-1) for name, leaf in first.items()}
            head = head | {f"{prefix}1": first, f"{prefix}{len(step_class_counts)}": new}
    return head


def _get_tuned_rate_factor(name: str, step: int) -> float:
    if not name.startswith(_CLASSIFIER_PREFIXES):
        return SHARED_RATE_FACTOR
    return NEW_CLASSIFIER_RATE_FACTOR if name.endswith(f"output{step}") else 1.0


def create_classifier_spec(
    decoder: type[Decoder],
    stride: int,
    encoder_stride: int = 32,
    *,
    cosine: bool = False,
    auxiliary_loss_weight: float = 0.0,
) -> HeadSpec:
    """Create the spec of a `ClassifierHead`.

    Args:
        decoder: The decoder's class.
        stride: The stride of the logits.
        encoder_stride: The stride beyond which the encoder dilates.
        cosine: Whether the classifiers are cosine similarities.
        auxiliary_loss_weight: If not 0, the head has auxiliary classifiers, whose loss has this weight.
    """
    return HeadSpec(
        partial(ClassifierHead, decoder=decoder, cosine=cosine, auxiliary=auxiliary_loss_weight > 0),
        "cosine" if cosine else "linear",
        stride,
        encoder_stride,
        auxiliary_loss_weight=auxiliary_loss_weight,
        split_background=_split_background,
        get_tuned_rate_factor=_get_tuned_rate_factor,
    )

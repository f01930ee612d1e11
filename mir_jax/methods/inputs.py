"""The records that a gradient method's hooks receive."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from mir_jax.legend import IGNORE, NO_DATA
from mir_jax.losses import cross_entropy, distillation_among_old, masked_mean, unbiased_distillation
from mir_jax.models.layers import Outputs, Params
from mir_jax.models.network import Network
from mir_jax.models.resize import compute_coverage


@dataclass(frozen=True, kw_only=True)
class Step:
    """What a method may know about the step that it is learning."""

    num_old: int  # channels that exist before it, background included: 1 in the first step
    use_confidence_weighting: bool = True  # --confidence-weighting, resolved for this step
    labels_overrule: bool = False  # outside the papers' protocol, the user's labels take precedence over the teacher

    @property
    def is_first(self) -> bool:
        """Whether the model has no class yet."""
        return self.num_old == 1


@dataclass(frozen=True, kw_only=True)
class StepInputs:
    """What a method has before and after a step's updates."""

    step: Step
    network: Network
    params: Params  # newly initialized for the step's classes before the updates, and trained after them
    previous: Params  # the previous step's weights
    memory: Params  # what the previous step's `after_step` returned
    rng: np.random.Generator
    # `map_tiles(function, params, max_tile_count=None)` stacks, over the step's tiles, what
    # `function(network, params, images, labels)` returns for each tile of a batch. `images` are `EncodedImages`.
    map_tiles: Callable[..., Any]
    # For each new channel, the rows of `map_tiles` in each of its shots. Without shots, one entry has all its rows.
    shots: Mapping[int, Sequence[np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class BatchInputs:
    """One batch, before any network is applied."""

    step: Step
    network: Network
    params: Params
    teacher: Params | None
    method_state: Params
    key: Array | None
    images: Array  # (batch, height, width, band), normalized
    labels: Array
    supports: Any = None  # images and labels of further tiles; tile i holds the class i modulo the class count


@dataclass(frozen=True, kw_only=True)
class UpdateInputs:
    """One optimizer update."""

    iteration: Array  # from 1
    gradients: Params  # of the losses, without the penalties
    before: Params
    after: Params


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """One batch, with the outputs of the student and the teacher."""

    step: Step
    labels: Array  # (batch, height, width): a channel, IGNORE or NO_DATA
    student: Outputs
    teacher: Outputs | None  # None in the first step, and for methods that use none
    params: Params = field(default_factory=dict)
    method_state: Params = field(default_factory=dict)
    key: Any = None

    @property
    def valid(self) -> Array:
        """The mask of pixels that are neither padding nor nodata."""
        return self.labels != NO_DATA

    @property
    def labelled(self) -> Array:
        """The mask of valid pixels that are not ignored."""
        return self.valid & (self.labels != IGNORE)

    def get_valid_cells(self, feature_map: Array) -> Array:
        """Return the mask of the cells of `feature_map` (batch, y, x, channel) that hold a valid pixel."""
        return compute_coverage(self.valid[..., None], feature_map)[..., 0] > 0

    def cross_entropy(self, *, unbiased: bool = False) -> Scalar:
        """Return the mean over labelled pixels. If `unbiased`, the label 0 matches any old channel."""
        background_channel_count = self.step.num_old if unbiased else 1
        return masked_mean(cross_entropy(self.student.logits, self.labels, background_channel_count), self.labelled)

    def reduce_distillation_loss(self, losses: Array, ignored_losses: Array | None = None) -> Scalar:
        """Average the per-pixel `losses` over valid pixels.

        If `step.labels_overrule` is true, the loss is 0 on pixels labelled with a class, and `IGNORE` pixels add half
        the summed probability of the new classes. That penalty is bounded because some ignored pixels are unlabelled
        instances, on which a logarithm would outweigh the labelled ones.

        Args:
            losses: (batch, height, width).
            ignored_losses: Replaces `losses` on `IGNORE` pixels if `step.labels_overrule` is true.
        """
        if self.step.labels_overrule:
            new_probability = jax.nn.softmax(self.student.logits, axis=1)[:, self.step.num_old :].sum(1)
            ignored_losses = (losses if ignored_losses is None else ignored_losses) + new_probability / 2
            losses = jnp.select([self.labels == 0, self.labels == IGNORE], [losses, ignored_losses])
        return masked_mean(losses, self.valid)

    def distillation(self, weights: Array | float = 1.0) -> Scalar:
        """Return the mean unbiased distillation loss, with each pixel's multiplied by `weights`."""
        assert self.teacher is not None
        return self.reduce_distillation_loss(
            weights * unbiased_distillation(self.student.logits, self.teacher.logits),
            weights * distillation_among_old(self.student.logits, self.teacher.logits),
        )

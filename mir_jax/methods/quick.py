"""quick: a linear readout on a frozen backbone, continued from a Gram matrix instead of the old images.

A step minimizes the squared error of the readout on its own pixels, plus the change in the scores of all pixels that
earlier steps labelled. The second term needs only their Gram matrix. Pixels that are not labelled with a class keep
the scores that they had, with 0 for the new classes. They are left out of the stored matrix, because any of them may
be a later step's class.

Where a class is absent, a score below 0 is no error. Otherwise each class would spend its features on holding all the
others at exactly 0, and among many classes the small ones would be lost.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import ClassVar

import numpy as np
from scipy import linalg

from mir_jax.errors import InputError
from mir_jax.features.sampling import Reservoir
from mir_jax.legend import IGNORE, NO_DATA
from mir_jax.methods.base import BaseMethod, StepContext
from mir_jax.methods.inputs import Step
from mir_jax.models.layers import Params
from mir_jax.models.network import initialize_missing_params, sample_head_features

MAX_ROUNDS = 1000
_MAX_SAMPLES = 2**17  # in memory, divided equally among the labels
_RARE_FRACTION = 0.05  # rarer classes gain little more weight, or their outlines would grow
_JITTER = 2e-4  # of a Gram matrix's diagonal: enough to keep it positive definite in float32
_CHUNK_SIZE = 512  # samples that stay in the CPU's cache from one product to the next


@dataclass(frozen=True, kw_only=True)
class Samples:
    """The sampled pixels of one label."""

    rows: np.ndarray  # each one's features, times the square root of its weight. The first feature is 1.
    column: int | None  # of their class in the readout, if they have a class
    is_new: bool  # whether this step adds that class

    def compute_gradient(self, readout: np.ndarray, change: np.ndarray, old_count: int, one_sided: bool) -> np.ndarray:
        """Return half the gradient of the samples' squared error with respect to `change`.

        Args:
            readout: The readout before the step, (feature, column).
            change: What the step adds to it.
            old_count: The number of columns from earlier steps.
            one_sided: Whether a score below 0 is no error where a class is absent.
        """
        columns = np.arange(change.shape[1])
        is_absent = columns >= old_count if self.column is None else columns != self.column
        min_errors = np.where(is_absent & one_sided, 0, -np.inf).astype(np.float32)
        scored_weights = change if self.column is None else readout + change
        gradient = np.zeros_like(change.T)
        for start in range(0, len(self.rows), _CHUNK_SIZE):
            rows = self.rows[start : start + _CHUNK_SIZE]
            errors = rows @ scored_weights - rows[:, :1] * (columns == self.column)
            gradient += np.maximum(errors, min_errors).T @ rows
        return gradient.T


def _compute_memory_gradient(gram: np.ndarray, change: np.ndarray, old_count: int, one_sided: bool) -> np.ndarray:
    """Like `Samples.compute_gradient`, for earlier steps' pixels, whose scores for a new class are taken as normal."""
    gradient = gram @ change
    total_weight = gram[0, 0]
    if one_sided and total_weight:
        mean = gradient[0, old_count:] / total_weight
        mean_square = (change * gradient)[:, old_count:].sum(0) / total_weight
        std = np.sqrt(np.maximum(mean_square - mean**2, 1e-12))
        positive_fraction = np.array([NormalDist().cdf(z) for z in mean / std])
        density = np.array([NormalDist().pdf(z) for z in mean / std])
        gradient[:, old_count:] = positive_fraction * gradient[:, old_count:] + gram[:, :1] * std * density
    return gradient


def _factorize(hessian: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the Cholesky factor of the symmetric `hessian`, which is overwritten."""
    with contextlib.suppress(linalg.LinAlgError):
        factor = linalg.cho_factor(hessian.T, overwrite_a=True, check_finite=False)  # the transpose is not copied
        if np.isfinite(factor[0].diagonal()).all():  # LAPACK does not report NaN, which reaches the diagonal
            return factor
    raise InputError(
        "The least-squares fit failed, and nothing was saved: its matrix is not finite and positive definite. "
        "Check the images for extreme or undeclared nodata values, or raise `penalty` in [method_options]."
    )


@dataclass(frozen=True, kw_only=True)
class Quick(BaseMethod):
    """Fit the ridge head's readout in closed form, and refine it."""

    supported_head_kinds = ("ridge", "tokens", "linear", "cosine")
    required_top_head = "ridge"
    defaults: ClassVar = {"head": "ridge"}
    penalty: float = 0.015  # on the squared change of the readout
    balance: float = 0.5  # 0 weights every pixel equally, and 1 every common class
    new_weight: float = 1.0  # of the new classes' pixels
    ignored_weight: float = 0.5  # of unlabelled pixels as negatives, where labels overrule the earlier model
    rounds: int = 16  # of refinement; 0 is plain ridge regression

    def __post_init__(self) -> None:
        weights = (self.penalty, self.new_weight, self.ignored_weight)
        if not (all(0 < weight < math.inf for weight in weights) and 0 <= self.balance <= 1):
            raise InputError("balance must be from 0 to 1, and penalty, new_weight and ignored_weight above 0.")
        if not 0 <= self.rounds <= MAX_ROUNDS:
            raise InputError(f"rounds must be from 0 to {MAX_ROUNDS}, not {self.rounds}.")

    def fit_step(self, context: StepContext) -> tuple[Params, Params]:
        network = context.network
        step = context.step
        params = initialize_missing_params(network, context.previous, context.seed)
        # The classes of a base head all share column 0.
        base_class_count = sum(network.step_class_counts[: -network.stacked_step_count]) if network.stacked_head else 0
        readout = params["ridge"]["readout"][:, : step.num_old - base_class_count]
        feature_count = len(readout)

        label_counts = context.count_labels()
        max_pixel_count = float(context.memory.get("max_pixel_count", 0))
        method = self.scale_regularization(label_counts.sum(), max_pixel_count)
        label_weights = method.compute_class_weights(label_counts, step)
        samples = [
            Samples(
                rows=rows,
                column=max(label - base_class_count, 0) if 0 < label < NO_DATA else None,
                is_new=step.num_old <= label < NO_DATA,
            )
            for label, rows in _collect_samples(context, params, label_weights).items()
        ]
        gram = context.memory.get("gram", np.zeros((feature_count, feature_count), np.float32))
        readout, gram = method.solve(readout, gram, samples, network.step_class_counts[-1])
        memory = {"gram": gram, "max_pixel_count": np.array(max(max_pixel_count, label_counts.sum()))}
        return params | {"ridge": params["ridge"] | {"readout": readout}}, memory

    def scale_regularization(self, pixel_count: float, previous_pixel_count: float) -> "Quick":
        """Increase regularization when `pixel_count < previous_pixel_count / 2`, to prevent overfitting.

        `penalty` is multiplied by up to 700 and `new_weight` by up to 3; both limits are reached at a ratio of 1/20.
        """
        scarcity = min(1.0, math.log10(max(1, previous_pixel_count / pixel_count / 2)))
        return replace(self, penalty=self.penalty * 700**scarcity, new_weight=self.new_weight * 3**scarcity)

    def compute_class_weights(self, label_counts: np.ndarray, step: Step) -> np.ndarray:
        """Return the total weight of each label in `step`, from the 256 `label_counts`.

        It depends on a class's fraction of the area and not on its pixel count, so that five tiles can balance a
        thousand. Ignored pixels are assumed to be divided equally among the channels.
        """
        fractions = label_counts / label_counts.sum()
        channel_count = max(step.num_old, np.flatnonzero(label_counts[:IGNORE])[-1] + 1)
        fractions[:channel_count] += fractions[IGNORE] / channel_count
        weights = fractions / (fractions + _RARE_FRACTION) ** self.balance
        weights[step.num_old : IGNORE] *= self.new_weight
        weights[IGNORE] *= self.ignored_weight * step.labels_overrule
        return weights * (label_counts > 0)

    def solve(
        self, readout: np.ndarray, gram: np.ndarray, samples: Sequence[Samples], new_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit the readout.

        The first update is ridge regression's. The later ones reuse its Cholesky factor, with Nesterov's momentum:
        its Hessian bounds that of the one-sided error, so there is no step size to choose.

        Args:
            readout: The earlier steps' readout, (feature, column).
            gram: The Gram matrix of the earlier steps' labelled pixels.
            samples: This step's pixels.
            new_count: The number of columns to add.

        Returns:
            The new readout, and `gram` with the new classes' pixels added.
        """
        old_count = readout.shape[1]
        readout = np.pad(readout, ((0, 0), (0, new_count)))
        next_gram = sum((part.rows.T @ part.rows for part in samples if part.is_new), gram)
        hessian = sum((part.rows.T @ part.rows for part in samples if not part.is_new), next_gram.copy())
        np.fill_diagonal(hessian, hessian.diagonal() * (1 + _JITTER) + self.penalty)
        factor = _factorize(hessian)
        change = np.zeros_like(readout)
        lookahead = change
        for iteration in range(self.rounds + 1):
            one_sided = iteration > 0
            gradient = self.penalty * lookahead + _compute_memory_gradient(gram, lookahead, old_count, one_sided)
            gradient += sum(part.compute_gradient(readout, lookahead, old_count, one_sided) for part in samples)
            previous_change = change
            change = lookahead - linalg.cho_solve(factor, gradient, check_finite=False)
            lookahead = change + max(0, iteration - 1) / (iteration + 2) * (change - previous_change)
        return readout + change, next_gram


def _collect_samples(context: StepContext, params: Params, label_weights: np.ndarray) -> dict[int, np.ndarray]:
    """Return `Samples.rows` for each label whose entry in `label_weights` is not 0."""
    network = context.network
    rng = np.random.default_rng([context.seed, len(network.step_class_counts), 1])
    labels = np.flatnonzero(label_weights).tolist()
    feature_count = len(params["ridge"]["readout"])
    reservoirs = {label: Reservoir(_MAX_SAMPLES // len(labels), feature_count, rng) for label in labels}
    # The features do not depend on the classes, so every step uses one compiled program.
    feature_network = network.clone(step_class_counts=(1,), stacked_step_count=min(1, network.stacked_step_count))
    projections = {name: leaf for name, leaf in params["ridge"].items() if name != "readout"}
    feature_params = {"backbone": params["backbone"], "ridge": projections}
    for batch in context.sample_features(sample_head_features, feature_network, feature_params, label_weights):
        for label, reservoir in reservoirs.items():
            is_selected = (batch.labels == label) & (batch.weights > 0)
            reservoir.add(batch.features[is_selected], batch.weights[is_selected])
    return {label: reservoir.finish() for label, reservoir in reservoirs.items()}

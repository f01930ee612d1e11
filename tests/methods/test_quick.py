"""The algebra of `quick`, against least squares on the samples themselves."""

import chex
import numpy as np
import pytest
from scipy.optimize import least_squares

from mir_jax import InputError
from mir_jax.legend import IGNORE
from mir_jax.methods import Quick, Step
from mir_jax.methods.quick import Samples
from mir_jax.models.heads.ridge import SHARPNESS
from mir_jax.models.network import (
    Network,
    compute_logits,
    encode_images,
    initialize_missing_params,
    sample_head_features,
)
from mir_jax.models.resize import create_resize_matrix
from mir_jax.runtime import sharding


def generate_pixels(count, rng):
    """Return features whose first is 1, and the square roots of their weights."""
    features = np.c_[np.ones(count), rng.standard_normal((count, 7)) + rng.standard_normal(7)]
    return np.float32(features), np.float32(rng.uniform(0.8, 1, (count, 1)) / count**0.5)


@pytest.mark.parametrize(("rounds", "tolerance"), [(0, 1e-3), (16, 0.02), (200, 0.01)])
def test_solve_matches_least_squares(rounds, tolerance):
    rng = np.random.default_rng(0)
    earlier, unlabelled, known, new = (generate_pixels(count, rng) for count in (20000, 700, 30, 1100))
    readout = rng.standard_normal((8, 2), np.float32) / 4
    samples = [
        Samples(rows=np.multiply(*unlabelled), column=None, is_new=False),
        Samples(rows=np.multiply(*known), column=1, is_new=False),
        Samples(rows=np.multiply(*new), column=2, is_new=True),
    ]
    earlier_rows = np.multiply(*earlier)
    actual, gram = Quick(penalty=0.04, rounds=rounds).solve(readout, earlier_rows.T @ earlier_rows, samples, 1)

    def compute_residuals(flat_weights):
        weights = flat_weights.reshape(8, 3)
        lower_bound = 0 if rounds else None
        residuals = [0.2 * (weights[:, :2] - readout), 0.2 * weights[:, 2]]
        for x, scale in (earlier, unlabelled):
            residuals += [scale * x @ (weights[:, :2] - readout), (scale * x @ weights[:, 2]).clip(lower_bound)]
        for (x, scale), columns in ((known, [1]), (new, [2])):
            residuals.append(scale * (x @ weights[:, columns] - 1))
            residuals.append((scale * x @ np.delete(weights, columns, 1)).clip(lower_bound))
        return np.concatenate([residual.ravel() for residual in residuals])

    expected = least_squares(compute_residuals, np.ones(24)).x.reshape(8, 3)
    chex.assert_trees_all_close(actual, np.float32(expected), atol=tolerance)
    labelled_rows = np.r_[earlier_rows, np.multiply(*new)]
    chex.assert_trees_all_close(gram, labelled_rows.T @ labelled_rows, atol=1e-4)


def test_solve_handles_rank_deficient_features():
    features = np.c_[[1, 1], np.random.default_rng(0).random((2, 511)) * 100].astype(np.float32)
    samples = [Samples(rows=np.tile(row / 71, (5000, 1)), column=i, is_new=True) for i, row in enumerate(features, 1)]
    readout, _ = Quick(penalty=1e-9).solve(np.eye(512, 1, dtype="f"), np.zeros((512, 512), "f"), samples, 2)
    np.testing.assert_allclose((features @ readout).clip(0), np.eye(3)[1:], atol=0.01)


@pytest.mark.parametrize("off_diagonal", [50, np.nan, np.inf])
def test_failed_cholesky_raises(off_diagonal):
    samples = [Samples(rows=np.float32([[1, 0.5]]), column=1, is_new=True)]
    gram = np.float32([[1, off_diagonal], [off_diagonal, 1]])
    with pytest.raises(InputError, match="least-squares fit failed"):
        Quick().solve(np.eye(2, 1, dtype="f"), gram, samples, 1)


def test_sampled_features_match_mapped_logits():
    network = Network("swin-nano", "ridge", (2,), 256, 4)
    rng = np.random.default_rng(0)
    params = initialize_missing_params(network, {}, 0)
    readout = params["ridge"]["readout"] = rng.standard_normal(params["ridge"]["readout"].shape, np.float32)
    images = rng.standard_normal((1, 256, 256, 4), np.float32)
    coordinates = rng.integers(256, size=(1, 40, 2))

    @sharding.jit
    def compute_both(params, images, coordinates):
        features = sample_head_features(network, params, encode_images(network, params, images), coordinates)
        return compute_logits(network, params, images), features

    logits, features = map(np.asarray, compute_both(params, images, coordinates))
    chex.assert_trees_all_close(SHARPNESS * features[0] @ readout, logits[0][:, *coordinates[0].T // 4].T, atol=1e-3)


def test_smooth_resize_matches_pytorch_antialiasing():
    torch = pytest.importorskip("torch")
    expected = torch.nn.functional.interpolate(torch.eye(32)[None, None], (8, 32), mode="bilinear", antialias=True)
    np.testing.assert_allclose(create_resize_matrix(32, 8, "smooth")[1:-1], expected[0, 0, 1:-1], atol=1e-6)


@pytest.mark.parametrize("pixel_count", [10, 1000])
def test_class_weight_ignores_labelled_amount(pixel_count):
    label_counts = np.bincount([3, IGNORE], [pixel_count, 10**6], 256)
    weights = Quick().compute_class_weights(label_counts, Step(num_old=3, labels_overrule=True))
    assert weights[3] == pytest.approx(0.25 / 0.3**0.5, rel=0.01)
    assert Quick().compute_class_weights(label_counts, Step(num_old=3))[IGNORE] == 0

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mir_jax.features.sampling import Reservoir, compute_sampling_probabilities, sample_pixels
from mir_jax.legend import IGNORE, NO_DATA


@pytest.mark.parametrize("capacity", [40, 500])
def test_reservoir_weights_are_unbiased(capacity):
    rng = np.random.default_rng(0)
    weights = np.float32(np.geomspace(0.1, 10, 300))
    features = np.repeat(np.eye(3, dtype="f"), 100, axis=0)

    def sum_sampled_weights():
        reservoir = Reservoir(capacity, 3, rng)
        for indices in np.split(np.arange(300), [0, 10, 150, 160]):
            reservoir.add(features[indices], weights[indices])
        rows = reservoir.finish()
        assert len(rows) == min(capacity, 300)
        return (rows**2).sum(0)

    actual = np.mean([sum_sampled_weights() for _ in range(2000)], axis=0)
    np.testing.assert_allclose(actual, weights @ features, rtol=0.05 if capacity < 300 else 1e-4)


@given(st.integers(0, 2**31), st.lists(st.sampled_from([0, 1, 7, IGNORE, NO_DATA]), min_size=1, max_size=9))
def test_pixel_samples_preserve_label_weights(seed, present_labels):
    rng = np.random.default_rng(seed)
    label_weights = np.arange(1.0, 257) * (np.arange(256) != NO_DATA)
    labels = np.full((20, 30), present_labels[0], np.uint8)
    labels.ravel()[rng.choice(600, len(present_labels))] = present_labels
    coordinates, sample_labels, sample_weights = sample_pixels(labels, label_weights, 32, rng)
    np.testing.assert_array_equal(labels[*coordinates.T], sample_labels)
    expected = label_weights * np.bincount(labels.ravel(), minlength=256)
    np.testing.assert_allclose(np.bincount(sample_labels, sample_weights, 256), expected, 1e-5)


def test_only_common_negative_tiles_are_subsampled():
    has_label = np.arange(5000)[:, None] < [5000, 60, 40]
    probabilities = compute_sampling_probabilities(has_label, np.array([False, False, True]))
    assert (probabilities[:60] == 1).all()
    np.testing.assert_allclose(probabilities[60:], 128 / 4960)

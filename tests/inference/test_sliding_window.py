"""Tiling and blending, with the network replaced by a pointwise function whose result is known."""

import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mir_jax import InputError
from mir_jax.data.images import ArrayImage
from mir_jax.inference.sliding_window import SlidingWindowPredictor, compute_window_offsets
from mir_jax.inference.windows import WindowModel
from mir_jax.legend import NO_DATA
from mir_jax.models.resize import create_resize_matrix
from mir_jax.store.model import read_model
from tests.files import generate_noise


def compute_cell_logits(pixels):
    """Return logits for background and four classes, from the mean of each band in each 16 px cell."""
    *_, height, width = pixels.shape
    means = np.float32(pixels).reshape(-1, 3, height // 16, 16, width // 16, 16).mean((3, 5)) / 4
    return np.concatenate([means[:, :1] + 9, means, means[:, :1] + means[:, 1:2] - means[:, 2:]], axis=1)


@pytest.fixture(scope="module")
def pointwise_model():
    model = WindowModel(read_model(Path(__file__).parents[1] / "stored/format-1/model"))
    model.call_count = 0

    def apply_head(pixels):
        model.call_count += 1
        return compute_cell_logits(np.asarray(pixels)), None

    model.forward._encode = lambda pixels, _: pixels
    model.forward._apply_function = apply_head
    return model


def predict_array(model, image, **options):
    strips = list(SlidingWindowPredictor(model, probabilities=True, **options).iterate_strips(ArrayImage(image)))
    expected_tops = np.cumsum([0] + [len(strip.channels) for strip in strips[:-1]]).tolist()
    assert [strip.window.row_off for strip in strips] == expected_tops
    channels = np.concatenate([strip.channels for strip in strips])
    return channels, np.concatenate([strip.probabilities for strip in strips], axis=1)


@pytest.mark.parametrize("shape", [(600, 600), (56, 67), (513, 1), (1, 1), (128, 2100), (64, 64)])
@pytest.mark.parametrize("options", [{}, {"overlap": 0}, {"overlap": 0.5, "tta": True}])
def test_tiled_equals_whole(pointwise_model, shape, options):
    image = generate_noise(3, *shape)
    [logits] = compute_cell_logits(np.pad(image, [(0, 0), *((0, -size % 16) for size in shape)], "symmetric"))
    row_matrix, column_matrix = (
        create_resize_matrix(cell_count, 16 * cell_count)[:size]
        for cell_count, size in zip(logits.shape[1:], shape, strict=True)
    )
    scores = np.exp(np.float64(row_matrix @ logits[1:] @ column_matrix.T))
    channels, probabilities = predict_array(pointwise_model, image, **options)
    np.testing.assert_allclose(probabilities[1:], scores / scores.sum(0), atol=1e-4)
    np.testing.assert_array_equal(channels, probabilities.argmax(0))
    assert channels.min() > 0


def test_constant_input_has_no_edge_artifacts(pointwise_model):
    image = np.broadcast_to(np.uint8([9, 20, 4])[:, None, None], (3, 83, 147))
    _, probabilities = predict_array(pointwise_model, image)
    assert np.ptp(probabilities, axis=(1, 2)).max() < 1e-5


def test_blending_leaves_no_seam(pointwise_model, monkeypatch):
    def average_over_window(pixels):
        means = compute_cell_logits(np.asarray(pixels)).mean((2, 3), keepdims=True)
        return jnp.asarray(np.ones((1, 5, 4, 4), "f") * means), None

    monkeypatch.setattr(pointwise_model.forward, "_apply_function", average_over_window)
    image = np.zeros((3, 64, 320), "u1")
    image[1] = np.linspace(0, 8, 320)
    _, probabilities = predict_array(pointwise_model, image, overlap=0.5)
    differences = np.abs(np.diff(probabilities[2, 0, 48:-48]))
    assert differences.max() < 2.5 * differences.mean()


def test_empty_windows_are_skipped(pointwise_model):
    image = np.ma.array(np.zeros((3, 3000, 640), "u1"), mask=True)
    image[:, -10:, :10] = 5
    pointwise_model.call_count = 0
    channels, _ = predict_array(pointwise_model, image)
    np.testing.assert_array_equal(channels == NO_DATA, image.mask[0])
    assert pointwise_model.call_count == 1


def test_memory_does_not_grow_with_height(pointwise_model):
    def measure_peak_memory(height):
        image = ArrayImage(np.broadcast_to(np.uint8(9), (3, height, 1000)))
        tracemalloc.start()
        try:
            for _ in SlidingWindowPredictor(pointwise_model).iterate_strips(image):
                pass
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_memory(64)
    assert measure_peak_memory(10_000) < 1.5 * measure_peak_memory(1000)


@given(st.integers(1, 400), st.integers(2, 32), st.data())
def test_window_offsets_cover_axis(cell_count, side, data):
    overlap = data.draw(st.integers(0, side - 1))
    offsets = compute_window_offsets(cell_count, side, overlap)
    assert offsets[0] == 0
    assert offsets[-1] + side == max(cell_count, side)
    assert all(0 < gap <= side - overlap for gap in np.diff(offsets))


@pytest.mark.parametrize("overlap", [-1, 64, float("nan")])
def test_invalid_overlap_is_refused(pointwise_model, overlap):
    with pytest.raises(InputError, match="--overlap"):
        SlidingWindowPredictor(pointwise_model, overlap=overlap)

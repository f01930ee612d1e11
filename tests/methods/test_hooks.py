"""What the methods compute before and after a step, against NumPy references."""

from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mir_jax.methods import METHODS, Step, UpdateInputs, importance, imprint, missnet, plop
from mir_jax.models.layers import Outputs
from tests.equations import softmax


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def normalize_rows(array):
    return array / np.linalg.norm(array, axis=-1, keepdims=True)


@pytest.fixture
def create_step_inputs(monkeypatch, rng):
    """A factory of `StepInputs` whose network returns `features` for the tiles with these `labels`."""
    head_params = {"output1": {"weights": rng.standard_normal((6, 3), np.float32)}}

    def create(module, features, labels, step_class_counts, **fields):
        monkeypatch.setattr(module, "apply_network", lambda *_: Outputs(logits=None, features=jnp.asarray(features)))
        network = SimpleNamespace(step_class_counts=step_class_counts)

        def map_tiles(function, params, **options):
            return jax.device_get(function(network, params, None, jnp.asarray(labels)))

        step = Step(num_old=sum(step_class_counts[:-1]) + 1)
        params = {"head": head_params}
        return SimpleNamespace(step=step, network=network, params=params, rng=rng, map_tiles=map_tiles, **fields)

    return create


def test_plop_thresholds_are_median_entropies(monkeypatch, rng):
    teacher_logits = 2 * rng.standard_normal((1, 3, 96, 96), np.float32)
    teacher_logits[:, 2] -= 100  # never predicted
    labels = rng.choice(np.uint8([0, 3]), (1, 96, 96))
    monkeypatch.setattr(plop, "compute_logits", lambda *_: jnp.asarray(teacher_logits))
    [histograms] = plop._compute_entropy_histograms(SimpleNamespace(teacher=None), {}, None, jnp.asarray(labels))
    actual = plop.compute_entropy_thresholds(np.asarray(histograms))
    probabilities = softmax(teacher_logits)
    entropy = -(probabilities * np.log(probabilities)).sum(1) / np.log(3)
    medians = [np.median(entropy[(labels == 0) & (probabilities.argmax(1) == channel)]) for channel in (0, 1)]
    np.testing.assert_allclose(actual, [*medians, 0.001], atol=0.004)


def test_missnet_stores_tile_mean_statistics(create_step_inputs, rng):
    features = rng.standard_normal((9, 4, 4, 6), np.float32)
    labels = rng.choice(np.uint8([0, 3]), (9, 4, 4))
    labels[0] = 0
    shapes = {"means": (3, 6), "covariances": (3, 6, 6), "vectors": (3, missnet.STORED_VECTOR_COUNT, 6)}
    previous_memory = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    inputs = create_step_inputs(missnet, features, labels, (2, 1), memory=previous_memory)
    _, memory = missnet.MiSSNet().after_step(inputs, {})
    vectors = np.array([features[tile][labels[tile] == 3].mean(0) for tile in range(1, 9)])
    np.testing.assert_allclose(memory["means"], [*previous_memory["means"], vectors.mean(0)], atol=1e-6)
    np.testing.assert_allclose(memory["covariances"][3], np.cov(vectors.T), atol=1e-6)
    np.testing.assert_allclose(np.unique(memory["vectors"][3], axis=0), np.unique(vectors, axis=0), atol=1e-6)


def test_imprint_weights_shots_equally(create_step_inputs, rng):
    features = rng.standard_normal((3, 4, 4, 6), np.float32)
    labels = rng.choice(np.uint8([0, 3]), (3, 4, 4))
    shots = [np.array([0, 1]), np.array([2])]
    inputs = create_step_inputs(imprint, features, labels, (2, 1), shots={3: shots}, memory={})
    params, _ = imprint.Imprint().before_step(inputs)
    shot_vectors = [normalize_rows(normalize_rows(features[tiles])[labels[tiles] == 3].sum(0)) for tiles in shots]
    np.testing.assert_allclose(params["head"]["output2"]["weights"][:, 0], normalize_rows(sum(shot_vectors)), atol=1e-6)


@pytest.mark.parametrize("imprint_base", [True, False])
def test_imprint_base_replaces_first_weights(create_step_inputs, rng, imprint_base):
    method = imprint.Imprint(imprint_base=imprint_base)
    features = rng.standard_normal((3, 4, 4, 6), np.float32)
    labels = rng.choice(np.uint8([1, 2, 3]), (3, 4, 4))
    first_params, memory = method.after_step(create_step_inputs(imprint, features, labels, (2,)), {})
    inputs = create_step_inputs(imprint, features, labels, (2, 1), shots={3: [np.arange(3)]}, memory=memory)
    second_params, _ = method.before_step(inputs)
    expected = first_params["head"]["output1"]["weights"].copy()
    if imprint_base:
        for channel in (1, 2):  # The background has no pixels, and keeps its trained weights.
            expected[:, channel] = normalize_rows(normalize_rows(features)[labels == channel].sum(0))
    np.testing.assert_allclose(second_params["head"]["output1"]["weights"], expected, atol=1e-6)


def rescale_blocks(stacked):
    return np.array([(block - block.min()) / (block.max() - block.min() + 1e-8) for block in stacked])


@pytest.mark.parametrize(("name", "penalty_weight"), [("ewc", 500), ("pi", 500), ("rw", 100)])
def test_importance_penalties_match_reference(name, penalty_weight, monkeypatch, rng):
    """Three steps of 21 random updates, on a stacked leaf of two blocks and a head leaf that each step adds."""

    def create_tree(value, step_index):
        return {"backbone": {"stage0": value}, "head": {f"output{step_index}": np.float32([step_index, value[0, 0]])}}

    groups = {"backbone": {"stage0": SimpleNamespace(stacked=True)}}
    monkeypatch.setattr(importance, "get_parameter_groups", lambda network: groups)
    method = METHODS[name]()
    memory = {}
    value = rng.standard_normal((2, 5), np.float32)
    fisher = np.ones((2, 5))
    path_integral = 0
    score = None
    expected_importance = None
    for step_index in range(3):
        step = Step(num_old=step_index + 1)
        inputs = SimpleNamespace(step=step, network=None, params=create_tree(value, step_index), memory=memory)
        _, method_state = method.before_step(inputs)
        initial_value = value
        snapshot = value
        gain = 0
        step_score = 0
        for iteration in range(1, 22):
            gradient = rng.standard_normal((2, 5), np.float32)
            previous_value = value
            value = value - 0.1 * gradient + 0.05 * rng.standard_normal((2, 5), np.float32)
            update = UpdateInputs(
                iteration=iteration,
                gradients=create_tree(gradient, step_index),
                before=create_tree(previous_value, step_index),
                after=create_tree(value, step_index),
            )
            method_state = jax.device_get(method.after_update(method_state, update))
            fisher = 0.9 * gradient**2 + 0.1 * fisher
            gain = gain + gradient * (previous_value - value)
            if iteration % 10 == 0:
                step_score += gradient * (snapshot - value) / (0.5 * fisher * (value - snapshot) ** 2 + 1e-8)
                snapshot = value

        inputs.params = create_tree(value, step_index)
        expected = {}
        if step_index:
            expected["penalty"] = penalty_weight * (expected_importance * (value - initial_value) ** 2).sum()
        chex.assert_trees_all_close(method.compute_penalties(inputs.params, method_state), expected, rtol=1e-3)

        _, memory = method.after_step(inputs, method_state)
        memory = {key: {"backbone": tree["backbone"]} for key, tree in memory.items()}
        path_integral = path_integral + np.maximum(0, gain / ((value - initial_value) ** 2 + 1e-20))
        score = np.maximum(step_score, 0) if score is None else (np.maximum(step_score, 0) + score) / 2
        expected_importance = {
            "ewc": rescale_blocks(fisher),
            "pi": rescale_blocks(path_integral),
            "rw": rescale_blocks(fisher) + rescale_blocks(score),
        }[name]

"""EHNet's equations against NumPy and a plain PyTorch network, and its guarantees through the API."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mir_jax
from mir_jax import InputError
from mir_jax.methods.ehnet import draw_compared_classes, draw_pseudo_sessions
from mir_jax.models.heads import casm, embedding_pool
from mir_jax.models.heads.class_embedding import compute_raw_embeddings
from mir_jax.models.heads.embedding_pool import EmbeddingUpdateConfig, compute_hyper_class, update_embedding_pool
from mir_jax.models.network import (
    Network,
    compute_feature_maps,
    compute_logits,
    initialize_missing_params,
    merge_params,
    pad_class_capacity,
)
from mir_jax.runtime import sharding
from mir_jax.store.model import read_model
from tests.files import TINY, compute_relative_error, get_weights_digest, read_raster

RNG = np.random.default_rng(0)
NETWORK = Network("resnet-nano", "ehnet", (3, 2), 64)


@pytest.fixture(scope="module")
def params():
    """Random parameters with no zero leaf."""
    params = initialize_missing_params(NETWORK, {}, 0)
    head = jax.tree.map(lambda x: x + 0.03 * RNG.standard_normal(x.shape, np.float32), params["head"])
    pool = {name: RNG.standard_normal(x.shape, np.float32) for name, x in head["pool"].items()}
    pool |= {"spread": np.abs(pool["spread"]) + 1, "refinements": np.float32([2])}
    return merge_params(
        params, {"head": head | {"pool": pool, "update": jax.tree.map(lambda x: 5 * x, head["update"])}}
    )


def compute_expected_hyper_class(raw, members, class_index):
    x = raw[members] / np.linalg.norm(raw[members], axis=1, keepdims=True)
    k = -(-len(members) // 4)
    centers = [x[0]]
    while len(centers) < k:
        centers.append(x[np.linalg.norm(x[:, None] - centers, axis=2).min(1).argmax()])
    for _ in range(11):
        cluster = np.linalg.norm(x[:, None] - centers, axis=2).argmin(1)
        centers = [x[cluster == i].mean(0) if i in cluster else centers[i] for i in range(k)]
    member_index = members.index(class_index)
    others = [i for i in range(len(members)) if i != member_index]
    neighbors = [i for i in others if cluster[i] == cluster[member_index]] or [
        max(others, key=lambda i: x[i] @ x[member_index])
    ]
    return raw[members][neighbors].mean(0)


compute_hyper_class_jitted = jax.jit(compute_hyper_class)


@given(st.integers(0, 999), st.sets(st.integers(0, 13), min_size=2))
def test_hyper_class_is_cluster_mean(seed, members):
    raw = np.random.default_rng(seed).standard_normal((14, 3), np.float32)
    members = sorted(members)
    class_index = members[seed % len(members)]
    actual = compute_hyper_class_jitted(raw, np.isin(np.arange(14), members), class_index)
    np.testing.assert_allclose(actual, compute_expected_hyper_class(raw, members, class_index), atol=1e-5)


def test_pool_update_matches_equations(params):
    head = params["head"]
    pool = head["pool"]
    shots = RNG.standard_normal((5, 32), np.float32)
    shot_classes = np.array([3, 4, 3, 3, 4])

    def compute_gate(h, e):
        def apply_branch(name, x):
            first = head[f"gate_{name}1"]
            second = head[f"gate_{name}2"]
            hidden = np.maximum(x @ first["kernel"] + first["bias"], 0)
            return 1 / (1 + np.exp(-(hidden @ second["kernel"] + second["bias"])))

        return apply_branch("hyper", h) * apply_branch("category", e)

    raw = np.array([*pool["raw"][:3], *(shots[shot_classes == c].mean(0) for c in (3, 4))])
    hyper = {c: compute_expected_hyper_class(raw, [0, 1, 2, c], c) for c in (3, 4)}
    rows = np.array(
        [*pool["category"][:3], *(compute_gate(hyper[c], e) * e for c, e in zip(shot_classes, shots, strict=True))]
    )
    row_classes = np.array([0, 1, 2, *shot_classes])
    phi, psi, w = (head["update"][k] for k in ("phi", "psi", "displacement"))
    expected_rows = rows.copy()
    for i, row in enumerate(rows):
        relation = np.array([(row @ phi) @ (other @ psi) for other in rows]) / np.sqrt(32)
        for j, a in enumerate(np.exp(relation) / np.exp(relation).sum()):
            expected_rows[i] += a * (rows[j] - row if row_classes[i] == row_classes[j] else row - rows[j]) @ w

    update_pool = jax.jit(update_embedding_pool, static_argnums=0)
    actual = update_pool(
        EmbeddingUpdateConfig(), head, pool, np.arange(5) < 3, shots, np.eye(5, dtype="f")[shot_classes]
    )
    np.testing.assert_allclose(
        actual["category"], [expected_rows[row_classes == c].mean(0) for c in range(5)], atol=1e-4
    )
    np.testing.assert_allclose(
        actual["hyper"][3:], [compute_gate(hyper[c], raw[c]) * hyper[c] for c in (3, 4)], atol=1e-5
    )
    np.testing.assert_array_equal(actual["hyper"][:3], pool["hyper"][:3])
    reversed_result = update_pool(
        EmbeddingUpdateConfig(), head, pool, np.arange(5) < 3, shots[::-1], np.eye(5, dtype="f")[shot_classes[::-1]]
    )
    chex.assert_trees_all_close(reversed_result, actual, atol=1e-5)
    only_new = update_pool(
        EmbeddingUpdateConfig(updated="new", hyper="none"),
        head,
        pool,
        np.arange(5) < 3,
        shots,
        np.eye(5, dtype="f")[shot_classes],
    )
    np.testing.assert_array_equal(only_new["category"][:3], pool["category"][:3])


def convolve(x, layer, dilation=1):
    """Convolve one (y, x, channel) map."""
    kernel = layer["kernel"]
    radius = len(kernel) // 2 * dilation
    padded = np.pad(x, ((radius, radius), (radius, radius), (0, 0)))
    h, w, _ = x.shape
    return layer["bias"] + sum(
        padded[i * dilation :][:h, j * dilation :][:, :w] @ kernel[i, j] for i, j in np.ndindex(kernel.shape[:2])
    )


def relu(x):
    return np.maximum(x, 0)


def test_logits_match_equations_4_and_5(params):
    images = RNG.standard_normal((1, 64, 96, 3), np.float32)
    maps, actual = sharding.jit(lambda p, x: (compute_feature_maps(NETWORK, p, x), compute_logits(NETWORK, p, x)))(
        params, images
    )
    head = params["head"]
    pool = head["pool"]
    middle = np.concatenate([maps[1][0], maps[2][0]], axis=-1)
    unit = (middle - pool["centre"]) / pool["spread"]
    cosines = (
        unit
        / np.linalg.norm(unit, axis=-1, keepdims=True)
        @ (pool["prototypes"].T / np.linalg.norm(pool["prototypes"], axis=1))
    )
    query = relu(convolve(middle, head["query"], 2))
    confidences = []
    for c in range(5):
        prior = np.stack([cosines[..., c], cosines[..., c] - relu(np.delete(cosines, c, -1).max(-1))], axis=-1)
        tiled = np.broadcast_to([*pool["category"][c], *pool["hyper"][c]], (8, 12, 64))
        f = relu(
            convolve(np.concatenate([query, tiled], axis=-1), head["compare"], 2)
            + casm.PRIOR_SCALE * prior @ head["prior"]
        )
        mask = np.zeros((8, 12, 2))
        for _ in range(3):
            x = f + convolve(relu(convolve(np.concatenate([f, mask], axis=-1), head["refine1a"])), head["refine1b"])
            for block in ("refine2", "refine3"):
                x = x + convolve(relu(convolve(relu(x), head[block + "a"])), head[block + "b"])
            parts = [convolve(x, head["point"]), *(convolve(x, head[f"rate{d}"], d) for d in (6, 12, 18))]
            parts.append(convolve(np.broadcast_to(x.mean((0, 1)), x.shape), head["overall"]))
            z = (
                relu(convolve(relu(np.concatenate(parts, axis=-1)), head["merge"])) @ head["output"]["weights"]
                + head["output"]["bias"]
            )
            z[..., 1] += casm.PRIOR_GAIN * prior[..., 1]
            mask = np.exp(z) / np.exp(z).sum(-1, keepdims=True)
        confidences.append(mask[..., 1])
    np.testing.assert_allclose(jax.nn.sigmoid(actual[0, 1:]), confidences, atol=1e-4)
    np.testing.assert_array_equal(
        actual[0].argmax(0), np.where(np.max(confidences, 0) < 0.5, 0, np.argmax(confidences, 0) + 1)
    )


@pytest.mark.parametrize("capacity_multiple", [8, 2])  # one class at a time, and in pairs
def test_padded_pool_reuses_program(params, capacity_multiple, monkeypatch):
    images = RNG.standard_normal((2, 32, 32, 3), np.float32)

    def lower_program(network, params):
        return sharding.jit(lambda p, x: compute_logits(network, p, x)).lower(params, images)

    expected = lower_program(NETWORK, params).compile()(params, images)
    monkeypatch.setattr(embedding_pool, "CAPACITY_MULTIPLE", capacity_multiple)
    padded_model = pad_class_capacity(NETWORK, params)
    lowered = lower_program(*padded_model)
    chex.assert_trees_all_close(lowered.compile()(padded_model[1], images)[:, :6], expected, atol=1e-4)
    later = merge_params(params, {"head": {"pool": embedding_pool.resize_pool(params["head"]["pool"], 5, 6)}})
    assert (
        lower_program(*pad_class_capacity(NETWORK.clone(step_class_counts=(3, 2, 1)), later)).as_text()
        == lowered.as_text()
    )


@pytest.mark.parametrize(("gains", "expected_call_count"), [([0.01, 0.02], 3), ([0.01, -6], 7), ([0, 0], 2)])
def test_refinement_stops_per_mask(gains, expected_call_count):
    start = RNG.standard_normal((2, 3, 4), np.float32)
    recorded_calls = []

    def run_passes(indices, count):
        def compute_log_odds(mask):
            jax.debug.callback(lambda: recorded_calls.append(1))
            return start[indices] + np.float32(gains)[indices, None, None] * mask[..., 1]

        return np.asarray(casm.refine_masks(compute_log_odds, start[indices].shape, jax.numpy.int32(count)))

    actual = run_passes([0, 1], 7)
    mask = 0
    jax.effects_barrier()
    assert len(recorded_calls) == expected_call_count
    for _ in range(7):
        z = start + np.float32(gains)[:, None, None] * mask
        mask = 1 / (1 + np.exp(-z))
    np.testing.assert_allclose(actual, z, atol=1e-4)
    np.testing.assert_array_equal(actual[:1], run_passes([0], 7))


def test_embedding_matches_masked_fpn(params):
    torch = pytest.importorskip("torch")
    head = params["head"]
    mask = RNG.random((32, 32)) < 0.4
    maps = [RNG.standard_normal((1, n, n, c), np.float32) for n, c in ((8, 8), (4, 16), (4, 32))]
    x = 0
    means = []
    for i in (2, 1, 0):
        n = maps[i].shape[1]
        coverage = mask.reshape(n, 32 // n, n, -1).mean((1, 3))[..., None]
        if i < 2:
            x = (
                torch.nn.functional.interpolate(torch.tensor(x).permute(2, 0, 1)[None], (n, n), mode="bilinear")[0]
                .permute(1, 2, 0)
                .numpy()
            )
        x = convolve(maps[i][0] * coverage, head[f"lateral{i}"]) + x
        means.append((convolve(x, head[f"level{i}"]) * coverage).sum((0, 1)) / coverage.sum())
    expected = np.concatenate(means) @ head["project"]["kernel"] + head["project"]["bias"]
    assert (
        compute_relative_error(jax.jit(compute_raw_embeddings)(head, maps, mask[None, ..., None])[0, 0], expected)
        < 1e-3
    )


def test_episode_sampling_is_balanced():
    keys = jax.random.split(jax.random.key(0), 50)
    sessions = np.asarray(jax.vmap(lambda key: draw_pseudo_sessions(key, 7))(keys))
    assert ((sessions == 0).sum(1) >= 2).all()
    assert set(sessions.max(1)) == {1, 2, 3}
    present = np.arange(9) < np.array([[1], [5], [9]])
    compared = np.asarray(draw_compared_classes(keys[0], jnp.asarray(present)))
    assert np.take_along_axis(present, compared, 1).sum(1).tolist() == [1, 2, 4]


@pytest.fixture(scope="module")
def base_run(shared, dataset):
    return shared(
        "ehnet", lambda out: mir_jax.train(dataset, out, method="ehnet", classes="field,forest", iterations=100, **TINY)
    )


def test_later_steps_change_only_pool(base_run, dataset, tmp_path):
    result = mir_jax.learn(base_run, dataset, tmp_path, setting="1-1", shots=5, validate="on")
    first, second, third = (read_model(path).params for path in (base_run, tmp_path / "step-2", tmp_path))
    chex.assert_trees_all_equal(
        first["backbone"],
        initialize_missing_params(
            Network("resnet-nano", "ehnet", (2,), 64), {}, int(np.random.SeedSequence([0, 1]).generate_state(1)[0])
        )["backbone"],
    )
    pools = [params["head"].pop("pool") for params in (first, second, third)]
    chex.assert_trees_all_equal(first, third)
    for earlier in pools[:2]:
        assert pools[2]["hyper"][: len(earlier["hyper"])].tobytes() == earlier["hyper"].tobytes()
    assert (pools[2]["category"][:2] != pools[0]["category"]).any()
    assert [(shot["class"], shot["shot"]) for shot in result["steps"][1]["shots"]] == [
        ("village", i + 1) for i in range(5)
    ]
    assert result["steps"][1]["scores"]["miou"]["all"] > 35


@pytest.mark.parametrize(
    ("options", "split"),
    [({"shots": 2}, "none"), ({"shots": 2, "validate": "on"}, "val"), ({}, "val"), ({"validate": "off"}, "none")],
)
def test_few_shot_step_skips_val(base_run, dataset, tmp_path, options, split):
    [step] = mir_jax.learn(base_run, dataset, tmp_path, classes="water", **options)["steps"]
    assert step["scores"]["split"] == split
    assert ("`mir evaluate" in step["scores"].get("note", "")) == (split == "none")


def test_report_scores_unscored_step(base_run, dataset, tmp_path):
    mir_jax.learn(base_run, dataset, tmp_path / "run", classes="water", shots=2)
    mir_jax.report(tmp_path / "run", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    iou = mir_jax.evaluate(tmp_path / "run", dataset, split="val")["iou"]
    assert f"water</th><td></td><td>{iou['water']:.1f}</td>" in text
    assert "Scored on</th><td>val</td><td>val</td>" in text


def test_example_order_does_not_matter(base_run, dataset, tmp_path):
    [step] = mir_jax.learn(base_run, dataset, tmp_path / "drawn", classes="water", shots=3)["steps"]
    examples = ["{image}@{top},{left}".format(**shot) for shot in reversed(step["shots"])]
    mir_jax.learn(base_run, dataset, tmp_path / "given", classes="water", examples=examples)
    assert get_weights_digest(tmp_path / "given") == get_weights_digest(tmp_path / "drawn")

    waterless_origin = (
        np.argwhere(~(read_raster(dataset / "train/0_labels.tif") == 3).reshape(4, 64, 4, 64).any((1, 3)))[0] * 64
    )
    with pytest.raises(InputError, match="has no pixel labelled water"):
        mir_jax.learn(
            base_run,
            dataset,
            tmp_path / "waterless",
            classes="water",
            examples=[*examples, f"0_image.tif@{waterless_origin[0]},{waterless_origin[1]}"],
        )

import hashlib
from contextlib import nullcontext

import chex
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from jax.interpreters.partial_eval import dce_jaxpr

from mir_jax import InputError
from mir_jax.methods.mib import split_background
from mir_jax.models.compute import ComputeConfig
from mir_jax.models.kernels import disable_cpu_kernels
from mir_jax.models.layers import draw_drop_path_factors
from mir_jax.models.network import (
    Network,
    apply_network,
    cast_for_inference,
    compute_logits,
    count_parameters,
    get_parameter_groups,
    get_parameter_shapes,
    initialize_missing_params,
)
from mir_jax.models.registry import BACKBONES, HEADS
from mir_jax.models.resize import create_resize_matrix
from mir_jax.runtime import sharding
from tests.files import compute_relative_error

NANO_BACKBONES = [name for name in BACKBONES if "nano" in name]
# EHNet's and CANet's layers that only embed a class, which mapping does not use.
EMBEDDING_LAYERS = ("lateral", "level", "project", "gate", "update", "pool")


@pytest.mark.parametrize(
    ("backbone", "head", "millions"),
    [("swin-s", "segtoken", 64.061342), ("swin-s", "segtoken-b", 64.04), ("resnet-101", "deeplabv3", 58.04)],
)
def test_parameter_counts_match_table_6(backbone, head, millions):
    count = count_parameters(Network(backbone, head, (1,) * 6, 512))
    assert round(count / 1e6, 6 if head == "segtoken" else 2) == millions


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("backbone", NANO_BACKBONES)
def test_logits_use_every_parameter(backbone, head):
    network = Network(backbone, head, (2, 1), 64, 4)
    shapes = get_parameter_shapes(network)

    def compute_outputs(params, images):
        outputs = apply_network(network, params, images)
        return outputs.logits, outputs.auxiliary

    program, (logits, auxiliary) = jax.make_jaxpr(compute_outputs, return_shape=True)(
        shapes, jax.ShapeDtypeStruct((2, 96, 64, 4), np.float32)
    )
    assert (logits.shape, logits.dtype) == ((2, 4, 96 // network.stride, 64 // network.stride), np.float32)
    assert (auxiliary is not None) == (HEADS[head].auxiliary_loss_weight > 0)
    *is_used, uses_images = dce_jaxpr(program.jaxpr, [True] * len(program.out_avals))[1]
    unused = {path for path, used in zip(sorted(flatten_dict(shapes)), is_used, strict=True) if not used}
    if HEADS[head].kind in ("ehnet", "canet"):
        unused = {path for path in unused if not path[1].startswith(EMBEDDING_LAYERS)}
    if backbone == "swin-nano":  # a head that reads only the last maps does not use the earlier output norms
        unused -= {("backbone", f"output{i}_norm", leaf) for i in range(3) for leaf in ("scale", "bias")}
    assert uses_images
    assert unused == set()


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("backbone", NANO_BACKBONES)
def test_optimized_network_matches_reference(backbone, head, unoptimised):
    network = Network(backbone, head, (2, 1), 64, 4)
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: leaf + 0.02 * rng.standard_normal(leaf.shape, np.float32),
        initialize_missing_params(network, {}, 0),
    )
    images = rng.standard_normal((2, 96, 64, 4), np.float32)
    results = []
    for select_form, batch in ((nullcontext, images), (disable_cpu_kernels, images[1:])):
        with select_form():
            results.append(sharding.jit(compute_logits, static_argnums=0)(network, params, batch)[-1])
    assert compute_relative_error(*results) < 1e-3


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (Network("swin-nano", "segtoken", (2, 1), 64, 4, stacked_head="ridge", stacked_step_count=1), "4ee11aa8"),
        (Network("resnet-nano", "upernet", (2, 1), 64, 4), "6a1a68bd"),
        (Network("resnet-nano", "ehnet", (2, 1), 64, 4), "9bbd7705"),
    ],
)
def test_seeded_initial_values_are_stable(network, expected):
    """The digests are those of the released code. A change would break the reproducibility of seeded runs."""
    leaves = sorted(flatten_dict(initialize_missing_params(network, {}, 3)).items())
    content = b"".join(f"{path}{leaf.dtype}".encode() + leaf.tobytes() for path, leaf in leaves)
    assert hashlib.md5(content).hexdigest()[:8] == expected


def test_groups_mark_stacked_and_running_leaves():
    groups = flatten_dict(get_parameter_groups(Network("resnet-nano", "segtoken", (2, 1), 64, 4)))
    assert {path[1] for path, group in groups.items() if group.stacked} == {"stage2", "interactions"}
    assert {path[-1] for path, group in groups.items() if group.running_statistic} == {"mean", "variance"}


def test_ridge_head_equals_stacked_head_without_base():
    alone = Network("swin-nano", "ridge", (2, 1), 64, 4)
    stacked = alone.clone(head="segtoken", stacked_head="ridge", stacked_step_count=2)
    params = initialize_missing_params(alone, {}, 0)
    assert params.keys() == {"backbone", "ridge"}
    chex.assert_trees_all_equal(params, initialize_missing_params(stacked, {}, 0))
    images = jax.ShapeDtypeStruct((1, 64, 64, 4), np.float32)
    forward = jax.jit(compute_logits, static_argnums=0)
    assert forward.lower(alone, params, images).as_text() == forward.lower(stacked, params, images).as_text()


def test_unstackable_head_is_rejected():
    with pytest.raises(InputError, match="upernet cannot be stacked"):
        get_parameter_shapes(Network("swin-nano", "segtoken", (2, 1), 64, stacked_head="upernet", stacked_step_count=1))


@pytest.mark.parametrize("head", ["segtoken", "upernet"])
def test_background_split_preserves_old_probabilities(head):
    first = Network("resnet-nano", head, (2,), 64)
    second = first.clone(step_class_counts=(2, 2))
    old = initialize_missing_params(first, {}, 0)
    new = initialize_missing_params(second, old, 1)
    assert new["head"].keys() - old["head"].keys() == {"token2" if head == "segtoken" else "side_output2", "output2"}
    chex.assert_trees_all_equal(old["head"], {name: new["head"][name] for name in old["head"]})

    images = np.random.default_rng(0).standard_normal((1, 64, 64, 3), np.float32)
    compute_probabilities = sharding.jit(lambda *args: jax.nn.softmax(compute_logits(*args), 1), static_argnums=0)
    before = compute_probabilities(first, old, images)
    after = compute_probabilities(second, split_background(new, second), images)
    chex.assert_trees_all_close(after[:, 1:3], before[:, 1:], atol=1e-5)
    chex.assert_trees_all_close(after[:, [0, 3, 4]], before[:, [0, 0, 0]] / 3, atol=1e-5)


def test_inference_cast_halves_memory_within_rounding():
    exact = Network("swin-nano", "segtoken", (2,), 64)
    reduced = exact.clone(compute_config=ComputeConfig(dtype="bfloat16"))
    params = initialize_missing_params(exact, {}, 0)
    cast = cast_for_inference(reduced, params)
    assert sum(x.nbytes for x in jax.tree.leaves(cast)) < 0.55 * sum(x.nbytes for x in jax.tree.leaves(params))
    images = np.random.default_rng(0).standard_normal((1, 64, 64, 3), np.float32)
    forward = sharding.jit(compute_logits, static_argnums=0)
    assert compute_relative_error(forward(reduced, cast, images), forward(exact, params, images)) < 0.05


def test_drop_path_rates_rise_linearly():
    factors = np.asarray(draw_drop_path_factors(jax.random.key(0), 0.3, 4, 20_000))
    np.testing.assert_allclose((factors == 0).mean((1, 2)), [0, 0.1, 0.2, 0.3], atol=0.01)
    np.testing.assert_allclose(factors.mean((1, 2)), 1, atol=0.02)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("input_size", "output_size"), [(32, 8), (4, 64), (7, 5), (1, 3)])
def test_resize_matches_pytorch(interpolation, input_size, output_size):
    torch = pytest.importorskip("torch")
    identity = torch.eye(input_size)[None, None]
    expected = torch.nn.functional.interpolate(identity, (output_size, input_size), mode=interpolation)[0, 0]
    np.testing.assert_allclose(create_resize_matrix(input_size, output_size, interpolation), expected, atol=1e-5)

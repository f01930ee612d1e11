import os
import subprocess
import sys
from dataclasses import replace

import chex
import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from mir_jax.legend import IGNORE, NO_DATA
from mir_jax.methods import METHODS, MiR, Step
from mir_jax.models.compute import ComputeConfig
from mir_jax.models.heads import classifier
from mir_jax.models.network import Network, compute_logits, get_parameter_shapes, initialize_missing_params
from mir_jax.models.registry import BACKBONES
from mir_jax.runtime import sharding
from mir_jax.training import update as update_module
from mir_jax.training.update import StepConstants, TrainState, create_optimizer, create_update

NETWORK = Network("resnet-nano", "deeplabv3", (2, 1), 32, batch_norm_mode="batch")


def run_updates(mesh, optimizer, iterations):
    """Run step 2 on a batch whose images have unequal numbers of valid pixels."""
    teacher = initialize_missing_params(NETWORK.teacher, {}, 0)
    params = initialize_missing_params(NETWORK, teacher, 1)
    rng = np.random.default_rng(0)
    labels = rng.choice(np.uint8([0, 3, IGNORE]), (4, 32, 32))
    labels[0] = NO_DATA
    labels[1, 8:] = NO_DATA
    batch = mesh.shard({"image": rng.integers(0, 256, (4, 3, 32, 32), np.uint8), "labels": labels})
    constants = mesh.replicate(
        StepConstants(teacher, np.full(3, 128, "f"), np.full(3, 64, "f"), np.uint32([0, 1]), np.float32(1))
    )
    initial_state = mesh.replicate(TrainState(params, optimizer.init(params)))
    state = initial_state
    update = create_update(NETWORK, MiR(), Step(num_old=3), optimizer, mesh)
    losses = []
    for i in range(iterations):
        state, terms = update(state, constants, batch, np.float32(1e-4 / (i + 1)))
        losses.append(float(terms["loss"]))
    return {
        "teacher": teacher,
        "constants": constants,
        "before": params,
        "donated": initial_state,
        "after": state.params,
        "losses": losses,
    }


def test_update_traces_once_and_donates_state(monkeypatch, unoptimised):
    chex.clear_trace_counter()
    monkeypatch.setattr(
        update_module, "compute_loss_terms", chex.assert_max_traces(update_module.compute_loss_terms, n=1)
    )
    result = run_updates(sharding.DeviceMesh(4), create_optimizer(0.01, NETWORK), 4)
    chex.assert_trees_all_equal(jax.device_get(result["constants"].teacher), result["teacher"])
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(result["donated"]))
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: bool((a != b).any()), result["before"], result["after"])))


def compare_device_counts():
    """Use plain gradient descent, because Adam's first step is the gradient's sign, which magnifies rounding."""
    changes = []
    for count in (1, 2, 4):
        mesh = sharding.DeviceMesh(4, limit=count)
        assert mesh.count == count
        result = run_updates(mesh, optax.scale_by_schedule(lambda _: 1e4), 1)
        changes.append((jax.tree.map(np.subtract, result["after"], result["before"]), result["losses"]))
    sizes = jax.tree.map(lambda leaf: np.abs(leaf).max(), changes[0])
    chex.assert_trees_all_close(*(jax.tree.map(np.divide, change, sizes) for change in changes), atol=1e-3)


def test_update_is_independent_of_device_count():
    code = "from tests.training.test_update import *; compare_device_counts()"
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    )


def test_accumulation_and_remat_preserve_update(monkeypatch, unoptimised):
    monkeypatch.setattr(classifier, "DROPOUT_RATE", 0.0)
    rng = np.random.default_rng(0)
    optimizer = optax.scale_by_schedule(lambda _: 1.0)
    labels = rng.choice(np.uint8([0, 1]), (4, 32, 32))
    labels[0, 4:] = NO_DATA
    batch = {"image": rng.integers(0, 256, (4, 3, 32, 32), np.uint8), "labels": labels}
    changes = []
    for microbatch_count in (1, 2):
        network = Network("resnet-nano", "deeplabv3", (1,), 32, 3, ComputeConfig(rematerialise=microbatch_count > 1))
        params = initialize_missing_params(network, {}, 0)
        constants = StepConstants(None, np.float32(128), np.float32(64), np.uint32([0, 1]))
        update = create_update(
            network, METHODS["finetune"](), Step(num_old=1), optimizer, sharding.DeviceMesh(1), microbatch_count
        )
        state, terms = update(TrainState(params, optimizer.init(params)), constants, batch, np.float32(1))
        changes.append((jax.tree.map(np.subtract, state.params, params), terms))
    chex.assert_trees_all_close(*changes, atol=1e-4)


def test_remat_saves_memory():
    def count_residual_bytes(rematerialise):
        network = Network("swin-t", "segtoken", (1,), 256, 3, ComputeConfig(rematerialise=rematerialise))
        images = jax.ShapeDtypeStruct((4, 256, 256, 3), np.float32)
        residuals = jax.eval_shape(
            lambda p, x: jax.vjp(lambda p: compute_logits(network, p, x), p)[1], get_parameter_shapes(network), images
        )
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(residuals))

    assert count_residual_bytes(True) < count_residual_bytes(False) / 3


@pytest.mark.parametrize("family", ["swin", pytest.param("resnet", marks=pytest.mark.slow)])
def test_padding_keeps_untrained_moments_finite(family, monkeypatch, unoptimised):
    """Pyramid pooling sends a gradient to padding that stays zero through all 18 blocks of an untrained encoder."""
    monkeypatch.setitem(BACKBONES, "deep", replace(BACKBONES[f"{family}-nano"], width=64, depths=(18,)))
    network = Network("deep", "pspnet", (1,), 32, batch_norm_mode="batch")
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, (1, 320, 32), np.uint8)
    labels[:, 16:] = NO_DATA
    batch = {"image": rng.integers(0, 256, (1, 3, 320, 32), np.uint8), "labels": labels}
    params = initialize_missing_params(network, {}, 0)
    optimizer = create_optimizer(0.01, network)
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(optimizer.init, params))
    mesh = sharding.DeviceMesh(1)
    state = mesh.replicate(TrainState(params, zeros))
    constants = StepConstants(None, np.float32(128), np.float32(64), np.uint32([0, 1]))
    update = create_update(network, METHODS["finetune"](), Step(num_old=1), optimizer, mesh)
    losses = []
    for learning_rate in np.float32([1e-10, 1e-5] + [3e-4] * 8):
        state, terms = update(state, constants, batch, learning_rate)
        losses.append(float(terms["loss"]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(state)))
    assert losses[-1] < losses[0]


def test_adamw_matches_pytorch():
    """As in Swin's recipe, norms and position biases do not decay."""
    torch = pytest.importorskip("torch")
    decay_by_path = {
        ("backbone", "stage0", "fc1", "kernel"): 0.1,
        ("backbone", "stage0", "fc1", "bias"): 0.1,
        ("backbone", "stage0", "norm1", "scale"): 0,
        ("backbone", "stage0", "position_bias"): 0,
    }
    tensors = {path: torch.tensor([1.0, -2.0], requires_grad=True) for path in decay_by_path}
    groups = [{"params": tensors[path], "weight_decay": decay} for path, decay in decay_by_path.items()]
    reference = torch.optim.AdamW(groups, 0.05)
    params = unflatten_dict(dict.fromkeys(decay_by_path, np.float32([1, -2])))
    optimizer = create_optimizer(0.1, Network("swin-nano", "segtoken", (2,), 64))
    state = optimizer.init(params)
    for gradient in np.float32([[1, 3], [-2, 0.5], [0.1, 0.1]]):
        directions, state = optimizer.update(unflatten_dict(dict.fromkeys(decay_by_path, gradient)), state, params)
        params = jax.tree.map(lambda leaf, direction: leaf - 0.05 * direction, params, directions)
        for tensor in tensors.values():
            tensor.grad = torch.tensor(gradient)
        reference.step()
    expected = {path: tensor.detach().numpy() for path, tensor in tensors.items()}
    chex.assert_trees_all_close(flatten_dict(params), expected, rtol=1e-5)


def test_schedule_warms_up_then_decays():
    actual = [
        MiR().get_learning_rate_factor(Step(num_old=1), i, total)
        for i, total in ((0, 300), (15, 300), (30, 300), (300, 300), (750, 30_000))
    ]
    assert actual == pytest.approx([1e-6, 0.475, 0.9, 0, 0.4875], rel=1e-4)

"""In float32, every product has the highest precision. Otherwise a GPU would use TensorFloat-32, and a TPU bfloat16."""

from pathlib import Path

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import mir_jax
from mir_jax.features import extraction
from mir_jax.methods import METHODS, Step
from mir_jax.models.compute import ComputeConfig
from mir_jax.models.network import Network, get_parameter_shapes
from mir_jax.runtime import sharding
from mir_jax.training.update import StepConstants, TrainState, create_optimizer, create_update
from tests.files import read_raster

HIGHEST = (jax.lax.Precision.HIGHEST,) * 2


def list_product_precisions(jaxpr):
    precisions = []
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            precisions.append(equation.params["precision"])
        for inner in jaxprs_in_params(equation.params):
            precisions += list_product_precisions(inner)
    return precisions


@pytest.mark.parametrize(
    ("method", "backbone", "head", "microbatch_count"),
    [
        ("mir", "swin-nano", "segtoken", 1),
        pytest.param("mib", "resnet-nano", "deeplabv3", 2, marks=pytest.mark.slow),
        ("ehnet", "resnet-nano", "ehnet", 1),
    ],
)
def test_update_uses_highest_precision(method, backbone, head, microbatch_count):
    network = Network(backbone, head, (2, 1), 64, 4, ComputeConfig(rematerialise=microbatch_count > 1))
    params = get_parameter_shapes(network)
    optimizer = create_optimizer(0.01, network)
    teacher = get_parameter_shapes(network.teacher) if METHODS[method].teacher else None
    batch = {"image": np.zeros((2, 4, 64, 64), np.uint8), "labels": np.zeros((2, 64, 64), np.uint8)}
    if METHODS[method]().get_support_count():
        batch["supports"] = {name: np.stack([tiles] * 3, axis=1) for name, tiles in batch.items()}
    update = create_update(
        network, METHODS[method](), Step(num_old=3), optimizer, sharding.DeviceMesh(1), microbatch_count
    )
    state = TrainState(params, jax.eval_shape(optimizer.init, params))
    constants = StepConstants(teacher, np.float32(0), np.float32(1), np.uint32([0, 0]))
    precisions = list_product_precisions(update.trace(state, constants, batch, np.float32(1)).jaxpr)
    assert len(precisions) > 50
    assert set(precisions) == {HIGHEST}


@pytest.fixture
def forward_precisions(monkeypatch):
    """The precisions in the programs that `BatchedForward` is asked to run. It traces them and returns zeros."""
    precisions = []

    def create_tracer(function):
        def trace_function(*arguments):
            program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
            precisions.extend(list_product_precisions(program))
            return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

        return trace_function

    monkeypatch.setattr(extraction, "jit", create_tracer)
    monkeypatch.setattr(extraction, "_create_program", extraction._create_program.__wrapped__)
    return precisions


@pytest.mark.parametrize("version", [2, 3])
def test_mapping_uses_highest_precision(version, forward_precisions):
    directory = Path(__file__).parents[1] / f"stored/format-{version}"
    mir_jax.load(directory / "model", precision="float32").predict(read_raster(directory / "image.png")[:, :64, :64])
    assert set(forward_precisions) == {HIGHEST}


def test_tile_pass_function_uses_highest_precision(forward_precisions):
    class Normalization:
        mean = (0, 0, 0)
        std = (1, 1, 1)
        storage_dtype = np.uint8

    def compute_gram_matrix(network, params, encoded):
        return encoded.stages[0] @ encoded.stages[0].mT

    network = Network("resnet-nano", "deeplabv3", (2, 1), 64)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), get_parameter_shapes(network))
    forward = extraction.BatchedForward(compute_gram_matrix, network, params, Normalization, 64)
    forward(np.zeros((1, 3, 64, 64)), np.ones((1, 64, 64), bool))
    assert set(forward_precisions) == {HIGHEST}

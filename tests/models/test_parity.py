"""The networks against PyTorch: `transformers` for Swin, and `benchmarks/torch_mir.py` for all of MiR."""

from contextlib import nullcontext

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

from benchmarks.cases import MEAN, STD
from mir_jax import InputError
from mir_jax.methods import MiR, Step
from mir_jax.models.compute import ComputeConfig
from mir_jax.models.encoders.base import EncoderOptions
from mir_jax.models.kernels import disable_cpu_kernels
from mir_jax.models.network import Network, compute_logits
from mir_jax.models.registry import BACKBONES
from mir_jax.runtime import sharding
from mir_jax.store.pretrained import load_pretrained_params
from mir_jax.training.update import StepConstants, TrainState, compute_loss_terms
from tests.files import compute_relative_error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
torch_mir = pytest.importorskip("benchmarks.torch_mir")

SWIN_T_REPOSITORY = "microsoft/swin-tiny-patch4-window7-224"
STAGES = ["stage1", "stage2", "stage3", "stage4"]


@pytest.fixture(scope="module")
def swin_t_weights():
    try:
        return load_pretrained_params("swin-t", None, 3)["backbone"]
    except InputError as error:
        pytest.skip(str(error))


def assert_stages_match(name, weights, reference, size):
    norms = {f"output{i}_norm": {"scale": np.ones(96 << i, "f"), "bias": np.zeros(96 << i, "f")} for i in range(4)}
    images = np.random.default_rng(0).standard_normal((1, *size, 3), np.float32)
    actual_maps = sharding.jit(BACKBONES[name].create_module(EncoderOptions()).apply)(
        {"params": weights | norms}, images
    )
    with torch.no_grad():
        expected_maps = reference.eval()(torch.tensor(images).permute(0, 3, 1, 2)).feature_maps
    for actual, expected in zip(actual_maps, expected_maps, strict=True):
        assert compute_relative_error(actual, expected.permute(0, 2, 3, 1).numpy()) < 1e-4


@pytest.mark.parametrize("size", [(512, 512), (97, 131), (32, 32)])
def test_pretrained_swin_matches_transformers(swin_t_weights, size):
    reference = transformers.SwinBackbone.from_pretrained(SWIN_T_REPOSITORY, out_features=STAGES)
    classifier = transformers.SwinModel.from_pretrained(SWIN_T_REPOSITORY)
    target = getattr(reference, "swin", reference)
    for part in ("embeddings", "encoder"):
        getattr(target, part).load_state_dict(getattr(classifier, part).state_dict())
    assert_stages_match("swin-t", swin_t_weights, reference, size)


def test_timm_layout_gives_same_weights(swin_t_weights):
    timm = load_pretrained_params("swin-t", "timm/swin_tiny_patch4_window7_224.ms_in1k", 3)["backbone"]
    chex.assert_trees_all_equal(timm, swin_t_weights)


def test_saved_swin_loads_only_as_its_size(tmp_path):
    torch.manual_seed(0)
    config = transformers.SwinConfig(depths=[2, 2, 18, 2], out_features=STAGES)
    saved = transformers.SwinForImageClassification(config)
    reference = transformers.SwinBackbone(config)
    for name, parameter in saved.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    for part in ("embeddings", "encoder"):
        getattr(getattr(reference, "swin", reference), part).load_state_dict(getattr(saved.swin, part).state_dict())
    saved.save_pretrained(tmp_path)
    assert_stages_match("swin-s", load_pretrained_params("swin-s", str(tmp_path), 3)["backbone"], reference, (64, 64))
    with pytest.raises(InputError, match=r"do not fit swin-t.*not used"):
        load_pretrained_params("swin-t", str(tmp_path / "model.safetensors"), 3)


def convert_model(model, read=lambda parameter: parameter):
    """Convert a PyTorch MiR's parameters, or what `read` returns for each, to a parameter tree."""
    state = {name: read(parameter).detach().numpy() for name, parameter in model.named_parameters()}

    def read_layer(name):
        weight = state[f"{name}.weight"]
        bias = state[f"{name}.bias"]
        if weight.ndim == 1:
            return {"scale": weight, "bias": bias}
        return {"kernel": weight[..., 0, 0].T if weight.shape[2] == 1 else weight.transpose(2, 3, 1, 0), "bias": bias}

    def read_layers(name, count=3):
        return {f"{kind}{i}": read_layer(f"{name}.{kind}{i}") for kind in ("conv", "norm") for i in range(1, count + 1)}

    backbone_state = {
        name.removeprefix("backbone."): value for name, value in state.items() if name.startswith("backbone.")
    }
    backbone = BACKBONES["swin-nano"].load_params(backbone_state, 3) | {
        f"output{i}_norm": read_layer(f"norms.{i}") for i in range(4)
    }
    blocks = [
        {
            "mix": read_layer(f"{b}.mix"),
            "proj_in": read_layers(f"{b}.proj_in"),
            "proj_out": read_layers(f"{b}.proj_out"),
            **read_layers(f"{b}.ffn"),
        }
        for b in (f"interactions.{i}" for i in range(4))
    ]
    head = {"fuse": read_layer("fuse"), "interactions": jax.tree.map(lambda *leaves: np.stack(leaves), *blocks)}
    for i in range(len(model.tokens)):
        head[f"token{i + 1}"] = state[f"tokens.{i}"][0].transpose(1, 2, 0)
        head[f"output{i + 1}"] = read_layers(f"outputs.{i}", 2) | {"skip": read_layer(f"outputs.{i}.skip")}
    return {"backbone": backbone, "head": head}


def create_random_mir(steps):
    torch.manual_seed(len(steps))
    model = torch_mir.MiR("swin-nano", steps, 64).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("select_form", "dtype", "tolerance"),
    [(nullcontext, "float32", 1e-3), (disable_cpu_kernels, "float32", 1e-3), (nullcontext, "bfloat16", 0.15)],
    ids=["optimized", "reference", "bfloat16"],
)
def test_losses_and_gradients_match_pytorch(select_form, dtype, tolerance, unoptimised):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (2, 3, 64, 64), np.uint8)
    labels = rng.choice(np.uint8([0, 3, 4, 255]), (2, 64, 64))
    student = create_random_mir((2, 2))
    teacher = create_random_mir((2,))
    x = torch.tensor((image - MEAN[:, None, None]) / STD[:, None, None])
    expected = torch_mir.compute_mir_losses(student(x), teacher(x).detach(), torch.tensor(labels).long())
    sum(expected.values()).backward()

    network = Network("swin-nano", "segtoken", (2, 2), 64, 3, ComputeConfig(dtype=dtype))

    def compute_loss(params, constants, batch):
        terms, _ = compute_loss_terms(network, MiR(), Step(num_old=3), TrainState(params, None), constants, batch, None)
        return sum(terms.values()), terms

    constants = StepConstants(convert_model(teacher), MEAN, STD, np.uint32([0, 0]))
    compute_gradients = sharding.jit(jax.grad(compute_loss, has_aux=True))
    with select_form():
        gradients, terms = compute_gradients(convert_model(student), constants, {"image": image, "labels": labels})
    chex.assert_trees_all_close(terms, {name: term.item() for name, term in expected.items()}, rtol=tolerance / 10)
    errors = jax.tree.map(
        lambda actual, expected: np.linalg.norm(actual - expected) / np.linalg.norm(expected),
        gradients,
        convert_model(student, lambda parameter: parameter.grad),
    )
    assert {jax.tree_util.keystr(k): e for k, e in jax.tree.leaves_with_path(errors) if not e < tolerance} == {}


def test_token_resizing_matches_pytorch():
    model = create_random_mir((2, 1))
    images = np.random.default_rng(0).standard_normal((1, 96, 160, 3), np.float32)
    network = Network("swin-nano", "segtoken", (2, 1), 64)
    coarse = sharding.jit(lambda params: compute_logits(network, params, jax.numpy.asarray(images)))(
        convert_model(model)
    )
    actual = torch.nn.functional.interpolate(torch.tensor(np.array(coarse)), (96, 160), mode="bilinear")
    assert compute_relative_error(actual, model(torch.tensor(images).permute(0, 3, 1, 2)).detach().numpy()) < 1e-4


@pytest.mark.parametrize("bands", [1, 4, 8])
def test_stem_preserves_gray_response(tmp_path, bands):
    state = {name: value.numpy() for name, value in create_random_mir((1,)).backbone.state_dict().items()}
    safetensors.numpy.save_file(state, tmp_path / "nano.safetensors")
    rgb, other = (
        load_pretrained_params("swin-nano", str(tmp_path / "nano.safetensors"), n)["backbone"]["stem"]["kernel"]
        for n in (3, bands)
    )
    gray = np.random.default_rng(0).standard_normal(16)
    chex.assert_trees_all_close(np.repeat(gray, bands) @ other, np.repeat(gray, 3) @ rgb, atol=1e-5)

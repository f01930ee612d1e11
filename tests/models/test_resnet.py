"""ResNets, batch norm and the decoders against PyTorch and `transformers`."""

import chex
import jax
import numpy as np
import pytest

from mir_jax import InputError
from mir_jax.models.convolution import BatchNorm
from mir_jax.models.encoders.base import EncoderOptions
from mir_jax.models.encoders.resnet import read_conv_norm
from mir_jax.models.encoders.state_dict import TensorReader
from mir_jax.models.heads.decoders import ASPP, UPerDecoder
from mir_jax.models.kernels.convolution import convolve
from mir_jax.models.kernels.winograd import convolve_winograd, select_tile_size
from mir_jax.models.registry import BACKBONES
from mir_jax.runtime import sharding
from mir_jax.store.pretrained import load_pretrained_params
from tests.files import compute_relative_error

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
RNG = np.random.default_rng(0)


def draw_normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def to_torch(x):
    return torch.tensor(x).permute(0, 3, 1, 2)


def to_numpy(tensor):
    return tensor.detach().permute(0, 2, 3, 1).numpy()


def randomize_norms(module):
    """Randomize the batch norms of `module`, and return its state dict."""
    torch.manual_seed(0)
    for norm in (part for part in module.modules() if isinstance(part, torch.nn.BatchNorm2d)):
        for tensor, low in (
            (norm.weight.data, 0.3),
            (norm.bias.data, -0.2),
            (norm.running_mean, -0.2),
            (norm.running_var, 0.8),
        ):
            tensor.uniform_(low, low + 0.4)
    return {name: value.numpy() for name, value in module.eval().state_dict().items()}


def assert_stages_match(name, weights, reference, stride=32):
    images = draw_normal(1, 97, 131, 3)
    encoder = BACKBONES[name].create_module(EncoderOptions(output_stride=stride))
    stages = sharding.jit(encoder.apply)({"params": weights}, images)
    expected_stages = reference.eval()(to_torch(images), output_hidden_states=True).hidden_states[1:]
    for actual, expected in zip(stages, map(to_numpy, expected_stages), strict=True):
        spacing = -(-actual.shape[1] // expected.shape[1])  # dilation gives the same values on a finer grid
        assert compute_relative_error(np.maximum(actual, 0)[:, ::spacing, ::spacing], expected) < 1e-4


def test_pretrained_resnet_matches_transformers():
    try:
        weights, timm = (
            load_pretrained_params("resnet-50", source, 3)["backbone"]
            for source in ("microsoft/resnet-50", "timm/resnet50.a1_in1k")
        )
    except InputError as error:
        pytest.skip(str(error))
    assert_stages_match("resnet-50", weights, transformers.ResNetModel.from_pretrained("microsoft/resnet-50"))
    chex.assert_trees_all_equal(timm, weights)


@pytest.mark.parametrize("name", ["resnet-101", "resnet-18"])
def test_dilated_resnet_matches_transformers(name):
    config = BACKBONES[name]
    layer_type = "bottleneck" if config.bottleneck else "basic"
    reference = transformers.ResNetModel(
        transformers.ResNetConfig(depths=list(config.depths), layer_type=layer_type, hidden_sizes=list(config.widths))
    )
    state = randomize_norms(reference)
    assert_stages_match(name, config.load_params(state, 3), reference, stride=8)
    with pytest.raises(InputError, match="tensors are"):
        BACKBONES["resnet-50"].load_params(state, 3)


@pytest.mark.parametrize(
    ("stride", "dilation", "size"), [(1, 1, 3), (2, 1, 3), (1, 2, 3), (1, 5, 3), (1, 18, 3), (2, 1, 7), (2, 1, 1)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_convolution_gradients_match_pytorch(stride, dilation, size, dtype, tolerance):
    x = draw_normal(6, 15, 16, 128)
    kernel = draw_normal(size, size, 128, 128)
    tile_size = select_tile_size(jax.numpy.asarray(x), jax.numpy.asarray(kernel), dilation)
    assert (tile_size is not None) == (dilation < 5)  # the cases cover each algorithm
    inputs = to_torch(x).requires_grad_(), torch.tensor(kernel).permute(3, 2, 0, 1).requires_grad_()
    y = torch.nn.functional.conv2d(*inputs, None, stride, size // 2 * dilation, dilation)
    y.backward(y.detach())

    def compute_value_and_gradients(x, kernel):
        y, pull_back = jax.vjp(lambda x, k: convolve(x.astype(dtype), k, stride=stride, dilation=dilation), x, kernel)
        return y.astype("f"), *pull_back(y)

    expected = to_numpy(y), to_numpy(inputs[0].grad), inputs[1].grad.permute(2, 3, 1, 0).numpy()
    assert (
        max(map(compute_relative_error, sharding.jit(compute_value_and_gradients)(x, kernel), expected, strict=True))
        < tolerance
    )


@pytest.mark.parametrize(
    ("batch", "height", "width", "dilation", "tile_size"),
    [(1, 1, 2, 1, 4), (3, 13, 8, 1, 4), (2, 17, 30, 3, 5), (2, 14, 30, 3, 5), (1, 9, 3, 1, 4), (2, 40, 37, 6, 7)],
)
def test_winograd_matches_pytorch(batch, height, width, dilation, tile_size):
    x = draw_normal(batch, height, width, 5)
    kernel = draw_normal(3, 3, 5, 7)
    expected = torch.conv2d(to_torch(x), torch.tensor(kernel).permute(3, 2, 0, 1), None, 1, dilation, dilation)
    actual = sharding.jit(convolve_winograd, static_argnums=(2, 3))(x, kernel, dilation, tile_size)
    assert compute_relative_error(actual, to_numpy(expected)) < (3e-5 if tile_size == 7 else 1e-5)


@pytest.mark.parametrize(("height", "width"), [(7, 12), (14, 18), (13, 23)])  # chains of 1, 2 and 3 pixels
def test_widely_dilated_convolution_matches_pytorch(height, width):
    x = draw_normal(2, height, width, 64)
    kernel = draw_normal(3, 3, 64, 7)
    assert select_tile_size(jax.numpy.asarray(x), jax.numpy.asarray(kernel), 6) is None
    expected = torch.conv2d(to_torch(x), torch.tensor(kernel).permute(3, 2, 0, 1), None, 1, 6, 6)
    assert (
        compute_relative_error(sharding.jit(lambda *a: convolve(*a, dilation=6))(x, kernel), to_numpy(expected)) < 1e-5
    )


def test_batch_norm_modes_match_pytorch():
    reference = torch.nn.BatchNorm2d(5)
    x = 2 * draw_normal(3, 4, 4, 5) + 1
    weights = draw_normal(3, 4, 4, 5)
    names = {"scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
    state = randomize_norms(reference)
    params = {key: jax.numpy.array(state[name].copy()) for key, name in names.items()}

    def apply_batch_norm(mode):
        y, pull_back, collections = jax.vjp(
            lambda x: BatchNorm(mode).apply({"params": params}, x, mutable="statistics"), x, has_aux=True
        )
        return y, pull_back(weights)[0], dict(collections).get("statistics")

    stored = to_numpy(reference(to_torch(x)))
    source = to_torch(x).requires_grad_()
    y = reference.train()(source)
    y.backward(to_torch(weights))
    running = {key: state[names[key]] for key in ("mean", "variance")}
    chex.assert_trees_all_close(apply_batch_norm("batch"), (to_numpy(y), to_numpy(source.grad), running), atol=1e-5)
    ratio = np.sqrt((x.var((0, 1, 2)) + 1e-5) / (params["variance"] + 1e-5))
    chex.assert_trees_all_close(
        apply_batch_norm("renormalised"), (stored, to_numpy(source.grad) * ratio, None), atol=1e-5
    )


def read_layers(state, names, conv, norm):
    def read_layer(name):
        shape = state[f"{name}.{conv}.weight"].shape
        return read_conv_norm(TensorReader(state), f"{name}.{conv}", f"{name}.{norm}", shape)

    return {key: read_layer(name) for key, name in names.items()}


def test_upernet_decoder_matches_transformers():
    from transformers.models.upernet.modeling_upernet import UperNetHead

    reference = UperNetHead(transformers.UperNetConfig(hidden_size=16), [4, 6, 8, 10])
    reference.classifier = torch.nn.Identity()
    state = randomize_norms(reference)
    names = {
        f"{key}{i}": f"{name}_convs.{i}" for key, name in (("lateral", "lateral"), ("level", "fpn")) for i in range(3)
    }
    top = {f"pool{n}": f"psp_modules.{i}.1" for i, n in enumerate((1, 2, 3, 6))} | {"merge": "bottleneck"}
    params = read_layers(state, names | {"merge": "fpn_bottleneck"}, "conv", "batch_norm") | {
        "top": read_layers(state, top, "conv", "batch_norm")
    }
    maps = [draw_normal(1, 40 >> i, 56 >> i, 4 + 2 * i) for i in range(4)]
    actual = sharding.jit(UPerDecoder(16, "stored").apply)({"params": params}, maps)
    assert compute_relative_error(actual, to_numpy(reference([to_torch(m) for m in maps]))) < 1e-4


def test_aspp_matches_transformers():
    from transformers.models.mobilevit.modeling_mobilevit import MobileViTASPP

    reference = MobileViTASPP(transformers.MobileViTConfig(neck_hidden_sizes=[10, 0], aspp_out_channels=8))
    names = {key: f"convs.{i}" for i, key in enumerate(("point", "rate6", "rate12", "rate18"))}
    params = read_layers(
        randomize_norms(reference),
        names | {"pool": "convs.4.conv_1x1", "merge": "project"},
        "convolution",
        "normalization",
    )
    x = draw_normal(1, 14, 16, 10)
    assert (
        compute_relative_error(
            sharding.jit(ASPP(16, "stored").apply)({"params": params}, [x]), to_numpy(reference(to_torch(x)))
        )
        < 1e-4
    )

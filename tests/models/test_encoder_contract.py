"""An encoder that is defined in this file alone, with three equally wide maps at stride 16, works everywhere."""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy

import mir_jax
from mir_jax import InputError
from mir_jax.models.encoders.base import EncoderConfig, EncoderOptions
from mir_jax.models.encoders.state_dict import TensorReader
from mir_jax.models.kernels.primitives import extract_patches
from mir_jax.models.layers import KernelAndBias
from mir_jax.models.network import (
    Network,
    compute_logits,
    encode_images,
    get_parameter_shapes,
    initialize_missing_params,
    sample_head_features,
)
from mir_jax.models.params import CONVOLUTION_KERNEL
from mir_jax.models.registry import BACKBONES, HEADS
from mir_jax.runtime import sharding
from mir_jax.store.model import read_model
from tests.files import compute_relative_error, read_raster

WIDTH = 24


class ToyEncoder(nn.Module):
    patch_size: int
    options: EncoderOptions

    @nn.compact
    def __call__(self, images, key=None):
        x, grid_shape = extract_patches(images, self.patch_size)
        maps = []
        for i in range(3):
            kernel, bias = KernelAndBias((x.shape[-1], WIDTH), CONVOLUTION_KERNEL, name=f"layer{i}")()
            x = jax.nn.tanh(x @ kernel + bias)
            maps.append(x.reshape(*grid_shape, WIDTH))
        return maps


@dataclass(frozen=True, kw_only=True)
class ToyConfig(EncoderConfig):
    patch_size: int

    @property
    def strides(self):
        return (self.patch_size,) * 3

    @property
    def widths(self):
        return (WIDTH,) * 3

    def create_module(self, options, name=None):
        return ToyEncoder(self.patch_size, options, name=name)

    def load_params(self, state_dict, band_count):
        reader = TensorReader(state_dict)
        params = {"layer0": reader.read_linear("patches", self.patch_size**2 * band_count, WIDTH)}
        reader.check_complete()
        return params


TOY = ToyConfig(
    patch_size=16,
    input_multiple=16,
    weights="none",
    pixel_mean=(100.0, 110.0, 90.0),
    pixel_std=(50.0, 50.0, 50.0),
    head_width=16,
    learning_rate=1e-3,
    unroll_scans=False,
)


@pytest.fixture(autouse=True)
def register_toy_encoder(monkeypatch, unoptimised):
    monkeypatch.setitem(BACKBONES, "toy", TOY)


@pytest.mark.parametrize(("method", "options"), [("quick", {}), ("mir", {"iterations": 60})])
def test_toy_encoder_trains_and_exports(method, options, dataset, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    # Each output channel is a random mixture of the patch's mean bands.
    kernel = np.tile(np.random.default_rng(0).standard_normal((WIDTH, 3), np.float32), 256) / 256
    weights = tmp_path / "toy.safetensors"
    safetensors.numpy.save_file({"patches.weight": kernel, "patches.bias": np.zeros(WIDTH, np.float32)}, weights)
    run = tmp_path / "run"
    result = mir_jax.train(
        dataset, run, method=method, backbone="toy", weights=str(weights), crop=64, precision="float32", **options
    )
    assert result["steps"][-1]["scores"]["miou"]["all"] > 55
    state = read_model(run)
    assert state.metadata.input_spec.mean == TOY.pixel_mean
    assert np.array_equal(state.params["backbone"]["layer0"]["kernel"], kernel.T) == (method == "quick")

    mir_jax.export(run, tmp_path / "toy.onnx")
    window = read_raster(dataset / "test/0_image.tif")[:, 64:128, 64:128]
    [classes] = onnxruntime.InferenceSession(tmp_path / "toy.onnx").run(["classes"], {"pixels": np.float32([window])})
    assert len(np.unique(classes)) > 1
    assert (classes[0] == mir_jax.load(run, precision="float32").predict(window)).mean() >= 0.999


@pytest.mark.parametrize("head", HEADS)
def test_every_head_accepts_toy_encoder(head):
    network = Network("toy", head, (2,), 64)
    images = jax.ShapeDtypeStruct((1, 64, 96, 3), np.float32)
    logits = jax.eval_shape(lambda *args: compute_logits(network, *args), get_parameter_shapes(network), images)
    assert logits.shape == (1, 3, 64 // network.stride, 96 // network.stride)


@pytest.mark.parametrize("patch_size", [2, 14, 32])
def test_ridge_samples_match_dense_logits(patch_size, monkeypatch):
    monkeypatch.setitem(BACKBONES, "toy", replace(TOY, patch_size=patch_size, input_multiple=patch_size))
    network = Network("toy", "ridge", (2,), 224, 4)
    rng = np.random.default_rng(0)
    params = initialize_missing_params(network, {}, 0)
    readout = rng.standard_normal(params["ridge"]["readout"].shape, np.float32)
    params["ridge"]["readout"] = readout
    pixels = rng.integers(0, 224, (1, 50, 2))

    def compute_both(params, images, pixels):
        encoded = encode_images(network, params, images)
        return compute_logits(network, params, encoded), sample_head_features(network, params, encoded, pixels)

    logits, features = sharding.jit(compute_both)(params, rng.standard_normal((1, 224, 224, 4), np.float32), pixels)
    expected = np.asarray(logits)[0, :, pixels[0, :, 0] // 4, pixels[0, :, 1] // 4]
    assert compute_relative_error(6 * features[0] @ readout, expected) < 1e-4


def test_wrong_input_multiple_is_rejected(monkeypatch):
    monkeypatch.setitem(BACKBONES, "toy", replace(TOY, patch_size=14, input_multiple=14))
    network = Network("toy", "ridge", (2,), 64)
    with pytest.raises(InputError, match="multiple of 14, not 64 x 64 pixels"):
        compute_logits(network, initialize_missing_params(network, {}, 0), jax.numpy.zeros((1, 64, 64, 3)))

from dataclasses import replace

import numpy as np
import pytest

from mir_jax import InputError
from mir_jax.data.inputs import InputSpec
from tests.data.imagery import (
    CLOUD,
    FOREST,
    SOIL,
    WATER,
    fit_input_spec,
    generate_scene,
    open_scene,
    read_whole,
    write_scene,
)

# The scale and offset that give reflectance, the dtype, and whether the file is tagged with them.
ENCODINGS = {
    "untagged numbers": (1e-4, 0, "u2", False),
    "untagged reflectance": (1, 0, "f4", False),
    "tagged": (1e-4, 0, "u2", True),
    "sentinel-2": (1e-4, -0.1, "u2", True),
    "landsat": (2.75e-5, -0.2, "u2", True),
}


def encode_scene(pixels, encoding):
    scale, offset, dtype, _ = ENCODINGS[encoding]
    values = (pixels / 1e4 - offset) / scale
    return (values if dtype == "f4" else values.round()).astype(dtype)


def write_encoded_scene(path, pixels, encoding):
    scale, offset, _, is_tagged = ENCODINGS[encoding]
    return write_scene(path, encode_scene(pixels, encoding), *((scale, offset) if is_tagged else ()))


def assert_same_reflectance(image, pixels, encoding):
    tolerance = 1e-4 / ENCODINGS[encoding][0]
    np.testing.assert_allclose(read_whole(image)[0], encode_scene(pixels, encoding), atol=tolerance)


@pytest.mark.parametrize("scene_encoding", ENCODINGS)
@pytest.mark.parametrize("model_encoding", ENCODINGS)
def test_tagged_values_convert_to_model_units(tmp_path, model_encoding, scene_encoding):
    input_spec = fit_input_spec(tmp_path, write_encoded_scene(tmp_path / "train.tif", generate_scene(), model_encoding))
    for covers in ([WATER, FOREST, SOIL], [WATER], [FOREST, FOREST, CLOUD]):
        pixels = generate_scene(covers, seed=1)
        path = write_encoded_scene(tmp_path / "a.tif", pixels, scene_encoding)
        if model_encoding != scene_encoding and "untagged" in model_encoding and "untagged" in scene_encoding:
            with pytest.raises(InputError, match="unlike the model's training imagery"):
                open_scene(input_spec, path)
        else:
            assert_same_reflectance(open_scene(input_spec, path), pixels, model_encoding)


@pytest.mark.parametrize("model_encoding", ["untagged numbers", "sentinel-2", "landsat"])
def test_stored_model_keeps_its_units(tmp_path, model_encoding):
    values = encode_scene(generate_scene(), model_encoding)
    input_spec = InputSpec(bands=(1, 2, 3, 4), source_band_count=4, dtype="uint16", resolution=None)
    input_spec = input_spec.with_normalization(values.mean((1, 2)), values.std((1, 2)))
    pixels = generate_scene(seed=1)
    same = open_scene(input_spec, write_encoded_scene(tmp_path / "a.tif", pixels, model_encoding))
    np.testing.assert_array_equal(read_whole(same)[0], encode_scene(pixels, model_encoding))
    if model_encoding == "untagged numbers":
        other = open_scene(input_spec, write_encoded_scene(tmp_path / "b.tif", pixels, "sentinel-2"))
        np.testing.assert_array_equal(read_whole(other)[0], pixels)


def test_mixed_training_tags_share_units(tmp_path):
    pixels = generate_scene()
    names = ["untagged numbers", "sentinel-2", "landsat", "untagged reflectance"]
    paths = [write_encoded_scene(tmp_path / f"{name}.tif", pixels, name) for name in names]
    input_spec = fit_input_spec(tmp_path, *paths)
    for path in paths:
        assert_same_reflectance(open_scene(input_spec, path, input_check=False), pixels, "sentinel-2")
    assert replace(input_spec, offsets=(0,) * 4).get_cache_key() != input_spec.get_cache_key()


def test_ambiguous_units_are_refused(tmp_path):
    pixels = generate_scene()
    input_spec = fit_input_spec(tmp_path, write_scene(tmp_path / "train.tif", pixels + 50))
    path = write_scene(tmp_path / "a.tif", pixels + 100, scale=1e-4, offset=-0.01)
    with pytest.raises(InputError, match=r"do not show whether .* value \* 1 - 100"):
        open_scene(input_spec, path)


def test_8_bit_model_receives_8_bit_values(tmp_path):
    pixels = (generate_scene() // 20).astype("u1")
    input_spec = fit_input_spec(tmp_path, write_scene(tmp_path / "train.tif", pixels[:3], scale=2e-3))
    actual, _ = read_whole(open_scene(input_spec, write_scene(tmp_path / "a.tif", pixels[:3] * np.uint16(20), 1e-4)))
    np.testing.assert_array_equal(actual, pixels[:3], strict=True)

"""One scene, saved in the ways that users save it, gives one map."""

import numpy as np
import pytest
import rasterio.shutil
from rasterio.transform import Affine, from_origin

import mir_jax
from tests.data.imagery import generate_scene, write_scene
from tests.files import UTM, read_raster, write_raster, write_toml

NAMES = ["B02", "B03", "B04", "B08"]
PIXELS = generate_scene(seed=1, side=96)
LABELS = np.uint8(1 + np.indices((96, 96))[0] // 32)


@pytest.fixture(scope="module")
def multispectral_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("multispectral")
    write_scene(directory / "image.tif", generate_scene(side=96), names=NAMES)
    write_raster(directory / "labels.tif", LABELS, **UTM)
    dataset = write_toml(directory, "[classes]\nwater = 1\nforest = 2\nsoil = 3")
    mir_jax.train(dataset, directory / "run", method="quick", backbone="resnet-nano", weights="none", crop=64)
    return mir_jax.load(directory / "run")


def predict_map(model, images, directory, **options):
    mir_jax.predict(model, images, directory / "map.tif", **options)
    return read_raster(directory / "map.tif")


def test_saved_forms_give_same_map(multispectral_model, tmp_path):
    plain = write_scene(tmp_path / "plain.tif", PIXELS)
    expected = predict_map(multispectral_model, plain, tmp_path)
    assert (expected == LABELS).mean() > 0.95
    rasterio.shutil.copy(plain, tmp_path / "variables.nc", driver="netCDF")
    tagged = write_scene(tmp_path / "tagged.tif", PIXELS[::-1] + 1000, scale=1e-4, offset=-0.1, names=NAMES[::-1])
    for index, path in enumerate([tagged, tmp_path / "variables.nc"]):
        np.testing.assert_array_equal(predict_map(multispectral_model, path, tmp_path / str(index)), expected)


def test_mixed_resolution_stack_is_mapped(multispectral_model, tmp_path):
    paths = [write_scene(tmp_path / f"{NAMES[index]}.tif", PIXELS[index]) for index in range(3)]
    coarse = write_scene(tmp_path / "B08.tif", PIXELS[3, ::2, ::2], transform=UTM["transform"] @ Affine.scale(2))
    assert (predict_map(multispectral_model, [coarse, *paths], tmp_path, stack=True) == LABELS).mean() > 0.95


def test_arctic_degrees_are_mapped_on_native_grid(multispectral_model, tmp_path):
    transform = from_origin(15, 78, 2 / 23_220 / 5, 2 / 111_650)
    path = write_scene(tmp_path / "a.tif", PIXELS.repeat(5, axis=2), crs="EPSG:4326", transform=transform)
    actual = predict_map(multispectral_model, path, tmp_path)
    np.testing.assert_array_equal(actual, multispectral_model.predict(PIXELS).repeat(5, axis=1))


def test_undeclared_border_is_nodata_in_map(multispectral_model, tmp_path):
    is_border = np.indices((96, 96))[1] < 10
    actual = predict_map(multispectral_model, write_scene(tmp_path / "a.tif", np.where(is_border, 0, PIXELS)), tmp_path)
    np.testing.assert_array_equal(actual == 255, is_border)


def test_untagged_offset_needs_no_input_check(multispectral_model, tmp_path):
    path = write_scene(tmp_path / "a.tif", PIXELS + 1000)
    with pytest.raises(mir_jax.InputError, match=r"differs most in band \d \(B0\d\)"):
        predict_map(multispectral_model, path, tmp_path)
    assert not (tmp_path / "map.tif").exists()
    assert predict_map(multispectral_model, path, tmp_path, input_check=False).shape == (96, 96)

from dataclasses import replace

import numpy as np
import pytest
from rasterio.transform import from_origin

from mir_jax import InputError
from mir_jax.data.images import RasterImage
from mir_jax.data.inputs import InputSpec
from tests.data.imagery import fit_input_spec, open_scene, read_whole, write_scene
from tests.files import generate_noise, write_raster

ARCTIC = {"crs": "EPSG:4326", "transform": from_origin(15, 78, 1e-4, 1e-4)}


def test_selected_alpha_band_is_data(tmp_path):
    array = generate_noise(4, 8, 8)
    array[3, :4] = 0
    path = write_raster(tmp_path / "a.tif", array, colorinterp=["red", "green", "blue", "alpha"])
    pixels, valid = read_whole(open_scene(InputSpec.from_images([RasterImage([path], [4, 1, 2])]), path))
    np.testing.assert_array_equal(pixels, array[[3, 0, 1]])
    assert valid.all()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (generate_noise(4, 8, 8), "holds uint8 values but the model takes uint16"),
        (generate_noise(3, 8, 8, dtype="u2", top=10_000), "gives 3 bands but the model takes 4"),
        (generate_noise(5, 8, 8, dtype="u2", top=10_000), "--bands 1,2,3,4"),
        (generate_noise(4, 8, 8, dtype="f4", top=10_000) / 10_000, r"which is 0\.[45]\d+ .* but was 5000 \+/- 2900"),
    ],
)
def test_incompatible_image_is_refused(tmp_path, array, message):
    input_spec = InputSpec(
        bands=(1, 2, 3, 4), source_band_count=4, dtype="uint16", resolution=None, mean=(5000,) * 4, std=(2900,) * 4
    )
    compatible = write_raster(tmp_path / "same.tif", generate_noise(4, 8, 8, dtype="f4", top=10_000))
    assert open_scene(input_spec, compatible).bands == (1, 2, 3, 4)
    with pytest.raises(InputError, match=message):
        open_scene(input_spec, write_raster(tmp_path / "a.tif", array, photometric="minisblack"))


def test_band_selection_needs_same_band_count(tmp_path):
    input_spec = InputSpec(bands=(3, 2, 1), source_band_count=8, dtype="uint8", resolution=None)
    path = write_raster(tmp_path / "rgb.tif", generate_noise(3, 8, 8))
    with pytest.raises(InputError, match="--bands"):
        open_scene(input_spec, path)
    assert open_scene(input_spec, path, [1, 2, 3]).bands == (1, 2, 3)
    assert open_scene(replace(input_spec, band_names=("green", "red", "blue")), path).bands == (2, 1, 3)


def test_array_takes_model_bands():
    input_spec = InputSpec(bands=(4, 2), source_band_count=5, dtype="uint8", resolution=None)
    array = generate_noise(5, 8, 9)
    for given in (array, array.transpose(1, 2, 0), array[[3, 1]]):
        np.testing.assert_array_equal(read_whole(input_spec.open_array(given))[0], array[[3, 1]])
    with pytest.raises(InputError, match=r"shape \(3, 8, 9\)"):
        input_spec.open_array(array[:3])


@pytest.mark.parametrize("georeference", [ARCTIC, {"transform": from_origin(500_000, 5e6, 1, 4)}])
def test_pixels_are_square_on_ground(tmp_path, georeference):
    path = write_scene(tmp_path / "a.tif", generate_noise(3, 50, 240), **georeference)
    input_spec = fit_input_spec(tmp_path, path)
    assert open_scene(input_spec, path).grid.pixel_size == pytest.approx([input_spec.resolution] * 2, rel=0.01)


def test_stored_model_keeps_non_square_pixels(tmp_path):
    path = write_scene(tmp_path / "a.tif", generate_noise(3, 50, 240), **ARCTIC)
    input_spec = InputSpec(bands=(1, 2, 3), source_band_count=3, dtype="uint8", resolution=5.09)
    assert open_scene(input_spec, path).grid.shape == (50, 240)
    assert open_scene(replace(input_spec, resolution=11.16), path).grid.shape == (50, 50)


def test_excessive_enlargement_is_refused(tmp_path):
    input_spec = InputSpec(bands=(1, 2, 3), source_band_count=3, dtype="uint8", resolution=0.1)
    with pytest.raises(InputError, match="2 m pixels, over 16 times"):
        open_scene(input_spec, write_scene(tmp_path / "a.tif", generate_noise(3, 8, 8)))

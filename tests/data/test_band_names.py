from pathlib import Path

import numpy as np
import pytest

from mir_jax import InputError
from mir_jax.data.band_names import create_band_names, match_bands
from mir_jax.data.checks import resolve_input_spec
from mir_jax.data.inputs import InputSpec
from tests.data.imagery import create_dataset, fit_input_spec, generate_scene, open_scene, read_whole, write_scene
from tests.files import generate_noise

NAMES = ["B02", "B03", "B04", "B08"]


@pytest.mark.parametrize(
    ("expected_names", "actual_names", "expected_bands"),
    [
        ("red,green,blue", "Blue,Green,Red", (3, 2, 1)),
        ("R,G,B,N", "Near infrared,blue,green,red", (4, 3, 2, 1)),
        ("B02 10m,B8A 20m,B08 10m", "SR_B8,band 2,b8a", (2, 3, 1)),
        ("red,green,blue,", ",blue,green,red", (4, 3, 2, 1)),
        ("height,slope", "Slope,Height", (2, 1)),
        ("2019 VV,2019 VH,2020 VV,2020 VH", "2021 VH,2021 VV,2022 VH,2022 VV", (2, 1, 4, 3)),
        ("2019,2020", "2020,2021", (1, 2)),
        ("B2,B3,B4", "Band 1,Band 2,Band 3", (1, 2, 3)),
        ("Band 1,Band 2,Band 3", "B2,B3,B4", (1, 2, 3)),
        ("red,green,blue", "a,b,c", (1, 2, 3)),
        ("red,green,blue", ",,", (1, 2, 3)),
        ("band 1 reflectance,band 7 reflectance,", "band 1 reflectance,band 7 reflectance,Band 3", (1, 2, 3)),
    ],
)
def test_bands_are_matched_by_name(expected_names, actual_names, expected_bands):
    default_bands = range(1, len(expected_bands) + 1)
    assert match_bands(expected_names.split(","), default_bands, actual_names.split(","), "a.tif") == expected_bands


@pytest.mark.parametrize(("expected", "actual"), [("B2,B3,B8", "B2,B3,B11"), ("red,green,blue", "nir,red,green")])
def test_other_bands_are_refused(expected, actual):
    with pytest.raises(InputError, match=f"a.tif has the bands .{actual.replace(',', ', ')}.*--bands"):
        match_bands(expected.split(","), [1, 2, 3], actual.split(","), "a.tif")


def test_band_names_hold_no_paths():
    paths = [Path("/home/ann/site_2020_B04.tif"), Path("/home/ann/site_2020_B08.tif")]
    assert create_band_names(paths, [[""], [""]]) == ("B04", "B08")
    assert create_band_names(paths[:1], [["C:\\Users\\ann\\dem.tif", "VV/VH"]]) == ("dem", "VV/VH")


def test_described_bands_are_reordered(tmp_path):
    pixels = generate_scene()
    input_spec = fit_input_spec(tmp_path, write_scene(tmp_path / "train.tif", pixels, names=NAMES))
    path = write_scene(tmp_path / "a.tif", pixels[::-1], names=NAMES[::-1])
    np.testing.assert_array_equal(read_whole(open_scene(input_spec, path))[0], pixels)
    assert open_scene(input_spec, path, [1, 2, 3, 4], input_check=False).bands == (1, 2, 3, 4)


def test_color_tags_are_reordered(tmp_path):
    pixels = generate_noise(3, 8, 8)
    input_spec = fit_input_spec(tmp_path, write_scene(tmp_path / "train.tif", pixels))
    path = write_scene(tmp_path / "a.tif", pixels[::-1], photometric="minisblack", colorinterp=["blue", "green", "red"])
    np.testing.assert_array_equal(read_whole(open_scene(input_spec, path))[0], pixels)


def test_unnamed_model_refuses_bgr(tmp_path):
    input_spec = InputSpec(bands=(1, 2, 3), source_band_count=3, dtype="uint8", resolution=None)
    path = write_scene(tmp_path / "a.tif", generate_noise(3, 8, 8), names=["Blue", "Green", "Red"])
    with pytest.raises(InputError, match="--bands 3,2,1 if it was trained on RGB"):
        open_scene(input_spec, path)
    assert open_scene(input_spec, path, [1, 2, 3]).bands == (1, 2, 3)


def test_stack_files_are_reordered(tmp_path):
    pixels = generate_scene()
    stacks = [
        [write_scene(tmp_path / f"{date}_{name}.tif", band) for name, band in zip(NAMES, pixels, strict=True)]
        for date in (2020, 2021)
    ]
    image = open_scene(fit_input_spec(tmp_path, stacks[0]), stacks[1][::-1])
    np.testing.assert_array_equal(read_whole(image)[0], pixels)


def test_dataset_bands_must_select_same_names(tmp_path):
    first = write_scene(tmp_path / "a.tif", generate_scene(), names=NAMES)
    second = write_scene(tmp_path / "b.tif", generate_scene()[::-1], names=NAMES[::-1])
    with pytest.raises(InputError, match=r"selects \(B08, B04\) from .*b\.tif, but \(B02, B03\)"):
        resolve_input_spec(create_dataset(tmp_path, "bands = [1, 2]", train=[first, second]), None)

from pathlib import Path

import numpy as np
import pytest

import mir_jax
from experiments.gis_cases import CASES, write_case
from tests.files import UTM, create_box, generate_noise, write_polygons, write_raster, write_toml


def test_inspect_lists_every_problem(tmp_path):
    for name, band_count, value in (("a", 3, 1), ("b", 3, 7), ("c", 1, 1), ("d", 3, 1)):
        write_raster(tmp_path / f"{name}.tif", generate_noise(band_count, 64, 64))
        write_raster(tmp_path / f"{name}.png", np.full((64, 64), value, "u1"))
    (tmp_path / "d.tif").write_bytes((tmp_path / "d.tif").read_bytes()[:5000])
    path = write_toml(tmp_path, "[classes]\na = 1", "*.tif", "*.png", '[[val]]\nimages = "val/*"\nlabels = "x"')
    problems = mir_jax.inspect(path)["problems"]
    expected = ["No file matches", "7 (4,096 px)", "d.tif; it is damaged", "c.tif gives 1 bands"]
    assert [part in problem for part, problem in zip(expected, problems, strict=True)] == [True] * 4


@pytest.mark.parametrize(
    ("top_level", "test_entry", "expected"),
    [
        ("complete = true", "", "[[train]]: The dataset has complete = true, but 50% of its labelled pixels"),
        ("", '[[test]]\nimages = "image.tif"\nlabels = "labels.tif"\narea = "area.gpkg"', "none of its test images"),
    ],
)
def test_inspect_reports_unscorable_dataset(tmp_path, top_level, test_entry, expected):
    write_raster(tmp_path / "image.tif", generate_noise(3, 2, 2), **UTM)
    write_raster(tmp_path / "labels.tif", np.eye(2, dtype="u1"), **UTM)
    write_polygons(tmp_path / "area.gpkg", [create_box(50, 50, 60, 60)])
    path = write_toml(tmp_path, f"{top_level}\nbackground = [0]\n[classes]\na = 1", entry=test_entry)
    (problem,) = mir_jax.inspect(path)["problems"]
    assert expected in problem


def test_model_description_keeps_released_keys():
    description = mir_jax.inspect(Path(__file__).parents[1] / "stored/format-4/model")
    keys = {"kind", "classes", "background", "nodata", "complete", "parameters", "format", "inputs", "settings"}
    assert description.keys() == {*keys, "training"}
    assert description["inputs"].keys() >= {"bands", "available", "dtype", "resolution", "mean", "std", "photographs"}
    assert description["inputs"]["available"] == 3
    assert description["parameters"] > 0


def test_dubai_has_no_problems(real_data):
    description = mir_jax.inspect(real_data / "dubai")
    assert description["problems"] == []
    assert [split["scenes"] for split in description["splits"].values()] == [45, 9, 18]


@pytest.mark.parametrize("name", CASES)
def test_gis_samples_have_no_problems(real_data, tmp_path, name):
    assert mir_jax.inspect(write_case(name, real_data, tmp_path))["problems"] == []

"""`predict`, and the other uses of a trained model."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pyogrio
import pytest
import rasterio
from rasterio.transform import Affine

import mir_jax
from mir_jax import InputError
from mir_jax.data.synthetic import generate_landscape
from tests.files import UTM, create_box, generate_noise, read_raster, write_polygons, write_raster, write_toml

IMAGE, TRUTH = generate_landscape(99, 256)


def measure_peak_memory(function, *arguments, **options):
    tracemalloc.start()
    try:
        function(*arguments, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_map_has_georeference_and_legend(model, tmp_path):
    crs = rasterio.CRS.from_proj4("+proj=tmerc +lat_0=12.3 +lon_0=45.6 +ellps=GRS80 +units=m")
    transform = Affine.translation(10.5, -7) @ Affine.rotation(17) @ Affine.scale(1.9, -2.1)
    pixels = np.where(np.arange(256) < 30, 0, IMAGE).astype("u1")
    image_path = write_raster(tmp_path / "in.tif", pixels, crs=crs, transform=transform, nodata=0)
    [result] = mir_jax.predict(model, image_path, tmp_path / "map.tif", probabilities=True)
    with rasterio.open(tmp_path / "map.tif") as raster, rasterio.open(image_path) as image:
        assert (raster.crs, raster.transform, raster.nodata) == (image.crs, transform, 255)
        assert raster.tags(ns="IMAGE_STRUCTURE").items() >= {"LAYOUT": "COG", "COMPRESSION": "DEFLATE"}.items()
        assert raster.colormap(1)[3] == (0x2B, 0x6F, 0xD6, 255)
        assert raster.tags()["CLASS_3"] == "water"
        classes = raster.read(1)
    sidecar = (tmp_path / "map.tif.aux.xml").read_text()
    assert "<Category>water</Category>" in sidecar
    assert "<F>3</F><F>water</F><F>43</F><F>111</F><F>214</F>" in sidecar
    assert (classes[:, :30] == 255).all()
    assert (classes == TRUTH)[:, 30:].mean() > 0.8
    assert result["hectares"]["water"] == pytest.approx((classes == 3).sum() * 1.9 * 2.1 / 1e4, rel=1e-3)

    probabilities = read_raster(result["probabilities"])
    assert np.isnan(probabilities[:, :, :30]).all()
    np.testing.assert_allclose(probabilities.sum(0)[:, 30:], 1, atol=1e-5)
    np.testing.assert_array_equal(probabilities.argmax(0)[:, 30:] + 1, classes[:, 30:])


def test_all_input_forms_agree(model, tmp_path):
    expected = model.predict(np.moveaxis(IMAGE, 0, -1))
    np.testing.assert_array_equal(model.predict(IMAGE), expected)
    bgr_path = write_raster(tmp_path / "bgr.tif", np.uint8([*IMAGE[::-1], 0 * TRUTH]), **UTM)
    with rasterio.open(bgr_path, "r+") as raster:
        raster.colorinterp = [rasterio.enums.ColorInterp.undefined] * 4
    band_paths = [write_raster(tmp_path / f"{index}.tif", band, **UTM) for index, band in enumerate(IMAGE)]
    cases = {
        "a.png": (write_raster(tmp_path / "plain.png", IMAGE), {}),
        "b.tif": (bgr_path, {"bands": [3, 2, 1]}),
        "c.tif": (band_paths, {"stack": True}),
    }
    for name, (images, options) in cases.items():
        mir_jax.predict(model, images, tmp_path / name, **options)
        np.testing.assert_array_equal(read_raster(tmp_path / name), expected)
    with pytest.raises(InputError, match="holds float64 values but the model takes uint8"):
        model.predict(IMAGE / 255)


def test_tta_prediction_is_rotation_equivariant(model):
    pixels = np.moveaxis(IMAGE, 0, -1)[:64, :64]
    actual = model.probabilities(np.rot90(pixels), tta=True)
    np.testing.assert_allclose(actual, np.rot90(model.probabilities(pixels, tta=True)), atol=1e-4)


@pytest.mark.parametrize("factor", [3, 0.5])
def test_resampled_map_keeps_native_grid(model, tmp_path, factor):
    indices = ((np.arange(int(256 * factor)) + 0.5) / factor).astype(int)
    pixels = IMAGE[:, indices[:, None], indices].clip(1)
    pixels[:, 5, 7] = 0
    transform = UTM["transform"] @ Affine.scale(1 / factor)
    image_path = write_raster(tmp_path / "in.tif", pixels, crs=UTM["crs"], transform=transform, nodata=0)
    mir_jax.predict(model, image_path, tmp_path / "map.tif")
    actual = read_raster(tmp_path / "map.tif")
    assert np.argwhere(actual == 255).tolist() == [[5, 7]]
    assert (actual == model.predict(IMAGE)[indices[:, None], indices]).mean() > (0.999 if factor > 1 else 0.8)


def test_new_scene_sizes_compile_nothing(model, caplog):
    model.predict(IMAGE[:, :70, :70])
    jax.config.update("jax_log_compiles", True)  # The context manager would miss the worker threads.
    try:
        assert model.predict(np.tile(IMAGE, (2, 10))[:, :333, :2500]).shape == (333, 2500)
    finally:
        jax.config.update("jax_log_compiles", False)
    assert "Compiling" not in caplog.text


def test_scores_are_equal_on_several_devices(run, model, dataset):
    command = [sys.executable, "-m", "mir_jax", "evaluate", run, dataset, "--json", "--precision", "float32"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    actual = json.loads(subprocess.check_output(command, env=environment))
    assert actual["confusion"] == mir_jax.evaluate(model, dataset)["confusion"]


def test_memory_is_flat_in_scene_count(model, tmp_path):
    pixels = IMAGE[:, :128]
    images = [write_raster(tmp_path / f"{index}.tif", pixels, **UTM) for index in range(50)]
    peaks = [measure_peak_memory(mir_jax.predict, model, images[:count], tmp_path / "maps") for count in (3, 50)]
    assert peaks[1] < peaks[0] + 10 * pixels.nbytes


def test_memory_is_flat_in_polygon_scoring(model, tmp_path):
    peaks = []
    for height in (9000, 36_000):  # Each is more than one strip of labels.
        pixels = np.zeros((3, height, 1000), "u1")
        pixels[:, :64, :64] = IMAGE[:, :64, :64]
        write_raster(tmp_path / "image.tif", pixels, nodata=0, compress="zstd", **UTM)
        write_polygons(tmp_path / "p.gpkg", [create_box(0, 0, height, 500)])
        dataset = write_toml(tmp_path, "[classes]\nwater = 1", labels="p.gpkg", entry='unlabelled = "background"')
        peaks.append(measure_peak_memory(mir_jax.evaluate, model, dataset, split="train"))
    assert peaks[1] < 1.2 * peaks[0]


def test_equal_stems_get_distinct_maps(model, tmp_path):
    images = [write_raster(tmp_path / name, IMAGE[:, :8, :width]) for name, width in (("a/x.tif", 8), ("b/x.tif", 9))]
    for _ in range(2):
        mir_jax.predict(model, images, tmp_path / "maps")
    shapes = {path.name: read_raster(path).shape for path in (tmp_path / "maps").glob("*.tif")}
    assert shapes == {"a_x.tif": (8, 8), "b_x.tif": (8, 9)}
    with pytest.raises(InputError, match="another image"):
        mir_jax.predict(model, [write_raster(tmp_path / "c/a_x.tif", generate_noise(3, 8, 8))], tmp_path / "maps")


@pytest.mark.parametrize(("name", "crs"), [("p.gpkg", "EPSG:32633"), ("p.geojson", "EPSG:4326")])
def test_polygon_areas_sum_to_hectares(model, tmp_path, name, crs):
    image_path = write_raster(tmp_path / "in.tif", IMAGE, **UTM)
    for _ in range(2):
        [result] = mir_jax.predict(model, image_path, tmp_path / "map.tif", polygons=tmp_path / name)
    metadata, _, _, (names, _, areas, _) = pyogrio.raw.read(tmp_path / name)
    assert metadata["crs"] == crs
    actual = {class_name: areas[names == class_name].sum() / 1e4 for class_name in result["hectares"]}
    assert actual == pytest.approx(result["hectares"])


@pytest.mark.parametrize("name", ["p.gpkg", "p.geojson"])
def test_empty_polygon_file_is_replaceable(model, tmp_path, name):
    image_path = write_raster(tmp_path / "in.tif", IMAGE[:, :64, :64], **UTM)
    for min_area in (1e9, 0):
        mir_jax.predict(model, image_path, tmp_path / "map.tif", polygons=tmp_path / name, min_area=min_area)
        assert (pyogrio.read_info(tmp_path / name)["features"] > 0) == (min_area == 0)


def test_damaged_or_newer_model_is_refused(run, tmp_path):
    directory = shutil.copytree(run / "step-2", tmp_path / "model")
    largest_path = max((path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    data = bytearray(largest_path.read_bytes())
    data[len(data) // 2] ^= 1
    largest_path.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        mir_jax.load(directory)
    (directory / "model.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        mir_jax.load(directory)

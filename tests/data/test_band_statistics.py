"""The check that imagery resembles the training data."""

import itertools
import json
from dataclasses import asdict, replace

import numpy as np
import pytest

from mir_jax import InputError
from mir_jax.data import band_statistics
from mir_jax.data.band_statistics import BandStatistics, find_unlike_bands, sample_valid_pixels
from mir_jax.data.checks import resolve_input_spec
from mir_jax.data.grid import Grid
from mir_jax.data.images import ArrayImage, RasterImage
from mir_jax.data.inputs import InputSpec, sample_image
from mir_jax.validation import parse_record
from tests.data.imagery import (
    CLOUD,
    FOREST,
    SOIL,
    WATER,
    create_dataset,
    fit_input_spec,
    generate_scene,
    open_scene,
    read_whole,
    write_scene,
)

SPARSE_SETS = ["landsat7", "leipzig", "para-landsat5", "para-sentinel2", "slovenia", "zion", "indian-pines"]


def fit_array(directory, pixels, is_stored=False):
    """Return the spec of a model trained on `pixels`. A stored model of formats 1 to 4 has no statistics."""
    input_spec = fit_input_spec(directory, write_scene(directory / "train.tif", pixels))
    input_spec = input_spec.with_normalization(pixels.mean((1, 2)), pixels.std((1, 2)))
    return replace(input_spec, statistics=(), scales=(), offsets=()) if is_stored else input_spec


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("training_covers", [[WATER, FOREST, SOIL], [FOREST, SOIL]])
@pytest.mark.parametrize("covers", [[WATER], [FOREST], [SOIL], [SOIL, WATER], [FOREST, CLOUD, CLOUD]])
def test_other_land_cover_passes(tmp_path, training_covers, covers, is_stored):
    fit_array(tmp_path, generate_scene(training_covers), is_stored).open_array(
        generate_scene(covers, 1), input_check=True
    )


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(("gain", "bias"), [(1, 1000), (1 / 12, 0), (4, 0), (1e-4, 0), ([1, 1, 1, 1e-4], 0)])
def test_other_radiometry_is_refused(tmp_path, gain, bias, is_stored):
    input_spec = fit_array(tmp_path, generate_scene(), is_stored)
    pixels = generate_scene(seed=1) * np.reshape(gain, (-1, 1, 1)) + bias
    with pytest.raises(
        InputError, match=r"differs most in band \d, which is \S+ (to|\+/-) \S+ but was .*--no-input-check"
    ):
        input_spec.open_array(pixels, input_check=True)
    input_spec.open_array(pixels, input_check=False)


@pytest.mark.parametrize(("training_factor", "factor"), [(1, 3.28), (3.28, 1)])
def test_one_band_in_other_units_is_refused(tmp_path, training_factor, factor):
    height = np.linspace(100, 118, 3600).reshape(1, 60, 60)
    input_spec = fit_array(tmp_path, np.concatenate([generate_scene(), height * training_factor]))
    with pytest.raises(InputError, match="differs most in band 5"):
        input_spec.open_array(np.concatenate([generate_scene(seed=1), height * factor]), input_check=True)


@pytest.mark.parametrize(("dtype", "band_count", "is_stored"), [("u2", 4, False), ("u2", 4, True), ("u1", 3, False)])
def test_formerly_constant_band_is_refused(tmp_path, dtype, band_count, is_stored):
    pixels = (generate_scene()[:band_count] // 20).astype(dtype)
    pixels[2] = 0
    input_spec = fit_array(tmp_path, pixels, is_stored)
    input_spec.open_array(pixels, input_check=True)
    pixels[2, :6] = 4
    with pytest.raises(InputError, match=r"band 3.*but was constant at 0"):
        input_spec.open_array(pixels, input_check=True)


def test_sample_finds_data_in_one_corner(monkeypatch):
    monkeypatch.setattr(band_statistics, "_WHOLE_READ_VALUE_COUNT", 10_000)
    pixels = np.full((1, 900, 900), np.nan, "f4")
    pixels[:, -3:, :3] = 7
    assert sample_valid_pixels(ArrayImage(pixels).read, Grid(900, 900), 1).tolist() == [[7] * 9]


def test_large_scene_is_sampled_sparsely():
    windows = []

    def read(window):
        windows.append(window)
        return np.ones((4, window.height, window.width)), np.ones((window.height, window.width), bool)

    assert sample_valid_pixels(read, Grid(20_000, 20_000), 4).size
    assert sum(window.height * window.width for window in windows) < 200_000


def test_val_scenes_are_checked_against_training_scenes(tmp_path):
    shifted = write_scene(tmp_path / "shifted.tif", generate_scene() + 1000)
    dataset = create_dataset(tmp_path, val=[shifted], train=[write_scene(tmp_path / "a.tif", generate_scene())])
    with pytest.raises(InputError, match=r"shifted\.tif is unlike"):
        resolve_input_spec(dataset, None)
    resolve_input_spec(dataset, None, input_check=False)


@pytest.mark.parametrize("is_stored", [False, True])
def test_learning_extends_statistics(tmp_path, is_stored):
    parent = fit_array(tmp_path, generate_scene(), is_stored)
    dataset = create_dataset(tmp_path, train=[write_scene(tmp_path / "a.tif", generate_scene() + 1000)])
    with pytest.raises(InputError, match="is unlike"):
        resolve_input_spec(dataset, parent)
    child = resolve_input_spec(dataset, parent, input_check=False)
    assert replace(child, statistics=parent.statistics) == parent
    assert child.get_cache_key() == parent.get_cache_key()
    for offset in (0, 1000):
        child.open_array(generate_scene(seed=1) + offset, input_check=True)


def test_statistics_are_bounded_and_cover_training_scenes(tmp_path):
    paths = [write_scene(tmp_path / f"{index}.tif", generate_scene() * 6.0**index) for index in range(12)]
    input_spec = fit_input_spec(tmp_path, *paths)
    assert len(input_spec.statistics) <= 8
    assert parse_record(InputSpec, json.loads(json.dumps(asdict(input_spec))), "model.json") == input_spec
    for path in paths:
        open_scene(input_spec, path).close()


def test_landsat_2002_is_refused_by_1999_model(real_data, tmp_path):
    first, second = sorted(real_data.glob("landsat7/LE7*.gtif"))
    with pytest.raises(InputError, match=r"differs most in band 8.*0 to 4 but was constant at 0"):
        open_scene(fit_input_spec(tmp_path, first), second)


def test_real_rgb_scenes_pass(real_data, tmp_path):
    for paths in (sorted(real_data.glob("new-brunswick/*.tif")), sorted(real_data.glob("dubai/*/images/*.jpg"))):
        for training_path in (paths[0], paths[-1]):
            input_spec = fit_input_spec(tmp_path, training_path)
            for path in paths:
                with open_scene(input_spec, path) as image:
                    assert image.fill_value is None


@pytest.mark.parametrize("name", SPARSE_SETS)
def test_real_crops_pass_and_offsets_fail(real_data, name):
    pixels, valid = read_whole(RasterImage([real_data / "sparse" / name / "image.tif"]))
    pixels = np.ma.array(pixels, mask=np.broadcast_to(~valid, pixels.shape))
    crops = [pixels] + [crop for rows in np.array_split(pixels, 3, 1) for crop in np.array_split(rows, 3, 2)]
    percentiles = [BandStatistics.from_sample(sample_image(ArrayImage(crop))).to_array() for crop in crops]
    is_8_bit = pixels.dtype == np.uint8
    for actual, reference in itertools.product(percentiles, repeat=2):
        assert not find_unlike_bands(actual, reference, is_8_bit=is_8_bit)
    offset = 100 if is_8_bit else 0.1 if pixels.max() < 10 else 1000
    assert find_unlike_bands(percentiles[0] + offset, percentiles[0], is_8_bit=is_8_bit)


def test_other_dates_of_one_product_pass(real_data):
    pixels, _ = read_whole(RasterImage([real_data / "sparse/slovenia/image.tif"]))
    dates = [BandStatistics.from_sample(date).to_array() for date in pixels.reshape(6, 13, -1)]
    for actual, reference in itertools.permutations(dates, 2):
        assert not find_unlike_bands(actual, reference, is_8_bit=False)

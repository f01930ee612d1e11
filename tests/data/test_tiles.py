import resource
import sys
from pathlib import Path

import numpy as np
from tensorflow_datasets.core import shuffle
from tensorflow_datasets.core.utils import gcs_utils

import mir_jax
from data_pipelines.prepare import main as prepare
from mir_jax.data import tile_store
from mir_jax.data.checks import resolve_input_spec
from mir_jax.data.grid import Grid
from mir_jax.data.synthetic import write_dataset
from mir_jax.data.tiles import extract_tiles
from mir_jax.legend import NO_DATA
from tests.files import generate_noise, write_raster, write_toml

HEADER = "ignore = [0]\n[classes]\na = 1\nb = 2"


def call_on_dataset(function, path, crop=32):
    dataset = mir_jax.open_dataset(path)
    return function(dataset, resolve_input_spec(dataset, None), crop, crop)


def load_tiles(path, crop=32):
    return call_on_dataset(tile_store.load_training_tiles, path, crop)


def test_tiles_match_scene_without_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setattr(tile_store, "_SHARD_BYTES", 1)
    monkeypatch.setattr(shuffle, "MAX_MEM_BUFFER_SIZE", 1)
    monkeypatch.setattr(gcs_utils, "gcs_path", None)
    image = generate_noise(4, 20, 80, dtype="i2", top=10_000)
    image[:, :, :8] = -9999
    labels = generate_noise(20, 80, top=3)
    labels[:, 32:64] = 0
    write_raster(tmp_path / "image.tif", image, nodata=-9999)
    write_raster(tmp_path / "labels.tif", labels)
    tiles = load_tiles(write_toml(tmp_path, HEADER))
    assert tiles.tile_origins.tolist() == [[0, 0, 0], [0, 0, 48]]
    first, last = tiles.source
    np.testing.assert_array_equal(last["image"][:, :20], image[:, :, 48:])
    np.testing.assert_array_equal(first["labels"][:20, 8:], labels[:, 8:32])
    assert (first["labels"] == NO_DATA).sum() == 32 * 32 - 20 * 24
    valid_pixels = np.concatenate([image[:, :, 8:32], image[:, :, 48:]], axis=2)
    np.testing.assert_allclose([tiles.mean, tiles.std], [valid_pixels.mean((1, 2)), valid_pixels.std((1, 2))])
    assert "tensorflow" not in sys.modules


def test_tile_cache_follows_content(tmp_path):
    write_raster(tmp_path / "image.tif", generate_noise(3, 8, 8))
    write_raster(tmp_path / "labels.tif", np.ones((8, 8), "u1"))
    first_tiles = load_tiles(write_toml(tmp_path, HEADER))
    first_entry = call_on_dataset(tile_store.get_cache_entry, tmp_path)
    (tmp_path / "image.tif").rename(tmp_path / "renamed.tif")
    assert call_on_dataset(tile_store.get_cache_entry, write_toml(tmp_path, HEADER, "renamed.tif")) == first_entry
    write_raster(tmp_path / "labels.tif", np.full((8, 8), 2, "u1"))
    assert first_tiles.label_counts.tolist() == [[0, 64, 0]]
    assert load_tiles(tmp_path).label_counts.tolist() == [[0, 0, 64]]


def test_shard_count_may_exceed_descriptor_limit(tmp_path, monkeypatch):
    """Each tile is a shard, except for unlabelled tiles, whose shards are empty."""
    monkeypatch.setattr(tile_store, "_SHARD_BYTES", 1)
    labels = np.ones((32, 32 * 130), "u1")
    labels[:, 64:128] = 0
    write_raster(tmp_path / "image.tif", generate_noise(3, *labels.shape))
    write_raster(tmp_path / "labels.tif", labels)
    expected = call_on_dataset(extract_tiles, write_toml(tmp_path, HEADER))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 64, limits[1]))
    try:
        images = [tile["image"] for tile in load_tiles(tmp_path).source]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(images) == 128
    np.testing.assert_array_equal(images, [tile["image"] for tile in expected.source])


def test_overlapping_tile_count_matches_potsdam():
    assert len(Grid(6000, 6000).get_tile_windows(512, 384)) == 256


def test_prepared_dataset_equals_original(tmp_path, model):
    original = write_dataset(tmp_path / "data", 600, train=1, test=1)
    prepare([str(original), str(tmp_path / "prepared")])
    assert load_tiles(tmp_path / "prepared", 64).digest == load_tiles(original, 64).digest
    scores = mir_jax.evaluate(model, tmp_path / "prepared")
    assert scores == mir_jax.evaluate(model, original)
    assert scores["pixels"] == 360_000

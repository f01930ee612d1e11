from types import SimpleNamespace

import numpy as np
import pytest

import mir_jax
from mir_jax.data.checks import resolve_input_spec
from mir_jax.data.loader import TileReader, iterate_batches
from mir_jax.data.tiles import extract_tiles
from mir_jax.legend import NO_DATA
from tests.files import write_raster, write_toml

IDENTITY_TABLE = np.arange(256, dtype="u1")


def load_tiles(path, crop):
    dataset = mir_jax.open_dataset(path)
    return extract_tiles(dataset, resolve_input_spec(dataset, None), crop, crop)


@pytest.fixture
def coordinate_tiles(tmp_path):
    """A scene whose bands are each pixel's row and column, and whose left half is class 1."""
    rows, columns = np.indices((96, 96), "u1")
    write_raster(tmp_path / "image.tif", [rows, columns, rows])
    write_raster(tmp_path / "labels.tif", (1 + (columns >= 48)).astype("u1"))
    return load_tiles(write_toml(tmp_path, "[classes]\na = 1\nb = 2"), 32)


class RecordingSource:
    """Tiles whose first band equals their labels, and whose second band is their index."""

    def __init__(self):
        self.read_indices = []

    def __getitem__(self, index):
        self.read_indices.append(index)
        pattern = np.arange(16, dtype="u1").reshape(4, 4)
        return {"image": np.stack([pattern, np.full_like(pattern, index)]), "labels": pattern}


def load_samples(source, start, rows=slice(None)):
    reader = TileReader(SimpleNamespace(source=source), np.arange(1, 7), np.arange(100, 116))
    batches = list(iterate_batches(reader, batch_size=4, seed=3, start=start, stop=30, rows=rows))
    return [np.concatenate([batch[key] for batch in batches]) for key in ("image", "labels")]


def test_epochs_are_shuffled_and_augmented():
    images, labels = load_samples(RecordingSource(), 0)
    epochs = images[:, 1, 0, 0].reshape(-1, 6)
    assert (np.sort(epochs) == np.arange(1, 7)).all()
    assert len(np.unique(epochs, axis=0)) > 10
    assert len(np.unique(labels, axis=0)) == 8
    np.testing.assert_array_equal(labels, images[:, 0] + 100)


@pytest.mark.parametrize(("start", "rows", "sample_count"), [(28, slice(None), 8), (29, slice(2, 4), 2)])
def test_resume_reads_no_earlier_sample(start, rows, sample_count):
    all_images, _ = load_samples(RecordingSource(), 0)
    source = RecordingSource()
    np.testing.assert_array_equal(load_samples(source, start, rows)[0], all_images[-sample_count:])
    assert len(source.read_indices) == sample_count


def test_random_crops_stay_on_selected_tiles(coordinate_tiles):
    reader = TileReader(coordinate_tiles, np.arange(6), IDENTITY_TABLE, random_crop=True)
    [batch] = iterate_batches(reader, batch_size=64, seed=0, start=0, stop=1)
    rows = batch["image"][:, 0]
    columns = batch["image"][:, 1]
    valid = batch["labels"] != NO_DATA
    assert len(np.unique(columns.max((1, 2)))) > 20
    assert rows[valid].max() == 63
    assert not valid.all()
    np.testing.assert_array_equal(batch["labels"][valid], 1 + (columns[valid] >= 48))


def test_photographs_are_scaled_but_not_rotated(coordinate_tiles):
    reader = TileReader(coordinate_tiles, np.arange(9), IDENTITY_TABLE, True, True, np.dtype("u1"))
    [batch] = iterate_batches(reader, batch_size=64, seed=0, start=0, stop=1)
    row_slopes = np.diff(batch["image"][:, 0].astype(int), axis=1).mean((1, 2))
    column_slopes = np.diff(batch["image"][:, 1].astype(int), axis=2).mean((1, 2))
    assert 0.6 < row_slopes.min() < 0.8 < 1.2 < row_slopes.max() < 1.4
    assert column_slopes.min() < 0 < column_slopes.max()
    assert (batch["labels"] == 1 + (batch["image"][:, 1] >= 48)).mean() > 0.99


def test_supports_cycle_classes_from_other_scenes(dataset):
    tiles = load_tiles(dataset, 64)
    reader = TileReader(tiles, np.arange(len(tiles.tile_origins)), IDENTITY_TABLE)
    scene_indices = tiles.tile_origins[:, 0]
    for batch in iterate_batches(reader, batch_size=2, seed=0, start=0, stop=5, support_count=2):
        supports = batch["supports"]
        assert all(slot % 4 + 1 in labels for slot, labels in enumerate(supports["labels"].reshape(8, -1)))
        assert not np.isin(scene_indices[supports["tile_index"]], scene_indices[batch["tile_index"]]).any()

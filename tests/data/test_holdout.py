import numpy as np
import pytest
from rasterio.transform import Affine

import mir_jax
from mir_jax.data.holdout import NO_FOLD, assign_folds, choose_held_out_regions
from mir_jax.data.regions import list_regions, select_regions
from mir_jax.legend import IGNORE
from tests.files import UTM, create_box, generate_noise, read_scene_labels, write_polygons, write_raster, write_toml

HEADER = "ignore = [0]\n[classes]\na = 1\nb = 2"
# Each straddles the border of two blocks: (top, left, bottom, right).
BOXES = [(top, left, top + 9, left + 9) for top in (4, 28, 44) for left in (12, 28, 44)]
VALUES = [1, 2] * 4 + [1]


def write_sparse_dataset(directory, kind, unlabelled="ignore", image_count=1):
    for index in range(image_count):  # dates of the same ground, the later ones on a shifted grid
        transform = UTM["transform"] @ Affine.translation(-index, 0)
        write_raster(directory / f"{index}.tif", generate_noise(3, 64, 64), crs=UTM["crs"], transform=transform)
    if kind == "polygons":
        write_polygons(directory / "labels.gpkg", [create_box(*box) for box in BOXES], value=VALUES)
        entry = f'field = "value"\nunlabelled = "{unlabelled}"'
        return mir_jax.open_dataset(write_toml(directory, HEADER, "*.tif", "labels.gpkg", entry))
    labels = np.zeros((64, 64), "u1")
    for (top, left, bottom, right), value in zip(BOXES, VALUES, strict=True):
        labels[top:bottom, left:right] = value
    write_raster(directory / "labels/0.tif", labels, **UTM)
    return mir_jax.open_dataset(write_toml(directory, HEADER, "*.tif", "labels/0.tif"))


def hold_out(dataset, fraction, seed):
    regions = list_regions(dataset)
    is_held_out = choose_held_out_regions(dataset, regions, fraction, seed)
    return select_regions(dataset, regions, train=~is_held_out, val=is_held_out).splits


def count_box_pixels(scenes):
    """Return the labelled pixels in each of `BOXES`, summed over `scenes`."""
    counts = np.zeros(len(BOXES), int)
    for scene in scenes:
        is_labelled = np.roll(read_scene_labels(scene) != IGNORE, -int(scene.path.stem), axis=1)
        counts += [is_labelled[top:bottom, left:right].sum() for top, left, bottom, right in BOXES]
    return counts


@pytest.mark.parametrize(
    ("kind", "unlabelled", "image_count"),
    [("polygons", "ignore", 1), ("polygons", "background", 1), ("polygons", "ignore", 2), ("raster", "ignore", 1)],
)
def test_holdout_never_splits_a_polygon(tmp_path, kind, unlabelled, image_count):
    dataset = write_sparse_dataset(tmp_path, kind, unlabelled, image_count)
    for seed in range(5):
        splits = hold_out(dataset, 0.3, seed)
        train_counts = count_box_pixels(splits["train"])
        val_counts = count_box_pixels(splits["val"])
        assert (train_counts + val_counts == 81 * image_count).all()
        assert not (train_counts * val_counts).any()
        if unlabelled == "ignore":
            assert set(np.compress(val_counts, VALUES)) == {1, 2}


@pytest.mark.parametrize("scene_count", [1, 12])
def test_dense_holdout_keeps_rare_class(tmp_path, scene_count):
    for index in range(scene_count):
        labels = np.ones((40, 40), "u1")
        labels[0, 0] = 2 if index == 0 else 1
        write_raster(tmp_path / f"{index}.tif", generate_noise(3, 40, 40), **UTM)
        write_raster(tmp_path / f"labels/{index}.tif", labels, **UTM)
    dataset = mir_jax.open_dataset(write_toml(tmp_path, HEADER, "*.tif", "labels/*.tif"))
    for seed in range(4):
        splits = hold_out(dataset, 0.25, seed)
        counts = {
            name: np.bincount(np.ravel([read_scene_labels(scene) for scene in scenes]), minlength=3)[1:3].tolist()
            for name, scenes in splits.items()
        }
        assert counts == {"train": [1200 * scene_count - 1, 1], "val": [400 * scene_count, 0]}


def test_folds_balance_classes_and_keep_single_polygons(tmp_path):
    write_sparse_dataset(tmp_path, "polygons")
    write_polygons(tmp_path / "labels.gpkg", [create_box(*box) for box in BOXES], value=[*VALUES[:8], 3])
    entry = 'field = "value"\nunlabelled = "ignore"'
    dataset = mir_jax.open_dataset(write_toml(tmp_path, f"{HEADER}\nc = 3", "*.tif", "labels.gpkg", entry))
    regions = list_regions(dataset)
    labels = np.array([region.label_counts.argmax() for region in regions])
    folds = assign_folds(dataset, regions)
    assert [sorted(labels[folds == fold]) for fold in (0, 1, NO_FOLD)] == [[1, 1, 2, 2], [1, 1, 2, 2], [3]]


def test_region_digests_ignore_label_format(tmp_path):
    polygon_digests, raster_digests = (
        {region.digest for region in list_regions(write_sparse_dataset(tmp_path / kind, kind))}
        for kind in ("polygons", "raster")
    )
    assert polygon_digests == raster_digests
    assert len(polygon_digests) == len(BOXES)


def test_holdout_rejects_too_few_polygons(tmp_path):
    write_sparse_dataset(tmp_path, "polygons")
    write_polygons(tmp_path / "labels.gpkg", [create_box(*box) for box in BOXES[:2]], value=[1, 2])
    with pytest.raises(mir_jax.InputError, match="too few polygons"):
        hold_out(mir_jax.open_dataset(tmp_path), 0.3, 0)

"""The ISPRS and DeepGlobe builders, on generated downloads with the real names, layouts and faults."""

import shutil
import sys

import numpy as np
import pytest

from data_pipelines import deepglobe, potsdam, vaihingen
from mir_jax.data.dataset import open_dataset
from mir_jax.data.tile_store import read_tiles
from mir_jax.legend import IGNORE
from tests.files import UTM, generate_noise, write_raster
from tests.pipelines.downloads import (
    capture_error,
    count_scenes,
    create_stripes,
    create_zip,
    read_scene_labels,
    run_builder,
)

ISPRS_COLORS = np.uint8([[255, 0, 0], [255, 255, 255], [0, 0, 255], [0, 255, 255], [0, 255, 0], [255, 255, 0]])
DEEPGLOBE_COLORS = np.uint8(
    [[0, 0, 0], [0, 255, 255], [255, 255, 0], [255, 0, 255], [0, 255, 0], [0, 0, 255], [255, 255, 255]]
)


def colorize_labels(colors, labels):
    return np.moveaxis(colors[labels], -1, 0).copy()


@pytest.fixture
def isprs_files(tmp_path):
    """The bytes of an image, and of each kind of mask for it."""
    labels = create_stripes(6)
    full_mask = colorize_labels(ISPRS_COLORS, labels)
    eroded_mask = full_mask.copy()
    eroded_mask[:, 0] = 0
    arrays = {
        "image": generate_noise(3, 24, 56),
        "full": full_mask,
        "eroded": eroded_mask,
        "lossy": full_mask ^ generate_noise(3, 24, 56, top=40),
        "off_color": np.where(labels == 5, np.uint8([[[252]], [[255]], [[0]]]), full_mask),
    }
    return {name: write_raster(tmp_path / f"{name}.tif", array, **UTM).read_bytes() for name, array in arrays.items()}


def test_potsdam_reads_nested_archives(tmp_path, isprs_files, capsys):
    areas = " ".join(potsdam.SPLIT_AREAS.values()).split()
    mask_kinds = dict.fromkeys(areas, "full") | {"4_12": "lossy", "6_7": "off_color"}
    images = {f"2_Ortho_RGB/top_potsdam_{area}_RGB.tif": isprs_files["image"] for area in areas}
    masks = {f"top_potsdam_{area}_label.tif": isprs_files[kind] for area, kind in mask_kinds.items()}
    masks["__MACOSX/._top_potsdam_2_10_label.tif"] = b"metadata"
    download = tmp_path / "Potsdam.zip"
    download.write_bytes(
        create_zip({"Potsdam/2_Ortho_RGB.zip": create_zip(images), "Potsdam/5_Labels_all.zip": create_zip(masks)})
    )
    output_directory = tmp_path / "out"

    error = capture_error(capsys, potsdam, download, output_directory)
    assert "From 5_Labels_all_noBoundary.zip: top_potsdam_2_11_label_noBoundary.tif" in error

    run_builder(potsdam, download, output_directory, "--labels", "full")
    assert count_scenes(output_directory) == {"train": 17, "val": 7, "test": 14}
    for split, area in (("train", "4_12"), ("val", "6_7")):
        actual = read_scene_labels(output_directory, split, f"top_potsdam_{area}_RGB.tif")
        np.testing.assert_array_equal(actual, create_stripes(6))
    assert open_dataset(output_directory).scheme.classes["building"] == (2, "#0000ff")

    download.write_bytes(download.read_bytes()[:500])
    assert "Potsdam.zip is damaged or truncated" in capture_error(capsys, potsdam, download, tmp_path / "other")
    assert not list(tmp_path.glob(".unpacked*"))


@pytest.fixture
def vaihingen_downloads(tmp_path, isprs_files):
    """A directory with the same download in `zipped/` and `unpacked/`."""
    areas = " ".join(vaihingen.SPLIT_AREAS.values()).split()
    stem = "ISPRS_semantic_labeling_Vaihingen"
    archives = {
        stem: {f"top/top_mosaic_09cm_area{area}.tif": isprs_files["image"] for area in areas},
        f"{stem}_ground_truth_COMPLETE": {f"top_mosaic_09cm_area{area}.tif": isprs_files["full"] for area in areas},
        f"{stem}_ground_truth_eroded_COMPLETE": {
            f"top_mosaic_09cm_area{area}_noBoundary.tif": isprs_files["eroded"] for area in [*areas, 9]
        },
    }
    (tmp_path / "zipped").mkdir()
    for name, files in archives.items():
        (tmp_path / f"zipped/{name}.zip").write_bytes(create_zip(files))
        shutil.unpack_archive(tmp_path / f"zipped/{name}.zip", tmp_path / "unpacked" / name)
    return tmp_path


def test_vaihingen_scores_on_eroded_labels(vaihingen_downloads, tmp_path):
    for layout in ("zipped", "unpacked"):
        run_builder(vaihingen, vaihingen_downloads / layout, tmp_path / f"from-{layout}")
    output_directory = tmp_path / "from-unpacked"
    assert read_tiles(tmp_path / "from-zipped", "test").digest == read_tiles(output_directory, "test").digest
    assert count_scenes(output_directory) == {"train": 11, "val": 5, "test": 17}
    expected = create_stripes(6)
    np.testing.assert_array_equal(read_scene_labels(output_directory, "train"), expected)
    expected[0] = IGNORE
    np.testing.assert_array_equal(read_scene_labels(output_directory, "test"), expected)


def test_isprs_never_omits_an_area(vaihingen_downloads, tmp_path, capsys):
    [image_file] = vaihingen_downloads.glob("unpacked/*/top/top_mosaic_09cm_area1.tif")
    image_file.write_bytes(b"")
    assert str(image_file) in capture_error(capsys, vaihingen, vaihingen_downloads / "unpacked", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def write_deepglobe_download(directory, image_count, side):
    mask = colorize_labels(DEEPGLOBE_COLORS, create_stripes(7, side, side)) ^ generate_noise(3, 1, side, top=128)
    image_file = write_raster(directory / "valid/9_sat.jpg", generate_noise(3, side, side))
    mask_file = write_raster(directory / "mask.png", mask)
    (directory / "train").mkdir()
    for image_id in range(100, 100 + image_count):
        (directory / f"train/{image_id}_sat.jpg").hardlink_to(image_file)
        (directory / f"train/{image_id}_mask.png").hardlink_to(mask_file)
    return directory


def test_deepglobe_draws_disjoint_splits(tmp_path, capsys):
    download = write_deepglobe_download(tmp_path / "download", 803, 16)
    splits = deepglobe.create_dataset(download, tmp_path).splits
    assert [len({scene.path for scene in scenes}) for scenes in splits.values()] == [364, 91, 348]
    assert len({scene.path for scenes in splits.values() for scene in scenes}) == 803
    assert "It is not the paper's" in capsys.readouterr().err


def test_deepglobe_reports_missing_files(tmp_path, capsys):
    download = write_deepglobe_download(tmp_path / "download", 803, 16)
    (download / "train/123_mask.png").unlink()
    assert "123_mask.png" in capture_error(capsys, deepglobe, download, tmp_path / "out")
    (download / "train/123_sat.jpg").unlink()
    assert "802 labelled images, not 803" in capture_error(capsys, deepglobe, download, tmp_path / "out")


@pytest.mark.parametrize("image_count", [2, pytest.param(48, marks=pytest.mark.slow)], ids=["two scenes", "over 1 GiB"])
def test_deepglobe_builds_full_size_scenes(tmp_path, image_count):
    download = write_deepglobe_download(tmp_path / "download", image_count, 2448)
    train_lines = [f"{image_id}_sat.jpg\r\n" for image_id in range(101, 100 + image_count)]
    (tmp_path / "train.txt").write_text("".join(train_lines), "utf-8-sig")
    (tmp_path / "test.txt").write_text("100\n\n")
    flags = ["--train-ids", tmp_path / "train.txt", "--test-ids", tmp_path / "test.txt", "--val-share=0"]
    run_builder(deepglobe, download, tmp_path / "out", *flags)
    assert len(read_tiles(tmp_path / "out", "train").source) == 25 * (image_count - 1)  # tiles of 1 MiB
    np.testing.assert_array_equal(read_scene_labels(tmp_path / "out", "test"), create_stripes(7, 2448, 2448))
    assert "tensorflow" not in sys.modules

"""The PASCAL and COCO builders, and what a builder does with damaged files and symbolic links."""

import json
import tarfile

import numpy as np
import PIL.Image
import pytest
import scipy.io
from pycocotools.coco import COCO

import mir_jax
from data_pipelines import coco, pascal
from mir_jax.data.dataset import open_dataset
from tests.files import TINY, generate_noise, write_raster
from tests.pipelines.downloads import (
    capture_error,
    create_stripes,
    create_zip,
    list_scene_names,
    read_scene_labels,
    run_builder,
)

VOC_LABELS = np.where(np.arange(24)[:, None] == 0, np.uint8(255), create_stripes(21))
SBD_LABELS = create_stripes(21)[:, ::-1]
COCO_NAMES = [f"{image_id}.jpg" for image_id in range(5)]


@pytest.fixture
def pascal_download(tmp_path):
    """VOC trains on image 1 and validates on 2. SBD labels 1 to 4, of which 4 is greyscale."""
    download = tmp_path / "unpacked"
    voc_directory = download / "VOCdevkit/VOC2012"
    sbd_directory = download / "benchmark_RELEASE/dataset"
    (voc_directory / "ImageSets/Segmentation").mkdir(parents=True)
    (sbd_directory / "cls").mkdir(parents=True)
    for digit in "1234":
        image = generate_noise(1 if digit == "4" else 3, 24, 56)
        write_raster(voc_directory / f"JPEGImages/2008_00000{digit}.jpg", image)
        record = {"Segmentation": SBD_LABELS, "CategoriesPresent": [1]}
        scipy.io.savemat(sbd_directory / f"cls/2008_00000{digit}.mat", {"GTcls": record})
    palette = {index: (index * 7 % 256, index, 0, 255) for index in range(256)}
    for split, voc_digit, sbd_digits in (("train", "1", "123"), ("val", "2", "4")):
        write_raster(voc_directory / f"SegmentationClass/2008_00000{voc_digit}.png", VOC_LABELS, palette)
        (voc_directory / f"ImageSets/Segmentation/{split}.txt").write_text(f"2008_00000{voc_digit}\n")
        (sbd_directory / f"{split}.txt").write_text("".join(f"2008_00000{digit}\n" for digit in sbd_digits))
    return download


def test_pascal_excludes_validation_images_from_training(pascal_download, tmp_path, capsys):
    archive_directory = tmp_path / "archives"
    archive_directory.mkdir()
    output_directory = tmp_path / "out"
    with tarfile.open(archive_directory / "VOCtrainval_11-May-2012.tar", "w") as archive:
        archive.add(pascal_download / "VOCdevkit", "VOCdevkit")
    assert "benchmark.tgz: train.txt, val.txt" in capture_error(capsys, pascal, archive_directory, output_directory)

    with tarfile.open(archive_directory / "benchmark.tgz", "w:gz") as archive:
        archive.add(pascal_download / "benchmark_RELEASE", "benchmark_RELEASE")
    run_builder(pascal, archive_directory, output_directory)
    assert list_scene_names(output_directory)["train"] == [f"2008_00000{digit}.jpg" for digit in "134"]
    assert open_dataset(output_directory).photographs
    for split in ("train", "test"):
        np.testing.assert_array_equal(read_scene_labels(output_directory, split), VOC_LABELS)
    np.testing.assert_array_equal(read_scene_labels(output_directory, "train", "2008_000004.jpg"), SBD_LABELS)
    assert not (output_directory / "omitted.txt").exists()


def test_damaged_mask_omits_its_scene(pascal_download, tmp_path, capsys):
    (pascal_download / "benchmark_RELEASE/dataset/cls/2008_000003.mat").write_bytes(b"<html>")
    run_builder(pascal, pascal_download, tmp_path / "out")
    assert list_scene_names(tmp_path / "out")["train"] == ["2008_000001.jpg", "2008_000004.jpg"]
    assert "2008_000003.mat is damaged" in capsys.readouterr().err


def test_omission_never_empties_a_split(pascal_download, tmp_path, capsys):
    (pascal_download / "VOCdevkit/VOC2012/JPEGImages/2008_000002.jpg").write_bytes(b"")
    assert "1 of the 1 scenes of test are damaged" in capture_error(capsys, pascal, pascal_download, tmp_path / "out")


@pytest.fixture
def coco_download(tmp_path):
    """Five images of 24 x 56 pixels in each split. One object covers the first 8 columns."""
    download = tmp_path / "download"
    (download / "annotations").mkdir(parents=True)
    polygon = [0, 0, 8, 0, 8, 24, 0, 24]
    instances = {
        "categories": [{"id": 1, "name": "person"}],
        "images": [
            {"id": index, "file_name": name, "height": 24, "width": 56} for index, name in enumerate(COCO_NAMES)
        ],
        "annotations": [
            {"id": index, "image_id": index, "category_id": 1, "area": 192, "segmentation": [polygon]}
            for index in range(len(COCO_NAMES))
        ],
    }
    for subset in ("train2017", "val2017"):
        (download / f"annotations/instances_{subset}.json").write_text(json.dumps(instances))
        for name in COCO_NAMES:
            write_raster(download / subset / name, generate_noise(3, 24, 56))
    return download


def test_damaged_images_are_omitted_and_named(coco_download, tmp_path, capsys):
    content = (coco_download / "train2017/0.jpg").read_bytes()
    (coco_download / "train2017/1.jpg").write_bytes(content[:-200])
    write_raster(coco_download / "train2017/2.jpg", generate_noise(3, 56, 24))  # not the size of its annotations
    (coco_download / "val2017/3.jpg").write_bytes(b"")
    run_builder(coco, coco_download, tmp_path / "out")
    assert list_scene_names(tmp_path / "out") == {
        "train": ["0.jpg", "3.jpg", "4.jpg"],
        "test": ["0.jpg", "1.jpg", "2.jpg", "4.jpg"],
    }
    report = (tmp_path / "out/omitted.txt").read_text()
    assert [line.split(":")[0].strip() for line in report.splitlines()] == [
        "Omitted 2 of the 5 scenes of train as damaged",
        "1.jpg",
        "2.jpg",
        "Omitted 1 of the 5 scenes of test as damaged, so scores on test cover only the other 4",
        "3.jpg",
    ]
    assert report in capsys.readouterr().err


def test_many_damaged_images_are_rejected(coco_download, tmp_path, capsys):
    for name in COCO_NAMES[1:]:
        (coco_download / "train2017" / name).write_bytes(b"")
    error = capture_error(capsys, coco, coco_download, tmp_path / "out")
    assert "4 of the 5 scenes of train are damaged" in error
    assert all(name in error for name in COCO_NAMES[1:])
    assert not (tmp_path / "out").exists()


def test_images_keep_their_stored_pixels(coco_download, tmp_path):
    """COCO's annotations ignore EXIF orientation, and some of its .jpg files are PNGs."""
    image = PIL.Image.fromarray(generate_noise(24, 56, 3))
    exif = PIL.Image.Exif()
    exif[PIL.Image.ExifTags.Base.Orientation] = 3
    image.save(coco_download / "train2017/0.jpg", exif=exif, quality=100, subsampling=0)
    image.convert("RGBA").save(coco_download / "train2017/1.jpg", "png")
    run_builder(coco, coco_download, tmp_path / "out")
    for scene in open_dataset(tmp_path / "out").get_split("train")[:2]:
        pixels, valid = scene.open_image().read(scene.grid.get_row_window(0, 24))
        np.testing.assert_allclose(np.moveaxis(pixels, 0, -1).astype(int), np.asarray(image), atol=5)
        assert valid.all()


def list_download_names(download, scratch_directory):
    splits = coco.create_dataset(download, scratch_directory, None).splits
    return {split: [scene.path.name for scene in scenes] for split, scenes in splits.items()}


def test_directory_links_are_followed(coco_download, tmp_path):
    view = tmp_path / "view"
    view.mkdir()
    (view / "annotations").symlink_to(coco_download / "annotations")
    images = (coco_download / "train2017").rename(tmp_path / "images")
    for subset in ("train2017", "val2017"):  # two names for one directory
        (view / subset).symlink_to(images)
    (view / "cycle").symlink_to(view)
    (view / "loop").symlink_to(view / "loop")
    (tmp_path / "link").symlink_to(view)
    assert list_download_names(tmp_path / "link", tmp_path) == {"train": COCO_NAMES, "test": COCO_NAMES}


@pytest.mark.parametrize(("link_name", "target_name"), [("coco.zip", "3fa9c1"), ("latest", "coco.zip")])
def test_archive_links_are_followed(coco_download, tmp_path, link_name, target_name):
    files = {str(file.relative_to(tmp_path)): file.read_bytes() for file in coco_download.rglob("*.j*")}
    (tmp_path / target_name).write_bytes(create_zip(files))
    link = tmp_path / "view" / link_name
    link.parent.mkdir()
    link.symlink_to(tmp_path / target_name)
    for download in (link, link.parent):
        assert list_download_names(download, tmp_path) == {"train": COCO_NAMES, "test": COCO_NAMES}


def test_broken_link_is_named(coco_download, tmp_path, capsys):
    link = coco_download / "val2017"
    link.rename(tmp_path / "moved")
    link.symlink_to(tmp_path / "unmounted")
    assert f"symbolic links have no target: {link}." in capture_error(capsys, coco, coco_download, tmp_path / "out")


@pytest.fixture(scope="module")
def real_coco(real_data, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("coco") / "out"
    run_builder(coco, real_data / "coco-tiny", output_directory)
    return output_directory


def test_real_coco_masks_match_pycocotools(real_data, real_coco):
    scheme = open_dataset(real_coco).scheme
    category_ids = np.array([0, *map(scheme.get_map_value, scheme.classes)])
    assert category_ids[1:21].tolist() == [1, 5, 9, 14, 18, 22, 27, 33, 37, 41, 46, 50, 54, 58, 62, 67, 74, 78, 82, 87]
    reference = COCO(real_data / "coco-tiny/annotations/instances_val2017.json")
    assert any(annotation["iscrowd"] for annotation in reference.anns.values())
    for image in reference.imgs.values():
        category_masks = np.zeros((91, image["height"], image["width"]), bool)
        for annotation in reference.imgToAnns[image["id"]]:
            category_masks[annotation["category_id"]] |= reference.annToMask(annotation) > 0
        category_masks[0] = ~category_masks.any(0)
        actual = category_ids[read_scene_labels(real_coco, "test", image["file_name"])]
        assert np.take_along_axis(category_masks, actual[None], 0).all()


@pytest.mark.slow
def test_ehnet_trains_on_real_coco(real_coco, tmp_path, unoptimised):
    options = {**TINY, "crop": 128, "method": "ehnet", "iterations": 2, "method_options": {"refinements": 0}}
    result = mir_jax.train(real_coco, tmp_path / "run", classes="person,chair,cup", setting="2-1", shots=1, **options)
    assert len({shot["image"] for shot in result["steps"][1]["shots"]}) == 1
    assert mir_jax.inspect(tmp_path / "run")["inputs"]["photographs"]

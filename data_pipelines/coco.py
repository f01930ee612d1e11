"""COCO 2014 or 2017: the train and val images, and their annotations. The setting 20-20s is COCO-20i.

`test` is COCO's val. Classes are ordered by fold, and a fold takes every fourth category.
Crowd annotations count as their class. Where objects overlap, the smaller one labels the pixel.
"""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO

from data_pipelines.common.builder import create_parser, run_builder
from data_pipelines.common.downloads import Requirement, scan_download
from data_pipelines.common.scenes import BenchmarkScene
from mir_jax import InputError
from mir_jax.data.scenes import Dataset
from mir_jax.legend import LabelScheme

FOLD_COUNT = 4
YEARS = ("2014", "2017")


def _read_annotations(file: Path) -> COCO:
    try:
        with contextlib.redirect_stdout(None):
            return COCO(file)
    except (ValueError, KeyError, AssertionError) as error:
        raise InputError(f"{file.name} is damaged or truncated ({error}). Download it again.") from error


def _rasterize_annotations(coco: COCO, image_id: int, category_ids: list[int]) -> np.ndarray:
    """Return an image's labels: 0 for background, or the category's index in `category_ids` plus 1."""
    image = coco.imgs[image_id]
    labels = np.zeros((image["height"], image["width"]), np.uint8)
    for annotation in sorted(coco.imgToAnns[image_id], key=lambda annotation: -annotation["area"]):
        labels[coco.annToMask(annotation) > 0] = category_ids.index(annotation["category_id"]) + 1
    return labels


def create_dataset(download_path: Path, scratch_directory: Path, year: str | None) -> Dataset:
    """List the scenes of COCO.

    Args:
        download_path: A directory or an archive.
        scratch_directory: Receives the extracted files.
        year: One of `YEARS`, or None for the earliest that has annotations in the download.
    """
    subset_pattern = f"(train|val)({year or '|'.join(YEARS)})"
    file_pattern = rf"/(instances_{subset_pattern}\.json|{subset_pattern}/[^/]*\.jpg)$"
    download = scan_download(download_path, file_pattern, scratch_directory)
    annotation_files = download.index_by_name(r"\.json$")
    year = year or min((file.stem[-4:] for file in annotation_files.values()), default=YEARS[0])
    subsets = {"train": f"train{year}", "test": f"val{year}"}
    annotation_names = {split: f"instances_{subset}.json" for split, subset in subsets.items()}
    download.check_complete(Requirement(annotation_names.values(), annotation_files, f"annotations_trainval{year}.zip"))

    annotations = {split: _read_annotations(annotation_files[name]) for split, name in annotation_names.items()}
    image_files = {split: download.index_by_name(rf"/{subset}/[^/]*$") for split, subset in subsets.items()}
    requirements = [
        Requirement([image["file_name"] for image in coco.imgs.values()], image_files[split], f"{subsets[split]}.zip")
        for split, coco in annotations.items()
    ]
    download.check_complete(*requirements)

    categories = annotations["train"].cats
    category_ids = [category_id for fold in range(FOLD_COUNT) for category_id in sorted(categories)[fold::FOLD_COUNT]]
    splits = {
        split: [
            BenchmarkScene(
                image_files[split][image["file_name"]],
                functools.partial(_rasterize_annotations, coco, image_id, category_ids),
                label_shape=(image["height"], image["width"]),
            )
            for image_id, image in sorted(coco.imgs.items())
        ]
        for split, coco in annotations.items()
    }
    classes = {categories[category_id]["name"]: (category_id,) for category_id in category_ids}
    scheme = LabelScheme(classes=classes, background=(0,))
    return Dataset(path=download_path, scheme=scheme, bands=None, splits=splits, photographs=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--year", choices=YEARS, help="(default: the earliest in the download; the paper uses 2014)")
    run_builder(parser, arguments, create_dataset)


if __name__ == "__main__":
    main()

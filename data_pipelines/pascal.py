"""PASCAL VOC 2012 with SBD: VOCtrainval_11-May-2012.tar and benchmark.tgz. The setting 5-5s is PASCAL-5i.

`test` is VOC's validation set. `train` is every other image that VOC or SBD labels.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.io

from data_pipelines.common.builder import create_parser, run_builder
from data_pipelines.common.downloads import Requirement, scan_download
from data_pipelines.common.scenes import BenchmarkScene
from mir_jax import InputError
from mir_jax.data.rasters import open_raster, translate_read_errors
from mir_jax.data.scenes import Dataset
from mir_jax.legend import IGNORE, LabelScheme

CLASS_FOLDS = (
    ("aeroplane", "bicycle", "bird", "boat", "bottle"),
    ("bus", "car", "cat", "chair", "cow"),
    ("diningtable", "dog", "horse", "motorbike", "person"),
    ("pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
CLASS_NAMES = [name for fold in CLASS_FOLDS for name in fold]
_VOC_ARCHIVE = "VOCtrainval_11-May-2012.tar"
_SBD_ARCHIVE = "SBD's benchmark.tgz"
_ID_LIST_NAMES = ("train.txt", "val.txt")
_FILE_PATTERN = r"/(JPEGImages/.*jpg|SegmentationClass/.*png|cls/.*mat|(Segmentation|dataset)/(train|val)\.txt)$"


def read_mask(file: Path) -> np.ndarray:
    """Return the labels in `file`, a palette PNG of VOC or a `.mat` of SBD. Void is 255, which equals `IGNORE`."""
    if file.suffix == ".png":
        with open_raster(file) as raster, translate_read_errors(file):
            labels = raster.read(1)
    else:
        try:
            labels = scipy.io.loadmat(file, squeeze_me=True, struct_as_record=False)["GTcls"].Segmentation
        except Exception as error:  # SciPy raises many exception types for a damaged file.
            raise InputError(f"{file.name} is damaged ({error}). Download {_SBD_ARCHIVE} again.") from error
    if ((labels > len(CLASS_NAMES)) & (labels != IGNORE)).any():
        raise InputError(f"{file.name} holds values that are not VOC's classes. Use the files as they were published.")
    return labels.astype(np.uint8)


def create_dataset(download_path: Path, scratch_directory: Path) -> Dataset:
    """List the scenes of VOC and SBD.

    Args:
        download_path: A directory that holds both, archived or unpacked.
        scratch_directory: Receives the extracted files.
    """
    download = scan_download(download_path, _FILE_PATTERN, scratch_directory)
    files = download.index_by_name()
    voc_lists = download.index_by_name(r"/Segmentation/\w+\.txt")
    sbd_lists = download.index_by_name(r"/dataset/\w+\.txt")
    download.check_complete(
        Requirement(_ID_LIST_NAMES, voc_lists, f"ImageSets/Segmentation of {_VOC_ARCHIVE}"),
        Requirement(_ID_LIST_NAMES, sbd_lists, f"the directory dataset of {_SBD_ARCHIVE}"),
    )
    train_ids = voc_lists["train.txt"].read_text().split()
    test_ids = voc_lists["val.txt"].read_text().split()
    sbd_ids = {image_id for name in _ID_LIST_NAMES for image_id in sbd_lists[name].read_text().split()}
    sbd_only_ids = sorted(sbd_ids - {*train_ids, *test_ids})

    voc_mask_names = {image_id: f"{image_id}.png" for image_id in train_ids + test_ids}
    sbd_mask_names = {image_id: f"{image_id}.mat" for image_id in sbd_only_ids}
    mask_names = voc_mask_names | sbd_mask_names
    image_names = [f"{image_id}.jpg" for image_id in mask_names]
    download.check_complete(
        Requirement([*image_names, *voc_mask_names.values()], files, _VOC_ARCHIVE),
        Requirement(sbd_mask_names.values(), files, _SBD_ARCHIVE),
    )

    def create_scene(image_id: str) -> BenchmarkScene:
        return BenchmarkScene(files[f"{image_id}.jpg"], functools.partial(read_mask, files[mask_names[image_id]]))

    splits = {"train": list(map(create_scene, train_ids + sbd_only_ids)), "test": list(map(create_scene, test_ids))}
    scheme = LabelScheme(classes={name: (value,) for value, name in enumerate(CLASS_NAMES, 1)}, background=(0,))
    return Dataset(path=download_path, scheme=scheme, bands=None, splits=splits, photographs=True)


def main(arguments: Sequence[str] | None = None) -> None:
    run_builder(create_parser(__doc__), arguments, create_dataset)


if __name__ == "__main__":
    main()

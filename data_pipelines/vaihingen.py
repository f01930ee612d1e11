"""ISPRS Vaihingen, in infrared, red and green: Vaihingen.zip, or the three archives in it."""

from collections.abc import Sequence
from pathlib import Path

from data_pipelines.common.downloads import scan_download
from data_pipelines.common.isprs import AreaFiles, create_isprs_dataset, run_isprs_builder
from mir_jax.data.scenes import Dataset

SPLIT_AREAS = {  # The eroded archive also has an area 9, which is in no split.
    "train": "1 3 5 7 13 17 21 23 26 32 37",
    "val": "11 15 28 30 34",
    "test": "2 4 6 8 10 12 14 16 20 22 24 27 29 31 33 35 38",
}
_FILE_PATTERN = r"/top_mosaic_09cm_area\d+(_noBoundary)?\.tif$"
_FILE_STEM = "top_mosaic_09cm_area{}"
_ARCHIVE_STEM = "ISPRS_semantic_labeling_Vaihingen"


def create_dataset(download_path: Path, scratch_directory: Path, labels: str) -> Dataset:
    """List the scenes of Vaihingen.

    Args:
        download_path: A directory or an archive.
        scratch_directory: Receives the extracted files.
        labels: The masks of `val` and `test`: "eroded" or "full".
    """
    download = scan_download(download_path, _FILE_PATTERN, scratch_directory)
    # An image and its mask have the same file name. Only images are in a directory named `top`.
    image_files = download.index_by_name(r"(^|/)top/[^/]*$")
    mask_files = download.index_by_name(r"(?<!/top)/[^/]*$")
    images = AreaFiles(f"{_FILE_STEM}.tif", image_files, f"the directory top of {_ARCHIVE_STEM}.zip")
    masks = {
        "full": AreaFiles(f"{_FILE_STEM}.tif", mask_files, f"{_ARCHIVE_STEM}_ground_truth_COMPLETE.zip"),
        "eroded": AreaFiles(
            f"{_FILE_STEM}_noBoundary.tif", mask_files, f"{_ARCHIVE_STEM}_ground_truth_eroded_COMPLETE.zip"
        ),
    }
    return create_isprs_dataset(download, SPLIT_AREAS, images, masks["full"], masks[labels])


def main(arguments: Sequence[str] | None = None) -> None:
    run_isprs_builder(__doc__, arguments, create_dataset)


if __name__ == "__main__":
    main()

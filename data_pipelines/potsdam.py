"""ISPRS Potsdam, in RGB: Potsdam.zip, or its 2_Ortho_RGB, 5_Labels_all and 5_Labels_all_noBoundary archives."""

from collections.abc import Sequence
from pathlib import Path

from data_pipelines.common.downloads import scan_download
from data_pipelines.common.isprs import AreaFiles, create_isprs_dataset, run_isprs_builder
from mir_jax.data.scenes import Dataset

SPLIT_AREAS = {
    "train": "2_10 3_10 3_11 3_12 4_11 4_12 5_10 5_12 6_8 6_9 6_10 6_11 6_12 7_7 7_9 7_11 7_12",
    "val": "2_11 2_12 4_10 5_11 6_7 7_8 7_10",
    "test": "2_13 2_14 3_13 3_14 4_13 4_14 4_15 5_13 5_14 5_15 6_13 6_14 6_15 7_13",
}
_FILE_PATTERN = r"/top_potsdam_\d+_\d+_(RGB|label|label_noBoundary)\.tif$"


def create_dataset(download_path: Path, scratch_directory: Path, labels: str) -> Dataset:
    """List the scenes of Potsdam.

    Args:
        download_path: A directory or an archive.
        scratch_directory: Receives the extracted files.
        labels: The masks of `val` and `test`: "eroded" or "full".
    """
    download = scan_download(download_path, _FILE_PATTERN, scratch_directory)
    # In 5_Labels_all, the mask of 4_12 is lossily compressed. The participants' copy is lossless.
    files = download.index_by_name() | download.index_by_name(r"for_participants.*4_12")
    images = AreaFiles("top_potsdam_{}_RGB.tif", files, "2_Ortho_RGB.zip")
    masks = {
        "full": AreaFiles("top_potsdam_{}_label.tif", files, "5_Labels_all.zip"),
        "eroded": AreaFiles("top_potsdam_{}_label_noBoundary.tif", files, "5_Labels_all_noBoundary.zip"),
    }
    return create_isprs_dataset(download, SPLIT_AREAS, images, masks["full"], masks[labels])


def main(arguments: Sequence[str] | None = None) -> None:
    run_isprs_builder(__doc__, arguments, create_dataset)


if __name__ == "__main__":
    main()

"""DeepGlobe land cover: the 803 labelled images of its training archive.

The paper's 455 and 348 images are very probably GLNet's 454 and 349. Give that project's train.txt
as --train-ids; without it the split is drawn by --seed.
"""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_pipelines.common.builder import create_parser, run_builder
from data_pipelines.common.downloads import Requirement, scan_download
from data_pipelines.common.scenes import BenchmarkScene, create_color_scheme, read_color_mask
from mir_jax import InputError
from mir_jax.data.scenes import Dataset
from mir_jax.runtime.console import log

CLASS_COLORS = {
    "urban": "#00ffff",
    "agriculture": "#ffff00",
    "rangeland": "#ff00ff",
    "forest": "#00ff00",
    "water": "#0000ff",
    "barren": "#ffffff",
}
UNKNOWN_COLOR = "#000000"  # background
IMAGE_COUNT = 803
TRAINING_IMAGE_COUNT = 455


def _read_image_ids(files: Sequence[Path]) -> list[str]:
    """Return the sorted ids in `files`, whose lines have the form `119`, `119_sat.jpg` or `train/119_sat.jpg`."""
    image_ids = set()
    for file in files:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        names = [Path(line.split()[0]).name for line in lines if line.strip()]
        matches = [re.fullmatch(r"(\d+)(_sat|_mask)?(\.\w+)?", name) for name in names]
        if not matches or not all(matches):
            raise InputError(f"{file} must be UTF-8 text with one image id a line, such as 119 or 119_sat.jpg.")
        image_ids |= {match[1] for match in matches if match}
    return sorted(image_ids)


def create_dataset(
    download_path: Path,
    scratch_directory: Path,
    train_id_files: Sequence[Path] | None = None,
    test_id_files: Sequence[Path] | None = None,
    val_fraction: float = 0.2,
    seed: int = 0,
) -> Dataset:
    """List the scenes of DeepGlobe.

    Args:
        download_path: A directory or an archive.
        scratch_directory: Receives the extracted files.
        train_id_files: Lists of the ids of `train` and `val`, or None to draw 455 at random.
        test_id_files: Lists of the ids of `test`, or None for all the other labelled images.
        val_fraction: The fraction of the training ids that is drawn for `val`.
        seed: The seed of both draws.
    """
    if not 0 <= val_fraction < 1:
        raise InputError(f"--val-share must be at least 0 and below 1, not {val_fraction}.")
    if test_id_files and not train_id_files:
        raise InputError("--test-ids needs --train-ids.")
    download = scan_download(download_path, r"/\d+_(sat\.jpg|mask\.png)$", scratch_directory)
    files = download.index_by_name()
    # The archive's directories valid and test have images without masks.
    labelled_names = [*download.index_by_name("_mask[^/]*$"), *download.index_by_name(r"/train/[^/]*$")]
    labelled_ids = sorted({name.split("_")[0] for name in labelled_names})

    rng = np.random.default_rng(seed)
    if train_id_files:
        train_ids = _read_image_ids(train_id_files)
    else:
        train_ids = sorted(rng.permutation(labelled_ids)[:TRAINING_IMAGE_COUNT].tolist())
    test_ids = _read_image_ids(test_id_files) if test_id_files else sorted(set(labelled_ids) - set(train_ids))

    names = [f"{image_id}_{suffix}" for image_id in train_ids + test_ids for suffix in ("sat.jpg", "mask.png")]
    download.check_complete(Requirement(names, files, "the directory train"))
    if not test_id_files and len(labelled_ids) != IMAGE_COUNT:
        raise InputError(
            f"{download_path} holds {len(labelled_ids)} labelled images, not {IMAGE_COUNT}. "
            "Download the whole training set."
        )
    common_ids = sorted(set(train_ids) & set(test_ids))
    if common_ids:
        raise InputError(f"{len(common_ids)} ids, such as {common_ids[0]}, are in both --train-ids and --test-ids.")
    if not train_id_files:
        log(f"With no --train-ids, this split is drawn with seed {seed}. It is not the paper's.")
    val_ids = set(rng.permutation(train_ids)[: round(val_fraction * len(train_ids))].tolist())
    colors = [UNKNOWN_COLOR, *CLASS_COLORS.values()]

    def create_scene(image_id: str) -> BenchmarkScene:
        read_labels = functools.partial(read_color_mask, files[f"{image_id}_mask.png"], colors)
        return BenchmarkScene(files[f"{image_id}_sat.jpg"], read_labels)

    split_ids = {"train": set(train_ids) - val_ids, "val": val_ids, "test": set(test_ids)}
    splits = {split: list(map(create_scene, sorted(image_ids))) for split, image_ids in split_ids.items() if image_ids}
    return Dataset(path=download_path, scheme=create_color_scheme(CLASS_COLORS), bands=None, splits=splits)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "--train-ids", dest="train_id_files", nargs="+", type=Path, metavar="FILE", help="lists of ids, one a line"
    )
    parser.add_argument(
        "--test-ids", dest="test_id_files", nargs="+", type=Path, metavar="FILE", help="(default: all the others)"
    )
    parser.add_argument(
        "--val-share",
        dest="val_fraction",
        type=float,
        default=0.2,
        help="the fraction of the training images for val (default: 0.2, as in the paper)",
    )
    parser.add_argument("--seed", type=int, default=0)
    run_builder(parser, arguments, create_dataset)


if __name__ == "__main__":
    main()

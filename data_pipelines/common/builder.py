"""The command line of a builder. A builder only lists scenes, splits and classes; `mir_jax` writes the tiles."""

import argparse
import dataclasses
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rasterio.errors import NotGeoreferencedWarning

from data_pipelines.common.scenes import BenchmarkScene
from mir_jax import InputError
from mir_jax.data.prepared import prepare_output_directory, write_prepared_dataset
from mir_jax.data.scenes import Dataset, Scene
from mir_jax.runtime.console import log, track_progress

OMISSIONS_FILE_NAME = "omitted.txt"
# A split may lose the larger of this count and this fraction of its scenes. More means a broken download.
_OMISSION_COUNT_LIMIT = 3
_OMISSION_FRACTION_LIMIT = 0.01
_MAX_LISTED_ERRORS = 10
_MAX_THREAD_COUNT = 16


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the help text `description` and the two arguments that every builder takes."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("download", type=Path, help="a directory of archives or unpacked files, or one archive")
    parser.add_argument("out", type=Path, help="a directory that does not exist yet; every command takes it as DATASET")
    return parser


def run_builder(
    parser: argparse.ArgumentParser,
    arguments: Sequence[str] | None,
    create_dataset: Callable[..., Dataset],
    *,
    omit_damaged: bool = True,
) -> None:
    """Write a prepared dataset and print its path. Bad input exits with status 2.

    Args:
        parser: From `create_parser`, with any flags of the builder added.
        arguments: The command line, or None for `sys.argv`.
        create_dataset: Called as `create_dataset(download_path, scratch_directory, **flags)`. The scratch
            directory is beside the output, and is deleted afterwards.
        omit_damaged: Whether a few damaged scenes are omitted and reported. Otherwise the first is an error.
    """
    flags = vars(parser.parse_args(arguments))
    download_path = flags.pop("download")
    output_directory = flags.pop("out")
    omissions: list[str] = []
    try:
        prepare_output_directory(output_directory)
        with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".unpacked-") as scratch_directory:
            dataset = create_dataset(download_path, Path(scratch_directory), **flags)
            if omit_damaged:
                dataset, omissions = omit_damaged_scenes(dataset)
            write_prepared_dataset(dataset, output_directory)
        if omissions:
            report = "\n".join(omissions)
            log(f"{report}\nTo include them, replace these files and build again. See {OMISSIONS_FILE_NAME}.")
            (output_directory / OMISSIONS_FILE_NAME).write_text(f"{report}\n", encoding="utf-8")
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(output_directory)


def omit_damaged_scenes(dataset: Dataset) -> tuple[Dataset, list[str]]:
    """Decode every scene of `dataset`, and remove those that are damaged.

    Returns:
        The remaining dataset, and the lines of a report that names each omitted scene, its split and the cause.

    Raises:
        InputError: If a split would be empty, or lose more than 3 scenes and more than 1% of them.
    """
    splits = {}
    report = []
    for split, scenes in dataset.splits.items():
        results = list(zip(scenes, _find_read_errors(split, scenes), strict=True))
        splits[split] = [scene for scene, error in results if error is None]
        errors = [f"  {scene.path.name}: {error}" for scene, error in results if error is not None]
        if not errors:
            continue
        summary = f"{len(errors):,} of the {len(scenes):,} scenes of {split}"
        if not splits[split] or len(errors) > max(_OMISSION_COUNT_LIMIT, _OMISSION_FRACTION_LIMIT * len(scenes)):
            heading = f"{summary} are damaged, which is too many to omit. Download {dataset.path} again. The first:"
            raise InputError("\n".join([heading, *errors[:_MAX_LISTED_ERRORS]]))
        consequence = "" if split == "train" else f", so scores on {split} cover only the other {len(splits[split]):,}"
        report += [f"Omitted {summary} as damaged{consequence}:", *errors]
    return dataclasses.replace(dataset, splits=splits), report


def _find_read_errors(split: str, scenes: Sequence[Scene]) -> list[str | None]:
    """Return the error message of each scene, or None where it is intact. GDAL decodes without the GIL."""

    def find_read_error(scene: Scene) -> str | None:
        assert isinstance(scene, BenchmarkScene)
        try:
            scene.check_readable()
        except InputError as error:
            return str(error)
        return None

    errors = []
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT)
    with (
        # `open_raster` sets the same filter, but `catch_warnings` is not thread-safe.
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        track_progress(f"Checking {split}", len(scenes)) as advance,
        ThreadPoolExecutor(thread_count) as executor,
    ):
        for error in executor.map(find_read_error, scenes, buffersize=4 * thread_count):
            errors.append(error)
            advance()
    return errors

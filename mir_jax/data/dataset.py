"""Open a dataset in any of its forms."""

from pathlib import Path

from mir_jax.data.scenes import Dataset, read_dataset_file

DatasetSource = str | Path | Dataset


def open_dataset(source: DatasetSource, problems: list[str] | None = None, only: str | None = None) -> Dataset:
    """Open a dataset. No image is read.

    Args:
        source: A `dataset.toml`, its directory, a prepared TFDS directory, or an open dataset, which is returned.
        problems: If given, a faulty entry is appended to it and left out, instead of raising `InputError`.
        only: If given, the files of other splits need not exist.
    """
    if isinstance(source, Dataset):
        return source
    if Path(source, "dataset_info.json").is_file():
        from mir_jax.data.prepared import open_prepared_dataset  # TFDS is slow to import

        return open_prepared_dataset(Path(source))
    return read_dataset_file(Path(source), problems, only)

"""Turn a `dataset.toml` into one self-contained TFDS directory, which every command takes as DATASET."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mir_jax import InputError
from mir_jax.data.dataset import open_dataset
from mir_jax.data.prepared import write_prepared_dataset


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m data_pipelines.prepare", description=__doc__)
    parser.add_argument("dataset", type=Path, help="a dataset.toml or its directory")
    parser.add_argument("out", type=Path, help="a directory that does not exist yet")
    options = parser.parse_args(arguments)
    try:
        write_prepared_dataset(open_dataset(options.dataset), options.out)
    except (InputError, OSError) as error:
        parser.error(str(error))
    print(options.out)


if __name__ == "__main__":
    main()

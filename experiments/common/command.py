"""The command line of an experiment script."""

import argparse
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from experiments.common.experiment import Experiment, Overrides
from experiments.common.tables import publish_table
from experiments.common.workspace import Options, Workspace
from mir_jax import InputError
from mir_jax.config import add_settings_arguments


def _create_parser(experiment: Experiment) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=experiment.title, argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    parser.add_argument("dataset", type=Path, help="a dataset.toml, or a directory from data_pipelines")
    parser.add_argument("out", type=Path, help="a directory for this dataset's runs and tables; runs are reused")
    parser.add_argument("--methods", nargs="+", choices=[row.key for row in experiment.rows], help="only these rows")
    parser.add_argument("--seeds", nargs="+", type=int, default=experiment.seeds)
    parser.add_argument("--split", default="test", help="choose settings on val; test is for reporting")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="to save time, score one scene in N")
    parser.add_argument("--setting", help="overrides the paper's")
    if experiment.few_shot_setting:
        parser.add_argument("--shots", nargs="+", type=int, help="overrides the paper's")
    parser.add_argument("--later-iterations", type=int, help="the length of the steps after the first")
    parser.add_argument("--config", type=Path, help="a TOML file of the options below, which override every row's")
    add_settings_arguments(parser, excluded_fields=("method", "seed", "shots", "examples"), defaults=False)
    return parser


def _read_options(file: Path) -> Options:
    try:
        options = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{file} is not valid UTF-8 TOML: {error}. Correct it.") from error
    return {name.replace("-", "_"): value for name, value in options.items()}


def run_experiment(experiment: Experiment, arguments: Sequence[str] | None = None) -> None:
    """Fill in a table, print it and write it to the output directory. Bad input exits with status 2.

    Args:
        experiment: The table to fill in.
        arguments: The command line, or None for `sys.argv`.
    """
    parser = _create_parser(experiment)
    flags = vars(parser.parse_args(arguments))
    workspace = Workspace(flags.pop("dataset"), flags.pop("out"), flags.pop("split"), flags.pop("every"))
    if workspace.scene_stride < 1:
        parser.error(f"--every must be at least 1, not {workspace.scene_stride}")
    row_keys = flags.pop("methods", ())
    shot_counts = flags.pop("shots", ())
    experiment = replace(
        experiment,
        rows=[row for row in experiment.rows if not row_keys or row.key in row_keys],
        cases=[f"{count}-shot" for count in shot_counts] or experiment.cases,
        seeds=flags.pop("seeds"),
    )

    # A partial table, or one for another split, must not overwrite the complete one.
    table_name = experiment.name
    if row_keys or shot_counts:
        table_name += "-part"
    if workspace.split != "test":
        table_name += f"-{workspace.split}"

    config_file = flags.pop("config", None)
    try:
        options = _read_options(config_file) | flags if config_file else flags
        setting = options.pop("setting", None)
        later_iterations = options.pop("later_iterations", None)
        table = experiment.create_table(workspace, Overrides(options, setting, later_iterations))
        publish_table(table, workspace.output_directory / table_name)
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")

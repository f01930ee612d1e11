"""The commands' arguments. Each has the name of its function's parameter; one left out takes the function's default."""

import argparse
import typing
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from mir_jax.config import Precision, Settings, add_settings_arguments
from mir_jax.reporting import text

_DATASET_HELP = "a dataset.toml, its directory, or a prepared TFDS directory"
_MODEL_HELP = "a run directory (its last finished step) or a step directory"


def band_numbers(value: str) -> list[int]:
    """Parse `value`, such as `3,2,1`. argparse shows this function's name as the type in its errors."""
    return [int(part) for part in value.split(",")]


def _add_compute_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of every command that applies a network to imagery."""
    parser.add_argument(
        "--no-input-check", dest="input_check", action="store_false", help="accept imagery unlike the training data"
    )
    group = parser.add_argument_group("several machines, each running the same command")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0, or slurm")
    group.add_argument("--processes", type=int, metavar="N", help="not needed with slurm")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0; not needed with slurm")


def _add_training_arguments(parser: argparse.ArgumentParser, *, continues_model: bool) -> None:
    default_classes = "those the model lacks" if continues_model else "all"
    parser.add_argument("dataset", metavar="DATASET", help=_DATASET_HELP)
    parser.add_argument("--out", required=True, metavar="RUN", help="the run directory; repeat the command to resume")
    parser.add_argument("--classes", metavar="A,B", help=f"the classes to learn, in order (default: {default_classes})")
    parser.add_argument("--setting", help="how many classes each step adds, such as 3-2, 2-2-2 or 1-1s")
    parser.add_argument("--config", metavar="FILE.toml", help="a file of the options below; flags override it")
    add_settings_arguments(parser, inherited_fields=Settings().get_inherited_options() if continues_model else ())
    _add_compute_arguments(parser)


def _add_mapping_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overlap", type=float, help="of windows: a fraction if below 1, else pixels (default: 1/8, at least 32 px)"
    )
    parser.add_argument("--tta", action="store_true", help="average the 8 flips and rotations, at 8 times the cost")
    parser.add_argument("--precision", choices=typing.get_args(Precision), help="(default: auto)")
    _add_compute_arguments(parser)


def build_parser() -> argparse.ArgumentParser:
    """Create the parser of every command. Its result's `format_result` formats the command's result as text."""
    root = argparse.ArgumentParser(
        suggest_on_error=True,
        prog="mir",
        description="Add classes to a land-cover model without its old data, then map whole scenes.",
    )
    root.add_argument("--version", action="version", version=f"mir-jax {version('mir-jax')}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, format_result: Callable[[Any], str]) -> argparse.ArgumentParser:
        parser = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        parser.set_defaults(format_result=format_result)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        return parser

    demo = add_command("demo", "Run the whole workflow on generated scenes, with no download.", text.format_run)
    demo.add_argument("--out", metavar="DIRECTORY", help="(default: mir-demo)")

    train = add_command("train", "Learn classes in one step, or in the steps of a setting.", text.format_run)
    _add_training_arguments(train, continues_model=False)

    learn = add_command("learn", "Add classes to a model without any earlier data.", text.format_run)
    learn.add_argument("model", metavar="MODEL", help=f"{_MODEL_HELP}; it is never changed")
    _add_training_arguments(learn, continues_model=True)

    evaluate = add_command("evaluate", "Score whole, stitched scenes.", text.format_scores)
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    evaluate.add_argument("dataset", metavar="DATASET", help=_DATASET_HELP)
    evaluate.add_argument(
        "--split", help="train, val or test (default: test, else val, else the labels that were not trained on)"
    )
    evaluate.add_argument("--picture", metavar="FILE.png", help="draw the first scene's image, truth and map")
    _add_mapping_arguments(evaluate)

    predict = add_command("predict", "Write class maps.", text.format_maps)
    predict.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    predict.add_argument("images", metavar="IMAGE", nargs="+", help="any raster that GDAL reads")
    predict.add_argument("--out", required=True, metavar="PATH", help="a .tif or .png for one image, else a directory")
    predict.add_argument("--bands", type=band_numbers, metavar="3,2,1", help="the bands to give the model, from 1")
    predict.add_argument("--stack", action="store_true", help="the images are one scene's bands")
    predict.add_argument("--nodata", type=float, metavar="VALUE", help="the fill value of images that declare none")
    predict.add_argument("--probabilities", action="store_true", help="also write NAME.probabilities.tif")
    predict.add_argument("--polygons", metavar="FILE", help="also write the classes as a .gpkg or .geojson")
    predict.add_argument(
        "--min-area", type=float, help="leave out smaller polygons (square metres; pixels with no CRS)"
    )
    predict.add_argument("--no-resample", dest="resample", action="store_false", help="ignore the ground resolution")
    _add_mapping_arguments(predict)

    init = add_command("init", "Write a starting dataset.toml from what the files hold.", text.format_init)
    init.add_argument("images", metavar="IMAGES", help="a file, a directory, or a quoted pattern with *")
    init.add_argument("labels", metavar="LABELS", help="likewise; rasters or polygons")
    init.add_argument("--out", metavar="FILE", help="(default: dataset.toml)")
    init.add_argument("--field", help="the polygons' field that holds the class, or none (default: inferred)")
    init.add_argument("--layer", help="the polygons' layer, if their file has several")
    init.add_argument(
        "--unlabelled",
        choices=("background", "ignore"),
        help="what lies outside the polygons, or what 0 is in a raster",
    )

    inspect = add_command("inspect", "Describe a dataset, with all its problems, or a model.", text.format_description)
    inspect.add_argument("path", metavar="PATH", help="a dataset or a model")
    inspect.add_argument("--sheet", metavar="FILE.png", help="draw a dataset's images beside their labels")

    report = add_command(
        "report", "Write one offline HTML page on a run, or on several side by side.", text.format_path
    )
    report.add_argument("runs", metavar="RUN", nargs="+", help="a run directory, or a step directory")
    report.add_argument("--out", required=True, metavar="FILE.html")
    report.add_argument("--dataset", metavar="DATASET", help="for the pictures (default: the one that was trained on)")

    export = add_command("export", "Write a model as ONNX, which runs without this package.", text.format_path)
    export.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    export.add_argument("--out", required=True, metavar="FILE.onnx")

    cache = add_command("cache", "List the cached tiles and compiled programs.", text.format_cache)
    cache.add_argument("--clear", action="store_true", help="delete those that no run is using")
    return root

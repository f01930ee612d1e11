"""Train on public GIS samples from their polygons, add the last class in a second step, and draw each map.

Each line of output gives the last step's IoU, and how the step was scored without its training pixels.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import mir_jax


@dataclass(frozen=True)
class Case:
    """The contents of a `dataset.toml` with one entry. Paths are relative to the data directory."""

    images: Sequence[str]
    labels: str
    classes: Mapping[str, int | str]
    field: str | None = None
    unlabelled: str = "background"


_SPACENET_7 = "spacenet/SN7_global_monthly_2020_01_mosaic_L15-0331E-1257N_1327_3160_13"
_SPACENET_7_IMAGES = [f"{_SPACENET_7}_uint8_clipped.tif"]
_ATLANTA = "spacenet/SN4_buildings_train_AOI_6_Atlanta"
_LAS_VEGAS = "spacenet/SpaceNet_AOI_2_Las_Vegas-056155973080_01_P001-WV03"
_BUILDING = {"building": 1}
CASES = {
    "new-brunswick": Case(
        ["new-brunswick/*.tif"],
        "new-brunswick/BakerLake_2017_clipped.gpkg",
        {"forest": 1, "water": 2, "road": 3, "building": 4},
        field="Quatreclasses",
    ),
    "landsat7": Case(
        ["landsat7/*_stack.gtif"],
        "landsat7/training_data.shp",
        {name: name for name in ("forest", "water", "herbaceous", "barren", "urban")},
        field="class",
        unlabelled="ignore",
    ),
    "spacenet-3857": Case(_SPACENET_7_IMAGES, f"{_SPACENET_7}_uint8_clipped.gpkg", _BUILDING),
    "spacenet-4326": Case(_SPACENET_7_IMAGES, f"{_SPACENET_7}_uint8_clipped_4326.gpkg", _BUILDING),
    "spacenet-geojson": Case(_SPACENET_7_IMAGES, f"{_SPACENET_7}_Buildings.geojson", _BUILDING),
    "spacenet-atlanta": Case(
        [f"{_ATLANTA}_nadir*.tif"], f"{_ATLANTA}_geojson_buildings_732701_3729639.geojson", _BUILDING
    ),
    "spacenet-bands": Case([f"{_LAS_VEGAS}-{band}.tif" for band in "RGBN"], f"{_LAS_VEGAS}.gpkg", _BUILDING),
    "spacenet-uint16": Case(["spacenet/sample_geotiff.tif"], "spacenet/geotiff_labels.geojson", _BUILDING),
}


def write_case(name: str, data_directory: Path, output_directory: Path) -> Path:
    """Write a case's `dataset.toml`, and return its path.

    Args:
        name: A key of `CASES`.
        data_directory: Holds the samples.
        output_directory: Receives the file.
    """
    case = CASES[name]
    entry = {
        "images": [str(data_directory.absolute() / pattern) for pattern in case.images],
        "labels": str(data_directory.absolute() / case.labels),
        "field": case.field,
        "unlabelled": case.unlabelled,
    }
    lines = ["ignore = [255]"]
    for header, table in (("[classes]", case.classes), ("[[train]]", entry)):
        lines += [header, *(f"{key} = {json.dumps(value)}" for key, value in table.items() if value is not None)]
    output_directory.mkdir(parents=True, exist_ok=True)
    file = output_directory / "dataset.toml"
    file.write_text("\n".join(lines))
    return file


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.gis_cases", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds new-brunswick, landsat7 and spacenet")
    parser.add_argument("out", type=Path, help="a directory for each case's runs and map")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--backbone", default="swin-t")
    parser.add_argument("--crop", type=int, default=256)
    parser.add_argument("--method", default="quick")
    parser.add_argument("--iterations", type=int)
    parser.add_argument("--holdout", type=float, help="score on this fraction of the labels, and do not train on it")
    arguments = parser.parse_args()
    options = {name: getattr(arguments, name) for name in ("backbone", "crop", "method", "iterations", "holdout")}
    for name in arguments.cases:
        case_directory = arguments.out / name
        class_names = list(CASES[name].classes)
        dataset = write_case(name, arguments.data, case_directory)
        result = mir_jax.train(dataset, case_directory / "first", classes=class_names[:-1] or class_names, **options)
        if len(class_names) > 1:
            result = mir_jax.learn(result["model"], dataset, case_directory / "more", holdout=arguments.holdout)
        mir_jax.evaluate(result["model"], dataset, split="train", picture=case_directory / "map.png")
        scores = result["steps"][-1]["scores"]
        ious = ", ".join(f"{class_name} {iou:.0f}" for class_name, iou in scores["iou"].items() if iou is not None)
        print(f"| {name} | {ious} | {scores['split']} |", flush=True)


if __name__ == "__main__":
    main()

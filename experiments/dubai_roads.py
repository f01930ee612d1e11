"""Split a new class from an old one: train on Dubai with road merged into land, then learn road from five polygons.

The polygons are traced from the dataset's masks: the largest road in the central image of each training scene.
"""

import argparse
import json
import warnings
from pathlib import Path

import rasterio
import shapely
from rasterio import features

import mir_jax
from experiments.common.workspace import Options

ROAD_COLOR = "#6ec1e4"
LAND_COLOR = "#8429f6"
TRAINING_SCENE_NUMBERS = (2, 5, 6, 7, 8)


def write_merged_dataset(dubai_directory: Path, output_directory: Path) -> Path:
    """Write a copy of the `dataset.toml` of `dubai_directory` in which road is land, and return its path."""
    text = (dubai_directory / "dataset.toml").read_text(encoding="utf-8")
    text = text.replace('"Tile ', f'"{dubai_directory.absolute()}/Tile ')
    text = text.replace(f'road = "{ROAD_COLOR}"', "")
    text = text.replace(f'"{LAND_COLOR}"', f'["{LAND_COLOR}", "{ROAD_COLOR}"]')
    file = output_directory / "merged.toml"
    file.write_text(text, encoding="utf-8")
    return file


def trace_largest_road(mask_file: Path) -> shapely.Polygon:
    """Return the largest road in `mask_file`, an RGB or palette mask, in pixel coordinates."""
    color = tuple(bytes.fromhex(ROAD_COLOR[1:]))
    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.open(mask_file) as mask,
    ):
        if mask.count == 1:
            is_road = mask.read(1) == next(index for index, entry in mask.colormap(1).items() if entry[:3] == color)
        else:
            is_road = (mask.read([1, 2, 3]).transpose(1, 2, 0) == color).all(2)
    polygons = (shapely.geometry.shape(shape) for shape, _ in features.shapes(is_road.astype("uint8"), is_road))
    return max(polygons, key=shapely.area)


def write_road_dataset(dubai_directory: Path, output_directory: Path) -> Path:
    """Write the road polygons of `dubai_directory` and a dataset that labels nothing else, and return its path."""
    lines = ["[classes]", "road = 1"]
    for number in TRAINING_SCENE_NUMBERS:
        scene_directory = dubai_directory.absolute() / f"Tile {number}"
        polygon = trace_largest_road(scene_directory / "masks/image_part_005.png")
        (output_directory / f"{number}.geojson").write_text(shapely.to_geojson(polygon))
        lines += [
            "[[train]]",
            f"images = {json.dumps(str(scene_directory / 'images/image_part_005.jpg'))}",
            f'labels = "{number}.geojson"',
            'crs = "image"',
            'unlabelled = "ignore"',
        ]
    file = output_directory / "roads.toml"
    file.write_text("\n".join(lines))
    return file


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.dubai_roads", description=__doc__)
    parser.add_argument("dubai", type=Path, help="the dataset's directory")
    parser.add_argument("out", type=Path, help="a directory for the datasets and the runs")
    parser.add_argument("--split", default="test")
    parser.add_argument("--method", default="mir")
    arguments = parser.parse_args()
    output_directory = arguments.out
    output_directory.mkdir(parents=True, exist_ok=True)
    merged_dataset = write_merged_dataset(arguments.dubai, output_directory)
    road_dataset = write_road_dataset(arguments.dubai, output_directory)

    options: Options = {"method": arguments.method, "backbone": "swin-t", "crop": 256, "iterations": 300}
    mir_jax.train(merged_dataset, output_directory / "before", **options)
    mir_jax.learn(output_directory / "before", road_dataset, output_directory / "after")
    mir_jax.train(arguments.dubai, output_directory / "joint", **options)
    for run_name, dataset in (("before", merged_dataset), ("after", arguments.dubai), ("joint", arguments.dubai)):
        ious = mir_jax.evaluate(output_directory / run_name, dataset, split=arguments.split)["iou"]
        print(f"| {run_name} | {', '.join(f'{name} {iou:.1f}' for name, iou in ious.items())} |", flush=True)


if __name__ == "__main__":
    main()

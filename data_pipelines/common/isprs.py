"""What Potsdam and Vaihingen share: the classes, full labels for training and eroded labels for scoring."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_pipelines.common.builder import create_parser, run_builder
from data_pipelines.common.downloads import Download, Requirement
from data_pipelines.common.scenes import BenchmarkScene, create_color_scheme, read_color_mask
from mir_jax.data.scenes import Dataset

CLASS_COLORS = {
    "impervious surface": "#ffffff",
    "building": "#0000ff",
    "low vegetation": "#00ffff",
    "tree": "#00ff00",
    "car": "#ffff00",
}
CLUTTER_COLOR = "#ff0000"  # Clutter is background. The black outlines of eroded labels are ignored.


@dataclass(frozen=True)
class AreaFiles:
    """One kind of file, of which each area has one."""

    name_template: str  # with {} for the area's id
    available: Mapping[str, Path]  # the candidate files, by name
    source: str  # the archive that supplies them

    def get_file(self, area: str) -> Path:
        return self.available[self.name_template.format(area)]

    def create_requirement(self, areas: Sequence[str]) -> Requirement:
        return Requirement([self.name_template.format(area) for area in areas], self.available, self.source)


def create_isprs_dataset(
    download: Download,
    split_areas: Mapping[str, str],
    image_files: AreaFiles,
    training_masks: AreaFiles,
    scoring_masks: AreaFiles,
) -> Dataset:
    """Pair each area's image with its mask.

    Args:
        download: The scanned download.
        split_areas: The space-separated area ids of each split.
        image_files: The images.
        training_masks: The masks of `train`.
        scoring_masks: The masks of `val` and `test`.
    """
    masks = {split: training_masks if split == "train" else scoring_masks for split in split_areas}
    requirements = [
        files.create_requirement(areas.split())
        for split, areas in split_areas.items()
        for files in (image_files, masks[split])
    ]
    download.check_complete(*requirements)
    colors = [CLUTTER_COLOR, *CLASS_COLORS.values()]

    def create_scene(split: str, area: str) -> BenchmarkScene:
        read_labels = functools.partial(read_color_mask, masks[split].get_file(area), colors)
        return BenchmarkScene(image_files.get_file(area), read_labels)

    splits = {split: [create_scene(split, area) for area in areas.split()] for split, areas in split_areas.items()}
    return Dataset(path=download.root, scheme=create_color_scheme(CLASS_COLORS), bands=None, splits=splits)


def run_isprs_builder(
    description: str | None, arguments: Sequence[str] | None, create_dataset: Callable[..., Dataset]
) -> None:
    """Call `run_builder` with the flag `--labels`. One area is 6% to 20% of a split, so none is ever omitted."""
    parser = create_parser(description)
    parser.add_argument(
        "--labels", choices=("eroded", "full"), default="eroded", help="of val and test (default: eroded)"
    )
    run_builder(parser, arguments, create_dataset, omit_damaged=False)

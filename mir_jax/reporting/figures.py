"""PNG pictures of images beside their labels and maps."""

import contextlib
import io
import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mir_jax.data.dataset import open_dataset
from mir_jax.data.patterns import PICTURE_SOFTWARE
from mir_jax.data.scenes import Dataset, Scene
from mir_jax.errors import InputError
from mir_jax.inference.outputs import check_overwrite_allowed, write_output
from mir_jax.inference.sliding_window import SlidingWindowPredictor
from mir_jax.legend import Legend
from mir_jax.reporting.fonts import select_fonts
from mir_jax.reporting.panels import BACKGROUND_COLOR, IGNORED_COLOR, Panel, render_labelled_scene, render_map

_MAX_SHEET_SCENES = 24
_MAX_SHEET_COLUMNS = 6


def _write_picture(path: Path, panels: list[Panel], column_count: int, legend: Legend) -> None:
    entries = [(map_class.name, map_class.color) for map_class in legend.classes]
    entries += [("background", BACKGROUND_COLOR), ("ignored", IGNORED_COLOR)]
    fonts = select_fonts([*(panel.title for panel in panels), *(name for name, _ in entries)])
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(figsize=(3.4 * column_count, 3.5 * row_count + 0.6), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, number, xticks=[], yticks=[])
        axes.imshow(panel.pixels, interpolation="nearest")
        axes.set_title(fonts.escape_missing(panel.title), parse_math=False, fontsize=10, family=fonts.families)
    figure_legend = figure.legend(
        [Patch(facecolor=color, edgecolor="grey") for _, color in entries],
        [fonts.escape_missing(name) for name, _ in entries],
        loc="outside lower center",
        ncols=2 * column_count,
        frameon=False,
        prop={"family": fonts.families},
    )
    for text in figure_legend.get_texts():
        text.set_parse_math(False)
    buffer = io.BytesIO()
    # The tight bounding box widens the picture for a legend of long names.
    figure.savefig(buffer, format="png", dpi=110, bbox_inches="tight", metadata={"Software": PICTURE_SOFTWARE})
    write_output(path, buffer.getvalue())


def draw_comparison(predictor: SlidingWindowPredictor, dataset: Dataset, scene: Scene, path: Path) -> None:
    """Draw a scene's image, its labels of the classes that the model has, and its map.

    Args:
        predictor: The model.
        dataset: The scene's dataset.
        scene: The scene.
        path: The `.png` file to write.
    """
    check_overwrite_allowed(path, (".png",), PICTURE_SOFTWARE.encode(), "picture")
    legend = predictor.model.legend
    map_panel = Panel(f"Map after step {len(legend.step_class_counts)}", render_map(predictor, scene, dataset, legend))
    _write_picture(path, [*render_labelled_scene(scene, dataset, legend), map_panel], 3, legend)


def draw_contact_sheet(dataset_path: Path, path: Path) -> None:
    """Draw evenly spaced scenes of a dataset beside their labels, omitting any that cannot be read.

    Args:
        dataset_path: The dataset.
        path: The `.png` file to write.
    """
    check_overwrite_allowed(path, (".png",), PICTURE_SOFTWARE.encode(), "picture")
    dataset = open_dataset(dataset_path, problems=[])
    legend = Legend.create_empty(dataset.scheme).add_classes(list(dataset.scheme.classes), dataset.scheme)
    scenes = [(split, scene) for split, split_scenes in dataset.splits.items() for scene in split_scenes]
    panels = []
    for split, scene in scenes[:: max(1, math.ceil(len(scenes) / _MAX_SHEET_SCENES))]:
        with contextlib.suppress(InputError):
            image, labels = render_labelled_scene(scene, dataset, legend, whole=True)
            panels += [Panel(f"{split}: {scene.path.name[-32:]}", image.pixels), Panel("labels", labels.pixels)]
    if not panels:
        raise InputError(f"No scene of {dataset_path} can be read. Run `mir inspect` without --sheet to see why.")
    _write_picture(path, panels, min(_MAX_SHEET_COLUMNS, len(panels)), legend)

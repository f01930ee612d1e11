"""Render a scene's image, labels, map and SegToken responses as small arrays for pictures and reports."""

import math
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window

from mir_jax.data.grid import Grid
from mir_jax.data.image_base import Image
from mir_jax.data.images import ArrayImage, RasterImage
from mir_jax.data.scenes import Dataset, Scene
from mir_jax.inference.sliding_window import SlidingWindowPredictor
from mir_jax.inference.windows import WindowModel
from mir_jax.legend import Legend

BACKGROUND_COLOR = "#000000"
IGNORED_COLOR = "#ffffff"
_MAX_PANEL_SIDE = 512
_MAX_VIEW_SIDE = 2048  # Only the centre of a larger scene is shown, so that a picture takes seconds and has detail.


class Panel(NamedTuple):
    """One picture: RGB of shape (height, width, 3), or a heat map of shape (height, width)."""

    title: str
    pixels: np.ndarray


class PanelRow(NamedTuple):
    """Pictures that are shown side by side."""

    title: str
    panels: list[Panel]


def _render_imagery(pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the first three bands as RGB from 0 to 1. Unless 8-bit, each is stretched between two percentiles."""
    rgb = _downsample(np.moveaxis(pixels[:3] if len(pixels) >= 3 else pixels[[0, 0, 0]], 0, -1)).astype(np.float32)
    valid = _downsample(valid)
    is_stretched = pixels.dtype != np.uint8 and valid.any()
    low, high = np.percentile(rgb[valid], [2, 98], axis=0) if is_stretched else (0, 255)
    rgb = np.where(valid[..., None], rgb, high)
    return np.where(valid[..., None], (rgb - low) / np.maximum(high - low, 1e-12), 1).clip(0, 1)


def _colorize_channels(channels: np.ndarray, legend: Legend) -> np.ndarray:
    colors = [BACKGROUND_COLOR, *(map_class.color for map_class in legend.channel_classes), IGNORED_COLOR]
    palette = np.array([list(bytes.fromhex(color[1:])) for color in colors], np.uint8)
    return palette.take(channels, axis=0, mode="clip")


def _get_central_window(grid: Grid, max_height: int, max_width: int) -> Window:
    height = min(grid.height, max_height)
    width = min(grid.width, max_width)
    return Window((grid.width - width) // 2, (grid.height - height) // 2, width, height)


def _downsample(pixels: np.ndarray) -> np.ndarray:
    step = math.ceil(max(pixels.shape[:2]) / _MAX_PANEL_SIDE)
    return pixels[::step, ::step]


def _read_masked(image: Image, window: Window) -> np.ma.MaskedArray:
    pixels, valid = image.read(window)
    return np.ma.masked_array(pixels, np.broadcast_to(~valid, pixels.shape))


def render_labelled_scene(scene: Scene, dataset: Dataset, legend: Legend, *, whole: bool = False) -> list[Panel]:
    """Return a scene's image and its labels.

    Args:
        scene: The scene.
        dataset: Its dataset.
        legend: The classes to colour. Any other class is drawn as background.
        whole: Whether to show all of a large scene, instead of its centre.
    """
    with scene.open_image(dataset.bands) as image:
        if whole and isinstance(image, RasterImage) and max(image.native_grid.shape) > _MAX_PANEL_SIDE:
            image.resample(_MAX_PANEL_SIDE / max(image.native_grid.shape))
        window = _get_central_window(image.grid, _MAX_VIEW_SIDE, _MAX_VIEW_SIDE)
        pixels, valid = image.read(window)
        labels = scene.open_labels(image, image.grid).read(window)
    channels = legend.create_label_table(dataset.scheme, unlearned_channel=0)[_downsample(labels)]
    return [Panel("Image", _render_imagery(pixels, valid)), Panel("Truth", _colorize_channels(channels, legend))]


def render_map(predictor: SlidingWindowPredictor, scene: Scene, dataset: Dataset, legend: Legend) -> np.ndarray:
    """Return, as RGB, the map of the pixels that `render_labelled_scene` shows.

    Args:
        predictor: The model.
        scene: The scene.
        dataset: Its dataset.
        legend: The model's classes, in the colours to draw.
    """
    with predictor.model.input_spec.open(scene.open_image, dataset.bands) as image:
        view = _get_central_window(image.native_grid, _MAX_VIEW_SIDE, _MAX_VIEW_SIDE)
        height = max(1, view.height * image.grid.height // image.native_grid.height)
        width = max(1, view.width * image.grid.width // image.native_grid.width)
        pixels = _read_masked(image, _get_central_window(image.grid, height, width))
    channels = np.concatenate([strip.channels for strip in predictor.iterate_strips(ArrayImage(pixels))])
    rows = ((np.arange(view.height) + 0.5) * height / view.height).astype(int)
    columns = ((np.arange(view.width) + 0.5) * width / view.width).astype(int)
    return _colorize_channels(_downsample(channels[rows][:, columns]), legend)


def render_token_responses(model: WindowModel, scene: Scene, dataset: Dataset) -> list[PanelRow]:
    """Return the paper's Figure 7 for the central window of `scene`: each step's SegToken after each interaction.

    A `model` with another head gives no rows.
    """
    with model.input_spec.open(scene.open_image, dataset.bands) as image:
        pixels = _read_masked(image, _get_central_window(image.grid, model.side, model.side))
    valid = ~np.ma.getmaskarray(pixels)[0]
    image_panel = Panel("Image", _render_imagery(pixels.data, valid))
    rows = []
    for step, responses in enumerate(model.compute_responses(pixels.data, valid), 1):
        panels = [Panel(f"Interaction {number}", _downsample(heat)) for number, heat in enumerate(responses, 1)]
        names = ", ".join(map_class.name for map_class in model.legend.classes if map_class.step == step)
        rows.append(PanelRow(f"step {step} ({names})", [image_panel, *panels]))
    return rows

"""Check a dataset's imagery and labels before using it, and gather the statistics of its training scenes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mir_jax.data.band_names import format_band_names, match_bands
from mir_jax.data.band_statistics import BandStatistics, find_unlike_bands, subsample_pixels
from mir_jax.data.image_base import Image
from mir_jax.data.inputs import InputSpec, sample_image
from mir_jax.data.scenes import Dataset, Scene, check_label_overlap
from mir_jax.data.units import list_conversions
from mir_jax.errors import InputError
from mir_jax.legend import NO_DATA
from mir_jax.runtime.console import track_progress

_MAX_SAMPLED_SCENES = 256
_MAX_STATISTICS_COUNT = 8
_POOLED_SAMPLE_SIZE = 2**16


def count_labels(scene: Scene, image: Image, *, read_image: bool = False) -> np.ndarray:
    """Count the pixels of each label from 0 to 255. This reads, and so validates, all the scene's labels.

    Args:
        scene: The scene.
        image: Its open image. Labels are counted on `image.grid`.
        read_image: Whether to read the image too, and count its nodata pixels as `NO_DATA`.
    """
    counts = np.zeros(256, np.int64)
    label_source = scene.open_labels(image, image.grid)
    for strip in image.grid.iterate_strips():
        labels = label_source.read(strip)
        if read_image:
            labels = np.where(image.read(strip)[1], labels, np.uint8(NO_DATA))
        counts += np.bincount(labels.ravel(), minlength=256)
    return counts


def create_input_spec(dataset: Dataset) -> InputSpec:
    """Create a new model's input spec, except for its normalization, from the training scenes of `dataset`."""
    scenes = dataset.get_split("train")
    headers = [_read_header(scene, dataset.bands) for scene in scenes]
    input_spec = replace(InputSpec.from_images(headers), photographs=dataset.photographs)
    # The units of the other scenes can be inferred only from the statistics of these.
    has_known_units = [
        len(header.bands) != len(input_spec.bands) or len(list_conversions(header.units, input_spec.units)) == 1
        for header in headers
    ]
    for is_known in (True, False):
        group = [scene for scene, known in zip(scenes, has_known_units, strict=True) if known == is_known]
        input_spec = _add_statistics(input_spec, group, dataset.bands)
    return input_spec


def resolve_input_spec(
    dataset: Dataset, input_spec: InputSpec | None, splits: Sequence[str] | None = None, *, input_check: bool = True
) -> InputSpec:
    """Check that a dataset's images suit a model, and that its labels overlap them.

    Args:
        dataset: The dataset.
        input_spec: The model's spec, or None for a new model.
        splits: The splits to check for scoring. The default is all of them, for training.
        input_check: Whether to refuse imagery that is unlike the model's training data.

    Returns:
        The spec. If `splits` is None, its statistics also cover the training scenes of `dataset`.
    """
    is_new_model = input_spec is None
    input_spec = input_spec or create_input_spec(dataset)
    split_names = sorted(splits or dataset.splits, key=lambda name: name != "train")
    for split in split_names:
        scenes = dataset.get_split(split)
        is_training_split = split == "train" and splits is None
        checked_indices = range(len(scenes)) if splits else _select_evenly(range(len(scenes)))
        for index, scene in enumerate(scenes):
            check_values = input_check and index in checked_indices and not (is_new_model and is_training_split)
            with input_spec.open(scene.open_image, dataset.bands, input_check=check_values) as image:
                if dataset.bands and is_new_model:
                    _check_selected_bands(image, input_spec, dataset)
        if is_training_split and not is_new_model and input_spec.get_reference_statistics():
            input_spec = _add_statistics(input_spec, scenes, dataset.bands)
    check_label_overlap([scene for split in split_names for scene in dataset.get_split(split)])
    return input_spec


def check_scenes(dataset: Dataset, split: str, *, read_images: bool = False) -> None:
    """Read all the labels of a split, so that an error in them is raised before training or scoring starts.

    Args:
        dataset: The dataset.
        split: The split. A missing one is skipped.
        read_images: Whether to read the images too.
    """
    scenes = dataset.splits.get(split, ())
    with track_progress(f"Checking {split}", len(scenes)) as advance:
        for scene in scenes:
            with scene.open_image(dataset.bands) as image:
                count_labels(scene, image, read_image=read_images)
            advance()


def _read_header(scene: Scene, bands: Sequence[int] | None) -> Image:
    with scene.open_image(bands) as image:
        return image


def _select_evenly[T](items: Sequence[T]) -> Sequence[T]:
    return items[:: max(1, math.ceil(len(items) / _MAX_SAMPLED_SCENES))]


def _check_selected_bands(image: Image, input_spec: InputSpec, dataset: Dataset) -> None:
    """Refuse a scene in which the dataset's `bands` select other bands, by name, than in its first scene."""
    if not (input_spec.band_names and image.source_band_names):
        return
    if match_bands(input_spec.band_names, image.bands, image.source_band_names, image.name) != image.bands:
        raise InputError(
            f"`bands` in {dataset.path} selects {format_band_names(image.band_names)} from {image.name}, but "
            f"{format_band_names(input_spec.band_names)} from the first training scene. Save the scenes with one "
            "band order, or remove `bands` so that they are matched by name."
        )


def _add_statistics(input_spec: InputSpec, scenes: Sequence[Scene], bands: Sequence[int] | None) -> InputSpec:
    """Add the pooled statistics of `scenes`, and those of each scene that would still be refused."""
    scenes = _select_evenly(scenes)
    samples = []
    scene_statistics = []
    for scene in scenes:
        with input_spec.open(scene.open_image, bands, resample=False) as image:
            sample = sample_image(image)
        if not sample.size:
            continue
        if input_spec.is_picture and (sample.min(1) < sample.max(1)).all():
            return replace(input_spec, statistics=())  # Pictures are checked only for bands that were constant.
        scene_statistics.append(BandStatistics.from_sample(sample))
        samples.append(subsample_pixels(sample, _POOLED_SAMPLE_SIZE // len(scenes)))
    if not samples:
        return input_spec
    input_spec = _append_statistics(input_spec, BandStatistics.from_sample(np.concatenate(samples, axis=1)))
    for statistics in scene_statistics:
        references = [reference.to_array() for reference in input_spec.statistics if not reference.is_estimated]
        actual = statistics.to_array()
        if all(find_unlike_bands(actual, reference, is_8_bit=input_spec.is_8_bit) for reference in references):
            input_spec = _append_statistics(input_spec, statistics)
    return input_spec


def _append_statistics(input_spec: InputSpec, statistics: BandStatistics) -> InputSpec:
    references = input_spec.get_reference_statistics()
    if statistics in references:
        return input_spec
    if len(references) < _MAX_STATISTICS_COUNT:
        return replace(input_spec, statistics=(*references, statistics))
    return replace(input_spec, statistics=(*references[:-1], references[-1].merge(statistics)))

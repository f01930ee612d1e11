"""Describe a dataset, and collect all its problems instead of stopping at the first."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mir_jax.data.checks import count_labels, create_input_spec
from mir_jax.data.dataset import open_dataset
from mir_jax.data.image_base import Image
from mir_jax.data.inputs import InputSpec
from mir_jax.data.scenes import Dataset, Scene, list_overlap_problems
from mir_jax.errors import InputError
from mir_jax.legend import IGNORE, NO_DATA
from mir_jax.results import DatasetDescription, SplitDescription
from mir_jax.runtime.console import track_progress


def describe_dataset(path: Path) -> DatasetDescription:
    """Read every file of the dataset at `path`, and return its imagery, its pixel counts and its problems."""
    problems: list[str] = []
    dataset = open_dataset(path, problems)
    class_names = list(dataset.scheme.classes)
    headers: list[Image] = []
    readable_scenes: dict[str, list[Scene]] = {}
    splits: dict[str, SplitDescription] = {}
    with track_progress("Reading scenes", sum(map(len, dataset.splits.values()))) as advance:
        for split, scenes in dataset.splits.items():
            label_counts = np.zeros(256, np.int64)
            for scene in scenes:
                with _collect_errors(problems), scene.open_image(dataset.bands) as image:
                    headers.append(image)
                    label_counts += count_labels(scene, image, read_image=True)
                    readable_scenes.setdefault(split, []).append(scene)
                advance()
            with _collect_errors(problems, prefix=f"[[{split}]]: "):
                dataset.scheme.check_completeness(label_counts)
            splits[split] = _describe_split(len(scenes), class_names, label_counts)
    input_spec = InputSpec.from_images(headers) if headers else None
    if input_spec:
        _check_imagery(dataset, input_spec, problems)
    problems += list_overlap_problems([scene for scenes in readable_scenes.values() for scene in scenes])
    if "train" in splits and not problems:
        for name, pixel_count in splits["train"]["pixels"].items():
            if not pixel_count:
                problems.append(
                    f"The class {name!r} has no training pixels. Label some, or move its labels to `ignore`."
                )
    return DatasetDescription(
        kind="dataset",
        classes=class_names,
        bands=list(input_spec.bands) if input_spec else None,
        dtype=input_spec.dtype if input_spec else None,
        resolution=input_spec.resolution if input_spec else None,
        splits=splits,
        problems=list(dict.fromkeys(problems)),
    )


@contextlib.contextmanager
def _collect_errors(problems: list[str], prefix: str = "") -> Iterator[None]:
    """Append the message of an `InputError` to `problems` instead of raising it."""
    try:
        yield
    except InputError as error:
        problems.append(f"{prefix}{error}")


def _describe_split(scene_count: int, class_names: Sequence[str], label_counts: np.ndarray) -> SplitDescription:
    return SplitDescription(
        scenes=scene_count,
        pixels=dict(zip(class_names, label_counts[1:].tolist(), strict=False)),
        background=int(label_counts[0]),
        ignored=int(label_counts[IGNORE]),
        nodata=int(label_counts[NO_DATA]),
    )


def _check_imagery(dataset: Dataset, input_spec: InputSpec, problems: list[str]) -> None:
    """Append a problem for each scene that a model trained on `dataset` would refuse."""
    with contextlib.suppress(InputError):  # The loop below reports the scene that causes it.
        input_spec = create_input_spec(dataset)
    for split, scenes in dataset.splits.items():
        for scene in scenes:
            with _collect_errors(problems):
                input_spec.open(scene.open_image, dataset.bands, input_check=split != "train").close()

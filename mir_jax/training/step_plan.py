"""Decide what each step will learn and from which tiles, so that bad input is refused before anything compiles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mir_jax.config import Settings
from mir_jax.data.scenes import Dataset
from mir_jax.data.tiles import Tiles
from mir_jax.errors import InputError
from mir_jax.methods import BaseMethod, Step
from mir_jax.scenario import Shots, assign_examples_to_classes, draw_shots, find_example_tiles, select_protocol_tiles
from mir_jax.store.model import ModelMetadata
from mir_jax.training.settings import create_method


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """One step, checked and ready to run."""

    title: str  # for the log and progress bars
    class_names: Sequence[str]  # the classes that it adds
    metadata: ModelMetadata  # of the model that it will produce
    settings: Settings
    method: BaseMethod
    step: Step
    tiles: Tiles  # the whole training split
    tile_indices: np.ndarray  # the tiles that it trains on
    label_table: np.ndarray  # from the dataset's labels to the model's channels
    shots: Shots  # empty unless the step learns from a few examples

    @property
    def number(self) -> int:
        """The step's number in the model, from 1."""
        return len(self.metadata.legend.step_class_counts)

    @property
    def uses_gradient_updates(self) -> bool:
        """Whether the step runs the training loop."""
        return self.method.uses_gradient_updates(self.step)

    @property
    def label_channels(self) -> np.ndarray:
        """The channel of each column of `tiles.label_counts`."""
        return self.label_table[: self.tiles.label_counts.shape[1]]

    def __str__(self) -> str:
        return f"{self.title} learns {', '.join(self.class_names)}: {len(self.tile_indices)} tiles"


def _find_examples(dataset: Dataset, tiles: Tiles, settings: Settings, names: Sequence[str]) -> list[np.ndarray]:
    """Return the tile indices of each of `settings.examples`, each of which must hold one of the classes `names`."""
    if not settings.examples:
        return []
    scene_paths = [scene.path for scene in dataset.get_split("train")]
    labels = [label for label, name in enumerate(dataset.scheme.classes, 1) if name in names]
    examples = []
    for example in settings.examples:
        tile_indices = find_example_tiles(example, scene_paths, tiles.tile_origins, settings.crop)
        if not tiles.label_counts[tile_indices][:, labels].any():
            raise InputError(f"The example {example} has no pixel labelled {' or '.join(names)}. Choose another.")
        examples.append(tile_indices)
    return examples


def _check_class_pixels(class_pixel_counts: dict[str, np.ndarray], tile_indices: np.ndarray) -> None:
    for name, pixel_counts in class_pixel_counts.items():
        if not pixel_counts[tile_indices].any():
            scope = " in the tiles that the disjoint protocol keeps" if pixel_counts.any() else ""
            raise InputError(
                f"The class {name!r} has no training pixels{scope}. Label some, or leave it out of --classes."
            )


def _add_step(
    metadata: ModelMetadata, names: Sequence[str], dataset: Dataset, settings: Settings, method: BaseMethod
) -> ModelMetadata:
    """Return the `metadata` after a step that adds the classes `names`."""
    is_stacked = method.required_top_head not in (None, settings.head)
    return replace(
        metadata,
        legend=metadata.legend.add_classes(names, dataset.scheme),
        settings=Settings(**settings.get_inherited_options()),
        stacked_head=method.required_top_head if is_stacked else None,
        stacked_step_count=metadata.stacked_step_count + is_stacked,
    )


def plan_steps(
    metadata: ModelMetadata, step_classes: Sequence[Sequence[str]], dataset: Dataset, tiles: Tiles, settings: Settings
) -> Iterator[StepPlan]:
    """Yield the plan of each step.

    Args:
        metadata: Of the model that the first of these steps starts from. It has no class if there is no such model.
        step_classes: The class names of each step.
        dataset: The training data.
        tiles: Its training tiles.
        settings: The settings of all these steps.
    """
    method = create_method(settings)
    label_counts = tiles.label_counts
    label_by_name = {name: label for label, name in enumerate(dataset.scheme.classes, 1)}
    # A setting's first step has all its tiles, as in the few-shot papers.
    has_base_step = len(step_classes) > 1 and not metadata.legend.classes
    few_shot_names = [name for names in step_classes[has_base_step:] for name in names]
    examples = _find_examples(dataset, tiles, settings, few_shot_names)
    example_ids = tiles.tile_origins[:, 0] if metadata.input_spec.photographs else np.arange(len(label_counts))
    for position, names in enumerate(step_classes, 1):
        num_old = len(metadata.legend.values)
        is_first = num_old == 1
        metadata = _add_step(metadata, names, dataset, settings, method)
        learned_names = metadata.legend.names
        future_labels = [label for name, label in label_by_name.items() if name not in learned_names]
        # A first step that leaves classes for later is the first step of a setting, even without --setting.
        protocol = settings.protocol or ("overlapped" if is_first and future_labels else None)
        current_labels = [label_by_name[name] for name in names]
        tile_indices = select_protocol_tiles(label_counts, current_labels, future_labels, protocol)
        class_pixel_counts = {name: label_counts[:, label_by_name[name]] for name in names}
        _check_class_pixels(class_pixel_counts, tile_indices)

        shots: Shots = {}
        if names[0] in few_shot_names and settings.shots:
            shots = draw_shots(
                class_pixel_counts, tile_indices, example_ids, settings.shots, settings.crop, settings.seed
            )
        elif names[0] in few_shot_names and examples:
            shots = assign_examples_to_classes(class_pixel_counts, examples)
        if shots:
            tile_indices = np.unique(np.concatenate([shot for class_shots in shots.values() for shot in class_shots]))
        if len(learned_names) == 1 and np.count_nonzero(label_counts[tile_indices].sum(0)) == 1:
            raise InputError(
                f"Every labelled training pixel is {names[0]!r}, so there is nothing to tell it from. "
                'Label some background or a second class, or set unlabelled = "background".'
            )

        is_weighted = {"auto": position == len(step_classes), "on": True, "off": False}[settings.confidence_weighting]
        yield StepPlan(
            title=f"Step {len(metadata.legend.step_class_counts)}",
            class_names=names,
            metadata=metadata,
            settings=settings,
            method=method,
            step=Step(
                num_old=num_old,
                use_confidence_weighting=is_weighted or is_first,
                labels_overrule=not is_first and not settings.protocol,
            ),
            tiles=tiles,
            tile_indices=tile_indices,
            label_table=metadata.legend.create_label_table(
                dataset.scheme, unlearned_channel=0, first_channel=num_old if settings.protocol else 1
            ),
            shots=shots,
        )

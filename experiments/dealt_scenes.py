"""Learn one class a step, each from its own subset of the training scenes, and print the IoU after each step."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import mir_jax
from experiments.common.tables import Table, publish_table
from experiments.common.workspace import Options
from mir_jax.config import add_settings_arguments
from mir_jax.metrics import compute_ious


def compute_largest_iou_drop(confusion_before: np.ndarray, confusion_after: np.ndarray) -> float:
    """Return the largest decrease in an old class's IoU, on the pixels that both confusion matrices count.

    Args:
        confusion_before: The matrix before a step, indexed by (true channel, predicted channel).
        confusion_after: The matrix after it. Its rows for the new classes are not counted.
    """
    comparable = confusion_after.copy()
    comparable[len(confusion_before) :] = 0
    pairs = zip(compute_ious(confusion_before), compute_ious(comparable), strict=False)
    return max((before - after for before, after in pairs if before is not None and after is not None), default=0)


def create_table(dataset_path: Path, output_directory: Path, split: str, options: Options) -> Table:
    """Train the steps, and return a row of scores for each.

    Args:
        dataset_path: Its training scenes are assigned to the classes round-robin.
        output_directory: Receives one run for each step.
        split: The split to score on.
        options: The training options of every step.
    """
    dataset = mir_jax.open_dataset(dataset_path)
    class_names = list(dataset.scheme.classes)
    scenes = dataset.get_split("train")
    if len(scenes) < len(class_names):
        raise mir_jax.InputError(
            f"{dataset_path} has {len(scenes)} training scenes, but needs one for each of {len(class_names)} classes."
        )
    table = [["Step", *class_names, "Largest fall", "mIoU"]]
    validate = "auto" if options.get("holdout") else "off"  # Each step is scored below, on `split`.
    model = None
    previous_confusion: np.ndarray | None = None
    for index, name in enumerate(class_names):
        step_dataset = dataclasses.replace(dataset, splits={"train": scenes[index :: len(class_names)]})
        run_directory = output_directory / str(index + 1)
        step_options: Options = {"classes": [name], "protocol": "overlapped", "validate": validate, **options}
        if model is None:
            model = mir_jax.train(step_dataset, run_directory, **step_options)["model"]
        else:
            model = mir_jax.learn(model, step_dataset, run_directory, **step_options)["model"]
        scores = mir_jax.evaluate(model, dataset, split=split, input_check=False)
        confusion = np.array(scores["confusion"])
        iou_drop = None if previous_confusion is None else compute_largest_iou_drop(previous_confusion, confusion)
        previous_confusion = confusion
        values = [*map(scores["iou"].get, class_names), iou_drop, scores["miou"]["all"]]
        table.append([str(index + 1), *("" if value is None else f"{value:.1f}" for value in values)])
    return table


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("dataset", type=Path, help="a dataset.toml, or a directory from data_pipelines")
    parser.add_argument("out", type=Path, help="a directory for the runs and the table")
    parser.add_argument("--split", default="test")
    add_settings_arguments(parser)
    options = vars(parser.parse_args(arguments))
    dataset_path = options.pop("dataset")
    output_directory = options.pop("out")
    split = options.pop("split")
    try:
        publish_table(create_table(dataset_path, output_directory, split, options), output_directory / "dealt-scenes")
    except (mir_jax.InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()

"""Convert stored records of earlier format versions to the current one. No other module knows those formats.

Formats 1 to 4 differ only in fields, backbones and heads that were added. Format 5 renames keys and adds class ids.
Arrays are migrated after their digest has been verified, because the digest covers their keys.
"""

import dataclasses
import itertools
from typing import Any

from mir_jax.config import Settings
from mir_jax.legend import Legend, MapClass
from mir_jax.metrics import create_empty_scores

JsonObject = dict[str, Any]


def _rename_key(record: JsonObject, old_key: str, new_key: str) -> None:
    if old_key in record:
        record[new_key] = record.pop(old_key)


def _add_class_ids(legend: JsonObject) -> None:
    """Before format 5, a class's channel was its position in the list."""
    for class_id, map_class in enumerate(legend["classes"], 1):
        map_class["id"] = class_id
    steps = itertools.groupby(legend["classes"], lambda map_class: map_class["step"])
    legend["step_class_ids"] = [[map_class["id"] for map_class in classes] for _, classes in steps]


def _name_ridge_head(record: JsonObject) -> None:
    """Before format 5, `ridge_steps` counted the steps of `quick`, and `head` was set even if it had no step.

    Any head but the default also configured the encoder, so it stays, as a base head with no steps.
    """
    ridge_step_count = record.pop("ridge_steps", 0)
    if ridge_step_count == len(record["legend"]["step_class_ids"]) and record["settings"]["head"] == "segtoken":
        record["settings"]["head"] = "ridge"
    elif ridge_step_count:
        record["stacked_head"] = "ridge"
        record["stacked_step_count"] = ridge_step_count


def _separate_training_set_scores(record: JsonObject) -> None:
    """Before format 5, a step with no `val` split was scored on its training pixels."""
    training = record["training"]
    if training.get("scores", {}).get("split") == "train":
        classes = tuple(MapClass(**map_class) for map_class in record["legend"]["classes"])
        legend = Legend(**record["legend"] | {"classes": classes})
        training["training_set_scores"] = training["scores"]
        training["scores"] = create_empty_scores(legend, "This step had no labels to score on. Run `mir evaluate`.")


def migrate_metadata(record: JsonObject) -> JsonObject:
    """Return `record`, the contents of a `model.json` of any supported format, with the current keys."""
    if record["format"] < 5:
        _rename_key(record, "inputs", "input_spec")
        _rename_key(record["input_spec"], "available", "source_band_count")
        _rename_key(record, "parameters", "parameter_count")
        _rename_key(record, "token_crop", "initial_crop")
        _rename_key(record["training"], "waiting_for_data", "input_wait_fraction")
        _add_class_ids(record["legend"])
        _name_ridge_head(record)
        _separate_training_set_scores(record)
    return record


def migrate_memory(memory: JsonObject, format_version: int) -> JsonObject:
    """Return `memory`, the arrays in the `memory/` of a model of `format_version`, with the current keys."""
    if format_version < 5 and "gram" in memory:
        _rename_key(memory, "ground", "max_pixel_count")
    return memory


def migrate_checkpoint(tree: JsonObject) -> JsonObject:
    """Return `tree`, the flat arrays of a checkpoint of any supported format, with the current keys."""
    return {
        f"method_state{key.removeprefix('notes')}" if key.startswith("notes-") else key: leaf
        for key, leaf in tree.items()
    }


def migrate_run_request(record: JsonObject) -> JsonObject:
    """Return `record`, the contents of a `run.json` of any supported format, with every current setting."""
    record = dataclasses.asdict(Settings()) | record
    is_first_step = record.get("parent") is None
    if record.get("format", 1) < 5 and is_first_step and (record["method"], record["head"]) == ("quick", "segtoken"):
        record["head"] = "ridge"
    return record

"""The training settings, defined once for the flags, the config file and the Python functions.

Importing this module must stay cheap, because `mir --help` needs it.
"""

import argparse
import dataclasses
import math
import typing
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mir_jax.errors import InputError

DEFAULT_EPOCHS = 10
MIN_ITERATIONS = 300
MAX_CROP = 2048
Precision = Literal["auto", "bfloat16", "float32"]

# These may differ when a run resumes, because they suit a machine or do not affect the weights.
_RESUME_INDEPENDENT_FIELDS = {"accumulate", "rematerialise", "checkpoint_seconds", "validate"}
# These describe one command's data, so the next step does not inherit them.
_COMMAND_FIELDS = {"weights", "protocol", "confidence_weighting", "shots", "examples", "holdout"}


def _define_option(default: Any, help_text: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help_text})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that decides what a step learns, apart from its data and classes."""

    method: str = _define_option("mir", "mir; quick, for a CPU; ehnet, for few examples; or a baseline such as mib")
    backbone: str = _define_option("swin-s", "swin-s, swin-t, resnet-101, resnet-50 or resnet-18")
    head: str = _define_option("segtoken", "segtoken, upernet, deeplabv3, pspnet, or another that the method needs")
    weights: str | None = _define_option(
        None, "a hub id, a local file or directory, or none (default: the backbone's pretrained weights)"
    )
    crop: int = _define_option(512, "a tile's side in pixels, a multiple of 32")
    batch_size: int = _define_option(4, "tiles in an update, over all devices")
    epochs: int | None = _define_option(
        None, f"length of a step (default: {DEFAULT_EPOCHS}, and at least {MIN_ITERATIONS} iterations)"
    )
    iterations: int | None = _define_option(None, "length of a step in updates, instead of epochs")
    seed: int = _define_option(0, "decides initial weights, tile order and augmentation")
    precision: Precision = _define_option("auto", "auto is bfloat16 where the hardware has it")
    protocol: Literal["overlapped", "disjoint"] | None = _define_option(
        None, "follow the papers: old classes' labels become background (default: overlapped with --setting)"
    )
    confidence_weighting: Literal["auto", "on", "off"] = _define_option(
        "auto", "distil less where the teacher is unsure; auto is on in the command's last step"
    )
    shots: int | None = _define_option(None, "learn each new class from this many tiles, or photographs")
    examples: list[str] | None = _define_option(
        None, "or from exactly these training images: FILE, or FILE@ROW,COLUMN for a tile"
    )
    cropping: Literal["sequential", "overlapping", "random"] = _define_option(
        "sequential", "tiles side by side, a quarter overlapped, or shifted at random in every epoch"
    )
    holdout: float = _define_option(0.0, "with no val split, score on this fraction of the labels, and do not use it")
    validate: Literal["auto", "on", "off"] = _define_option(
        "auto", "score each step; auto does, except when learn takes a few examples and trains no network"
    )
    learning_rate: float | None = _define_option(
        None, "the backbone's peak rate (default: 6e-5; more for small backbones and ehnet)"
    )
    recipe: Literal["tuned", "paper"] = _define_option(
        "tuned", "paper has one learning rate and plain random weights in the head, and needs far longer runs"
    )
    weight_decay: float = _define_option(0.01, "AdamW's weight decay")
    accumulate: int = _define_option(1, "to save memory, split each batch into this many microbatches")
    rematerialise: Literal["off", "on"] = _define_option("off", "to save memory, recompute each block for its gradient")
    checkpoint_seconds: float = _define_option(300.0, "the interval between checkpoints")
    method_options: dict[str, Any] = dataclasses.field(default_factory=dict)  # the fields of the method's class

    def __post_init__(self) -> None:
        if self.epochs is not None and self.iterations is not None:
            raise InputError("give epochs or iterations, not both.")
        if self.examples == []:
            raise InputError("examples names no image.")
        if self.shots is not None and self.examples is not None:
            raise InputError("give shots or examples, not both.")
        if self.holdout and self.validate == "off":
            raise InputError("holdout reserves labels for scoring, so validate cannot be off.")
        if self.crop % 32 or not 32 <= self.crop <= MAX_CROP:
            raise InputError(f"crop must be a multiple of 32 up to {MAX_CROP}, not {self.crop}.")
        for name in ("batch_size", "epochs", "iterations", "shots", "learning_rate", "accumulate"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be above 0, not {value}.")
        limits = {"seed": 2**31, "holdout": 1, "weight_decay": math.inf, "checkpoint_seconds": math.inf}
        for name, limit in limits.items():
            value = getattr(self, name)
            if not 0 <= value < limit:
                raise InputError(f"{name} must be at least 0 and below {limit}, not {value}.")

    @property
    def tile_stride(self) -> int:
        """The distance in pixels between the origins of adjacent training tiles."""
        return self.crop * 3 // 4 if self.cropping == "overlapping" else self.crop

    def count_iterations(self, tile_count: int) -> int:
        """Return the number of updates in a step that has `tile_count` tiles."""
        if self.iterations:
            return self.iterations
        iteration_count = math.ceil((self.epochs or DEFAULT_EPOCHS) * tile_count / self.batch_size)
        return iteration_count if self.epochs else max(iteration_count, MIN_ITERATIONS)

    def get_resume_key(self) -> dict[str, Any]:
        """Return the options that must not change when a run resumes."""
        options = dataclasses.asdict(self)
        return {name: value for name, value in options.items() if name not in _RESUME_INDEPENDENT_FIELDS}

    def get_inherited_options(self) -> dict[str, Any]:
        """Return the options that a model stores and passes on to its next step."""
        return {name: value for name, value in self.get_resume_key().items() if name not in _COMMAND_FIELDS}


def merge_options(options: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` updated with `overrides`.

    Either of `epochs` and `iterations` in `overrides` replaces both. Another `method` resets `method_options`.
    """
    if overrides.keys() & {"epochs", "iterations"}:
        options = options | {"epochs": None, "iterations": None}
    if "method" in overrides and overrides["method"] != options.get("method", Settings.method):
        options = options | {"method_options": {}}
    return options | dict(overrides)


def _get_argument_type(annotation: Any) -> dict[str, Any]:
    """Return the keywords of `add_argument` that parse a value of the type `annotation`."""
    if typing.get_origin(annotation) is typing.Union:
        annotation = typing.get_args(annotation)[0]  # the other member is None
    if annotation == list[str]:
        return {"nargs": "+", "metavar": "FILE"}
    if typing.get_origin(annotation) is Literal:
        return {"choices": typing.get_args(annotation)}
    return {"type": annotation}


def add_settings_arguments(
    parser: argparse.ArgumentParser,
    *,
    inherited_fields: Container[str] = (),
    excluded_fields: Container[str] = (),
    defaults: bool = True,
) -> None:
    """Add a flag for each field of `Settings`.

    Args:
        parser: Receives the flags.
        inherited_fields: The fields whose default is the model's value.
        excluded_fields: The fields that get no flag.
        defaults: Whether the help shows each field's default.
    """
    for field in dataclasses.fields(Settings):
        help_text = field.metadata.get("help")
        if not help_text or field.name in excluded_fields:
            continue
        if field.name in inherited_fields:
            help_text = f"{help_text.split(' (default')[0]} (default: the model's)"
        elif defaults and field.default is not None:
            help_text = f"{help_text} (default: {field.default})"
        parser.add_argument(f"--{field.name.replace('_', '-')}", help=help_text, **_get_argument_type(field.type))

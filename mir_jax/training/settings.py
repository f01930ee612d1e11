"""Resolve a command's options into checked settings and a method."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mir_jax.config import Settings, merge_options
from mir_jax.errors import InputError, make_unknown_name_error
from mir_jax.methods import METHODS, BaseMethod
from mir_jax.models.registry import BACKBONES, HEADS
from mir_jax.runtime.console import log
from mir_jax.store.model import ModelState
from mir_jax.validation import parse_record, read_toml


def _normalize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the options that are None, and convert paths to text."""
    normalized = {
        name: str(value) if isinstance(value, Path) else value for name, value in options.items() if value is not None
    }
    if examples := normalized.get("examples"):
        normalized["examples"] = [examples] if isinstance(examples, str) else list(map(str, examples))
    return normalized


def resolve_settings(
    inherited: Mapping[str, Any], config_file: str | Path | None, options: Mapping[str, Any]
) -> Settings:
    """Merge and check the settings. Each argument takes precedence over the one before it.

    Args:
        inherited: The options that a model passes on. They take precedence over the method's defaults.
        config_file: A TOML file of options.
        options: A command's flags, or a function's keywords.
    """
    options = _normalize_options(options)
    layers: list[tuple[str | Path, Mapping[str, Any]]] = [("Options", options)]
    if config_file:
        # The `method_options` of a file that names no method are for the method in `options`.
        method_option = {"method": options["method"]} if "method" in options else {}
        layers.insert(0, (config_file, method_option | read_toml(Path(config_file))))
    merged = dict(inherited)
    for source, layer in layers:
        layer = {name.replace("-", "_"): value for name, value in layer.items()}
        parse_record(Settings, layer, source)
        merged = merge_options(merged, layer)
    method = create_method(parse_record(Settings, merged, "Options"))
    settings = parse_record(Settings, {**method.defaults, **merged}, "Options")
    if settings.backbone not in BACKBONES:
        raise make_unknown_name_error("backbone", settings.backbone, BACKBONES)
    if settings.head not in HEADS:
        raise make_unknown_name_error("head", settings.head, HEADS)
    if HEADS[settings.head].kind not in method.supported_head_kinds:
        heads = ", ".join(name for name, head in HEADS.items() if head.kind in method.supported_head_kinds)
        fix = f"Train a first step with --method {settings.method}" if inherited else "Leave out --head"
        raise InputError(f"{settings.method} does not work on the head {settings.head}, only on: {heads}. {fix}.")
    if settings.batch_size % settings.accumulate:
        raise InputError(f"--accumulate {settings.accumulate} must divide --batch-size {settings.batch_size}.")
    return settings


def create_method(settings: Settings) -> BaseMethod:
    """Create the method that `settings` name, with its options."""
    if settings.method not in METHODS:
        raise make_unknown_name_error("method", settings.method, METHODS)
    return parse_record(METHODS[settings.method], settings.method_options, f"method_options of {settings.method}")


def resolve_later_settings(
    parent: ModelState, name: str | Path, config_file: str | Path | None, options: Mapping[str, Any]
) -> Settings:
    """Like `resolve_settings`, for a step that continues a model.

    Args:
        parent: The model, with its memory.
        name: What messages call the model.
        config_file: A TOML file of options.
        options: A command's flags, or a function's keywords.
    """
    inherited = parent.metadata.settings.get_inherited_options()
    settings = resolve_settings(inherited, config_file, options)
    method = create_method(settings)
    for option in ("backbone", "head"):
        if getattr(settings, option) != inherited[option]:
            raise InputError(
                f"The {option} of {name} is {inherited[option]}, and a later step cannot change it. "
                f"Leave out --{option}."
            )
    if parent.metadata.stacked_head not in (None, method.required_top_head):
        raise InputError(
            f"The last classes of {name} are in the head {parent.metadata.stacked_head}, and {settings.method} "
            "cannot train them. Leave out --method."
        )
    if not set(method.required_memory_keys) <= parent.memory.keys():
        raise InputError(
            f"{settings.method} needs the memory that it stores in every earlier step, and {name} was last trained by "
            f"{inherited['method']}. Train all steps with it, or choose another --method."
        )
    if settings.weights not in (None, "none"):
        log(f"--weights is not used: a later step starts from the weights of {name}.")
    return settings

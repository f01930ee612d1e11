"""Read TOML, and validate plain data as typed records, with errors that name the key and the fix."""

import dataclasses
import functools
import tomllib
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from mir_jax.errors import InputError, make_unknown_name_error

_UNKNOWN_KEY_ERRORS = ("unexpected_keyword_argument", "extra_forbidden")  # of a dataclass, and of a TypedDict


def read_toml(path: Path) -> dict[str, Any]:
    """Return the contents of the TOML file `path`, or raise `InputError`."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Put colours, paths, and names with spaces or accents "
            'in straight double quotes, and write paths with "/".'
        ) from error


def parse_record[T](record_type: type[T], data: Any, source: object) -> T:
    """Validate `data` as a record. An unknown key is an error at any depth.

    Args:
        record_type: A dataclass or a TypedDict. Its fields may hold others.
        data: Plain data, as read from TOML or JSON.
        source: The file or the options that `data` came from, for error messages.

    Raises:
        InputError: If `data` does not fit `record_type`, or the record's `__post_init__` raises it.
    """
    try:
        return _create_adapter(record_type).validate_python(data, extra="forbid")  # type: ignore[arg-type]
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    except pydantic.ValidationError as error:
        raise InputError(f"{source}: {_format_error(record_type, error)}") from error


@functools.cache
def _create_adapter(record_type: type) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(record_type)


def _format_error(record_type: type, error: pydantic.ValidationError) -> str:
    """Describe one of the failures in `error`. A misspelled key comes first, since it also causes a missing one."""
    failure = min(error.errors(), key=lambda failure: failure["type"] not in _UNKNOWN_KEY_ERRORS)
    location = failure["loc"]
    if failure["type"] in _UNKNOWN_KEY_ERRORS:
        parent = f"{_format_location(location[:-1])}: " if len(location) > 1 else ""
        known_keys = _list_keys(record_type, location[:-1])
        return parent + str(make_unknown_name_error("key", str(location[-1]), known_keys))
    if failure["type"] == "list_type" and isinstance(failure["input"], dict) and len(location) == 1:
        return f"write [[{location[0]}]], with double brackets."
    actual = "" if failure["type"] == "missing" else f", not {failure['input']!r}"
    return f"{_format_location(location)}: {failure['msg']}{actual}."


def _format_location(location: Sequence[int | str]) -> str:
    return " ".join(f"#{part + 1}" if isinstance(part, int) else part for part in location)


def _list_keys(annotation: Any, location: Sequence[int | str]) -> list[str]:
    """Return the keys of the record at `location` inside `annotation`, skipping list indices and dict keys."""
    if not (dataclasses.is_dataclass(annotation) or typing.is_typeddict(annotation)):
        return [key for argument in typing.get_args(annotation) for key in _list_keys(argument, location)]
    field_types = typing.get_type_hints(annotation)
    for index, part in enumerate(location):
        if part in field_types:
            return _list_keys(field_types[str(part)], location[index + 1 :])
    if dataclasses.is_dataclass(annotation):
        return [field.name for field in dataclasses.fields(annotation)]
    return list(field_types)

"""Choose the field of a polygon layer that holds the class, from its fields' names and values."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mir_jax.data.polygons import extract_polygons, is_blank
from mir_jax.data.vector_files import read_features
from mir_jax.errors import InputError
from mir_jax.legend import MAX_CLASSES, normalize_label_code

# In order of preference. The weak names also describe other things, such as a geometry's or an annotation's type.
_STRONG_NAMES = ("class", "klass", "clase", "label", "cover", "lulc", "landuse", "land_use")
_WEAK_NAMES = ("categor", "kategor", "type")
_ID_NAME = re.compile(r"(?:^|[_\W])(?:[fogu]?id|[gu]uid|objectid|globalid|index|nr|no|number)(?:[_\W]|\d*$)")
_OTHER_NAME = re.compile(
    r"(?:^|[_\W])(?:area|leng?|length|perim\w*|height|width|floors?|levels|storeys|stories|elev\w*|year|date\w*|"
    r"time\w*|conf\w*|score|prob\w*|count|m2|ha|lat|lon|x|y|z|"  # measurements
    r"fill|stroke|styleurl|stylehash|altitudemode|tessellate|extrude|visibility|draworder|icon)(?:[_\W]|\d*$)"  # styles
)
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_TOKEN = re.compile(r"(?=.*\d)[\w{}/:.-]{12,}")  # such as a UUID
_MAX_UNREPEATED_CLASSES = 20  # More values than this, most of which occur once, may as well be the features' names.


@dataclass(frozen=True)
class _Field:
    name: str
    counts: Counter  # of each value that is not blank
    blank_count: int

    @property
    def name_rank(self) -> int | None:
        """The index of the first word for a class that the name contains."""
        words = (*_STRONG_NAMES, *_WEAK_NAMES)
        return next((index for index, word in enumerate(words) if word in self.name.lower()), None)

    @property
    def has_strong_name(self) -> bool:
        return self.name_rank is not None and self.name_rank < len(_STRONG_NAMES)

    @property
    def is_text(self) -> bool:
        return any(isinstance(value, str) for value in self.counts)

    @property
    def is_unrepeated(self) -> bool:
        return len(self.counts) > self.counts.total() / 2

    @property
    def is_plausible(self) -> bool:
        """Whether the values could be classes, and not identifiers, measurements, dates or occasional notes."""
        if not 0 < len(self.counts) <= MAX_CLASSES:
            return False
        if self.name_rank is not None:
            return True
        texts = [str(value) for value in self.counts]
        if self.blank_count > self.counts.total() or _OTHER_NAME.search(self.name.lower()):
            return False
        if all(map(_DATE.match, texts)):
            return False
        if not self.is_unrepeated:
            return True
        is_numbered = len(texts) > 1 and len({re.sub(r"\d+", "", text) for text in texts}) == 1
        is_serial = is_numbered and (self.is_text or len(texts) > _MAX_UNREPEATED_CLASSES)
        return not (_ID_NAME.search(self.name.lower()) or is_serial or all(map(_TOKEN.fullmatch, texts)))

    def format_values(self) -> str:
        values = [repr(value)[:40] for value, _ in self.counts.most_common(6)]
        more = f", and {len(self.counts) - len(values)} more" if len(self.counts) > len(values) else ""
        return f"{self.name!r} ({', '.join(values)}{more})"


def read_columns(files: Sequence[Path], layer: str | None) -> dict[str, list[Any]]:
    """Return the values of each field in the features of `files` that have a polygon."""
    columns: dict[str, list[Any]] = {}
    for file in files:
        features = read_features(file, layer)
        feature_indices = sorted(set(extract_polygons(file, features)[1].tolist()))
        for name, values in features.columns.items():
            columns.setdefault(name, []).extend(values[index] for index in feature_indices)
    return columns


def choose_class_field(path: str | Path, columns: Mapping[str, Sequence[Any]]) -> tuple[str | None, str]:
    """Choose the field that is named like a class, or else the only one whose values could be classes.

    Args:
        path: The label file, for the error message.
        columns: Each field's value in each polygon.

    Returns:
        The field, or None if all polygons are one class; and a list of the other possible fields with their values.

    Raises:
        InputError: If the choice is ambiguous. The message lists the fields with their values.
    """
    fields = [
        _summarize_field(name, values)
        for name, values in columns.items()
        if name.lower() in _STRONG_NAMES or not _has_fractions(values)
    ]
    plausible = [field for field in fields if field.is_plausible]
    varying = [field for field in plausible if len(field.counts) > 1]
    named = [field for field in varying if field.name_rank is not None]
    named = named or [field for field in plausible if field.has_strong_name]
    texts = [field for field in plausible if field.is_text]
    # Beside text attributes, a field of 0 and 1 is a flag, such as `truncated`.
    candidates = [field for field in varying if not (texts and field.counts.keys() <= {0, 1})]
    chosen: _Field | None
    if named:
        chosen = min(named, key=lambda field: (field.blank_count > 0, field.name_rank, not field.is_text))
    elif not candidates:
        chosen = texts[0] if len(plausible) == 1 and texts and not texts[0].blank_count else None
    else:
        chosen = candidates[0]
        if len(candidates) > 1 or (chosen.is_unrepeated and len(chosen.counts) > _MAX_UNREPEATED_CLASSES):
            raise InputError(
                f"Choose the field of {path} that holds the class, with --field: {_format_fields(candidates)}. "
                "If all polygons are one class, give --field none."
            )
    return chosen.name if chosen else None, _format_fields([field for field in varying if field is not chosen])


def _has_fractions(values: Sequence[Any]) -> bool:
    return any(isinstance(value, float) and value % 1 > 0 for value in values)


def _summarize_field(name: str, values: Sequence[Any]) -> _Field:
    counts = Counter(normalize_label_code(value) for value in values if not is_blank(value))
    return _Field(name, counts, len(values) - counts.total())


def _format_fields(fields: Sequence[_Field]) -> str:
    return "; ".join(field.format_values() for field in fields)

"""Classes: their names, their label codes in a dataset, and their ids, map values and colours in a model."""

import colorsys
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mir_jax.errors import InputError

# Inside the package a pixel's label is 0 for background, a class's index from 1, or one of these two.
NO_DATA = 254
IGNORE = 255
MAX_CLASSES = 250
_MAX_MAP_VALUE = 2**16 - 1
_MAX_BACKGROUND_FRACTION = 0.01  # of a complete dataset; gaps between polygons stay below it

Code = int | str  # what a label file holds: a value, a colour as "#rrggbb", or the text in a polygon's field


def is_color(code: Code) -> bool:
    """Return whether `code` has the form "#rrggbb"."""
    return isinstance(code, str) and re.fullmatch("#[0-9a-fA-F]{6}", code) is not None


def normalize_label_code(value: float | str) -> Code:
    """Return the canonical form of `value`: 1, 1.0 and "1" are equal, and so are "#FF0000" and "#ff0000"."""
    text = unicodedata.normalize("NFC", str(int(value) if isinstance(value, bool) else value)).strip()
    if integer_match := re.fullmatch(r"(0|-?[1-9][0-9]*)(\.0*)?", text):
        return int(integer_match[1])
    return text.lower() if is_color(text) else text


def normalize_class_name(name: str) -> str:
    """Return `name` without case and whitespace, for comparison."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def check_class_names(names: Iterable[str]) -> None:
    """Raise `InputError` if two of `names` differ only in case or spacing, or if there are over `MAX_CLASSES`."""
    name_by_key: dict[str, str] = {}
    for name in names:
        first_name = name_by_key.setdefault(normalize_class_name(name), name)
        if first_name != name:
            raise InputError(
                f"The class names {name!r} and {first_name!r} differ only in case or spacing. "
                f"Write {first_name!r} if they are one class, or choose a distinct name."
            )
    if len(name_by_key) > MAX_CLASSES:
        raise InputError(f"There are {len(name_by_key)} classes, and the limit is {MAX_CLASSES}. Merge some.")


def _filter_map_values(codes: Iterable[Code]) -> Iterator[int]:
    return (code for code in codes if isinstance(code, int) and 0 <= code <= _MAX_MAP_VALUE)


@dataclass(frozen=True, kw_only=True)
class LabelScheme:
    """The meaning of the values or colours in a dataset's labels."""

    classes: Mapping[str, tuple[Code, ...]]  # in learning order
    background: tuple[Code, ...] = ()
    ignore: tuple[Code, ...] = ()
    complete: bool = False
    snap_colors: bool = False  # an unlisted colour counts as the nearest listed one

    def get_label_indices(self) -> dict[Code, int]:
        """Return the label of each listed code: 0, `IGNORE`, or its class's index from 1."""
        groups = [(0, self.background), (IGNORE, self.ignore), *enumerate(self.classes.values(), 1)]
        return {code: label for label, codes in groups for code in codes}

    def get_map_value(self, name: str) -> int | None:
        """Return the first code of the class `name` that a map can store, or None."""
        return next(_filter_map_values(self.classes[name]), None)

    def check_completeness(self, label_counts: np.ndarray) -> None:
        """Raise `InputError` if `complete` is set but over 1% of the labelled pixels are background.

        Args:
            label_counts: The pixel count of each label: background, then the classes.
        """
        fraction = label_counts[0] / max(1, label_counts[: len(self.classes) + 1].sum())
        if self.complete and fraction > _MAX_BACKGROUND_FRACTION:
            raise InputError(
                f"The dataset has complete = true, but {fraction:.0%} of its labelled pixels are background, which "
                "the model would never predict. Remove `complete`, or list that label under [classes] or `ignore`."
            )


@dataclass(frozen=True, kw_only=True)
class MapClass:
    """A class that a model has learned."""

    id: int  # from 1; never changed and never reused
    name: str
    value: int  # in maps
    color: str
    step: int  # the step that added it


@dataclass(frozen=True, kw_only=True)
class Legend:
    """A model's classes, and the class of each output channel. Channel 0 is background."""

    classes: tuple[MapClass, ...]
    step_class_ids: tuple[tuple[int, ...], ...]  # for each step, the class id of each channel that it added
    background: int
    nodata: int
    complete: tuple[str, ...] = ()  # the names of classes that together cover every pixel

    def __post_init__(self) -> None:
        class_ids = sorted(map_class.id for map_class in self.classes)
        if class_ids != sorted(set(self.channel_class_ids)):
            raise InputError(f"the class ids {class_ids} differ from the channels' {self.channel_class_ids}.")

    @classmethod
    def create_empty(cls, scheme: LabelScheme) -> Self:
        """Create a legend with no classes, whose background and nodata are values that no class of `scheme` has."""
        used_values = set(_filter_map_values(itertools.chain(*scheme.classes.values())))
        candidates = [*range(255, 0, -1), *range(256, _MAX_MAP_VALUE)]
        background_candidates = (*_filter_map_values(scheme.background), 0, *candidates[1:])
        background = next(value for value in background_candidates if value not in used_values)
        nodata = next(value for value in candidates if value not in used_values and value != background)
        return cls(classes=(), step_class_ids=(), background=background, nodata=nodata)

    @property
    def channel_class_ids(self) -> list[int]:
        """The class id of each channel from 1."""
        return list(itertools.chain(*self.step_class_ids))

    @property
    def channel_classes(self) -> list[MapClass]:
        """The class of each channel from 1."""
        class_by_id = {map_class.id: map_class for map_class in self.classes}
        return [class_by_id[class_id] for class_id in self.channel_class_ids]

    @property
    def names(self) -> list[str]:
        """The class name of each channel from 1."""
        return [map_class.name for map_class in self.channel_classes]

    @property
    def values(self) -> list[int]:
        """The map value of each channel from 0."""
        return [self.background, *(map_class.value for map_class in self.channel_classes)]

    @property
    def step_class_counts(self) -> tuple[int, ...]:
        """The number of channels that each step added."""
        return tuple(map(len, self.step_class_ids))

    @property
    def predicts_background(self) -> bool:
        """False once the model has every class of a complete dataset."""
        return not self.complete or not set(self.complete) <= set(self.names)

    def add_classes(self, names: Sequence[str], scheme: LabelScheme) -> Self:
        """Return the legend after one more step.

        Args:
            names: The classes that the step adds.
            scheme: Their dataset's. A class takes its label value and colour from it, where these are free.
        """
        known_names = self.names
        check_class_names([*known_names, *names])
        classes = list(self.classes)
        first_id = max(self.channel_class_ids, default=0) + 1
        new_ids = tuple(range(first_id, first_id + len(names)))
        step = len(self.step_class_ids) + 1
        reserved_values = {scheme.get_map_value(name) for name in scheme.classes if name not in known_names}
        for class_id, name in zip(new_ids, names, strict=True):
            used_values = {self.background, self.nodata, *(map_class.value for map_class in classes)}
            value = scheme.get_map_value(name)
            if value is None or value in used_values:
                value = next(value for value in itertools.count(1) if value not in used_values | reserved_values)
            color = str(next(filter(is_color, scheme.classes[name]), _generate_color(class_id - 1)))
            classes.append(MapClass(id=class_id, name=name, value=value, color=color, step=step))
        return replace(
            self,
            classes=tuple(classes),
            step_class_ids=(*self.step_class_ids, new_ids),
            complete=tuple(scheme.classes) if scheme.complete and self.predicts_background else self.complete,
        )

    def create_label_table(self, scheme: LabelScheme, *, unlearned_channel: int, first_channel: int = 1) -> np.ndarray:
        """Return a lookup table from a dataset's labels to channels. Classes match by name.

        Args:
            scheme: The dataset's.
            unlearned_channel: The entry for a class that this legend lacks.
            first_channel: A class in a channel below this one also becomes `unlearned_channel`.
        """
        table = np.arange(256, dtype=np.uint8)
        channel_by_name = {name: channel for channel, name in enumerate(self.names, 1) if channel >= first_channel}
        table[1 : len(scheme.classes) + 1] = [channel_by_name.get(name, unlearned_channel) for name in scheme.classes]
        return table


def create_value_table(legend: Legend) -> np.ndarray:
    """Return a lookup table from the channels of `legend`, and `NO_DATA`, to map values."""
    values = legend.values
    table = np.zeros(256, np.uint8 if max(*values, legend.nodata) < 256 else np.uint16)
    table[: len(values)] = values
    table[NO_DATA] = legend.nodata
    return table


def _generate_color(index: int) -> str:
    """Return a colour for the class at `index`. Hues a golden angle apart stay distinct for any class count."""
    rgb = colorsys.hsv_to_rgb((0.33 + index * 0.382) % 1, 0.7, (0.9, 0.65)[index // 5 % 2])
    return "#" + bytes(round(255 * component) for component in rgb).hex()

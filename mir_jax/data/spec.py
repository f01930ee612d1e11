"""The `dataset.toml` format: its keys, its legend, and the pairing of images with labels."""

import dataclasses
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mir_jax.data.patterns import is_own_output, is_vector_file, match_pattern
from mir_jax.errors import InputError
from mir_jax.legend import Code, LabelScheme, check_class_names, normalize_label_code
from mir_jax.runtime.console import log
from mir_jax.validation import parse_record, read_toml

SPLITS = ("train", "val", "test")
RESERVED_CLASS_NAMES = ("ignore", "bands", "nodata")  # top-level keys whose values could be a class's
CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")  # They break XML, tables or logs.


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One `[[train]]`, `[[val]]` or `[[test]]` table."""

    images: str | list[str]
    labels: str
    field: str | None = None
    layer: str | None = None
    unlabelled: Literal["background", "ignore"] | None = None
    area: str | None = None
    crs: str | None = None


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    """The contents of a `dataset.toml`."""

    classes: dict[str, Any]
    ignore: Any = ()
    background: Any = ()
    complete: bool = False
    snap_colors: bool = False
    photographs: bool = False
    bands: list[int] | None = None
    nodata: float | None = None
    train: list[Entry] = dataclasses.field(default_factory=list)
    val: list[Entry] = dataclasses.field(default_factory=list)
    test: list[Entry] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.create_scheme()

    def create_scheme(self) -> LabelScheme:
        """Return the meaning of each label, or raise `InputError` if the names or labels conflict."""
        if not self.classes or not all(name.strip() for name in self.classes):
            raise InputError("[classes] must name at least one class, such as forest = 1.")
        for name, value in self.classes.items():
            _check_class_key(name, value)
        check_class_names(self.classes)
        background = _parse_codes("background", self.background)
        ignore = _parse_codes("ignore", self.ignore)
        classes = {
            unicodedata.normalize("NFC", name): _parse_codes(name, value) for name, value in self.classes.items()
        }
        groups = [("background", background), ("ignore", ignore), *classes.items()]
        group_indices: dict[Code, int] = {}
        for index, (name, codes) in enumerate(groups):
            for code in codes:
                if group_indices.setdefault(code, index) != index:
                    raise InputError(
                        f"{code!r} is listed for both {groups[group_indices[code]][0]} and {name}. Keep one."
                    )
        return LabelScheme(
            classes=classes, background=background, ignore=ignore, complete=self.complete, snap_colors=self.snap_colors
        )


def _check_class_key(name: str, value: Any) -> None:
    if CONTROL_CHARACTERS.search(name):
        raise InputError(f"The class name {name!r} contains a control character, which a map cannot store. Remove it.")
    if name in RESERVED_CLASS_NAMES or (name == "background" and isinstance(value, list)) or isinstance(value, bool):
        raise InputError(
            f"`{name}` is under [classes], where it would be a class. Move it above that line, or rename the class."
        )


def _parse_codes(name: str, value: Any) -> tuple[Code, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float | str) for item in values):
        raise InputError(f'{name} must be a value, a colour such as "#0000ff", or a list of those, not {value!r}.')
    is_bytes = all(isinstance(item, int) and 0 <= item < 256 for item in values)
    if is_bytes and len(values) == 3 and len(set(values)) < 3:
        raise InputError(f'{name} = {values} lists three values. For a colour, write "#{bytes(values).hex()}".')
    return tuple(map(normalize_label_code, values))


def read_spec(path: Path) -> DatasetSpec:
    """Read and validate the `dataset.toml` at `path`, without opening the files that it names."""
    return parse_record(DatasetSpec, read_toml(path), path)


def check_entry(entry: Entry, scheme: LabelScheme) -> None:
    """Raise `InputError` if the keys of `entry` do not suit its kind of labels, or the class count of `scheme`."""
    if not (entry.images and entry.labels):
        raise InputError("An entry has an empty `images` or `labels`. Give each a path or a pattern.")
    if not is_vector_file(entry.labels):
        if entry.field or entry.layer or entry.unlabelled:
            raise InputError(
                f"`field`, `layer` and `unlabelled` are for polygons, but {entry.labels} is a raster. "
                "List a raster's unlabelled value in the top-level `background` or `ignore`."
            )
    elif entry.unlabelled is None:
        raise InputError(
            f'The entry for {entry.labels} must say what lies outside its polygons: unlabelled = "background" '
            'if every instance of the classes is drawn, or unlabelled = "ignore" if only some are.'
        )
    elif entry.field is None and len(scheme.classes) > 1:
        raise InputError(f'The entry for {entry.labels} must name the field that holds the class: field = "...".')


def pair_images_with_labels(directory: Path, entry: Entry) -> list[tuple[tuple[Path, ...], Path]]:
    """Return the image files and the label file of each scene.

    Args:
        directory: The directory that relative patterns start from.
        entry: The patterns.
    """
    first_pattern, *band_patterns = [entry.images] if isinstance(entry.images, str) else entry.images
    label_files = match_pattern(directory, entry.labels)
    images = _match_images(directory, first_pattern, set(label_files.values()))

    def select_paired_files(pattern: str, files: dict[tuple[str, ...], Path]) -> list[Path]:
        wildcard_count = pattern.count("*")
        if wildcard_count not in (0, first_pattern.count("*")):
            raise InputError(f"{pattern!r} must have as many * as {first_pattern!r}, or none.")
        missing_keys = [key for key in images if key[:wildcard_count] not in files]
        if missing_keys:
            matched_texts = iter(missing_keys[0])
            expected_path = directory / re.sub(r"\*", lambda _: next(matched_texts), pattern)
            other_count = len(missing_keys) - 1 if wildcard_count else 0
            others = f" (nor do those of {other_count} more images)" if other_count else ""
            raise InputError(f"{expected_path}, which goes with {images[missing_keys[0]]}, does not exist{others}.")
        return [files[key[:wildcard_count]] for key in images]

    band_files = [select_paired_files(pattern, match_pattern(directory, pattern)) for pattern in band_patterns]
    image_files = zip(images.values(), *band_files, strict=True)
    return list(zip(image_files, select_paired_files(entry.labels, label_files), strict=True))


def _match_images(directory: Path, pattern: str, label_files: set[Path]) -> dict[tuple[str, ...], Path]:
    """Return the matches of `pattern`. A `*` skips mir-jax's outputs, vector files and the entry's `label_files`."""
    matches = match_pattern(directory, pattern)
    if not matches:
        raise InputError(f"No file matches {directory / pattern}. Paths are relative to the dataset.toml.")
    if "*" not in pattern:
        return matches
    images = {key: path for key, path in matches.items() if path not in label_files and not is_vector_file(path)}
    images = images or matches
    output_keys = [key for key, path in images.items() if is_own_output(path)]
    if not output_keys:
        return images
    listing = ", ".join(str(images[key]) for key in output_keys[:3]) + ", ..." * (len(output_keys) > 3)
    if len(output_keys) == len(images):
        raise InputError(f"{directory / pattern} matches only mir-jax's own outputs: {listing}. Name the imagery.")
    log(f"Left out {len(output_keys)} of mir-jax's own outputs, which {pattern} matches: {listing}")
    for key in output_keys:
        del images[key]
    return images

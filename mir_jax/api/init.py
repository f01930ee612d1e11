"""`init`: write a first `dataset.toml` from the labels that the files hold."""

import json
import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mir_jax.data.images import RasterImage
from mir_jax.data.patterns import VECTOR_SUFFIXES, is_own_output, is_vector_file, match_pattern
from mir_jax.data.raster_labels import RasterLabels
from mir_jax.data.rasters import get_local_path
from mir_jax.data.spec import CONTROL_CHARACTERS, RESERVED_CLASS_NAMES, Entry, pair_images_with_labels
from mir_jax.errors import InputError, make_unknown_name_error
from mir_jax.legend import MAX_CLASSES, Code, LabelScheme, is_color, normalize_class_name, normalize_label_code
from mir_jax.results import InitResult
from mir_jax.runtime.atomic_write import write_atomically

_RASTER_SUFFIXES = {".tif", ".tiff", ".gtif", ".vrt", ".jp2", ".img", ".nc", ".jpg", ".jpeg", ".png", ".bmp", ".webp"}
_ZERO_CODES = (0, "#000000")
_MIN_SPARSE_FRACTION = 0.9  # of zeros, above which a raster of several classes is taken as sparsely labelled
_SCORING_COMMENT = """
# Scores never use the pixels that were trained on. With [[train]] alone, --method quick is cross-validated on whole
# polygons or blocks, and other methods need --holdout 0.2. To score on other labels, add a [[val]] entry (for
# `mir train`) or a [[test]] entry (for `mir evaluate`), with the same keys as [[train]]."""


@dataclass(frozen=True, kw_only=True)
class _LabelSummary:
    """The labels in the files, and the entry's keys for reading them."""

    counts: Counter
    unit: str
    background: list[Code]
    ignore: list[Code]
    entry_lines: list[str]
    to_do: list[str]


def init(
    images: str | Path,
    labels: str | Path,
    *,
    out: str | Path = "dataset.toml",
    field: str | None = None,
    layer: str | None = None,
    unlabelled: Literal["background", "ignore"] | None = None,
) -> InitResult:
    """Write a `dataset.toml` with one [[train]] entry, and a class for each label in the files.

    Args:
        images: A file, a directory, or a pattern with `*`.
        labels: Likewise: label rasters or polygons.
        out: The file to write, or its directory. An existing file is never replaced.
        field: The polygons' field that holds the class, or "none" if all are one class. By default it is inferred.
        layer: The polygons' layer, if their file has several.
        unlabelled: The meaning of the ground outside the polygons, or of 0 in a label raster.
    """
    if unlabelled not in (None, "background", "ignore"):
        raise make_unknown_name_error("value of unlabelled", str(unlabelled), ("background", "ignore"))
    path = Path(out, "dataset.toml") if Path(out).is_dir() else Path(out)
    if path.exists():
        raise InputError(f"{path} exists already. Move it away, or choose another --out.")
    image_pattern = _infer_pattern(images, are_labels=False)
    label_pattern = _infer_pattern(labels, are_labels=True)
    scenes = pair_images_with_labels(Path(), Entry(images=image_pattern, labels=label_pattern))
    if is_vector_file(label_pattern):
        summary = _summarize_polygons(list(dict.fromkeys(file for _, file in scenes)), layer, field, unlabelled)
    elif field or layer:
        raise InputError(f"--field and --layer are for polygons, but {label_pattern} is a raster.")
    else:
        summary = _summarize_rasters(scenes, unlabelled)
    class_codes = summary.counts.keys() - {*summary.background, *summary.ignore}
    if not 0 < len(class_codes) <= MAX_CLASSES:
        raise InputError(
            f"{label_pattern} holds {len(class_codes):,} different labels of classes, and a dataset has 1 to "
            f"{MAX_CLASSES}. Check that IMAGES comes before LABELS, that they overlap, and that the labels were not "
            "saved as JPEG."
        )
    classes = _name_classes(class_codes)
    lines = [
        f"background = {_format_toml(summary.background)}  # labels that are none of the classes",
        f"ignore = {_format_toml(summary.ignore)}  # labels that are left out of training and scores",
        "",
        "[classes]  # name = label, in learning order",
        *(_format_class(name, codes, summary) for name, codes in classes.items()),
        _SCORING_COMMENT,
        "[[train]]",
        f"images = {_format_toml(_make_relative(image_pattern, path.parent))}",
        f"labels = {_format_toml(_make_relative(label_pattern, path.parent))}",
        *summary.entry_lines,
    ]
    with write_atomically(path) as staging_path:
        staging_path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    to_do = [*summary.to_do, "Check the classes and name them, then run `mir inspect` on the file."]
    return InitResult(path=str(path), scenes=len(scenes), classes=list(classes), to_do=to_do)


def _summarize_polygons(
    files: list[Path], layer: str | None, field: str | None, unlabelled: str | None
) -> _LabelSummary:
    # These import libraries that are slow to load, and that label rasters do not need.
    from mir_jax.data.class_fields import choose_class_field, read_columns
    from mir_jax.data.polygons import read_polygons

    to_do = []
    if field is None:
        field, alternatives = choose_class_field(files[0], read_columns(files, layer))
        if alternatives:
            choice = f"The classes are the values of the field {field!r}" if field else "All polygons are one class"
            to_do.append(f"{choice}. For another field, delete the file and repeat with --field: {alternatives}.")
    elif field == "none":
        field = None
    counts: Counter = Counter()
    for file in files:
        polygons = read_polygons(file, layer, field)
        for value, feature_count in zip(polygons.values, polygons.feature_counts, strict=True):
            counts[normalize_label_code(value) if field else 1] += feature_count
    keys = {"layer": layer, "field": field, "unlabelled": unlabelled}
    entry_lines = [f"{key} = {_format_toml(value)}" for key, value in keys.items() if value]
    if not unlabelled:
        entry_lines.append('# unlabelled = "background"  # if every instance is drawn')
        entry_lines.append('# unlabelled = "ignore"      # if only some are')
        to_do.insert(0, "Choose one of the two `unlabelled` lines at the end of the file.")
    background = [code for code in _ZERO_CODES if code in counts and len(counts) > 1]
    if background:
        to_do.append("Polygons with the value 0 are background. If 0 is a class or means unknown, move it.")
    ignore = [code for code in (255, "ignore") if code in counts and len(counts) - len(background) > 1]
    return _LabelSummary(
        counts=counts, unit="polygons", background=background, ignore=ignore, entry_lines=entry_lines, to_do=to_do
    )


def _summarize_rasters(scenes: list[tuple[tuple[Path, ...], Path]], unlabelled: str | None) -> _LabelSummary:
    counts: Counter = Counter()
    nodata_codes: set[Code] = set()
    pixel_count = 0
    for image_files, label_file in scenes:
        with RasterImage(image_files) as image:
            labels = RasterLabels(label_file, LabelScheme(classes={}), image, image.native_grid)
            counts += labels.count_unlisted()
            pixel_count += math.prod(image.native_grid.shape)
        if labels.source.nodata is not None and math.isfinite(labels.source.nodata):
            nodata_codes.add(normalize_label_code(labels.source.nodata))
    zeros = [code for code in _ZERO_CODES if code in counts]
    ignore: list[Code] = [255] if 255 in counts and len(counts) - len(zeros) > 1 else []
    to_do = []
    if zeros and not unlabelled:
        zero_fraction = sum(counts[code] for code in zeros) / counts.total()
        # With one class, the zeros are its only counterexamples.
        is_sparse = zero_fraction > _MIN_SPARSE_FRACTION and len(counts) - len(zeros) - len(ignore) > 1
        unlabelled = "ignore" if is_sparse else "background"
        meaning = (
            "unlabelled. If every instance of the classes is marked, move it from `ignore` to `background`."
            if is_sparse
            else "background. If only some instances of the classes are marked, move it from `background` to `ignore`."
        )
        to_do.append(f"{zeros[0]} covers {zero_fraction:.1%} of the labels, and is taken as {meaning}")
    elif 0 in nodata_codes and not unlabelled and counts.total() < pixel_count:
        to_do.append(
            "0 is the labels' nodata, so it is unlabelled. If every instance is marked, add it to `background`."
        )
    background: list[Code] = []
    if unlabelled == "background":
        background = zeros or sorted(nodata_codes - counts.keys(), key=str)
    else:
        ignore = [*zeros, *ignore]
    return _LabelSummary(counts=counts, unit="px", background=background, ignore=ignore, entry_lines=[], to_do=to_do)


def _name_classes(codes: set[Code]) -> dict[str, list[Code]]:
    """Return the codes of each class. Texts that differ only in case, spacing or control characters are one class."""
    names: dict[str, str] = {}
    classes: dict[str, list[Code]] = {}
    for code in sorted(codes, key=lambda code: (isinstance(code, str), code)):
        name = " ".join(CONTROL_CHARACTERS.sub(" ", str(code)).split())
        if isinstance(code, int) or is_color(code) or name in ("", *RESERVED_CLASS_NAMES):
            name = f"class_{name.lstrip('#')}"
        classes.setdefault(names.setdefault(normalize_class_name(name), name), []).append(code)
    return classes


def _format_class(name: str, codes: list[Code], summary: _LabelSummary) -> str:
    count = sum(summary.counts[code] for code in codes)
    return f"{_format_toml(name)} = {_format_toml(codes if len(codes) > 1 else codes[0])}  # {count:,} {summary.unit}"


def _format_toml(value: Any) -> str:
    """Format a string, an integer or a list. JSON's syntax is TOML's, except that it leaves DEL unescaped."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def _make_relative(pattern: str, directory: Path) -> str:
    """Return `pattern` relative to `directory` if it is inside that directory's parent, else as an absolute path."""
    file_pattern = str(get_local_path(Path(pattern)))
    absolute = os.path.abspath(os.path.expanduser(file_pattern))  # noqa: PTH100, PTH111
    relative = os.path.relpath(absolute, directory.resolve())
    result = absolute if relative.startswith("../..") else relative
    return result if file_pattern == str(Path(pattern)) else str(Path(pattern)).replace(file_pattern, result, 1)


def _infer_pattern(path: str | Path, *, are_labels: bool) -> str:
    """Return `path` or, for a directory, a pattern whose `*` lies between its files' common prefix and suffix."""
    if not Path(path).is_dir() or is_vector_file(path):
        return str(path)
    suffixes = _RASTER_SUFFIXES | VECTOR_SUFFIXES if are_labels else _RASTER_SUFFIXES
    files = [file for file in match_pattern(Path(path), "*").values() if file.suffix.lower() in suffixes]
    if not are_labels:
        files = [file for file in files if not is_own_output(file)] or files
    if not files:
        raise InputError(f"{path} holds no file of these types: {', '.join(sorted(suffixes))}.")
    suffix, *other_suffixes = sorted({file.suffix for file in files})
    if other_suffixes:
        raise InputError(
            f"{path} holds {' and '.join([suffix, *other_suffixes])} files. "
            f'Choose with a quoted pattern, such as "{path}/*{suffix}".'
        )
    if len(files) == 1:
        return str(files[0])
    stems = [file.stem for file in files]
    prefix = os.path.commonprefix(stems).rstrip("0123456789")
    ending = os.path.commonprefix([stem.removeprefix(prefix)[::-1] for stem in stems])[::-1].lstrip("0123456789")
    return str(Path(path, f"{prefix}*{ending}{suffix}"))

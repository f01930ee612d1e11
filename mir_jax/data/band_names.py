"""Name the bands of a scene, and match them to a model's bands."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from mir_jax.data.rasters import get_image_stem
from mir_jax.errors import InputError

_MAX_NAME_LENGTH = 64
_LETTERS = {"r": "red", "g": "green", "b": "blue", "n": "nir"}
_BAND_NUMBER = re.compile(r"(?<![a-z\d])b(?:and)? ?0*(\d+a?)(?![a-z\d])")
_BAND_WORD = re.compile(r"\b(red ?edge ?\d?|swir ?\d*|red|green|blue|coastal|nir\d*|vv|vh|hh|hv)\b")
_PLACEHOLDER = re.compile(r"(band|layer) ?(\d+)")


def create_band_names(paths: Sequence[Path], tagged_names: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return the name of each band of a scene, or "" for a band without one.

    Args:
        paths: The scene's files. Only the words that tell their names apart are used.
        tagged_names: For each file, each band's description or colour interpretation, or "".
    """
    # Some tools describe a band by the path of the file that it came from.
    tagged_names = [[_remove_directory(name) for name in names] for names in tagged_names]
    name_counts = Counter(name for names in tagged_names for name in names)
    band_names = []
    for file_name, names in zip(_find_distinct_words(paths), tagged_names, strict=True):
        for number, name in enumerate(names, 1):
            if not file_name or (name and name_counts[name] == 1):
                band_names.append(name)
            elif len(names) == 1:
                band_names.append(file_name)
            else:
                band_names.append(f"{file_name} {name or number}")
    return tuple(name[-_MAX_NAME_LENGTH:] for name in band_names)


def _remove_directory(name: str) -> str:
    return PureWindowsPath(name).stem if re.search(r"[/\\].*\.[A-Za-z]\w+$", name) else name


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


def _find_distinct_words(paths: Sequence[Path]) -> list[str]:
    """Return the words of each file's stem that not all files share, or of its directory's name if all stems do."""
    stems = [get_image_stem(path) for path in paths]
    word_lists = [_split_words(text) for text in (stems if len(set(stems)) > 1 else [p.parent.name for p in paths])]
    shared_words = set(word_lists[0]).intersection(*word_lists[1:])
    return [" ".join(word for word in words if word not in shared_words) for words in word_lists]


def _normalize_names(names: Sequence[str]) -> list[str]:
    normalized = [" ".join(_split_words(name.casefold())) for name in names]
    normalized = [re.sub(r"near ?infra ?red", "nir", name) for name in normalized]
    if len(_LETTERS.keys() & set(normalized)) >= 3:
        return [_LETTERS.get(name, name) for name in normalized]
    return normalized


def _extract_band_ids(names: Sequence[str]) -> list[tuple[str, int] | None]:
    """Return the spectral band in each normalized name, such as "b8a" or "red", with its count in earlier names."""
    counts = Counter[str]()
    band_ids: list[tuple[str, int] | None] = []
    for name in names:
        numbers = [f"b{number}" for number in _BAND_NUMBER.findall(name)]
        words = [word.replace(" ", "") for word in _BAND_WORD.findall(name)]
        band = (numbers or words or [""])[-1]
        band_ids.append((band, counts[band]) if band else None)
        counts[band] += 1
    return band_ids


def _is_placeholder(name: str, band: int) -> bool:
    """Return whether the normalized `name` only states the band's position, as "band 3" does for band 3."""
    match = _PLACEHOLDER.fullmatch(name)
    return match is not None and int(match[2]) == band


def match_bands(
    expected_names: Sequence[str], default_bands: Sequence[int], actual_names: Sequence[str], image_name: str
) -> tuple[int, ...]:
    """Return the bands of an image that hold a model's bands, counted from 1.

    Args:
        expected_names: The name of each of the model's bands.
        default_bands: The band to read for each of them if the names do not decide. If it is empty, so is the
            result, unless every name matches.
        actual_names: The name of each band of the image.
        image_name: The image's name, for errors.

    Raises:
        InputError: If the names show that the image has other bands than the model's.
    """
    expected = _normalize_names(expected_names)
    actual = _normalize_names(actual_names)
    if len(set(expected)) == len(expected) and all(name and actual.count(name) == 1 for name in expected):
        return tuple(actual.index(name) + 1 for name in expected)

    expected_ids = _extract_band_ids(expected)
    actual_ids = _extract_band_ids(actual)
    matches = [actual_ids.index(band_id) + 1 if band_id and band_id in actual_ids else 0 for band_id in expected_ids]
    has_placeholders = all(_is_placeholder(name, band) for band, name in enumerate(actual, 1))
    had_placeholders = bool(default_bands) and all(map(_is_placeholder, expected, default_bands, strict=True))
    if has_placeholders or had_placeholders or not (any(matches) if default_bands else all(matches)):
        return tuple(default_bands)
    unused_bands = [band for band in default_bands if band not in matches]
    bands = []
    for index, match in enumerate(matches):
        band = match or (unused_bands[0] if len(unused_bands) == 1 else default_bands[index])
        is_other_band = expected_ids[index] and band <= len(actual) and actual_ids[band - 1]
        if not match and (band in matches or (is_other_band and not _is_placeholder(actual[band - 1], band))):
            raise InputError(
                f"{image_name} has the bands {format_band_names(actual_names)}, but the model takes "
                f"{format_band_names(expected_names)}. Give it those bands, or list the bands to read instead "
                "with --bands (`bands` in a dataset.toml)."
            )
        bands.append(band)
    return tuple(bands)


def format_band_names(names: Sequence[str]) -> str:
    """Format `names` for a message, abbreviating a long list."""
    listing = ", ".join(name or "unnamed" for name in names[:16])
    return f"({listing}, ...)" if len(names) > 16 else f"({listing})"

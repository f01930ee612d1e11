"""Find the features of a GeoJSON file that GDAL drops, whole or in part, without an error."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from mir_jax.errors import InputError

_OTHER_FEATURE_MEMBERS = {"type", "id", "properties", "bbox"}


def check_geojson_features(path: Path, content: bytes, vertex_counts: np.ndarray) -> None:
    """Raise `InputError` unless GDAL read every position in a GeoJSON file.

    Args:
        path: The file, for the message.
        content: Its bytes.
        vertex_counts: The vertex count of each feature that GDAL returned, in the file's order.
    """
    try:
        document = json.loads(content.decode("utf-8-sig", "replace"), strict=False, object_hook=_summarize_object)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it, or export the layer again.") from error
    actual_counts = iter(vertex_counts.tolist())
    for number, feature in enumerate(document.get("features") or (), 1):
        if not isinstance(feature, dict):
            continue
        if feature.get("type") != "Feature":
            raise InputError(
                f'{path}: feature number {number} has "type": {feature.get("type")!r}, but GeoJSON '
                'requires "type": "Feature". Correct it, or export the layer again.'
            )
        has_misspelled_key = "geometry" not in feature and bool(feature.keys() - _OTHER_FEATURE_MEMBERS)
        expected_count = 1 if has_misspelled_key else _count_geometry_positions(feature.get("geometry"))
        if next(actual_counts, 0) < expected_count:
            raise InputError(
                f"{path}: the geometry of feature number {number} is malformed. Check its type, the nesting of its "
                "brackets and that its coordinates are numbers, or export the layer again."
            )


def _summarize_object(members: dict[str, Any]) -> dict[str, Any]:
    """Lower the case of keys, as GDAL does, and replace coordinates by their count to bound memory."""
    members = {key.lower(): value for key, value in members.items()}
    if "coordinates" in members:
        members["coordinates"] = _count_positions(members["coordinates"])
    return members


def _count_positions(coordinates: Any) -> int:
    if not isinstance(coordinates, list) or not coordinates:
        return 1 if coordinates else 0
    first = coordinates[0]
    if not isinstance(first, list):
        return 1
    if first and not isinstance(first[0], list):
        return len(coordinates)
    return sum(map(_count_positions, coordinates))


def _count_geometry_positions(geometry: Any) -> int:
    """Return the number of positions in `geometry`, or 1 if it is not empty and has none that can be found."""
    if not isinstance(geometry, dict):
        return 1 if geometry else 0
    if isinstance(geometry.get("geometries"), list):
        return sum(map(_count_geometry_positions, geometry["geometries"]))
    return geometry.get("coordinates", 1 if geometry.keys() - {"type"} else 0)

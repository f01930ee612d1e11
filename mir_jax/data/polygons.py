"""Turn a layer's features into valid single-part polygons, indexed from the largest to the smallest."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio.crs import CRS
from rasterio.errors import CRSError

from mir_jax.data.grid import format_bounds
from mir_jax.data.patterns import list_vector_files
from mir_jax.data.projection import Bounds, Georeference
from mir_jax.data.vector_files import Features, read_features
from mir_jax.errors import InputError

_MIN_CROSSING_DEGREES = 350  # An edge that spans more longitude than this takes the short way, across 180 degrees.
_CRS_FIX = 'Add crs = "EPSG:..." to the entry, or crs = "image" if its coordinates are the image\'s own.'


@dataclass(frozen=True, kw_only=True, eq=False)
class PolygonLayer:
    """A layer's polygons. Repairing a polygon, or splitting it at the antimeridian, gives it several pieces."""

    path: Path
    crs: CRS | None
    bounds: Bounds | None  # None if the layer is empty
    pieces: np.ndarray
    polygon_indices: np.ndarray  # of each piece
    values: list[Any]  # the distinct values of the field
    value_indices: np.ndarray  # of each polygon, into `values`
    feature_counts: list[int]  # of each value

    @functools.cached_property
    def tree(self) -> shapely.STRtree:
        """The spatial index of `pieces`."""
        return shapely.STRtree(self.pieces)

    def resolve_crs(self, stated_crs: str | None, georeference: Georeference) -> CRS | None:
        """Return the CRS of the coordinates, or None if they are those of the image's grid.

        Args:
            stated_crs: The entry's `crs`, which overrides the one that the file declares.
            georeference: The image's georeference.
        """
        if self.bounds is None or stated_crs == "image" or not (self.crs or stated_crs or georeference.grid.crs):
            return None
        try:
            crs = CRS.from_user_input(stated_crs) if stated_crs else self.crs
        except CRSError as error:
            raise InputError(f"The crs {stated_crs!r} given for {self.path} is not known. {_CRS_FIX}") from error
        if not crs:
            raise InputError(f"{self.path} declares no CRS. {_CRS_FIX}")
        if not georeference.crs:
            raise InputError(
                f"{self.path} has a CRS but its image has none. Georeference the image (orthorectify it with "
                'gdalwarp if it has RPCs), or add crs = "image" if the coordinates are the image\'s own.'
            )
        west, south, east, north = self.bounds
        fits_degrees = _fits_degrees(self.bounds)
        is_mislabelled = crs.is_projected and fits_degrees and max(east - west, north - south) < 1 and not stated_crs
        if is_mislabelled or (crs.is_geographic and not fits_degrees):
            extent = format_bounds(self.bounds, crs)
            raise InputError(f"The coordinates in {self.path} do not fit its CRS: {extent}. {_CRS_FIX}")
        return crs


def is_blank(value: Any) -> bool:
    """Return whether a field value is null, NaN or whitespace."""
    return value is None or value != value or not str(value).strip()


def read_polygons(path: Path, layer: str | None, field: str | None, stated_crs: str | None = None) -> PolygonLayer:
    """Read a layer. One file often serves many images, so the result is cached until the file changes.

    Args:
        path: The vector file.
        layer: The layer's name, if the file has several.
        field: The field that holds the class. With None, every polygon has the value None.
        stated_crs: The entry's `crs`.
    """
    statistics = [file.stat() for file in list_vector_files(path)]
    version = tuple((entry.st_mtime_ns, entry.st_size) for entry in statistics)
    return _read_polygons_cached(path.absolute(), layer, field, stated_crs, version)


@functools.lru_cache(maxsize=4)
def _read_polygons_cached(
    path: Path, layer: str | None, field: str | None, stated_crs: str | None, _version: tuple
) -> PolygonLayer:
    features = read_features(path, layer, [field] if field else [])
    parts, feature_indices = extract_polygons(path, features)
    bounds = tuple(shapely.total_bounds(parts).tolist()) if len(parts) else None
    group_keys = np.arange(len(parts))
    if bounds and _fits_degrees(bounds) and _is_geographic(stated_crs, features.crs):
        parts = _unwrap_longitudes(parts)
        group_keys = _group_antimeridian_parts(parts, feature_indices)
    is_invalid = ~shapely.is_valid(parts)
    parts[is_invalid] = shapely.make_valid(parts[is_invalid], method="structure", keep_collapsed=False)

    _, first_parts, group_indices = np.unique(group_keys, return_index=True, return_inverse=True)
    order = np.argsort(-np.bincount(group_indices, shapely.area(parts)), kind="stable")
    pieces, part_indices = split_into_polygons(parts)
    values, feature_value_indices, feature_counts = _index_values(path, features, field, np.unique(feature_indices))
    return PolygonLayer(
        path=path,
        crs=features.crs,
        bounds=tuple(shapely.total_bounds(pieces).tolist()) if len(pieces) else None,
        pieces=pieces,
        polygon_indices=np.argsort(order)[group_indices[part_indices]].astype(np.int32),
        values=values,
        value_indices=feature_value_indices[feature_indices[first_parts[order]]],
        feature_counts=feature_counts,
    )


def split_into_polygons(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-empty Polygons in `geometries`, at any depth, and the index of the geometry that holds each."""
    parts = geometries
    indices = np.arange(len(geometries))
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        parts, parent_indices = shapely.get_parts(parts, return_index=True)
        indices = indices[parent_indices]
    is_polygon = (shapely.get_type_id(parts) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(parts)
    return parts[is_polygon], indices[is_polygon]


def extract_polygons(path: Path, features: Features) -> tuple[np.ndarray, np.ndarray]:
    """Return the Polygons of `features` and the feature index of each. Features with no geometry are skipped.

    A point or a line is an error unless its feature also has a polygon, as after clipping or repair in a GIS.
    """
    parts, feature_indices = split_into_polygons(features.geometries)
    is_unusable = shapely.get_num_coordinates(features.geometries) > 0
    is_unusable[feature_indices] = False
    if is_unusable.any():
        raise InputError(
            f"{path} holds {is_unusable.sum()} points or lines (feature ids {features.ids[is_unusable][:8].tolist()}). "
            "Labels are polygons: buffer them first."
        )
    return parts, feature_indices


def _index_values(
    path: Path, features: Features, field: str | None, used_indices: np.ndarray
) -> tuple[list[Any], np.ndarray, list[int]]:
    """Return the distinct values of `field` at `used_indices`, each feature's index into them, and their counts."""
    value_indices = np.zeros(len(features.ids), np.int32)
    if not field or not len(used_indices):
        return ([None], value_indices, [len(used_indices)]) if len(used_indices) else ([], value_indices, [])
    column = [features.columns[field][index] for index in used_indices.tolist()]
    blank_ids = features.ids[used_indices[np.array([is_blank(value) for value in column])]]
    if len(blank_ids):
        raise InputError(
            f"{path}: the field {field!r} is empty in {len(blank_ids)} polygons "
            f"(feature ids {blank_ids[:8].tolist()}). Fill it in, or delete them."
        )
    index_by_value: dict[Any, int] = {}
    value_indices[used_indices] = [
        index_by_value.setdefault(value if isinstance(value, int | float) else str(value), len(index_by_value))
        for value in column
    ]
    return list(index_by_value), value_indices, np.bincount(value_indices[used_indices]).tolist()


def _fits_degrees(bounds: tuple[float, ...]) -> bool:
    west, south, east, north = map(abs, bounds)
    return max(west, east) <= 360.001 and max(south, north) <= 90.001


def _is_geographic(stated_crs: str | None, declared_crs: CRS | None) -> bool:
    try:
        crs = CRS.from_user_input(stated_crs) if stated_crs else declared_crs
    except CRSError:  # "image", or a name that `resolve_crs` refuses
        return False
    return bool(crs and crs.is_geographic)


def _unwrap_longitudes(parts: np.ndarray) -> np.ndarray:
    """Make polygons continuous whose longitudes jump between 180 and -180, as reprojection in a GIS leaves them."""
    bounds = shapely.bounds(parts)
    parts = parts.copy()
    for index in np.flatnonzero(bounds[:, 2] - bounds[:, 0] > _MIN_CROSSING_DEGREES):
        points = shapely.get_coordinates(parts[index].exterior)
        spans = np.abs(np.diff(points[:, 0]))
        if not ((spans > _MIN_CROSSING_DEGREES) & (spans < 360)).any():
            continue
        center = (bounds[index, 0] + bounds[index, 2]) / 2
        unwrapped = shapely.transform(parts[index], lambda xy, center=center: xy + [360, 0] * (xy[:, :1] < center))
        if np.abs(np.diff(shapely.get_coordinates(unwrapped.exterior)[:, 0])).max() < 180:  # else it circles the globe
            parts[index] = unwrapped
    return parts


def _group_antimeridian_parts(parts: np.ndarray, feature_indices: np.ndarray) -> np.ndarray:
    """Return a key for each part. A feature's parts that end at 180 degrees, as RFC 7946 splits them, share one."""
    is_cut = (np.abs(shapely.bounds(parts)[:, ::2]) == 180).any(axis=1)
    return np.where(is_cut, len(parts) + feature_indices, np.arange(len(parts)))

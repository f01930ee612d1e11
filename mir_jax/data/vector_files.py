"""Read the features of a local vector file, and refuse a file that GDAL would read only in part."""

import contextlib
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyogrio
import shapely
from rasterio.crs import CRS

from mir_jax.data.geojson_check import check_geojson_features
from mir_jax.data.patterns import VECTOR_SUFFIXES
from mir_jax.errors import InputError, make_unknown_name_error

KML_GROUP_FIELD = "Folder"  # holds the name of the KML <Folder> element that contains a placemark
_KML_SUFFIXES = {".kml", ".kmz"}
_SINGLE_LAYER_SUFFIXES = {".geojson", ".json", ".shp", ".fgb"}


@dataclass(frozen=True, kw_only=True)
class Features:
    """The features of one layer. A feature with no geometry has None in `geometries`."""

    ids: np.ndarray
    geometries: np.ndarray
    columns: dict[str, list[Any]]
    crs: CRS | None


@dataclass(frozen=True)
class _LayerSource:
    path: Path
    member: str | None  # the dataset's name inside a ZIP archive
    layer: str | None

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.member or self.path.name).suffix.lower()

    @property
    def gdal_name(self) -> str:
        return f"/vsizip/{self.path.absolute()}/{self.member}" if self.member else str(self.path.absolute())

    def read_bytes(self) -> bytes:
        if not self.member:
            return self.path.read_bytes()
        with zipfile.ZipFile(self.path) as archive:
            return archive.read(self.member)


def read_features(path: Path, layer: str | None = None, fields: Sequence[str] | None = None) -> Features:
    """Read a layer in two dimensions, with curves approximated by segments.

    Args:
        path: A vector file, or a ZIP archive that contains one.
        layer: The layer's name. Needed if there are several, except in KML, whose layers are then concatenated.
        fields: The fields to read. None reads all.
    """
    # GDAL warns of what it repairs or drops. What it drops is an error here.
    with _translate_vector_errors(path), warnings.catch_warnings(action="ignore"):
        layers = [_read_layer(source, fields) for source in _select_layers(path, layer)]
    names = dict.fromkeys(name for features in layers for name in features.columns)
    geometries = np.concatenate([features.geometries for features in layers])
    columns = {
        name: [value for features in layers for value in features.columns.get(name, [None] * len(features.ids))]
        for name in names
    }
    for field in fields or ():
        if field not in columns and len(geometries):
            raise make_unknown_name_error(f"field of {path}:", field, read_features(path, layer).columns)
    ids = np.concatenate([features.ids for features in layers])
    return Features(ids=ids, geometries=geometries, columns=columns, crs=layers[0].crs)


@contextlib.contextmanager
def _translate_vector_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(
            f"The text {error.object[:40]!r} in {path} is not {error.encoding.upper()}. Export the layer as UTF-8 "
            "or, for a shapefile, write its true encoding, such as CP1252, in its .cpg file."
        ) from error
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, zipfile.BadZipFile, OSError) as error:
        raise InputError(f"Cannot read {path} as polygons: {error}") from error


def _list_archive_datasets(path: Path) -> list[str]:
    """Return the vector datasets in a ZIP archive, without the hidden files that macOS adds."""
    with zipfile.ZipFile(path) as archive:
        members = [PurePosixPath(name) for name in archive.namelist()]
    datasets = {member.parent if member.parent.suffix.lower() == ".gdb" else member for member in members}
    suffixes = VECTOR_SUFFIXES - {".zip"}
    names = [str(dataset) for dataset in datasets if dataset.suffix.lower() in suffixes and dataset.name[0] != "."]
    if not names:
        raise InputError(f"{path} contains no vector file. If it contains label rasters, extract them.")
    return sorted([name for name in names if not name.lower().endswith(".json")] or names)  # .json may be metadata


def _select_layers(path: Path, layer: str | None) -> list[_LayerSource]:
    members: Sequence[str | None] = _list_archive_datasets(path) if path.suffix.lower() == ".zip" else [None]
    datasets = [_LayerSource(path, member, None) for member in members]
    if layer is None and len(datasets) == 1 and datasets[0].suffix in _SINGLE_LAYER_SUFFIXES:
        return datasets
    sources = [
        _LayerSource(path, dataset.member, name)
        for dataset in datasets
        for name, geometry_type in pyogrio.list_layers(dataset.gdal_name)
        if geometry_type
    ]
    name_counts = Counter(source.layer for source in sources)
    sources_by_name = {
        str(source.layer if name_counts[source.layer] == 1 else source.member): source for source in sources
    }
    if layer is not None:
        if layer not in sources_by_name:
            raise make_unknown_name_error(f"layer of {path}:", layer, sources_by_name)
        return [sources_by_name[layer]]
    if not sources:
        raise InputError(f"{path} has no layer with geometries. Check that it is the file with the polygons.")
    if len(sources) > 1 and not (len(datasets) == 1 and datasets[0].suffix in _KML_SUFFIXES):
        raise InputError(
            f"{path} has {len(sources)} layers with geometries: {', '.join(sources_by_name)}. "
            'Choose one with layer = "..." in dataset.toml, or with --layer for `mir init`.'
        )
    return sources


def _read_layer(source: _LayerSource, fields: Sequence[str] | None) -> Features:
    is_shapefile = source.suffix == ".shp"
    if is_shapefile and not source.member:
        _check_shapefile_size(source.path)
    stored_names = None if fields is None else [*fields, *(name.encode().decode("latin-1") for name in fields)]
    metadata, ids, wkb, arrays = pyogrio.raw.read(
        source.gdal_name, layer=source.layer, columns=stored_names, force_2d=True, return_fids=True
    )
    if wkb is None:
        raise InputError(f"{source.path} has no geometries. Check that it is the file with the polygons.")
    geometries = _parse_geometries(source.path, ids, wkb)
    if source.suffix in (".geojson", ".json"):
        content = source.read_bytes()
        if b'"FeatureCollection"' in content:  # Esri JSON and TopoJSON have the same suffix.
            check_geojson_features(source.path, content, shapely.get_num_coordinates(geometries))
    columns = {name: array.tolist() for name, array in zip(metadata["fields"], arrays, strict=True)}
    if is_shapefile:
        columns = {_decode_utf8(name): list(map(_decode_utf8, values)) for name, values in columns.items()}
    if source.suffix in _KML_SUFFIXES:
        columns.setdefault(KML_GROUP_FIELD, [source.layer] * len(ids))
    crs = CRS.from_user_input(metadata["crs"]) if metadata["crs"] else None
    return Features(ids=ids, geometries=geometries, columns=columns, crs=crs)


def _parse_geometries(path: Path, ids: np.ndarray, wkb: np.ndarray) -> np.ndarray:
    try:
        geometries = shapely.from_wkb(wkb, on_invalid="fix")
    except NotImplementedError as error:
        raise InputError(f"{path} has geometries that are not polygons: {error}. Convert them first.") from error
    is_malformed = shapely.is_missing(geometries) & wkb.astype(bool)
    coordinates, feature_indices = shapely.get_coordinates(geometries, return_index=True)
    is_malformed[feature_indices[~np.isfinite(coordinates).all(axis=1)]] = True
    if is_malformed.any():
        raise InputError(
            f"{path}: {is_malformed.sum()} geometries are malformed (feature ids {ids[is_malformed][:8].tolist()}): "
            "a ring has too few vertices, a coordinate is not a number, or it is a 3D surface. Repair or delete them."
        )
    return geometries


def _check_shapefile_size(path: Path) -> None:
    """Refuse a truncated .shp, whose missing geometries GDAL returns as null."""
    with path.open("rb") as file:
        expected_size = 2 * int.from_bytes(file.read(28)[24:], "big")
    actual_size = path.stat().st_size
    if actual_size < expected_size:
        raise InputError(f"{path} has {actual_size:,} bytes, but its header declares {expected_size:,}. Copy it again.")


def _decode_utf8(value: Any) -> Any:
    """Undo GDAL's Latin-1 default for a shapefile with no .cpg. Latin-1 text is almost never valid UTF-8."""
    if isinstance(value, str) and not value.isascii():
        with contextlib.suppress(UnicodeError):
            return value.encode("latin-1").decode()
    return value

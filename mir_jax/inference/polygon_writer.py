"""Write the polygons of finished maps. They are traced on a whole map, so none is cut at a window's edge."""

import contextlib
import itertools
import json
import sqlite3
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from rasterio import features
from rasterio.crs import CRS

from mir_jax.data.rasters import open_raster, translate_read_errors
from mir_jax.inference.digests import store_digest
from mir_jax.inference.georeference import Georeference, PixelAreas
from mir_jax.inference.outputs import escape_control_characters, translate_library_errors
from mir_jax.inference.polygon_coordinates import is_geojson, transform_polygons
from mir_jax.legend import Legend

_LAYER = "classes"
_BATCH_SIZE = 10_000


@dataclass(frozen=True)
class PolygonSource:
    """A map to trace."""

    map_path: Path
    image_name: str
    georeference: Georeference


@dataclass(frozen=True)
class _FeatureBatch:
    geometries: np.ndarray
    columns: dict[str, np.ndarray]


def write_polygons(
    path: Path, sources: Sequence[PolygonSource], crs: CRS | None, legend: Legend, min_area: float
) -> None:
    """Trace maps into one layer, verify it, and store its digest.

    Args:
        path: The `.gpkg` or `.geojson` file to create, in a staging directory.
        sources: The maps.
        crs: The result of `choose_polygon_crs`.
        legend: The model's classes. Background and nodata get no polygons.
        min_area: Smaller polygons are omitted. In square metres, or in pixels if their ground size is unknown.

    Raises:
        OSError: If a write failed.
    """
    names = {map_class.value: escape_control_characters(map_class.name) for map_class in legend.classes}

    def iterate_batches() -> Generator[_FeatureBatch]:
        for source in sources:
            image_name = escape_control_characters(source.image_name)
            for polygons, values, areas in _trace_map(source, names, min_area):
                parts, indices, fractions = transform_polygons(
                    polygons, source.georeference, crs, cut_at_antimeridian=is_geojson(path)
                )
                class_names = [names[value] for value in values[indices]]
                yield _create_batch(parts, class_names, values[indices], areas[indices] * fractions, image_name)

    errors = (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, sqlite3.Error)
    with translate_library_errors(path.parent, errors), contextlib.closing(iterate_batches()) as batches:
        if is_geojson(path):
            _write_geojson(path, batches)
        else:
            _write_geopackage(path, batches, crs)
        store_digest(path)


def _create_batch(
    polygons: Iterable, class_names: Sequence[str], values: Iterable, areas: Iterable, image_name: str
) -> _FeatureBatch:
    columns = {
        "class": np.array(class_names, object),
        "value": np.array(values, np.int32),
        "area": np.array(areas, float),
        "image": np.full(len(class_names), image_name, object),
    }
    return _FeatureBatch(np.array(polygons, object), columns)


def _trace_map(
    source: PolygonSource, names: dict[int, str], min_area: float
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield batches of polygons in pixel coordinates, with their map values and areas."""
    pixel_areas = PixelAreas(source.georeference)
    with open_raster(source.map_path) as raster, translate_read_errors(source.map_path):
        shapes = (
            (shapely.geometry.shape(geometry), int(value))
            for geometry, value in features.shapes(rasterio.band(raster, 1))
            if value in names
        )
        for batch in itertools.batched(shapes, _BATCH_SIZE, strict=False):
            polygons, values = zip(*batch, strict=True)
            polygons = shapely.transform(polygons, lambda points: np.round(~raster.transform @ tuple(points.T)).T)
            rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
            ring_areas = pixel_areas.measure_rings(*shapely.get_coordinates(rings, return_index=True))
            is_exterior = np.diff(polygon_indices, prepend=-1) > 0
            areas = np.bincount(polygon_indices, np.where(is_exterior, ring_areas, -ring_areas))
            is_kept = areas >= min_area * (1 - 1e-6)  # Rounding must not drop a polygon of exactly `min_area`.
            if is_kept.any():
                yield polygons[is_kept], np.array(values)[is_kept], areas[is_kept]


def _write_geojson(path: Path, batches: Iterable[_FeatureBatch]) -> None:
    """Write one feature a line. GDAL would need all of them in memory, and does not report every failed write."""
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(f'{{"type": "FeatureCollection", "name": "{_LAYER}", "features": [')
        separator = "\n"
        for batch in batches:
            rows = zip(*(column.tolist() for column in batch.columns.values()), strict=True)
            for geometry, row in zip(shapely.to_geojson(batch.geometries), rows, strict=True):
                properties = json.dumps(dict(zip(batch.columns, row, strict=True)), ensure_ascii=False)
                file.write(f'{separator}{{"type": "Feature", "properties": {properties}, "geometry": {geometry}}}')
                separator = ",\n"
        file.write("\n]}\n")


def _write_geopackage(path: Path, batches: Iterator[_FeatureBatch], crs: CRS | None) -> None:
    first_batch = next(batches, _create_batch([], [], [], [], ""))
    feature_count = 0
    batch_bounds = []
    for batch in itertools.chain([first_batch], batches):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            pyogrio.raw.write(
                path,
                shapely.to_wkb(batch.geometries),
                list(batch.columns.values()),
                list(batch.columns),
                layer=_LAYER,
                driver="GPKG",
                geometry_type="Polygon",
                crs=crs.to_wkt() if crs else None,
                append=batch is not first_batch,
            )
        feature_count += len(batch.geometries)
        if feature_count:
            batch_bounds.append(shapely.box(*shapely.total_bounds(batch.geometries)))
    _verify_geopackage(path, feature_count, shapely.total_bounds(batch_bounds) if batch_bounds else None)


def _verify_geopackage(path: Path, feature_count: int, bounds: np.ndarray | None) -> None:
    """Check what GDAL writes as it closes the file, without reporting a failure: counts, extent and spatial index."""
    queries = [
        f"SELECT count(*) FROM {_LAYER}",
        f"SELECT count(*) FROM rtree_{_LAYER}_geom",
        "SELECT feature_count FROM gpkg_ogr_contents",
    ]
    with contextlib.closing(sqlite3.connect(path)) as database:
        stored_bounds = np.array(database.execute("SELECT min_x, min_y, max_x, max_y FROM gpkg_contents").fetchone())
        is_complete = (
            database.execute("PRAGMA quick_check").fetchall() == [("ok",)]
            and all(database.execute(query).fetchall() == [(feature_count,)] for query in queries)
            and (bounds is None or np.allclose(stored_bounds.astype(float), bounds, rtol=1e-6))
        )
    if not is_complete:
        raise OSError("its features do not read back as written")

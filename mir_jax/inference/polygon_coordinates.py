"""Choose the CRS of a polygon file, and take polygons from pixel coordinates into it."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from mir_jax.data.grid import transform_points
from mir_jax.errors import InputError
from mir_jax.inference.georeference import Georeference

_SAMPLES_PER_SIDE = 9
_MAX_SEGMENT_PIXELS = 32
_POLAR_LATITUDE = 85
_MAX_STEP_RATIO = 20  # A larger step between neighbouring samples, relative to the median, is a discontinuity.
_DEGREE_DECIMALS = 9  # About 0.1 mm.


def is_geojson(path: Path) -> bool:
    """Return whether the polygon file `path` is GeoJSON, as opposed to a GeoPackage."""
    return path.suffix.lower() == ".geojson"


def choose_polygon_crs(path: Path, georeferences: Mapping[str, Georeference]) -> CRS | None:
    """Return the CRS of the polygon file: WGS 84 for GeoJSON, else that of the first image.

    Args:
        path: The `.gpkg` or `.geojson` file.
        georeferences: That of each image, by its name.

    Raises:
        InputError: If the polygons of some image would have no correct coordinates in that CRS.
    """
    first_name, first = next(iter(georeferences.items()))
    crs = CRS.from_epsg(4326) if is_geojson(path) else first.crs
    for name, georeference in georeferences.items():
        if georeference.rpcs and not georeference.grid.is_georeferenced and not georeference.control_points:
            raise InputError(
                f"{name} is located only by RPCs, which need an elevation model, so its polygons cannot be written "
                f"to {path}. Orthorectify it first, for example with gdalwarp -rpc."
            )
        samples = _sample_coordinates(georeference)
        if not np.isfinite(samples).all():
            raise InputError(
                f"The control points of {name} define no transform, so its polygons cannot be written to {path}. "
                "Give it at least 3 that are not on one line."
            )
        if is_geojson(path):
            if not _reproject_samples(samples, georeference.crs, crs).size:
                raise InputError(
                    f"{path} would be in WGS 84 longitude and latitude, as GeoJSON requires, but {name} has no CRS "
                    "that converts to that over its whole extent. Give --polygons a .gpkg."
                )
        elif not _shares_coordinates(georeference, first, samples):
            raise InputError(
                f"{name} and {first_name} cannot share the layer in {path}: their coordinates cannot be converted to "
                "one CRS. Map them in separate commands, or, if both have a CRS on Earth, "
                "give --polygons a .geojson."
            )
    return crs


def _sample_coordinates(georeference: Georeference) -> np.ndarray:
    """Return x and y, of shape (2, count), of a lattice that covers the image."""
    columns, rows = np.meshgrid(*(np.linspace(0, size, _SAMPLES_PER_SIDE) for size in georeference.grid.shape[::-1]))
    return georeference.transform_pixels(columns.ravel(), rows.ravel())


def _reproject_samples(samples: np.ndarray, source: CRS | None, target: CRS | None) -> np.ndarray:
    """Return `samples` in `target`, or an empty array unless all of them can be converted."""
    if source and target:
        points = samples if source == target else transform_points(source, target, *samples)
        if np.isfinite(points).all() and not (target.is_geographic and np.abs(points[1]).max() > 91):
            return points
    return np.empty((2, 0))


def _shares_coordinates(georeference: Georeference, first: Georeference, samples: np.ndarray) -> bool:
    """Return whether an image converts to the CRS of `first` continuously and without loss."""
    if not georeference.crs or not first.crs:
        are_located = [item.grid.is_georeferenced or item.uses_control_points for item in (georeference, first)]
        return not georeference.crs and not first.crs and are_located[0] == are_located[1]
    if georeference.crs == first.crs:
        return True
    points = _reproject_samples(samples, georeference.crs, first.crs)
    if not points.size:
        return False
    errors = transform_points(first.crs, georeference.crs, *points) - samples
    if georeference.crs.is_geographic:
        errors[0] = (errors[0] + 180) % 360 - 180
    pixel_side = math.dist(samples[:, 0], samples[:, -1]) / math.hypot(*georeference.grid.shape)
    lattice = points.reshape(2, _SAMPLES_PER_SIDE, _SAMPLES_PER_SIDE)
    steps = [np.hypot(*np.diff(lattice, axis=axis)) for axis in (1, 2)]
    is_continuous = all(step.max() < _MAX_STEP_RATIO * np.median(step) for step in steps)
    return is_continuous and bool(np.abs(errors).max() < pixel_side)


def transform_polygons(
    polygons: np.ndarray, georeference: Georeference, crs: CRS | None, *, cut_at_antimeridian: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert `polygons` to `crs`, with counterclockwise exterior rings.

    Args:
        polygons: Shapely polygons in pixel coordinates.
        georeference: That of their map.
        crs: The result of `choose_polygon_crs`.
        cut_at_antimeridian: Whether to keep longitudes within 180 degrees, as RFC 7946 requires.

    Returns:
        The converted polygons, the index in `polygons` that each comes from, and its fraction of that one's area.
    """
    is_reprojected = bool(crs) and crs != georeference.crs

    def transform_vertices(vertices: np.ndarray) -> np.ndarray:
        points = georeference.transform_pixels(*vertices.T)
        if is_reprojected:
            points = transform_points(georeference.crs, crs, *points)
        if cut_at_antimeridian:
            points = np.round([points[0], points[1].clip(-90, 90)], _DEGREE_DECIMALS)
        return points.T

    if is_reprojected or georeference.uses_control_points or cut_at_antimeridian:
        # Straight edges become curves, most of all near a pole, and no segment may span 180 degrees.
        latitudes = _reproject_samples(_sample_coordinates(georeference), georeference.crs, CRS.from_epsg(4326))[1]
        is_polar = (np.abs(latitudes) > _POLAR_LATITUDE).any()
        max_length = np.clip(max(georeference.grid.shape) // 4, 1, 1 if is_polar else _MAX_SEGMENT_PIXELS)
        polygons = shapely.segmentize(polygons, max_length)
    polygons = shapely.transform(polygons, transform_vertices)
    west, _, east, _ = shapely.bounds(polygons).T
    is_cut = cut_at_antimeridian & ((west < -180) | (east > 180) | (east - west > 180))
    polygons[is_cut] = [_cut_polygon(polygon) for polygon in polygons[is_cut]]
    parts, indices = shapely.get_parts(polygons, return_index=True)
    weights = np.ones(len(parts))
    weights[is_cut[indices]] = _measure_spherical_areas(parts[is_cut[indices]])
    return shapely.orient_polygons(parts), indices, weights / np.bincount(indices, weights)[indices]


def _measure_spherical_areas(polygons: np.ndarray) -> np.ndarray:
    """Return the areas of `polygons` in degrees, up to a constant factor."""
    return shapely.area(
        shapely.transform(polygons, lambda points: np.c_[points[:, 0], np.sin(np.radians(points[:, 1]))])
    )


def _cut_polygon(polygon: shapely.Polygon) -> shapely.Geometry:
    holes = shapely.union_all([_cut_ring(ring) for ring in polygon.interiors])
    return shapely.difference(_cut_ring(polygon.exterior), holes)


def _cut_ring(ring: shapely.LinearRing) -> shapely.Geometry:
    """Return the region inside `ring` as polygons between -180 and 180 degrees of longitude."""
    vertices = shapely.get_coordinates(ring)
    vertices[:, 0] = np.unwrap(vertices[:, 0], period=360)
    if abs(vertices[-1, 0] - vertices[0, 0]) > 180:  # The ring encloses a pole.
        pole = math.copysign(90, vertices[:, 1].mean())
        # Closing it along the meridian of the vertex nearest the pole crosses no other edge.
        nearest = np.argmax(vertices[:, 1] * pole)
        vertices = np.concatenate([vertices[nearest:], vertices[1 : nearest + 1] + vertices[-1] - vertices[0]])
        vertices = np.concatenate([vertices, [(vertices[-1, 0], pole), (vertices[0, 0], pole)]])
    region = shapely.make_valid(shapely.Polygon(vertices), method="structure", keep_collapsed=False)
    parts = []
    for turn in range(round(vertices[:, 0].min() / 360) - 1, round(vertices[:, 0].max() / 360) + 2):
        shifted = shapely.affinity.translate(region, xoff=-360 * turn)
        shifted = shapely.transform(shifted, lambda points: points.round(_DEGREE_DECIMALS))
        parts.extend(shapely.get_parts(shapely.intersection(shifted, shapely.box(-180, -90, 180, 90))))
    return shapely.union_all([part for part in parts if part.area])

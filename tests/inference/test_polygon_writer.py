"""Polygons' coordinates and ground areas, against closed forms on a sphere and GDAL's own reprojection."""

import json

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from rasterio import warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import Affine, from_origin

from mir_jax.data.grid import Grid
from mir_jax.errors import InputError
from mir_jax.inference.georeference import Georeference, PixelAreas
from mir_jax.inference.polygon_coordinates import choose_polygon_crs
from mir_jax.inference.polygon_writer import PolygonSource, write_polygons
from mir_jax.legend import LabelScheme, Legend
from tests.files import UTM, write_raster

SIDE = 64
RADIUS = 6_371_000
SCHEME = LabelScheme(classes={"field": (1,), "forest": (2,), "water": (3,)})
LEGEND = Legend.create_empty(SCHEME).add_classes(list(SCHEME.classes), SCHEME)
VALUES = np.random.default_rng(0).integers(0, 4, (16, 16), np.uint8).repeat(4, 0).repeat(4, 1)
VALUES[6:-6, 6:-6] = 1  # Encloses the centre, with holes.
VALUES[20:24, 8:-8] = 2
VALUES[40:44, 10:14] = 0


def create_grid(crs, transform):
    return Georeference(Grid(SIDE, SIDE, crs and CRS.from_user_input(crs), transform))


def create_control_points(west, corners=((0, 0), (0, SIDE), (SIDE, 0), (SIDE, SIDE))):
    points = [
        GroundControlPoint(row, column, (west + column / 1000 + 180) % 360 - 180, 45 - row / 2000)
        for row, column in corners
    ]
    return Georeference(Grid(SIDE, SIDE), points, CRS.from_epsg(4326))


def create_rpcs():
    names = [f"{axis}_{kind}" for axis in ("height", "lat", "long", "line", "samp") for kind in ("off", "scale")]
    coefficients = {f"{axis}_{kind}_coeff": [1.0] * 20 for axis in ("line", "samp") for kind in ("num", "den")}
    return Georeference(Grid(SIDE, SIDE), rpcs=RPC(**dict.fromkeys(names, 1.0), **coefficients))


GEOREFERENCES = {
    "utm33": create_grid(UTM["crs"], UTM["transform"]),
    "utm34": create_grid("EPSG:32634", UTM["transform"]),
    "fiji": create_grid("EPSG:32760", from_origin(819_400, 8_140_000, 10, 10)),
    "degrees past 180": create_grid("EPSG:4326", from_origin(179.97, 10, 0.001, 0.001)),
    "global": create_grid("EPSG:4326", from_origin(-180, 90, 360 / SIDE, 180 / SIDE)),
    "south pole": create_grid("EPSG:3031", from_origin(-31_300, 32_600, 1000, 1000)),
    "mercator": create_grid("EPSG:3857", from_origin(19e6, -2e6, 10, 10)),
    "90 degrees from utm33": create_grid("EPSG:4326", from_origin(105, 0.01, 0.0001, 0.0001)),
    "control points": create_control_points(15),
    "control points across 180": create_control_points(179.97),
    "collinear control points": create_control_points(15, [(0, 0), (1, 1), (2, 2)]),
    "rpcs": create_rpcs(),
    "plain": Georeference(Grid(SIDE, SIDE)),
    "world file": create_grid(None, UTM["transform"]),
    "local": create_grid('LOCAL_CS["site",UNIT["metre",1]]', UTM["transform"]),
    "mars": create_grid("+proj=eqc +R=3396190 +units=m", from_origin(0, 0, 2, 2)),
    "off the disk": create_grid("+proj=geos +h=35785831 +ellps=WGS84", from_origin(5.4e6, 5.4e6, 10, 10)),
}


def trace_values(path, georeferences, values=VALUES, min_area=0):
    """Write the polygons of one map for each georeference, and return their geometries, values and areas."""
    sources = [
        PolygonSource(write_raster(path.with_name(f"{name}.tif"), values, **item.get_raster_options()), name, item)
        for name, item in georeferences.items()
    ]
    write_polygons(path, sources, choose_polygon_crs(path, georeferences), LEGEND, min_area)
    _, _, geometries, (_, polygon_values, areas, _) = pyogrio.raw.read(path)
    return shapely.from_wkb(geometries), polygon_values, areas


def look_up_values(geometries, values, xs, ys):
    """Return the sum of the values of the polygons that contain each point."""
    point_indices, indices = shapely.STRtree(geometries).query(shapely.points(xs, ys), "within")
    return np.bincount(point_indices, values[indices], len(xs))


def get_pixel_centres(name):
    rows, columns = np.indices(VALUES.shape).reshape(2, -1) + 0.5
    georeference = GEOREFERENCES[name]
    if georeference.control_points:
        return georeference.control_points[0].x + columns / 1000, 45 - rows / 2000
    return georeference.grid.transform @ (columns, rows)


@pytest.mark.parametrize(
    "name", ["utm33", "fiji", "degrees past 180", "global", "south pole", "control points", "control points across 180"]
)
def test_geojson_follows_rfc_7946(tmp_path, name):
    geometries, values, areas = trace_values(tmp_path / "p.geojson", {name: GEOREFERENCES[name]})
    assert "crs" not in json.loads((tmp_path / "p.geojson").read_text())
    assert shapely.is_valid(geometries).all()
    assert all(polygon.exterior.is_ccw for polygon in geometries)
    assert (np.abs(shapely.total_bounds(geometries)) <= [180, 90, 180, 90]).all()
    longitudes, latitudes = np.array(warp.transform(GEOREFERENCES[name].crs, "EPSG:4326", *get_pixel_centres(name)))
    actual = look_up_values(geometries, values, (longitudes + 180) % 360 - 180, latitudes)
    np.testing.assert_array_equal(actual, VALUES.ravel())
    if name not in ("global", "south pole"):
        west, _, east, _ = shapely.bounds(geometries).T
        assert (east - west).max() < 0.1
        scales = areas / shapely.area(geometries)
        np.testing.assert_allclose(scales, scales.mean(), rtol=1e-3)


@pytest.mark.parametrize("names", [["utm33", "utm34", "control points"], ["control points", "utm33"], ["local"]])
def test_geopackage_uses_first_crs(tmp_path, names):
    geometries, values, _ = trace_values(tmp_path / "p.gpkg", {name: GEOREFERENCES[name] for name in names})
    crs = CRS.from_user_input(pyogrio.read_info(tmp_path / "p.gpkg")["crs"])
    for name in names:
        centres = get_pixel_centres(name)
        centres = centres if name == names[0] else warp.transform(GEOREFERENCES[name].crs, crs, *centres)
        np.testing.assert_array_equal(look_up_values(geometries, values, *centres), VALUES.ravel())


@pytest.mark.parametrize(
    ("path", "names", "message"),
    [
        *(("p.geojson", [name], "WGS 84") for name in ("plain", "world file", "local", "mars", "off the disk")),
        *(("p.gpkg", ["utm33", name], "cannot share") for name in ("plain", "world file", "local", "mars")),
        ("p.gpkg", ["plain", "utm33"], "cannot share"),
        ("p.gpkg", ["plain", "world file"], "cannot share"),
        ("p.gpkg", ["mercator", "fiji"], "cannot share"),
        ("p.gpkg", ["utm33", "90 degrees from utm33"], "cannot share"),
        ("p.gpkg", ["rpcs"], "Orthorectify"),
        ("p.gpkg", ["collinear control points"], "define no transform"),
    ],
)
def test_unplaceable_polygons_are_refused(tmp_path, path, names, message):
    with pytest.raises(InputError, match=message):
        choose_polygon_crs(tmp_path / path, {name: GEOREFERENCES[name] for name in names})


@pytest.mark.parametrize("projection", ["longlat", "merc"])
def test_areas_are_true_ground_areas(tmp_path, projection):
    """The scenes span tens of degrees of latitude, so their central pixel is unlike the others."""
    step = 0.5 if projection == "longlat" else 60_000
    top = 75 if projection == "longlat" else 11e6
    georeference = create_grid(f"+proj={projection} +R={RADIUS}", from_origin(0, top, step, step))
    edges = top - step * np.arange(SIDE + 1)
    sines = np.sin(np.radians(edges)) if projection == "longlat" else np.tanh(edges / RADIUS)
    width = np.radians(step) if projection == "longlat" else step / RADIUS
    pixel_areas = np.broadcast_to((RADIUS**2 * width * -np.diff(sines))[:, None], VALUES.shape)
    expected = np.bincount(VALUES.ravel(), pixel_areas.ravel())

    strip_areas = [PixelAreas(georeference).sum_by_value(VALUES[top : top + 27], top) for top in (0, 27, 54)]
    np.testing.assert_allclose(sum(strip_areas)[:4], expected, rtol=1e-4)
    geometries, _, areas = trace_values(tmp_path / "p.gpkg", {"scene": georeference})
    masks = [rasterio.features.rasterize([g], VALUES.shape, transform=georeference.grid.transform) for g in geometries]
    np.testing.assert_allclose(areas, [(mask * pixel_areas).sum() for mask in masks], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "pixel_area"),
    [("plain", 1), ("world file", 1), ("local", 4), ("mars", 4), ("control points", 78.87 * 55.566)],
)
def test_min_area_uses_ground_units(tmp_path, name, pixel_area):
    _, _, areas = trace_values(tmp_path / "p.gpkg", {name: GEOREFERENCES[name]}, min_area=20 * pixel_area)
    shapes = rasterio.features.shapes(VALUES, VALUES > 0, transform=Affine.identity())
    pixel_counts = np.array([shapely.geometry.shape(shape).area for shape, _ in shapes])
    np.testing.assert_allclose(np.sort(areas), np.sort(pixel_counts[pixel_counts >= 20]) * pixel_area, rtol=1e-3)


def test_ring_across_windows_has_one_hole(tmp_path):
    distances = np.hypot(*np.mgrid[-64:64, -64:64])
    values = np.uint8(3 * ((distances > 20) & (distances < 40)))
    values[0, 0] = 2
    georeference = Georeference(Grid(128, 128, CRS.from_user_input(UTM["crs"]), UTM["transform"]))
    [ring], _, _ = trace_values(tmp_path / "p.gpkg", {"scene": georeference}, values, min_area=10)
    assert len(ring.interiors) == 1
    assert ring.area == 4 * (values == 3).sum()

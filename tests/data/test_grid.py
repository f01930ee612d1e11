import numpy as np
import pytest
from rasterio import CRS
from rasterio.transform import from_origin

from mir_jax.data.grid import Grid

GEOSTATIONARY = "+proj=geos +h=35785831 +ellps=WGS84"


def create_grid(crs, origin, pixel_size):
    return Grid(8, 8, CRS.from_user_input(crs), from_origin(*origin, pixel_size, pixel_size))


@pytest.mark.parametrize(
    ("crs", "origin", "pixel_size", "expected"),
    [
        ("EPSG:32633", (500_000, 5e6), 2, 2),
        ("EPSG:3857", (0, 8_399_738), 2, 1),  # At 60 degrees north.
        ("EPSG:2263", (1e6, 2e5), 1, 0.3048),
        ("EPSG:4326", (10, 0), 1e-4, 11.09),
        ("EPSG:4326", (200, 0), 1e-4, 11.09),
        ("EPSG:27572", (600_000, 2_200_000), 5, 5),  # Its geographic CRS is in grads.
        ("+proj=eqc +R=3396190 +units=m", (0, 0), 10, 10),
        ("+proj=longlat +R=3396190", (0, 0), 1e-4, 3396190 * np.radians(1e-4)),
        (GEOSTATIONARY, (5.4e6, 5.4e6), 10, 10),  # Off the Earth's disk.
    ],
)
def test_resolution_is_measured_on_ground(crs, origin, pixel_size, expected):
    assert create_grid(crs, origin, pixel_size).resolution == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("crs", ['LOCAL_CS["site",UNIT["metre",1]]', "EPSG:4326"])
def test_undefined_resolution_is_none(crs):
    assert create_grid(crs, (500_000, 5e6), 2).resolution is None


def test_pixel_width_shrinks_with_latitude():
    assert create_grid("EPSG:4326", (15, 78), 1e-4).pixel_size == pytest.approx((11.165, 2.322), rel=1e-3)


def test_area_is_nan_outside_projection_domain():
    areas = create_grid(GEOSTATIONARY, (0, 0), 1000).measure_pixel_areas(np.array([0.5, 9000]), np.array([0.5, 0.5]))
    np.testing.assert_allclose(areas, [1e6, np.nan], rtol=1e-3)

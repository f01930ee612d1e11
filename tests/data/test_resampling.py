import numpy as np
import pytest
import rasterio
from rasterio.enums import Resampling
from rasterio.windows import Window

from mir_jax.data import resampling
from mir_jax.data.images import RasterImage
from tests.data.imagery import read_whole
from tests.files import UTM, generate_noise, write_raster


def open_resampled(path, *factors, bands=None):
    image = RasterImage([path], bands)
    image.resample(*factors)
    return image


@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("factors", [(0.25, 0.25), (0.37, 0.7), (2, 2), (3.3, 1.4)])
def test_resampling_matches_gdal(tmp_path, monkeypatch, factors, dtype):
    monkeypatch.setattr(resampling, "_CHUNK_VALUE_COUNT", 2000)
    path = write_raster(tmp_path / "a.tif", generate_noise(3, 60, 80, dtype=dtype), **UTM)
    image = open_resampled(path, *factors)
    with rasterio.open(path) as raster:
        method = Resampling.average if factors[0] < 1 else Resampling.bilinear
        expected = raster.read(out_shape=image.grid.shape, resampling=method)
    pixels, valid = read_whole(image)
    assert valid.all()
    assert pixels.dtype == dtype
    np.testing.assert_allclose(pixels.astype(float), expected, atol=1 if dtype == "u1" else 1e-3)
    np.testing.assert_array_equal(image.read(Window(3, 5, 9, 7))[0], pixels[:, 5:12, 3:12])


@pytest.mark.parametrize("factor", [0.5, 2])
def test_selected_alpha_band_weights_nothing(tmp_path, factor):
    pixels = np.full((4, 16, 16), 100, "u1")
    pixels[3, :, :8] = 0
    path = write_raster(tmp_path / "a.tif", pixels, colorinterp=["red", "green", "blue", "alpha"], **UTM)
    actual, valid = read_whole(open_resampled(path, factor, bands=[1, 2, 3, 4]))
    assert (actual[:3] == 100).all()
    assert valid.all()


def test_overviews_are_not_read(tmp_path):
    pixels = generate_noise(3, 64, 64)
    path = write_raster(tmp_path / "a.tif", pixels, **UTM)
    with rasterio.open(path, "r+") as raster:
        raster.build_overviews([2, 4], Resampling.nearest)
    actual, _ = read_whole(open_resampled(path, 0.25))
    np.testing.assert_allclose(actual, pixels.reshape(3, 16, 4, 16, 4).mean((2, 4)), atol=0.5)


@pytest.mark.parametrize(("factor", "nodata_column_count"), [(0.25, 2), (3, 30)])
@pytest.mark.parametrize("fill_value", [np.nan, -9999, 0])
def test_nodata_does_not_bleed(tmp_path, factor, nodata_column_count, fill_value):
    pixels = np.full((3, 32, 32), 500, "f4")
    pixels[..., :10] = fill_value
    actual, valid = read_whole(open_resampled(write_raster(tmp_path / "a.tif", pixels, **UTM), factor))
    np.testing.assert_allclose(actual[:, valid], 500, rtol=1e-6)
    assert (valid == (np.arange(valid.shape[1]) >= nodata_column_count)).all()

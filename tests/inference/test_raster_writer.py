import contextlib
import warnings

import numpy as np
import pytest
import rasterio
import rasterio.shutil

from mir_jax.inference.digests import has_valid_digest, store_digest
from mir_jax.inference.raster_writer import RasterProfile, RasterWriter, downsample_average, downsample_nearest
from tests.files import UTM


def write_rows(path, pixels, downsample=downsample_nearest, split_rows=()):
    nodata = np.nan if pixels.dtype.kind == "f" else 255
    profile = RasterProfile(
        shape=pixels.shape, dtype=pixels.dtype, nodata=nodata, georeference=UTM, tags={"A": "b"}, downsample=downsample
    )
    with contextlib.closing(RasterWriter(path, path.parent, profile)) as writer:
        for rows in np.split(pixels, split_rows, axis=1):
            writer.append_rows(rows)
        writer.finish()


@pytest.mark.parametrize("shape", [(1, 1), (513, 1), (1, 1100), (1027, 37), (2051, 130)])
def test_overviews_ignore_strip_boundaries(tmp_path, shape):
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 256, (1, *shape), np.uint8)
    split_rows = np.unique(generator.integers(1, shape[0], 40)) if shape[0] > 1 else []
    write_rows(tmp_path / "map.tif", pixels, split_rows=split_rows)
    store_digest(tmp_path / "map.tif")
    assert has_valid_digest(tmp_path / "map.tif")
    assert [path.name for path in tmp_path.iterdir()] == ["map.tif"]
    with rasterio.open(tmp_path / "map.tif") as raster:
        np.testing.assert_array_equal(raster.read(), pixels)
        overview_count = len(raster.overviews(1))
    assert overview_count == max(0, np.ceil(np.log2(max(shape) / 512)))
    for index in range(overview_count):
        with rasterio.open(tmp_path / "map.tif", overview_level=index) as overview:
            np.testing.assert_array_equal(overview.read(), pixels[:, :: 2 << index, :: 2 << index])


def test_average_overview_skips_nodata(tmp_path):
    pixels = np.random.default_rng(0).random((2, 600, 20), np.float32)
    pixels[pixels < 0.4] = np.nan
    pixels[:, :256] = np.nan
    write_rows(tmp_path / "probabilities.tif", pixels, downsample_average, [101, 102])
    with warnings.catch_warnings(action="ignore"):
        expected = np.nanmean(pixels.reshape(2, 300, 2, 10, 2), axis=(2, 4))
    with rasterio.open(tmp_path / "probabilities.tif", overview_level=0) as overview:
        np.testing.assert_allclose(overview.read(), expected, rtol=1e-6)


@pytest.mark.parametrize("suffix", ["", ".ovr"])
def test_silently_lost_block_is_detected(tmp_path, monkeypatch, suffix):
    copy_raster = rasterio.shutil.copy

    def lose_block_then_copy(plain, *arguments, **options):
        with rasterio.open(plain.name + suffix, "r+") as raster:
            raster.write(np.full((8, 8), 255, np.uint8), 1, window=((0, 8), (0, 8)))
        copy_raster(plain.name, *arguments, **options)

    monkeypatch.setattr(rasterio.shutil, "copy", lose_block_then_copy)
    with pytest.raises(OSError, match="pixels do not read back"):
        write_rows(tmp_path / "map.tif", np.ones((1, 600, 20), np.uint8))

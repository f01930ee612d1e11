import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import rasterio
import rasterio.shutil
from rasterio import warp
from rasterio.transform import Affine, from_origin
from rasterio.windows import Window

from mir_jax import InputError
from mir_jax.data.images import RasterImage
from mir_jax.data.rasters import get_image_stem, get_local_path
from tests.data.imagery import generate_scene, read_whole, write_scene
from tests.files import UTM, generate_noise, write_raster

LEFT = np.arange(8)[None].repeat(8, 0) < 4
RGBA = ["red", "green", "blue", "alpha"]


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (np.where(LEFT, np.nan, generate_noise(3, 8, 8)).astype("f4"), {}),
        (np.where(LEFT, -9999, generate_noise(3, 8, 8, dtype="i2")), {"nodata": -9999}),
        (np.where([LEFT, LEFT & False], -77, generate_noise(2, 8, 8, dtype="i2")), {"nodata": -77}),
        (np.uint8([0 * LEFT, 40 * ~LEFT, 90 * ~LEFT]), {"nodata": 0}),
        (np.uint8([*generate_noise(3, 8, 8), 255 * ~LEFT]), {"colorinterp": RGBA}),
        (np.uint8(~LEFT), {"palette": {0: (0, 0, 0, 0), 1: (9, 8, 7, 255)}, "nodata": 0}),
    ],
    ids=["nan", "-9999", "nodata in one band", "a valid pixel with a zero", "alpha", "palette"],
)
def test_nodata_is_invalid(tmp_path, array, options):
    _, valid = read_whole(RasterImage([write_raster(tmp_path / "a.tif", array, **options)]))
    np.testing.assert_array_equal(valid, ~LEFT)


@pytest.mark.parametrize(("value", "tag"), [(np.finfo("f4").min, -3.40282e38), (-1234.5677, -1234.568), (-0.1, -0.1)])
def test_rounded_nodata_matches_gdal_mask(tmp_path, value, tag):
    path = write_raster(tmp_path / "a.tif", np.where(LEFT, value, generate_noise(3, 8, 8)).astype("f4"), nodata=tag)
    with rasterio.open(path) as raster:
        np.testing.assert_array_equal(raster.read_masks(1) > 0, ~LEFT)
    np.testing.assert_array_equal(read_whole(RasterImage([path]))[1], ~LEFT)


@pytest.mark.parametrize("last_band", [np.full((8, 8), 7, "f4"), generate_noise(8, 8, dtype="u2")])
def test_stack_nodata_needs_no_tag_in_every_file(tmp_path, last_band):
    pixels = generate_noise(3, 8, 8, dtype="u2")
    pixels[:, 3, 3] = 0
    pixels[0, 5, 5] = 0
    paths = [write_raster(tmp_path / f"{index}.tif", band, nodata=0) for index, band in enumerate(pixels)]
    _, valid = read_whole(RasterImage([*paths, write_raster(tmp_path / "last.tif", last_band)]))
    assert np.argwhere(~valid).tolist() == [[3, 3]]


def test_nodata_option_yields_to_tag(tmp_path):
    pixels = np.where(LEFT, 5, np.full((3, 8, 8), 6, "u2"))
    untagged = RasterImage([write_raster(tmp_path / "a.tif", pixels)], nodata=5)
    tagged = RasterImage([write_raster(tmp_path / "b.tif", pixels, nodata=6)], nodata=5)
    np.testing.assert_array_equal(read_whole(untagged)[1], ~LEFT)
    np.testing.assert_array_equal(read_whole(tagged)[1], LEFT)


def test_mask_band_marks_nodata(tmp_path):
    with rasterio.open(write_raster(tmp_path / "a.tif", generate_noise(3, 8, 8)), "r+") as raster:
        raster.write_mask(~LEFT)
    np.testing.assert_array_equal(read_whole(RasterImage([tmp_path / "a.tif"]))[1], ~LEFT)


def test_stack_selects_bands_across_files(tmp_path):
    array = generate_noise(3, 8, 8)
    paths = [write_raster(tmp_path / f"{index}.tif", band, **UTM) for index, band in enumerate(array)]
    np.testing.assert_array_equal(read_whole(RasterImage(paths, [3, 1]))[0], array[[2, 0]])


@pytest.mark.parametrize(
    ("side", "profile", "message"),
    [(8, UTM | {"transform": from_origin(0, 9, 2, 2)}, "do not overlap"), (4, {}, "differ in size or georeference")],
)
def test_unalignable_stack_is_refused(tmp_path, side, profile, message):
    first = write_raster(tmp_path / "a.tif", generate_noise(8, 8), **UTM)
    with pytest.raises(InputError, match=message):
        RasterImage([first, write_raster(tmp_path / "b.tif", generate_noise(side, side), **profile)])


def test_stack_is_aligned_to_finest_grid(tmp_path):
    fine = generate_noise(40, 40, dtype="u2")
    coarse = generate_noise(2, 20, 18, dtype="f4") + 0.5
    coarse[:, 10, 10] = -5
    transform = UTM["transform"] @ Affine.translation(4, 0) @ Affine.scale(2)
    coarse_path = write_raster(tmp_path / "coarse.tif", coarse, nodata=-5, **UTM | {"transform": transform})
    image = RasterImage([coarse_path, write_raster(tmp_path / "fine.tif", fine, **UTM)])
    pixels, valid = read_whole(image)
    expected = coarse.repeat(2, 1).repeat(2, 2)
    assert image.native_grid.transform == UTM["transform"]
    np.testing.assert_array_equal(pixels[:2, :, 4:], expected)
    np.testing.assert_array_equal(pixels[2], fine)
    np.testing.assert_array_equal(valid, np.pad(expected[0] != -5, [(0, 0), (4, 0)]))
    np.testing.assert_array_equal(image.read(Window(7, 9, 11, 13))[0], pixels[:, 9:22, 7:18])
    assert not image.read(Window(0, 0, 1, 5))[1].any()


def test_stack_is_aligned_across_crss(tmp_path):
    transform = from_origin(14.99, 45.16, 1e-4, 1e-4)
    longitudes = np.tile(1e-4 * (np.arange(200, dtype="f4") + 0.5), (200, 1))
    geographic = write_raster(tmp_path / "a.tif", longitudes, crs="EPSG:4326", transform=transform)
    pixels, valid = read_whole(
        RasterImage([geographic, write_raster(tmp_path / "b.tif", generate_noise(9, 90), **UTM)])
    )
    expected, _ = warp.transform(UTM["crs"], "EPSG:4326", 500_001 + 2 * np.arange(90), [4_999_999] * 90)
    assert valid.all()
    np.testing.assert_allclose(pixels[0, 0], np.array(expected) - 14.99, atol=5.1e-5)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, orientation, suffix):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    path = tmp_path / f"a.{suffix}"
    PIL.Image.fromarray(generate_noise(24, 40)).save(path, exif=exif)
    expected = np.array(PIL.ImageOps.exif_transpose(PIL.Image.open(path)), int)
    image = RasterImage([path])
    assert image.native_grid.shape == expected.shape
    np.testing.assert_allclose(image.read(Window(3, 5, 11, 7))[0][0], expected[5:12, 3:14], atol=1)


def test_world_file_overrides_exif(tmp_path):
    exif = PIL.Image.Exif()
    exif[274] = 6
    PIL.Image.fromarray(generate_noise(24, 40)).save(tmp_path / "a.jpg", exif=exif)
    (tmp_path / "a.jgw").write_text("2\n0\n0\n-2\n500001\n4999999\n")
    assert RasterImage([tmp_path / "a.jpg"]).native_grid.shape == (24, 40)


@pytest.fixture
def netcdf_path(tmp_path):
    source = write_scene(tmp_path / "a.tif", generate_scene().astype("i2"), scale=1e-4)
    rasterio.shutil.copy(source, tmp_path / "a.nc", driver="netCDF", format="NC4", write_bottomup="NO")
    return tmp_path / "a.nc"


def test_netcdf_variables_are_bands(netcdf_path):
    image = RasterImage([netcdf_path])
    np.testing.assert_array_equal(read_whole(image)[0], generate_scene())
    assert image.files == [netcdf_path]
    assert image.native_grid.transform == UTM["transform"]
    assert image.band_names == ("Band1", "Band2", "Band3", "Band4")
    assert image.units.scales == pytest.approx([1e-4] * 4)


@pytest.mark.parametrize("name", ['NETCDF:"a.nc":Band2', "netcdf:a.nc:Band2", 'HDF5:"a.nc"://Band2'])
def test_subdataset_is_read(netcdf_path, name):
    path = netcdf_path.parent / name
    np.testing.assert_array_equal(read_whole(RasterImage([path]))[0], generate_scene()[1:2])
    assert get_local_path(path) == netcdf_path
    assert get_image_stem(path) == "a_Band2"


def test_subdataset_needs_local_file(tmp_path):
    with pytest.raises(InputError, match=r"missing\.nc does not exist"):
        RasterImage([tmp_path / 'NETCDF:"missing.nc":red'])


def test_container_of_different_grids_lists_subdatasets(tmp_path):
    for table, side in (("first", 8), ("second", 16)):
        options = {"driver": "GPKG", "raster_table": table, "append_subdataset": "YES"}
        write_raster(tmp_path / "a.gpkg", generate_noise(side, side), **options, **UTM)
    with pytest.raises(InputError, match=r"different grids.*GPKG:.*first, GPKG:.*second"):
        RasterImage([tmp_path / "a.gpkg"])
    assert RasterImage([tmp_path / "GPKG:a.gpkg:second"]).grid.shape == (16, 16)


@pytest.mark.parametrize("name", ["a.tif", "a.jpg", "a.png"])
def test_truncated_image_is_refused(tmp_path, name):
    path = write_raster(tmp_path / name, generate_noise(3, 200, 200))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        read_whole(RasterImage([path]))


@pytest.mark.parametrize(("side", "band_count", "message"), [(600_000, 1, "500,000 a side"), (8, 513, "limit is 512")])
def test_oversized_image_is_refused(tmp_path, side, band_count, message):
    body = "".join(f'<VRTRasterBand dataType="Byte" band="{index + 1}"/>' for index in range(band_count))
    (tmp_path / "a.vrt").write_text(f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}">{body}</VRTDataset>')
    with pytest.raises(InputError, match=message):
        RasterImage([tmp_path / "a.vrt"])

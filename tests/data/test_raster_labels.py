import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from rasterio import warp
from rasterio.transform import Affine

from mir_jax import InputError
from mir_jax.data.scenes import check_label_overlap, read_dataset_file
from mir_jax.legend import IGNORE
from tests.files import UTM, create_box, generate_noise, read_labels, write_raster, write_toml

LEGEND = "ignore = [255]\nbackground = [0]\n[classes]\na = 10\nb = [20, 95]"
MASK = np.uint8([0, 10, 20, 95, 255, 10]).repeat(2)[:, None].repeat(12, 1)
EXPECTED = np.uint8([0, 1, 2, 2, IGNORE, 1]).repeat(2)[:, None].repeat(12, 1)


@pytest.fixture
def directory(tmp_path):
    write_raster(tmp_path / "image.tif", generate_noise(3, 12, 12), **UTM)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "array", "options"),
    [
        ("grey.png", MASK, {}),
        ("palette.png", MASK, {"palette": {index: (index, 255 - index, 7, 255) for index in range(256)}}),
        (
            "renumbered.png",
            np.unique(MASK, return_inverse=True)[1].astype("u1"),
            {"palette": {index: (grey, grey, grey, 255) for index, grey in enumerate(np.unique(MASK).tolist())}},
        ),
        ("rgb.png", [MASK] * 3, {}),
        ("rgba.png", [*[MASK] * 3, np.full_like(MASK, 255)], {}),
        ("grey_alpha.png", [MASK, np.full_like(MASK, 255)], {}),
        ("uint16.png", MASK.astype("u2"), {}),
        ("float.tif", np.where(MASK == 255, np.nan, MASK).astype("f4"), UTM),
        ("nodata.tif", np.where(MASK == 255, -9999, MASK.astype("i2")), {"nodata": -9999, **UTM}),
        ("listed_nodata.tif", MASK, {"nodata": 0, **UTM}),
        ("half.tif", MASK[::2, ::2], {**UTM, "nodata": 0, "transform": UTM["transform"] @ Affine.scale(2)}),
    ],
)
def test_mask_encodings_give_equal_labels(directory, name, array, options):
    write_raster(directory / name, array, **options)
    np.testing.assert_array_equal(read_labels(write_toml(directory, LEGEND, labels=name)), EXPECTED)


@pytest.mark.parametrize("has_palette", [False, True])
def test_colors_are_read_as_rgb(directory, has_palette):
    colors = [(255, 255, 255), (0, 0, 255), (0, 255, 255), (0, 255, 0), (255, 255, 0), (255, 0, 0)]
    stripes = np.arange(6, dtype="u1").repeat(2)[:, None].repeat(12, 1)
    if has_palette:
        palette = {5 - index: (*color, 255) for index, color in enumerate(colors)}
        write_raster(directory / "labels.png", 5 - stripes, palette)
    else:
        write_raster(directory / "labels.png", np.moveaxis(np.uint8(colors)[stripes], -1, 0))
    legend = "[classes]\n" + "\n".join(f'c{index} = "#{bytes(color).hex()}"' for index, color in enumerate(colors))
    np.testing.assert_array_equal(read_labels(write_toml(directory, legend, labels="labels.png")), stripes + 1)


def test_jpeg_mask_requires_snap_colors(directory):
    is_top = np.arange(12)[:, None].repeat(12, 1) < 8
    write_raster(directory / "labels.jpg", np.uint8([255 * is_top, 255 * is_top, 255 * ~is_top]))
    legend = '[classes]\ncar = "#ffff00"\nbuilding = "#0000ff"'
    with pytest.raises(InputError, match=r"labels.jpg holds .* '#\w{6}' \(\d+ px\).*snap_colors"):
        read_labels(write_toml(directory, legend, labels="labels.jpg"))
    actual = read_labels(write_toml(directory, f"snap_colors = true\n{legend}", labels="labels.jpg"))
    np.testing.assert_array_equal(actual, 2 - is_top)


def test_shifted_mask_is_aligned(directory):
    write_raster(directory / "labels.tif", MASK, crs=UTM["crs"], transform=UTM["transform"] @ Affine.translation(0, 3))
    expected = np.vstack([np.full((3, 12), IGNORE), EXPECTED[:9]])
    np.testing.assert_array_equal(read_labels(write_toml(directory, LEGEND)), expected)


def test_mask_in_other_crs_is_reprojected(directory):
    bounds = create_box(0, 0, 12, 12).bounds
    transform, width, height = warp.calculate_default_transform(UTM["crs"], "EPSG:4326", 120, 120, *bounds)
    mask = np.full((height, width), 255, "u1")
    warp.reproject(MASK, mask, UTM["transform"], src_crs=UTM["crs"], dst_transform=transform, dst_crs="EPSG:4326")
    write_raster(directory / "labels.tif", mask, crs="EPSG:4326", transform=transform)
    path = write_toml(directory, LEGEND)
    np.testing.assert_array_equal(read_labels(path), EXPECTED)
    check_label_overlap(read_dataset_file(path).get_split("train"))


def test_mask_longitudes_wrap_around(tmp_path):
    for name, array, west in (("image.tif", generate_noise(3, 12, 12), 190), ("labels.tif", MASK, -170)):
        write_raster(tmp_path / name, array, crs="EPSG:4326", transform=Affine(0.01, 0, west, 0, -0.01, -17))
    np.testing.assert_array_equal(read_labels(write_toml(tmp_path, LEGEND)), EXPECTED)


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ({}, "is 12 x 6 px but"),
        ({**UTM, "crs": 'LOCAL_CS["site",UNIT["metre",1]]'}, "no transformation from the CRS of .*labels.tif"),
        ({**UTM, "crs": "+proj=eqc +R=3396190"}, "no transformation"),
        ({**UTM, "crs": "EPSG:32634"}, "labels.tif touches none of its images"),
    ],
)
def test_unalignable_mask_is_rejected(directory, profile, message):
    write_raster(directory / "labels.tif", MASK[:6], **profile)
    with pytest.raises(InputError, match=message):
        check_label_overlap(read_dataset_file(write_toml(directory, LEGEND)).get_split("train"))


@pytest.mark.parametrize(
    ("orientation", "mask_form"),
    [(orientation, form) for orientation in (2, 3, 6, 7) for form in ("tagged", "displayed")] + [(8, "stored")],
)
def test_mask_follows_exif_orientation(tmp_path, orientation, mask_form):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    PIL.Image.fromarray(generate_noise(6, 10, 3)).save(tmp_path / "image.jpg", exif=exif)
    stored = PIL.Image.fromarray(generate_noise(6, 10, top=3))
    stored.save(tmp_path / "tagged.png", exif=exif)
    stored.save(tmp_path / "stored.png")
    with PIL.Image.open(tmp_path / "tagged.png") as tagged:
        expected = np.array(PIL.ImageOps.exif_transpose(tagged))
    write_raster(tmp_path / "displayed.png", expected)
    actual = read_labels(write_toml(tmp_path, "[classes]\na = 1\nb = 2", "image.jpg", f"{mask_form}.png"))
    np.testing.assert_array_equal(actual, expected)

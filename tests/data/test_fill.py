import numpy as np
import PIL.Image
import pytest

from mir_jax.data import fill
from mir_jax.data.images import ArrayImage, RasterImage
from mir_jax.data.synthetic import generate_landscape
from tests.data.imagery import generate_scene, read_whole
from tests.files import UTM, read_raster, write_raster

ROWS, COLUMNS = np.indices((60, 60))
BORDERS = {
    "left": COLUMNS < 4,
    "top": ROWS < 2,
    "corner": ROWS + COLUMNS > 95,
    "collar": np.abs(ROWS - 30) + np.abs(COLUMNS - 30) > 32,
}
RGB = generate_landscape(0, 60)[0]


def read_validity(path, pixels, nodata=None, **profile):
    return read_whole(RasterImage([write_raster(path, pixels, **profile)], nodata=nodata))[1]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize(
    ("pixels", "value"),
    [
        (generate_scene(), 0),
        (generate_scene(), 65535),
        (generate_scene()[:1], 0),
        (generate_scene().astype("i2"), -9999),
        (generate_scene().astype("f4") / 1e4, -9999),
        (generate_scene().astype("f4") / 1e4, -3.4e38),
        (RGB, 0),
        (RGB, 255),
    ],
)
def test_undeclared_border_is_nodata(tmp_path, monkeypatch, pixels, value, border, is_large):
    if is_large:
        monkeypatch.setattr(fill, "SMALL_IMAGE_VALUE_COUNT", 0)
    valid = read_validity(tmp_path / "a.tif", np.where(BORDERS[border], value, pixels), **UTM)
    np.testing.assert_array_equal(valid, ~BORDERS[border])


@pytest.mark.parametrize("pixels", [RGB, generate_scene()])
def test_notch_in_edge_is_nodata(tmp_path, pixels):
    is_notch = (ROWS < 6) & (abs(COLUMNS - 30) < 6)
    np.testing.assert_array_equal(read_validity(tmp_path / "a.tif", np.where(is_notch, 0, pixels), **UTM), ~is_notch)


def test_array_border_is_nodata():
    _, valid = read_whole(ArrayImage(np.where(BORDERS["left"], 0, generate_scene()), detect_fill=True))
    np.testing.assert_array_equal(valid, ~BORDERS["left"])


def test_border_in_one_product_of_stack(tmp_path):
    optical = write_raster(tmp_path / "a.tif", np.where(BORDERS["left"], 0, generate_scene()), **UTM)
    height = write_raster(tmp_path / "b.tif", np.float32(ROWS > 30), **UTM)
    np.testing.assert_array_equal(read_whole(RasterImage([optical, height]))[1], ~BORDERS["left"])


def test_nodata_option_disables_detection(tmp_path):
    assert read_validity(tmp_path / "a.tif", np.where(BORDERS["left"], 0, RGB), nodata=np.nan, **UTM).all()


@pytest.mark.parametrize(
    "pixels",
    [
        np.zeros((3, 60, 60), "u1"),
        np.uint8([(6 * (ROWS + COLUMNS - 15)).clip(0, 255)] * 3),
        np.where((abs(ROWS - 30) < 9) & (abs(COLUMNS - 30) < 9), 0, RGB),
        np.float32(9 * ((ROWS % 12 > 6) & (COLUMNS % 12 > 6))),
    ],
    ids=["constant", "clipped shadow and highlight", "interior", "building heights"],
)
def test_clipped_values_are_data(tmp_path, pixels):
    assert read_validity(tmp_path / "a.tif", pixels, **UTM).all()


@pytest.mark.parametrize(("name", "value"), [("a.jpg", 0), ("a.png", 255)])
def test_photograph_background_is_data(tmp_path, name, value):
    PIL.Image.fromarray(np.where(COLUMNS < 32, value, RGB).transpose(1, 2, 0)).save(tmp_path / name)
    assert read_whole(RasterImage([tmp_path / name]))[1].all()


def test_real_crops_have_no_border(real_data):
    paths = [*real_data.glob("new-brunswick/*.tif"), *real_data.glob("spacenet/SN*.tif")]
    assert len(paths) == 4
    for path in paths:
        for rows in np.array_split(read_raster(path), 2, axis=1):
            for crop in np.array_split(rows, 2, axis=2):
                image = ArrayImage(crop, detect_fill=True)
                image._has_georeference = True
                assert image.fill_value is None

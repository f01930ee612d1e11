import tomllib

import numpy as np
import pytest

import mir_jax
from tests.files import UTM, create_box, generate_noise, read_raster, write_polygons, write_raster

BOXES = [create_box(0, 0, 2, 2), create_box(4, 4, 5, 5)]


@pytest.fixture
def image(tmp_path):
    return write_raster(tmp_path / "image.tif", generate_noise(3, 8, 8), **UTM)


def inspect_training_split(path):
    description = mir_jax.inspect(path)
    assert description["problems"] == []
    return description["splits"]["train"]


def test_init_pairs_directories(tmp_path):
    for number, values in ((7, [0, 10]), (12, [255, 95])):
        write_raster(tmp_path / f"images/sat_{number}.tif", generate_noise(3, 1, 2))
        write_raster(tmp_path / f"masks/{number}_mask.png", np.uint8([values]))
    mir_jax.init(tmp_path / "images", tmp_path / "masks", out=tmp_path)
    description = mir_jax.inspect(tmp_path)
    assert description["problems"] == []
    assert description["splits"] == {
        "train": {"scenes": 2, "pixels": {"class_10": 1, "class_95": 1}, "background": 1, "ignored": 1, "nodata": 0}
    }
    with pytest.raises(mir_jax.InputError, match="exists already"):
        mir_jax.init(tmp_path / "images", tmp_path / "masks", out=tmp_path)


def test_init_preserves_special_characters(tmp_path, image):
    names = ['a "b" \\ $x$', "forêt"]
    labels = write_polygons(tmp_path / "labels.gpkg", BOXES, note=["x", "y"], Class=names)
    mir_jax.init(image, labels, out=tmp_path, unlabelled="ignore")
    description = mir_jax.inspect(tmp_path, sheet=tmp_path / "sheet.png")
    assert description["splits"]["train"]["pixels"] == dict(zip(names, [4, 1], strict=True))
    assert description["resolution"] == 2.001
    assert read_raster(tmp_path / "sheet.png").std() > 30


def test_init_leaves_unlabelled_undecided(tmp_path, image):
    mir_jax.init(image, write_polygons(tmp_path / "labels.gpkg", BOXES), out=tmp_path)
    assert "must say what lies outside" in mir_jax.inspect(tmp_path)["problems"][0]


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["water", "soil"], {}, {"soil": 1, "water": 4}),
        (["water", "soil"], {"field": "none"}, {"class_1": 5}),
        (["open\x0bwater\x7f", "森林\n"], {}, {"open water": 4, "森林": 1}),
        (["open\twater", "Open water"], {}, {"Open water": 5}),
        (["nodata", "ignore"], {}, {"class_nodata": 4}),
    ],
)
def test_init_names_classes_from_field(tmp_path, image, values, options, expected):
    labels = write_polygons(tmp_path / "labels.gpkg", BOXES, name=values)
    mir_jax.init(image, labels, out=tmp_path, unlabelled="ignore", **options)
    assert inspect_training_split(tmp_path)["pixels"] == expected


def test_init_selects_layer(tmp_path, image):
    for layer, box in zip(("old", "new"), BOXES, strict=True):
        labels = write_polygons(tmp_path / "labels.gpkg", [box], layer=layer)
    with pytest.raises(mir_jax.InputError, match="--layer"):
        mir_jax.init(image, labels, out=tmp_path)
    mir_jax.init(image, labels, out=tmp_path, layer="new", unlabelled="ignore")
    assert inspect_training_split(tmp_path)["pixels"] == {"class_1": 1}


@pytest.mark.parametrize(
    ("values", "nodata", "unlabelled", "meaning"),
    [
        ([1, 2], None, None, "ignored"),
        ([1, 2], None, "background", "background"),
        ([1, 1], None, None, "background"),
        ([1, 1], None, "ignore", "ignored"),
        ([1, 2] * 4, None, None, "background"),
        ([1, 1], 0, None, "ignored"),
        ([1, 1], 0, "background", "background"),
    ],
)
def test_init_interprets_raster_zeros(tmp_path, image, values, nodata, unlabelled, meaning):
    mask = np.pad(np.uint8(values), (0, 64 - len(values))).reshape(8, 8)
    labels = write_raster(tmp_path / "labels.tif", mask, nodata=nodata, **UTM)
    result = mir_jax.init(image, labels, out=tmp_path, unlabelled=unlabelled)
    assert inspect_training_split(tmp_path)[meaning] == 64 - len(values)
    assert result["to_do"][0].startswith("0 ") == (unlabelled is None)


@pytest.mark.parametrize("labels", ["training_data.shp", "training_data.gtif"])
def test_landsat_labels_match_published_raster(real_data, tmp_path, labels):
    directory = real_data / "landsat7"
    options = {"field": "id", "unlabelled": "ignore"} if labels.endswith(".shp") else {}
    mir_jax.init(directory / "LE70220491999322EDC01_stack.gtif", directory / labels, out=tmp_path, **options)
    split = inspect_training_split(tmp_path)
    expected = np.bincount(read_raster(directory / "training_data.gtif").ravel()).tolist()
    assert [split["ignored"], *split["pixels"].values()] == expected


@pytest.mark.parametrize(
    ("images", "labels", "field", "class_count"),
    [
        ("landsat7/*_stack.gtif", "landsat7/training_data.shp", "class", 5),
        ("new-brunswick", "new-brunswick/BakerLake_2017_clipped.gpkg", "Quatreclasses", 4),
        ("spacenet/sample_geotiff.tif", "spacenet/geotiff_labels.geojson", None, 1),
        ("sparse/para-sentinel2/image.tif", "sparse/para-sentinel2/labels.gpkg", "class", 4),
        ("sparse/slovenia/image.tif", "sparse/slovenia/labels.gpkg", "LULC_ID", 5),
    ],
)
def test_init_describes_real_polygons(real_data, tmp_path, images, labels, field, class_count):
    result = mir_jax.init(real_data / images, real_data / labels, out=tmp_path, unlabelled="ignore")
    assert tomllib.loads((tmp_path / "dataset.toml").read_text())["train"][0].get("field") == field
    assert len(result["classes"]) == class_count
    assert all(inspect_training_split(tmp_path)["pixels"].values())

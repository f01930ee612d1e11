import numpy as np
import pytest
import shapely
from rasterio import warp
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine
from rasterio.windows import Window

from mir_jax import InputError
from mir_jax.data.scenes import check_label_overlap, read_dataset_file
from mir_jax.legend import IGNORE
from tests.files import UTM, create_box, generate_noise, read_labels, write_polygons, write_raster, write_toml

pytestmark = pytest.mark.filterwarnings("ignore:'crs' was not provided")

LEGEND = "ignore = [255]\nbackground = [0]\n[classes]\na = 10\nb = [20, 95]"
SPARSE = 'field = "class"\nunlabelled = "ignore"\n'
DENSE = 'field = "class"\nunlabelled = "background"\n'
LOCAL_CRS = 'LOCAL_CS["site",UNIT["metre",1]]'
SQUARE = create_box(0, 0, 2, 2)


@pytest.fixture
def directory(tmp_path):
    write_raster(tmp_path / "image.tif", generate_noise(3, 12, 12), **UTM)
    return tmp_path


def reproject(shape, target_crs="EPSG:4326", source_crs=UTM["crs"]):
    return shapely.transform(shape, lambda points: np.transpose(warp.transform(source_crs, target_crs, *points.T)))


def write_dataset(directory, shapes, values, crs=UTM["crs"], entry=DENSE, images="image.tif"):
    write_polygons(directory / "labels.gpkg", shapes, crs, **{"class": values})
    return write_toml(directory, LEGEND, images, "labels.gpkg", entry)


def read_polygon_indices(path, scene_index=0):
    scene = read_dataset_file(path).get_split("train")[scene_index]
    with scene.open_image() as image:
        return scene.open_labels(image, image.grid).read_polygon_indices(Window(0, 0, *image.grid.shape[::-1]))


def locate_pixel_centers(profile, shape, crs):
    """The independent reference transforms the pixels to the polygons' CRS, where the product does the reverse."""
    rows, columns = np.indices(shape).reshape(2, -1) + 0.5
    return np.reshape(warp.transform(profile["crs"], crs, *(profile["transform"] @ (columns, rows))), (2, *shape))


def create_profile(crs, longitude, latitude, pixel_size):
    """Return the georeference of a 64 px image centred on a point."""
    (x,), (y,) = warp.transform("EPSG:4326", crs, [longitude], [latitude])
    return {"crs": crs, "transform": Affine(pixel_size, 0, x - 32 * pixel_size, 0, -pixel_size, y + 32 * pixel_size)}


@pytest.mark.parametrize("name", ["labels.gpkg", "labels.geojson", "labels.shp"])
@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:4326"])
@pytest.mark.parametrize("values", [[20, 10], ["20", "10"], [20.0, 10.0]])
def test_formats_and_crss_give_equal_labels(directory, name, crs, values):
    shapes = reproject([create_box(4, 4, 6, 7), create_box(2, 3, 9, 10)], crs)
    write_polygons(directory / name, shapes, crs, **{"class": values})
    expected = np.full((12, 12), IGNORE)
    expected[2:9, 3:10] = 1
    expected[4:6, 4:7] = 2
    np.testing.assert_array_equal(read_labels(write_toml(directory, LEGEND, labels=name, entry=SPARSE)), expected)


@pytest.mark.parametrize("collection_type", [shapely.MultiPolygon, shapely.GeometryCollection])
def test_smallest_part_takes_precedence(directory, collection_type):
    parts = [create_box(1, 1, 3, 3), create_box(6, 0, 12, 12)]
    if collection_type is shapely.GeometryCollection:
        parts = [shapely.MultiPolygon(parts), create_box(0, 8, 5, 11).boundary]
    expected = np.zeros((12, 12))
    expected[:5, :5] = 1
    expected[1:3, 1:3] = expected[6:] = 2
    path = write_dataset(directory, [collection_type(parts), create_box(0, 0, 5, 5)], [20, 10])
    np.testing.assert_array_equal(read_labels(path), expected)
    assert len({*read_polygon_indices(path)[expected == 2]}) == 2


def test_self_intersecting_polygon_is_repaired(directory):
    bow_tie = shapely.Polygon([UTM["transform"] @ point for point in ((0, 0), (12, 12), (12, 0), (0, 12))])
    path = write_dataset(directory, [bow_tie, create_box(5, 0, 7, 2)], [10, 20])
    labels = read_labels(path)
    assert (labels == 2).sum() == 4
    assert labels[[6, 6, 0], [3, 10, 6]].tolist() == [1, 1, 0]
    assert len({*read_polygon_indices(path)[labels == 1]}) == 1


@pytest.mark.parametrize(
    ("image_crs", "longitude", "latitude", "pixel_size"),
    [
        ("EPSG:32633", 15, 45, 10),
        ("EPSG:32633", 19, 75, 3000),
        ("EPSG:32760", 180, -15, 10),
        ("EPSG:3857", 180, -15, 10),
        ("EPSG:4326", 180, -15, 1e-4),
        ("EPSG:4269", 180, 45, 1e-4),
        ("EPSG:3413", 0, 90, 60_000),
        ("EPSG:3031", 0, -90, 60_000),
        ("EPSG:4269", 180, 0, 2.8),
    ],
)
def test_global_layer_matches_pixel_centers(tmp_path, image_crs, longitude, latitude, pixel_size):
    """A checkerboard of 15-degree squares has long edges, squares that do not project, the antimeridian and poles."""
    profile = create_profile(image_crs, longitude, latitude, pixel_size)
    profile["transform"] @= Affine.translation(0.2, 0.3)
    write_raster(tmp_path / "image.tif", generate_noise(3, 64, 64), **profile)
    cells = [(column, row) for column in range(-12, 12) for row in range(-6, 6)]
    shapes = [shapely.box(15 * column, 15 * row, 15 * column + 15, 15 * row + 15) for column, row in cells]
    path = write_dataset(tmp_path, shapes, [10 + 10 * (sum(cell) % 2) for cell in cells], "EPSG:4326")
    expected = 1 + (locate_pixel_centers(profile, (64, 64), "EPSG:4326") // 15).sum(axis=0) % 2
    assert {*expected.ravel()} == {1, 2}
    assert (read_labels(path) != expected).mean() < (0.005 if pixel_size > 100 else 1e-9)


def test_long_edges_stay_straight_in_file_crs(tmp_path):
    write_raster(tmp_path / "image.tif", generate_noise(3, 64, 64), **create_profile(UTM["crs"], 15, 45, 10))
    path = write_dataset(
        tmp_path, [shapely.box(14.5, 45, 15.5, 46), shapely.box(14.5, 44, 15.5, 45)], [10, 20], "EPSG:4326"
    )
    np.testing.assert_array_equal(read_labels(path), np.repeat([1, 2], 32 * 64).reshape(64, 64))


@pytest.mark.parametrize("image_crs", ["EPSG:32760", "EPSG:4326"])
@pytest.mark.parametrize("form", ["split", "wrapped", "continuous", "projected"])
def test_antimeridian_polygon_has_one_index(tmp_path, image_crs, form):
    profile = create_profile(image_crs, 180, -17, 1e-4 if image_crs == "EPSG:4326" else 10)
    write_raster(tmp_path / "image.tif", generate_noise(3, 64, 64), **profile)
    south = -17.001
    north = -16.999
    shape = {
        "split": shapely.MultiPolygon(shapely.box([179.999, -180], south, [180, -179.998], north)),
        "wrapped": shapely.box(179.999, south, -179.998, north),
        "continuous": shapely.box(179.999, south, 180.002, north),
        "projected": reproject(shapely.box(179.999, south, 180.002, north), "EPSG:32701", "EPSG:4326"),
    }[form]
    path = write_dataset(tmp_path, [shape], [10], "EPSG:32701" if form == "projected" else "EPSG:4326")
    longitudes, latitudes = locate_pixel_centers(profile, (64, 64), "EPSG:4326")
    expected = shapely.contains_xy(shapely.box(179.999, south, 180.002, north), longitudes % 360, latitudes)
    assert expected.sum() >= 600
    np.testing.assert_array_equal(read_labels(path), expected)
    np.testing.assert_array_equal(read_polygon_indices(path), expected - 1)
    check_label_overlap(read_dataset_file(path).get_split("train"))


def test_local_polygons_label_global_image(tmp_path):
    profile = {"crs": "EPSG:4326", "transform": Affine(2, 0, -180, 0, -2, 90)}
    write_raster(tmp_path / "image.tif", generate_noise(3, 90, 180), **profile)
    shape = reproject(shapely.box(12, 60, 18, 70).segmentize(1), UTM["crs"], "EPSG:4326")
    expected = np.zeros((90, 180))
    expected[10:15, 96:99] = 1
    np.testing.assert_array_equal(read_labels(write_dataset(tmp_path, [shape], [10])), expected)


def test_polygon_indices_agree_between_images(directory):
    transform = UTM["transform"] @ Affine.translation(6, 0)
    write_raster(directory / "image2.tif", generate_noise(3, 12, 12), crs="EPSG:25833", transform=transform)
    write_polygons(directory / "area.gpkg", [create_box(0, 0, 11, 18)])
    shapes = [create_box(0, 0, 2, 2), create_box(4, 4, 12, 9), create_box(0, 14, 3, 18)]
    path = write_dataset(directory, shapes, [10, 10, 10], entry=DENSE + 'area = "area.gpkg"', images="image*.tif")
    expected = np.full((12, 18), -1)
    expected[4:11, 4:9] = 0
    expected[:3, 14:] = 1
    expected[:2, :2] = 2
    np.testing.assert_array_equal(read_polygon_indices(path, 0), expected[:, :12])
    np.testing.assert_array_equal(read_polygon_indices(path, 1), expected[:, 6:])
    assert len({scene.label_source for scene in read_dataset_file(path).get_split("train")}) == 1


@pytest.mark.parametrize(("entry", "subpixel_label"), [(SPARSE, 2), (DENSE, 0)])
def test_subpixel_polygon_labels_sparse_data(directory, entry, subpixel_label):
    shapes = [create_box(8.1, 8.1, 8.3, 8.3), create_box(1.1, 1.1, 1.3, 1.3), create_box(5.4, 5.4, 6.45, 6.45), SQUARE]
    expected = np.full((12, 12), IGNORE if entry == SPARSE else 0)
    expected[:2, :2] = 1
    expected[5, 5] = 2
    expected[8, 8] = subpixel_label
    np.testing.assert_array_equal(
        read_labels(write_dataset(directory, shapes, [20, 20, 20, 10], entry=entry)), expected
    )


@pytest.mark.parametrize("crs", [UTM["crs"], "EPSG:4326"])
def test_control_points_locate_polygons(tmp_path, crs):
    corners = [(0, 0), (0, 12), (12, 0), (12, 12)]
    points = [GroundControlPoint(row, column, *(UTM["transform"] @ (row, column))) for row, column in corners]
    write_raster(tmp_path / "image.tif", generate_noise(3, 12, 12), gcps=points, crs=UTM["crs"])
    path = write_dataset(tmp_path, [reproject(create_box(1, 2, 3, 9), crs)], [10], crs)
    expected = np.zeros((12, 12))
    expected[2:9, 1:3] = 1  # The control points transpose the image.
    np.testing.assert_array_equal(read_labels(path), expected)
    check_label_overlap(read_dataset_file(path).get_split("train"))


@pytest.mark.parametrize(
    ("image_crs", "label_crs"),
    [(LOCAL_CRS, LOCAL_CRS), ("+proj=eqc +R=3396190", "+proj=longlat +R=3396190")],
    ids=["local", "mars"],
)
def test_non_terrestrial_crs_is_supported(tmp_path, image_crs, label_crs):
    write_raster(tmp_path / "image.tif", generate_noise(3, 12, 12), crs=image_crs, transform=UTM["transform"])
    path = write_dataset(tmp_path, [reproject(SQUARE, label_crs, image_crs)], [10], label_crs)
    assert np.argwhere(read_labels(path)).tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.mark.parametrize(("area_crs", "crs_line"), [("EPSG:4326", ""), (None, 'crs = "EPSG:32633"')])
def test_area_limits_background(directory, area_crs, crs_line):
    write_polygons(directory / "labels.gpkg", [create_box(0, 0, 2, 12)])
    write_polygons(directory / "area.geojson", [reproject(create_box(0, 0, 5, 6), area_crs or UTM["crs"])], area_crs)
    expected = np.full((12, 12), IGNORE)
    expected[:5, :6] = 0
    expected[:2, :6] = 1
    entry = f'unlabelled = "background"\narea = "area.geojson"\n{crs_line}'
    path = write_toml(directory, "[classes]\nroof = 7", labels="labels.gpkg", entry=entry)
    np.testing.assert_array_equal(read_labels(path), expected)


@pytest.mark.parametrize(
    "area", [[create_box(50, 50, 60, 60)], [create_box(-4, -4, -2, -2), create_box(0, 12, 14, 14)], []]
)
def test_disjoint_area_is_rejected(directory, area):
    write_polygons(directory / "area.gpkg", area)
    path = write_dataset(directory, [SQUARE], [10], entry=DENSE + 'area = "area.gpkg"')
    with pytest.raises(InputError, match=r"area.gpkg touches none of its train images.* x 500000 to 500024"):
        check_label_overlap(read_dataset_file(path).get_split("train"))


@pytest.mark.parametrize("y_sign", [1, -1])
def test_pixel_coordinates_accept_either_y_sign(tmp_path, y_sign):
    write_raster(tmp_path / "image.png", generate_noise(3, 4, 4))
    write_polygons(tmp_path / "labels.geojson", [shapely.box(0, 0, 2, y_sign)], None)
    entry = 'unlabelled = "background"\n'
    with pytest.raises(InputError, match='crs = "image"'):
        read_labels(write_toml(tmp_path, "[classes]\na = 1", "image.png", "labels.geojson", entry))
    path = write_toml(tmp_path, "[classes]\na = 1", "image.png", "labels.geojson", entry + 'crs = "image"')
    assert np.argwhere(read_labels(path)).tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("name", "shape", "crs", "value", "entry", "message"),
    [
        ("a.gpkg", SQUARE, UTM["crs"], 10, 'field = "class"', "must say what lies outside"),
        ("a.gpkg", SQUARE, UTM["crs"], 10, 'unlabelled = "ignore"', "must name the field"),
        ("a.gpkg", SQUARE, UTM["crs"], 10, SPARSE.replace("class", "clas"), "Did you mean 'class'"),
        ("a.gpkg", SQUARE, UTM["crs"], None, SPARSE, "is empty in 1 polygons"),
        ("a.gpkg", SQUARE, UTM["crs"], "tree", SPARSE, r"'tree' \(1 polygons\)"),
        ("a.gpkg", SQUARE.boundary, UTM["crs"], 10, SPARSE, "points or lines"),
        (
            "a.gpkg",
            create_box(50, 50, 52, 52),
            UTM["crs"],
            10,
            SPARSE,
            "touches none.* x 500100 to 500104.* x 500000 to 500024",
        ),
        ("a.gpkg", reproject(create_box(0, 13, 2, 15)), "EPSG:4326", 10, SPARSE, "touches none.* x 500026 to 500030"),
        ("a.gpkg", reproject(SQUARE), UTM["crs"], 10, SPARSE, "do not fit its CRS"),
        ("a.gpkg", SQUARE, LOCAL_CRS, 10, SPARSE, "no transformation from the CRS of .*a.gpkg"),
        ("a.gpkg", SQUARE, "+proj=eqc +R=3396190", 10, SPARSE, "no transformation"),
        ("a.gpkg", SQUARE, UTM["crs"], 10, SPARSE + 'crs = "UTM 33"', "'UTM 33' given for .* is not known"),
        ("a.geojson", SQUARE, None, 10, SPARSE, "do not fit its CRS"),
        ("a.shp", SQUARE, None, 10, SPARSE, "declares no CRS"),
    ],
)
def test_invalid_polygons_are_rejected(directory, name, shape, crs, value, entry, message):
    write_polygons(directory / name, [shape], crs, **{"class": [value]})
    with pytest.raises(InputError, match=message):
        check_label_overlap(read_dataset_file(write_toml(directory, LEGEND, labels=name, entry=entry)).splits["train"])
    if crs is None:
        path = write_toml(directory, LEGEND, labels=name, entry=entry + 'crs = "EPSG:32633"')
        assert (read_labels(path) == 1).sum() == 4


def test_multi_layer_file_requires_layer(directory):
    for layer, side in (("old", 2), ("new", 3)):
        write_polygons(directory / "a.gpkg", [create_box(0, 0, side, side)], layer=layer, **{"class": [10]})
    with pytest.raises(InputError, match="2 layers"):
        read_labels(write_toml(directory, LEGEND, labels="a.gpkg", entry=SPARSE))
    path = write_toml(directory, LEGEND, labels="a.gpkg", entry=SPARSE + 'layer = "new"')
    assert (read_labels(path) == 1).sum() == 9


@pytest.mark.parametrize("shapes", [[], [None, shapely.Polygon()]])
def test_empty_layer_is_all_background(directory, shapes):
    path = write_dataset(directory, shapes, [10] * len(shapes))
    assert not read_labels(path).any()
    check_label_overlap(read_dataset_file(path).get_split("train"))

import json
import math
import struct
import zipfile

import numpy as np
import pyogrio
import pytest
import shapely

from mir_jax import InputError
from mir_jax.data.polygons import read_polygons
from mir_jax.data.vector_files import read_features
from tests.files import write_polygons

RING = [[0, 0], [4, 0], [4, 4], [0, 4], [0, 0]]
HOLE = [[1, 1], [2, 1], [2, 2], [1, 2], [1, 1]]
SHAPES = [shapely.Polygon(RING), shapely.Polygon(HOLE)]


def create_feature(coordinates, geometry_type="Polygon", **members):
    geometry = {"type": geometry_type, "coordinates": coordinates}
    return {"type": "Feature", "properties": {"class": "a"}, "geometry": geometry, **members}


def write_geojson(path, feature, encoding="utf-8"):
    document = {"type": "FeatureCollection", "features": [create_feature([HOLE], id=1), feature]}
    path.write_text(json.dumps(document), encoding=encoding)
    return path


def write_zip(path, files, prefix=""):
    with zipfile.ZipFile(path, "a") as archive:
        for file in files:
            archive.write(file, prefix + file.name)
    return path


@pytest.mark.parametrize(
    "feature",
    [
        create_feature([RING], type="FEATURE"),
        {"properties": {}, "geometry": {"type": "Polygon", "coordinates": [RING]}},
        {"type": "Polygon", "coordinates": [RING]},
        {"type": "Feature", "properties": {}, "geomtry": {"type": "Polygon", "coordinates": [RING]}},
        create_feature([RING], geometry="POLYGON ((0 0, 4 0, 4 4, 0 0))"),
        create_feature([RING], "Polgon"),
        create_feature(RING),
        create_feature([[RING]]),
        create_feature([RING], "MultiPolygon"),
        create_feature([[RING], HOLE], "MultiPolygon"),
        create_feature([[[str(x), y] for x, y in RING]]),
        create_feature([RING, [*HOLE[:2], [None, 1], *HOLE[2:]]]),
        create_feature([[*RING[:2], [math.nan, 1], *RING[2:]]]),
        create_feature([RING[:1]]),
    ],
)
def test_malformed_geojson_feature_is_rejected(tmp_path, feature):
    with pytest.raises(InputError, match=r"a.geojson: .*(feature number 2|feature ids \[2\])"):
        read_features(write_geojson(tmp_path / "a.geojson", feature))


@pytest.mark.parametrize(
    ("feature", "area"),
    [
        (create_feature([RING[:-1]]), 17),
        (create_feature([RING], "polygon"), 17),
        (create_feature([RING], id=1), 17),
        (create_feature([[[*point, 5, 6] for point in RING]]), 17),
        (create_feature([RING], properties={"class": "a", "coordinates": "1, 2", "features": 3}), 17),
        (create_feature([]), 1),
        (create_feature([], geometry=None), 1),
    ],
)
def test_readable_geojson_feature_is_accepted(tmp_path, feature, area):
    layer = read_polygons(write_geojson(tmp_path / "a.geojson", feature, "utf-8-sig"), None, "class")
    assert shapely.area(layer.pieces).sum() == area


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("wkb", "area"),
    [
        (struct.pack("<BIIBII6d", 1, 10, 1, 1, 8, 3, 0, 0, 20, 0, 0, 0), 100 * math.pi),  # a CurvePolygon
        (struct.pack("<BIII20d", 1, 3003, 1, 5, *(value for point in RING for value in (*point, 7, 8))), 16),
    ],
    ids=["circle", "zm"],
)
def test_curves_and_zm_are_flattened(tmp_path, wkb, area):
    pyogrio.raw.write(tmp_path / "a.gpkg", np.array([wkb], object), [], [], geometry_type="Unknown", crs="EPSG:32633")
    assert shapely.area(read_polygons(tmp_path / "a.gpkg", None, None).pieces) == pytest.approx([area], rel=0.002)


@pytest.mark.parametrize("name", ["labels.shp", "labels.gpkg", "labels.geojson"])
@pytest.mark.parametrize("prefix", ["", "export/"])
def test_zipped_dataset_is_read(tmp_path, name, prefix):
    write_polygons(tmp_path / name, SHAPES, kind=["a", "b"])
    files = list(tmp_path.iterdir())
    write_zip(tmp_path / "a.zip", files, prefix)
    write_zip(tmp_path / "a.zip", files, "__MACOSX/._")
    layer = read_polygons(tmp_path / "a.zip", None, "kind")
    assert (layer.values, shapely.area(layer.pieces).tolist(), layer.crs) == (["a", "b"], [16, 1], "EPSG:32633")


def test_zip_of_several_datasets_requires_layer(tmp_path):
    write_polygons(tmp_path / "old.shp", SHAPES)
    write_polygons(tmp_path / "new.shp", SHAPES[:1])
    path = write_zip(tmp_path / "a.zip", list(tmp_path.iterdir()))
    with pytest.raises(InputError, match=r"2 layers .*: new, old"):
        read_features(path)
    assert len(read_features(path, "new").ids) == 1


@pytest.mark.parametrize("name", ["doc.kml", "a.kmz"])
def test_kml_groups_are_concatenated(tmp_path, name):
    groups = "".join(
        f"<Folder><name>{group}</name><Placemark><name>{group} 1</name><MultiGeometry>"
        "<Point><coordinates>1,1,0</coordinates></Point><Polygon><outerBoundaryIs><LinearRing><coordinates>"
        f"{' '.join(f'{x},{y},0' for x, y in ring)}</coordinates></LinearRing></outerBoundaryIs></Polygon>"
        "</MultiGeometry></Placemark></Folder>"
        for group, ring in (("forest", RING), ("water", HOLE))
    )
    (tmp_path / "doc.kml").write_text(
        f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{groups}</Document></kml>'
    )
    write_zip(tmp_path / "a.kmz", [tmp_path / "doc.kml"])
    layer = read_polygons(tmp_path / name, None, "Folder")
    assert (layer.values, shapely.area(layer.pieces).tolist()) == (["forest", "water"], [16, 1])
    assert read_polygons(tmp_path / name, "water", "Name").values == ["water 1"]


@pytest.mark.parametrize(
    ("encoding", "declared"),
    [("UTF-8", "UTF-8"), ("UTF-8", None), ("UTF-8", "ISO-8859-1"), ("CP1252", "CP1252"), ("CP1252", None)],
)
def test_shapefile_text_is_decoded(tmp_path, encoding, declared):
    path = write_encoded_shapefile(tmp_path, encoding, declared, "catégorie")
    assert read_features(path, fields=["catégorie"]).columns == {"catégorie": ["forêt", "água"]}


def test_wrong_cpg_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"a.shp is not UTF-8.*\.cpg"):
        read_features(write_encoded_shapefile(tmp_path, "CP1252", "UTF-8", "class"))


def write_encoded_shapefile(directory, encoding, declared, field):
    path = directory / "a.shp"
    columns = [np.array(["forêt", "água"], object)]
    options = {"geometry_type": "Polygon", "crs": "EPSG:4326", "encoding": encoding}
    pyogrio.raw.write(path, shapely.to_wkb(SHAPES), columns, [field], **options)
    path.with_suffix(".cpg").unlink()
    if declared:
        path.with_suffix(".cpg").write_text(declared)
    return path


@pytest.mark.parametrize(
    ("name", "truncated_name"), [("a.shp", "a.shp"), ("a.shp", "a.dbf"), ("a.geojson", "a.geojson"), ("a.zip", "a.zip")]
)
def test_truncated_file_is_rejected(tmp_path, name, truncated_name):
    write_polygons(tmp_path / "a.shp", SHAPES, kind=["a", "b"])
    write_zip(tmp_path / "a.zip", list(tmp_path.iterdir()))
    write_polygons(tmp_path / "a.geojson", SHAPES, kind=["a", "b"])
    (tmp_path / truncated_name).write_bytes((tmp_path / truncated_name).read_bytes()[:-50])
    with pytest.raises(InputError, match=name):
        read_polygons(tmp_path / name, None, "kind")


@pytest.mark.parametrize(("name", "driver"), [("a.fgb", "FlatGeobuf"), ("a.gdb", "OpenFileGDB")])
def test_flatgeobuf_and_geodatabase_are_read(tmp_path, name, driver):
    path = tmp_path / name
    options = {"driver": driver, "geometry_type": "Polygon", "crs": "EPSG:32633"}
    pyogrio.raw.write(path, shapely.to_wkb(SHAPES), [np.array(["a", "b"], object)], ["kind"], **options)
    archive = write_zip(tmp_path / "a.zip", list(path.glob("*")) or [path], "a.gdb/" * path.is_dir())
    for source in (path, archive):
        layer = read_polygons(source, None, "kind")
        assert [layer.values[index] for index in layer.value_indices] == ["a", "b"]
        assert sorted(shapely.area(layer.pieces)) == pytest.approx([1, 16])

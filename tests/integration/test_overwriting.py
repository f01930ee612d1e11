"""`predict` replaces only its own unedited outputs, and refuses before it maps."""

import contextlib
import importlib
import json
import shutil
import signal
import sqlite3
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyogrio
import pytest
import rasterio

import mir_jax
from mir_jax import InputError
from mir_jax.inference.sliding_window import SlidingWindowPredictor
from tests.files import UTM, create_box, read_raster, write_polygons, write_raster
from tests.write_faults import read_tree

STORED = Path(__file__).parents[1] / "stored/format-4"
PIXELS = read_raster(STORED / "image.png")[:, :64, :64]
EXISTING_OUTPUTS = [("map.tif", "p.gpkg"), ("map.png", "p.geojson")]


@pytest.fixture(scope="module")
def stored_model():
    return mir_jax.load(STORED / "model", precision="float32")


@pytest.fixture
def predict(stored_model, tmp_path, monkeypatch):
    """`predict(out, polygons)` maps `in.tif`, with `tmp_path` as the working directory."""
    monkeypatch.chdir(tmp_path)
    write_raster(Path("in.tif"), PIXELS, **UTM)

    def run_predict(out="map.tif", polygons="p.gpkg", images="in.tif"):
        return mir_jax.predict(stored_model, images, out, polygons=polygons, probabilities=True)

    return run_predict


@contextlib.contextmanager
def expect_refusal(message="never overwritten"):
    """Expect an `InputError` before any mapping, with the working directory unchanged."""
    before = read_tree(Path())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delattr(SlidingWindowPredictor, "iterate_strips")
        with pytest.raises(InputError, match=message):
            yield
    assert read_tree(Path()) == before


def execute_sql(statement):
    with contextlib.closing(sqlite3.connect("p.gpkg")) as database, database:
        for name in ("ST_IsEmpty", "ST_MinX", "ST_MaxX", "ST_MinY", "ST_MaxY"):  # The triggers call these.
            database.create_function(name, 1, lambda _: 0)
        database.execute(statement)


def replace_text(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new, 1))


def edit_pixel(name):
    with rasterio.open(name, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as raster:
        raster.write(np.zeros((1, 1), raster.dtypes[0]), 1, window=((0, 1), (0, 1)))


def add_raster_layer():
    options = {"driver": "GPKG", "APPEND_SUBDATASET": "YES", "RASTER_TABLE": "orthophoto"}
    write_raster(Path("p.gpkg"), PIXELS, **UTM, **options)


def write_probabilities_sidecar(content):
    text = f'<PAMDataset><PAMRasterBand band="1">{content}</PAMRasterBand></PAMDataset>'
    Path("map.probabilities.tif.aux.xml").write_text(text)


EDITS = {
    "map pixel": lambda: edit_pixel("map.tif"),
    "probability": lambda: edit_pixel("map.probabilities.tif"),
    "class name": lambda: replace_text("map.tif.aux.xml", "<Category>field", "<Category>meadow"),
    "band description": lambda: write_probabilities_sidecar("<Description>checked</Description>"),
    "sidecar metadata": lambda: write_probabilities_sidecar('<Metadata><MDI key="NOTE">checked</MDI></Metadata>'),
    "overviews": lambda: shutil.copy("in.tif", "map.tif.ovr"),
    "mask": lambda: shutil.copy("in.tif", "map.tif.msk"),
    "vector layer": lambda: write_polygons(Path("p.gpkg"), [create_box(0, 0, 2, 2)], layer="plots"),
    "raster layer": add_raster_layer,
    "style": lambda: execute_sql("CREATE TABLE layer_styles (styleQML TEXT)"),
    "view": lambda: execute_sql("CREATE VIEW large AS SELECT * FROM classes WHERE area > 100"),
    "attribute": lambda: execute_sql("UPDATE classes SET class = 'meadow' WHERE fid = 1"),
    "geometry": lambda: execute_sql("UPDATE classes SET geom = NULL WHERE fid = 1"),
    "column": lambda: execute_sql("ALTER TABLE classes ADD COLUMN note TEXT"),
    "deleted feature": lambda: execute_sql("DELETE FROM classes WHERE fid = 1"),
    "pending changes": lambda: Path("p.gpkg-wal").write_bytes(b"frames"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_output_is_preserved(predict, edit):
    predict()
    EDITS[edit]()
    with expect_refusal():
        predict()


def test_edited_geojson_is_preserved(predict):
    predict(polygons="p.geojson")
    replace_text("p.geojson", '"value": ', '"value": 1')
    with expect_refusal():
        predict(polygons="p.geojson")


def test_edit_during_mapping_is_preserved(predict, monkeypatch):
    predict()
    module = importlib.import_module("mir_jax.api.predict")
    write_map = module.write_map
    monkeypatch.setattr(module, "write_map", lambda *arguments: edit_pixel("map.tif") or write_map(*arguments))
    with pytest.raises(InputError, match="never overwritten"):
        predict()
    assert read_raster("map.tif")[0, 0] == 0


@pytest.mark.parametrize(("out", "polygons"), EXISTING_OUTPUTS)
def test_viewed_output_is_replaceable(predict, out, polygons):
    predict(out, polygons)
    expected = read_tree(Path()).keys()
    for name in (out, "map.probabilities.tif"):
        with rasterio.open(name) as raster:
            raster.stats()
        assert "STATISTICS_MEAN" in Path(f"{name}.aux.xml").read_text()
    if polygons == "p.gpkg":
        execute_sql("PRAGMA journal_mode = WAL")
        execute_sql("UPDATE gpkg_contents SET last_change = '2030-01-01T00:00:00.000Z'")
        Path("p.gpkg-wal").touch()
        Path("p.gpkg-shm").write_bytes(bytes(32768))
    predict(out, polygons)
    assert read_tree(Path()).keys() == expected


@pytest.mark.parametrize("out", ["map.tif", "map.png"])
@pytest.mark.parametrize("suffix", ["", ".aux.xml"])
def test_partly_deleted_output_is_replaceable(predict, out, suffix):
    predict(out)
    Path(out + suffix).unlink()
    predict(out)
    assert Path(out + suffix).exists()


def test_foreign_files_are_preserved(predict):
    write_raster(Path("other.tif"), PIXELS, **UTM)
    write_raster(Path("radar.tif"), np.ones((4, 4), np.complex64))
    with rasterio.open(write_raster(Path("no_digest.tif"), PIXELS[0]), "r+") as raster:
        raster.update_tags(MIR_JAX_SOURCE="0123456789abcdef")
    Path("damaged.tif").write_bytes(Path("other.tif").read_bytes()[:6])
    Path("link.tif").symlink_to("in.tif")
    write_polygons(Path("drawn.gpkg"), [create_box(0, 0, 2, 2)], name=["a"])
    write_polygons(Path("blank.gpkg"), np.array([], object), name=[])
    for out in ("in.tif", ".", "link.tif", "other.tif", "radar.tif", "no_digest.tif", "damaged.tif"):
        with expect_refusal():
            predict(out)
    for polygons in ("blank.gpkg", "drawn.gpkg"):
        with expect_refusal():
            predict(polygons=polygons)


def test_inputs_are_preserved(predict):
    predict()
    add_raster_layer()
    with expect_refusal(r"p\.gpkg is an input"):
        predict("second.tif", images="p.gpkg")
    with expect_refusal(r"map\.tif is an input"):
        predict(polygons=None, images="map.tif")


def test_unusable_polygon_path_is_refused(predict):
    with expect_refusal("Cannot write"):
        predict(polygons="in.tif/p.gpkg")
    write_raster(Path("plain.tif"), PIXELS)
    with expect_refusal("cannot share the layer"):
        predict("maps", images=["in.tif", "plain.tif"])


def test_read_failure_preserves_all_outputs(predict, stored_model):
    images = [Path("in.tif"), write_raster(Path("second.tif"), PIXELS, **UTM)]
    predict("maps", images=images)
    write_raster(images[0], PIXELS[:, ::-1], **UTM)
    images[1].write_bytes(images[1].read_bytes()[:6000])
    before = read_tree(Path())
    with pytest.raises(InputError, match=r"Cannot read .*second\.tif"):
        mir_jax.predict(stored_model, images, "maps", polygons="p.gpkg", input_check=False)
    assert read_tree(Path()) == before


def test_interrupt_leaves_no_staging(predict, monkeypatch):
    iterate_strips = SlidingWindowPredictor.iterate_strips

    def iterate_then_interrupt(*arguments):
        yield from iterate_strips(*arguments)
        signal.raise_signal(signal.SIGINT)

    before = read_tree(Path())
    monkeypatch.setattr(SlidingWindowPredictor, "iterate_strips", iterate_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        predict("new/directory")
    assert read_tree(Path()) == before


def test_control_characters_give_valid_xml(predict, tmp_path):
    model_path = shutil.copytree(STORED / "model", tmp_path / "model")
    replace_text(model_path / "model.json", '"name": "field"', f'"name": {json.dumps("open\v\0森林 <&>")}')
    for _ in range(2):
        mir_jax.predict(model_path, "in.tif", "map.tif", polygons="p.gpkg", precision="float32")
    expected = r"open\x0b\x00森林 <&>"
    assert [element.text for element in ElementTree.parse("map.tif.aux.xml").iter("Category")][1] == expected
    with rasterio.open("map.tif") as raster:
        assert raster.tags()["CLASS_1"] == expected
    assert expected in pyogrio.raw.read("p.gpkg")[3][0]

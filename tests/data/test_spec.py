import subprocess
import sys
import unicodedata

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pytest
import rasterio
import rasterio.shutil
from rasterio.windows import Window

from mir_jax import InputError
from mir_jax.data.scenes import read_dataset_file
from tests.files import UTM, generate_noise, read_labels, write_raster, write_toml

LEGEND = "[classes]\na = 1"
CLEAN = """background = ["#000000"]
[classes]
"forêt dense" = "#00ff0a"
[[train]]
images = "mes données [1]/*_é.png"
labels = "mes données [1]/*_mask.png"
"""


def list_image_names(directory, images, labels="labels.tif"):
    scenes = read_dataset_file(write_toml(directory, LEGEND, images, labels)).get_split("train")
    return [scene.path.name for scene in scenes]


def write_tagged_map(path):
    write_raster(path.with_name(".source.tif"), np.ones((2, 2), "u1"), **UTM)
    with rasterio.open(path.with_name(".source.tif"), "r+") as raster:
        raster.update_tags(MIR_JAX_SOURCE="0123")
    rasterio.shutil.copy(path.with_name(".source.tif"), path, driver="PNG" if path.suffix == ".png" else "COG")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("ff0a", "FF0A").encode(),
        lambda text: unicodedata.normalize("NFD", text).encode(),
        lambda text: text.replace("/", "\\\\").encode(),
        lambda text: text.replace('= "mes', '= "./mes').replace('["#000000"]', '"#000000"').encode(),
    ],
)
def test_toml_variants_are_equivalent(tmp_path, encode):
    write_raster(tmp_path / "mes données [1]/a_é.png", generate_noise(3, 1, 2))
    write_raster(tmp_path / "mes données [1]/a_mask.png", np.uint8([[[0, 0]], [[0, 255]], [[0, 10]]]))
    (tmp_path / "dataset.toml").write_bytes(encode(CLEAN))
    assert list(read_dataset_file(tmp_path).scheme.classes) == ["forêt dense"]
    assert read_labels(tmp_path).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("background", "backgorund"), "Did you mean 'background'"),
        (CLEAN.replace("labels", "label"), "Did you mean 'labels'"),
        (CLEAN.replace("[[train]]", "[[training]]"), "Did you mean 'train'"),
        (CLEAN.replace("[[train]]", "[train]"), r"\[\[train\]\]"),
        (CLEAN.replace('"#00ff0a"', "#00ff0a"), "not valid TOML"),
        (CLEAN.replace("#00ff0a", "#000000"), "listed for both background and forêt dense"),
        (CLEAN.replace('"#00ff0a"', "[0, 0, 255]"), '"#0000ff"'),
        (CLEAN.replace("[classes]", "[classes]\nignore = [255]"), "Move it above"),
        (CLEAN.replace("[classes]", "[classes]\nnodata = 0"), "Move it above"),
        (CLEAN.replace("t dense", r"t\u000bdense"), r"'forêt\\x0bdense' contains a control character"),
        (CLEAN.replace("t dense", r"t\ndense"), "control character"),
        (CLEAN.replace("[classes]", "[classes]\n" + "".join(f"c{i} = {i}\n" for i in range(250))), "limit is 250"),
        (CLEAN.replace("mes données [1]/*_mask.png", ""), "empty `images` or `labels`"),
        (CLEAN, "No file matches"),
    ],
)
def test_invalid_toml_is_rejected(tmp_path, text, message):
    (tmp_path / "dataset.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InputError, match=message):
        read_dataset_file(tmp_path)


def test_wildcards_pair_by_matched_text(tmp_path):
    expected = [
        ["a/1_red", "a/1_nir", "m_a_1"],
        ["a/10_red", "a/10_nir", "m_a_10"],
        ["b/1_red", "b/1_nir", "m_b_1"],
    ]
    for name in (*np.ravel(expected), "m_a_0"):
        write_raster(tmp_path / f"{name}.tif", generate_noise(2, 2))
    path = write_toml(tmp_path, LEGEND, ["*/*_red.tif", "*/*_nir.tif"], "m_*_*.tif")
    actual = [
        [str(file.relative_to(tmp_path).with_suffix("")) for file in (*scene.images, scene.label_file)]
        for scene in read_dataset_file(path).get_split("train")
    ]
    assert actual == expected


def test_wildcard_skips_sidecars_and_labels(tmp_path):
    for name in ("a.tif", "a.tif.xml", "a.TIF.AUX.XML", "a.tif.vat.dbf", "a.tfw", "a.qml", "area.shp", "labels.tif"):
        (tmp_path / name).touch()
    assert list_image_names(tmp_path, "*") == ["a.tif"]
    assert list_image_names(tmp_path, "*.tif.xml") == ["a.tif.xml"]


def test_wildcard_skips_own_outputs(tmp_path, capsys):
    write_raster(tmp_path / "scene.tif", generate_noise(3, 2, 2), **UTM)
    write_raster(tmp_path / "labels.tif", np.ones((2, 2), "u1"), **UTM)
    write_tagged_map(tmp_path / "map.tif")
    write_tagged_map(tmp_path / "map.png")
    text = PIL.PngImagePlugin.PngInfo()
    text.add_text("Software", "mir-jax picture")
    PIL.Image.new("RGB", (2, 2)).save(tmp_path / "sheet.png", pnginfo=text)
    assert list_image_names(tmp_path, "*") == ["scene.tif"]
    assert "Left out 3 of mir-jax's own outputs" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"matches only mir-jax's own outputs: .*map.png"):
        list_image_names(tmp_path, "map*")
    assert read_labels(write_toml(tmp_path, LEGEND, "*ene.tif", "map.tif")).tolist() == [[1, 1], [1, 1]]


def test_subdataset_is_an_image(tmp_path):
    pixels = generate_noise(2, 4, 4)
    write_raster(tmp_path / "labels.tif", np.ones((4, 4), "u1"), **UTM)
    (tmp_path / "data").mkdir()
    rasterio.shutil.copy(write_raster(tmp_path / "a.tif", pixels, **UTM), tmp_path / "data/a.nc", driver="netCDF")
    fingerprints = set()
    for band, images in enumerate(['NETCDF:"data/a.nc":Band1', "NETCDF:data/*.nc:Band2"]):
        (scene,) = read_dataset_file(write_toml(tmp_path, LEGEND, images)).get_split("train")
        with scene.open_image() as image:
            np.testing.assert_array_equal(image.read(Window(0, 0, 4, 4))[0][0], pixels[band])
        fingerprints.add(scene.compute_fingerprint({}))
    assert len(fingerprints) == 2


def test_nodata_key_masks_pixels(tmp_path):
    write_raster(tmp_path / "image.tif", np.uint16([[5, 7, 9]]), **UTM)
    write_raster(tmp_path / "labels.tif", np.ones((1, 3), "u1"), **UTM)
    (default_scene,) = read_dataset_file(write_toml(tmp_path, LEGEND)).get_split("train")
    (scene,) = read_dataset_file(write_toml(tmp_path, f"nodata = 7\n{LEGEND}")).get_split("train")
    with scene.open_image() as image:
        assert image.read(Window(0, 0, 3, 1))[1].tolist() == [[True, False, True]]
    assert scene.compute_fingerprint({}) != default_scene.compute_fingerprint({})


def test_raster_dataset_avoids_slow_imports(tmp_path):
    write_raster(tmp_path / "image.tif", generate_noise(3, 2, 2), **UTM)
    write_raster(tmp_path / "labels.tif", np.ones((2, 2), "u1"), **UTM)
    script = (
        "import sys; from mir_jax.data.description import describe_dataset; describe_dataset(sys.argv[1]); "
        "print(sorted({'tensorflow_datasets', 'pyogrio'} & sys.modules.keys()))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, write_toml(tmp_path, LEGEND)], text=True)
    assert output.strip() == "[]"

"""The manual's commands and code, as written, on a small network."""

import re
import shlex
import shutil
from pathlib import Path

import pyogrio
import pytest

import mir_jax
from mir_jax.cli import main
from mir_jax.data.synthetic import generate_landscape
from mir_jax.methods import METHODS
from tests.files import TINY, UTM, create_box, read_raster, write_polygons, write_raster

ROOT = Path(__file__).parents[2]


def read_commands(page):
    return re.findall(r"^mir ([^#\n]*)", (ROOT / page).read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("page", "first_file", "second_file", "expected_title"),
    [
        ("docs/guide.md", "first.gpkg", "more.gpkg", "IoU on labels not trained on"),
        ("README.md", "labels.gpkg", "water.gpkg", "IoU by cross-validation"),
    ],
)
def test_polygon_workflow(page, first_file, second_file, expected_title, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    image, labels = generate_landscape(3, 256)
    write_raster(tmp_path / "scene.tif", image, **UTM)
    layers = {first_file: {1: "field", 2: "forest"}, second_file: {3: "water"}}
    layers["check.gpkg"] = layers[first_file] | layers[second_file]
    for file, classes in layers.items():
        offsets = range(8 if file == "check.gpkg" else 0, 256, 16)
        corners = [(y, x) for y in offsets for x in offsets if labels[y + 3, x + 3] in classes]
        names = [classes[labels[y + 3, x + 3]] for y, x in corners]
        write_polygons(tmp_path / file, [create_box(y, x, y + 6, x + 6) for y, x in corners], **{"class": names})
    for command in read_commands(page):
        assert (
            main(shlex.split(re.sub("swin-t( --crop 256)?", "swin-nano --crop 64 --precision float32", command))) == 0
        )
        output = capsys.readouterr().out
        assert not command.startswith("evaluate") or expected_title in output
    predicted = read_raster(tmp_path / "map.tif")
    assert min((predicted == value)[labels == value].mean() for value in (1, 2, 3)) > 0.6
    if page == "docs/guide.md":
        assert set(pyogrio.raw.read("map.gpkg")[3][0]) == {"field", "forest", "water"}


@pytest.mark.slow
def test_few_shot_commands(dataset, tmp_path, monkeypatch, unoptimised):
    monkeypatch.chdir(shutil.copytree(dataset, tmp_path / "data"))
    small_options = " --backbone resnet-nano --crop 64 --iterations 3 --precision float32"
    for command in read_commands("docs/few-shot.md"):
        assert main(shlex.split(command + small_options * command.startswith("train"))) == 0
    assert "water" in mir_jax.load("runs/water").legend.names


def test_custom_method_example(dataset, tmp_path, monkeypatch, shallow):
    train = mir_jax.train
    small_options = {**TINY, "head": shallow(), "iterations": 3}
    monkeypatch.setattr(mir_jax, "train", lambda _, __, **options: train(dataset, tmp_path, **options, **small_options))
    monkeypatch.setitem(METHODS, "mine", None)
    exec(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)[0],
        {"__name__": "mir_jax"},
    )
    assert mir_jax.inspect(tmp_path)["settings"]["method_options"] == {"weight": 2}
    assert '"kd"' in (tmp_path / "metrics.jsonl").read_text()


def test_cited_tests_exist():
    source = "".join(file.read_text() for file in (ROOT / "tests").rglob("*.py"))
    names = re.findall(r"`(test_\w+)`", (ROOT / "docs/reliability.md").read_text())
    assert len(names) > 40
    assert [name for name in names if f"def {name}" not in source] == []


def test_python_examples(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(dataset, tmp_path / "data"))
    image, labels = generate_landscape(3, 256)
    variables = {"image": image.transpose(1, 2, 0), "labels": labels * (labels < 3), "more_labels": 3 * (labels == 3)}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(code.replace('"swin-t", crop=256', '"swin-nano", crop=64, precision="float32"'), variables)
    assert (variables["class_map"] == labels)[labels < 4].mean() > 0.85
    assert mir_jax.load("models/mine").legend.names == ["field", "forest", "water"]


def test_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / path if path else page).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {path}#{anchor}"

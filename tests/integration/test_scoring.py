"""No score on training pixels is presented as accuracy."""

import numpy as np
import pyogrio
import pytest
import shapely

import mir_jax
from mir_jax.cli import main
from mir_jax.data.synthetic import generate_landscape
from tests.files import NANO, TINY, UTM, create_box, write_polygons, write_raster, write_toml

QUICK = {**NANO, "method": "quick"}
NAMES = ["field", "forest", "water", "village"]
IMAGE, LABELS = generate_landscape(3, 128)
CORNERS = [(top, left) for top in range(0, 128, 16) for left in range(0, 128, 16)]


def write_boxes(directory, name, corners, names=None):
    """Write boxes of 6 px at `corners`, with their true classes unless `names` are given, and run `init` on them."""
    names = names or [NAMES[LABELS[top + 3, left + 3] - 1] for top, left in corners]
    boxes = [create_box(top, left, top + 6, left + 6) for top, left in corners]
    polygons = write_polygons(directory / f"{name}.gpkg", boxes, **{"class": names})
    image = write_raster(directory / "image.tif", IMAGE, **UTM)
    return mir_jax.init(image, polygons, out=directory / f"{name}.toml", unlabelled="ignore")["path"]


@pytest.fixture(scope="module")
def sparse_run(shared):
    def train(directory):
        directory.mkdir()
        mir_jax.train(write_boxes(directory, "first", CORNERS[::2]), directory / "run", **QUICK)

    return shared("sparse", train) / "run"


def test_random_labels_score_near_chance(tmp_path):
    names = np.random.default_rng(0).permutation(["a", "b"] * (len(CORNERS) // 2)).tolist()
    dataset = write_boxes(tmp_path, "random", CORNERS, names)
    scores = mir_jax.train(dataset, tmp_path / "run", **QUICK)["steps"][0]["scores"]
    assert (scores["split"], scores["pixels"]) == ("cross-validation", 36 * len(CORNERS))
    assert scores["accuracy"] < 58
    assert mir_jax.evaluate(tmp_path / "run", dataset, split="train")["accuracy"] > 65


def test_evaluate_reports_cross_validation_on_training_file(sparse_run, capsys):
    assert main(["evaluate", str(sparse_run), str(sparse_run.parent / "first.toml")]) == 0
    output = capsys.readouterr().out
    assert "IoU by cross-validation" in output
    assert f"{mir_jax.inspect(sparse_run)['training']['scores']['miou']['all']:.1f}" in output


def test_evaluate_leaves_out_trained_polygons(sparse_run, tmp_path):
    expected = mir_jax.evaluate(sparse_run, write_boxes(tmp_path, "other", CORNERS[1::2]))
    actual = mir_jax.evaluate(sparse_run, write_boxes(tmp_path, "all", CORNERS))
    assert (expected["split"], expected["pixels"]) == ("held-out", 36 * 32)
    assert "errors along outlines" in expected["note"]
    assert actual["confusion"] == expected["confusion"]
    assert "32 of 64 polygons" in actual["note"]


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_single_class_step_shows_no_accuracy(sparse_run, tmp_path, capsys, holdout):
    dataset = write_boxes(tmp_path, "more", CORNERS[1::8], ["new"] * 8)
    assert main(["learn", str(sparse_run), dataset, "--out", str(tmp_path / "run"), f"--holdout={holdout}"]) == 0
    output = capsys.readouterr().out
    assert "No accuracy is shown" in output
    assert "IoU" not in output


def test_gradient_method_shows_no_accuracy(tmp_path, shallow):
    dataset = write_boxes(tmp_path, "first", CORNERS)
    result = mir_jax.train(dataset, tmp_path / "run", head=shallow(), iterations=3, **TINY)
    for scores in (result["steps"][0]["scores"], mir_jax.evaluate(tmp_path / "run", dataset)):
        assert (scores["split"], scores["miou"]["all"]) == ("none", None)


def write_test_split(directory, header, labels=LABELS):
    write_raster(directory / "image.tif", IMAGE, **UTM)
    write_raster(directory / "labels.tif", labels, **UTM)
    return write_toml(directory, header, entry='[[test]]\nimages = "image.tif"\nlabels = "labels.tif"')


def test_misspelled_class_is_reported_as_unscored(sparse_run, tmp_path, capsys):
    dataset = write_test_split(tmp_path, "[classes]\nfield = 1\nforests = 2\nwater = 3\nvillage = 4")
    assert mir_jax.evaluate(sparse_run, dataset)["unscored"] == {"forests": (LABELS == 2).sum()}
    main(["evaluate", str(sparse_run), str(dataset)])
    assert f"{(LABELS == 2).mean():.1%} of the labelled pixels are not scored" in capsys.readouterr().out


def test_evaluate_rejects_empty_split(sparse_run, tmp_path):
    dataset = write_test_split(tmp_path, "ignore = [0]\n[classes]\nfield = 1", np.zeros_like(LABELS))
    with pytest.raises(mir_jax.InputError, match="no pixel with data that is labelled"):
        mir_jax.evaluate(sparse_run, dataset)


def test_train_rejects_complete_with_background(tmp_path):
    dataset = write_test_split(tmp_path, "complete = true\nbackground = [3, 4]\n[classes]\nfield = 1\nforest = 2")
    with pytest.raises(mir_jax.InputError, match=f"{(LABELS > 2).mean():.0%} of its labelled pixels are background"):
        mir_jax.train(dataset, tmp_path / "run", **QUICK)


@pytest.mark.slow
def test_landsat_score_matches_independent_folds(real_data, tmp_path):
    """With pretrained Swin-T. The reference alternates each class's polygons between two files."""
    image = real_data / "landsat7/LE70220491999322EDC01_stack.gtif"
    metadata, _, geometries, [names] = pyogrio.raw.read(real_data / "landsat7/training_data.shp", columns=["class"])
    ranks = np.array([(names[:index] == name).sum() for index, name in enumerate(names)])
    datasets = []
    for index, is_selected in enumerate([ranks >= 0, ranks % 2 == 0, ranks % 2 == 1]):
        shapes = shapely.from_wkb(geometries[is_selected])
        polygons = write_polygons(tmp_path / f"{index}.gpkg", shapes, metadata["crs"], **{"class": names[is_selected]})
        datasets.append(mir_jax.init(image, polygons, out=tmp_path / f"{index}.toml", unlabelled="ignore")["path"])
    options = {"method": "quick", "backbone": "swin-t", "crop": 256}
    actual = mir_jax.train(datasets[0], tmp_path / "all", **options)["steps"][0]["scores"]["miou"]["all"]
    fold_mious = []
    for train_index, test_index in ((1, 2), (2, 1)):
        run = mir_jax.train(datasets[train_index], tmp_path / f"fold-{train_index}", validate="off", **options)
        fold_mious.append(mir_jax.evaluate(run["model"], datasets[test_index])["miou"]["all"])
    assert actual == pytest.approx(np.mean(fold_mious), abs=10)

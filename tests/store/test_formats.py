"""A model of each format version still opens, gives its map and learns on. Never regenerate the stored directories."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import mir_jax
from mir_jax.config import Settings
from mir_jax.models.network import Network, get_parameter_shapes
from mir_jax.models.registry import HEADS
from mir_jax.store.model import FORMAT_VERSION, read_model, write_model
from mir_jax.store.run import check_request
from tests.files import read_raster

STORED = Path(__file__).parents[1] / "stored"
MODEL_NAMES = [*(f"format-{version}" for version in range(1, FORMAT_VERSION + 1)), "format-4-quick", "format-4-stacked"]


def predict_stored_image(model_path, name):
    return mir_jax.load(model_path, precision="float32").predict(read_raster(STORED / name / "image.png"), overlap=16)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_stored_model_gives_stored_map(name):
    actual = predict_stored_image(STORED / name / "model", name)
    assert len(np.unique(actual)) == 4
    assert (actual == read_raster(STORED / name / "map.png")).mean() > 0.999


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_migration_preserves_model(name, tmp_path):
    record = json.loads((STORED / name / "model/model.json").read_text())
    migrated = read_model(STORED / name / "model", memory=True)
    write_model(tmp_path / "model", migrated)
    rewritten = read_model(tmp_path / "model", memory=True)
    assert bool(rewritten.memory) == bool(record.get("memory_digest"))
    assert rewritten.metadata.digest == record["digest"]
    assert rewritten.metadata.parameter_count == migrated.metadata.parameter_count
    assert rewritten.metadata.legend == migrated.metadata.legend
    assert rewritten.metadata.legend.names == [map_class["name"] for map_class in record["legend"]["classes"]]
    training = rewritten.metadata.training
    assert training["scores"]["split"] != "train"
    assert training.get("training_set_scores", training["scores"]) == record["training"]["scores"]


def test_stored_quick_model_learns_on(dataset, tmp_path):
    parent = read_model(STORED / "format-4-quick/model", memory=True)
    assert (parent.metadata.settings.head, parent.metadata.stacked_head) == ("ridge", None)
    assert parent.memory["max_pixel_count"] == 2 * 256**2
    scores = mir_jax.learn(STORED / "format-4-quick/model", dataset, tmp_path)["steps"][0]["scores"]
    assert min(scores["iou"].values()) > 70
    assert [map_class["id"] for map_class in mir_jax.inspect(tmp_path)["classes"]] == [1, 2, 3, 4]


def test_newer_format_is_rejected(tmp_path):
    model = shutil.copytree(STORED / "format-3/model", tmp_path / "model")
    (model / "model.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    with pytest.raises(mir_jax.InputError, match=f"has format {FORMAT_VERSION + 1}.*Upgrade"):
        mir_jax.load(model)


def hash_parameter_layout(backbone, head):
    leaves = jax.tree.leaves_with_path(get_parameter_shapes(Network(backbone, head, (2, 1), 64)))
    layout = repr([([entry.key for entry in path], leaf.shape) for path, leaf in leaves])
    return hashlib.sha256(layout.encode()).hexdigest()[:12]


def test_parameter_layouts_are_stable():
    """A change here needs a new format and a migration. Each format lists the heads that it added."""
    expected = {}
    for path in STORED.glob("*/layouts.json"):
        expected |= json.loads(path.read_text())
    assert {head: hash_parameter_layout("resnet-nano", head) for head in HEADS} == expected


def test_run_without_newer_setting_resumes(tmp_path):
    request = Settings().get_resume_key()
    (tmp_path / "run.json").write_text(json.dumps({key: value for key, value in request.items() if key != "cropping"}))
    check_request(tmp_path, request)
    with pytest.raises(mir_jax.InputError, match="cropping was 'sequential'"):
        check_request(tmp_path, request | {"cropping": "random"})


def test_format_4_quick_run_resumes(tmp_path):
    stored_request = Settings(method="quick", head="segtoken").get_resume_key() | {"format": 4, "parent": None}
    (tmp_path / "run.json").write_text(json.dumps(stored_request))
    request = mir_jax.resolve_settings({}, None, {"method": "quick"}).get_resume_key()
    check_request(tmp_path, request)
    with pytest.raises(mir_jax.InputError, match="head was 'ridge'"):
        check_request(tmp_path, request | {"head": "upernet"})


def test_loading_unpickles_nothing():
    code = """
import sys, mir_jax.api.load
def reject_unpickling(event, _):
    assert event != "pickle.find_class"
sys.addaudithook(reject_unpickling)
mir_jax.store.model.read_model(sys.argv[1], memory=True)
"""
    subprocess.run([sys.executable, "-c", code, STORED / "format-2/model"], check=True)

"""Fail a write at every stage of every kind of output: the command exits with 2, and earlier outputs are intact.

The stages are the writes themselves, which the kernel cuts short at seeded sizes, each fsync, and each rename.
"""

import functools
import importlib
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from mir_jax import runner
from mir_jax.cli import main
from mir_jax.data.synthetic import write_dataset
from mir_jax.store.arrays import compute_digest
from mir_jax.training.step import fit_step
from tests.files import UTM, get_weights_digest, read_raster, write_raster
from tests.write_faults import fail_call, limit_file_size, read_tree

STORED = Path(__file__).parents[1] / "stored/format-4"
PREDICT = "predict model in.tif --precision float32"
# By kind: the command, the output whose writes are cut short, and the number of seeded sizes.
COMMANDS = {
    "map": (f"{PREDICT} --out out/map.tif", "map.tif", 8),
    "probabilities": (f"{PREDICT} --out out/map.tif --probabilities", "map.probabilities.tif", 4),
    "png": (f"{PREDICT} --out out/map.png", "map.png", 4),
    "geopackage": (f"{PREDICT} --out out/map.tif --polygons out/p.gpkg", "p.gpkg", 8),
    "geojson": (f"{PREDICT} --out out/map.tif --polygons out/p.geojson", "p.geojson", 2),
    "picture": ("evaluate model data --precision float32 --picture out/picture.png", "picture.png", 1),
    "sheet": ("inspect data --sheet out/sheet.png", "sheet.png", 1),
    "report": ("report model --out out/report.html", "report.html", 2),
    "onnx": ("export model --out out/model.onnx", "model.onnx", 2),
}
TRAIN = "train data --out out --setting 2-2 --method quick --backbone swin-nano --weights none --crop 64 --validate off"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "model", "model")
    write_raster(Path("in.tif"), np.tile(read_raster(STORED / "image.png")[:, :64], 4), **UTM)  # Has an overview.


def read_outputs(directory):
    """Return contents and inode numbers: an output that was replaced by equal bytes is not the earlier one."""
    return read_tree(directory), {path: path.stat().st_ino for path in directory.rglob("*")}


def choose_size_limits(size, count):
    return [0, *np.random.default_rng(17).integers(1, size, count).tolist(), size - 1]


def assert_write_error(status, capsys):
    captured = capsys.readouterr()
    message = captured.err.splitlines()[-1]
    assert (status, captured.out) == (2, "")
    assert "error: Cannot write out" in message
    assert any(cause in message for cause in ("File too large", "Input/output error"))
    assert ".mir-" not in message
    return message


@pytest.mark.parametrize("kind", COMMANDS)
def test_failed_write_preserves_earlier_outputs(kind, capsys, monkeypatch):
    command, name, size_count = COMMANDS[kind]
    if " data " in command:
        write_dataset(Path("data"), 128, train=1, val=1, test=1)
    if kind == "onnx":
        pytest.importorskip("jax2onnx")
        module = importlib.import_module("mir_jax.api.export")
        graph = module.convert_to_onnx(module.read_model("model"))
        monkeypatch.setattr(module, "convert_to_onnx", lambda _: graph)
    run_command = functools.partial(main, command.split())
    assert run_command() == 0
    capsys.readouterr()
    expected = read_outputs(Path("out"))

    for size_limit in choose_size_limits(Path("out", name).stat().st_size, size_count):
        with limit_file_size(size_limit):
            status = run_command()
        message = assert_write_error(status, capsys)
        assert read_outputs(Path("out")) == expected
    assert name in message

    for function_name in ("fsync", "replace"):
        for call_index in itertools.count():
            with fail_call(function_name, call_index) as injected:
                status = run_command()
            if not injected:
                break
            assert_write_error(status, capsys)
            assert read_outputs(Path("out")) == expected
        assert status == 0
        assert call_index >= len(expected[0])
        capsys.readouterr()
        expected = read_outputs(Path("out"))


def test_failed_write_preserves_earlier_steps(capsys, monkeypatch):
    write_dataset(Path("data"), 128, train=1, val=1, test=1)
    run_command = functools.partial(main, TRAIN.split())
    fitted_models = {}

    def fit_step_once(plan, *arguments):
        if plan.number not in fitted_models:
            fitted_models[plan.number] = fit_step(plan, *arguments)
        return fitted_models[plan.number]

    monkeypatch.setattr(runner, "fit_step", fit_step_once)
    assert run_command() == 0
    expected = read_outputs(Path("out/step-1"))
    largest_size = max(path.stat().st_size for path in Path("out/step-2").rglob("*"))
    shutil.rmtree("out/step-2")
    with mock.patch.object(os, "fsync", wraps=os.fsync) as fsync:
        assert run_command() == 0
    shutil.rmtree("out/step-2")
    capsys.readouterr()

    # The number and sizes of the files that TensorStore writes vary, so the faults stay well inside both.
    sync_indices = [0, *np.random.default_rng(17).integers(1, fsync.call_count // 2, 2).tolist()]
    faults = [
        *map(limit_file_size, choose_size_limits(largest_size // 8, 1)),
        *(fail_call("fsync", index) for index in sync_indices),
        fail_call("replace", 0),
    ]
    for fault in faults:
        with fault:
            status = run_command()
        assert_write_error(status, capsys)
        assert read_outputs(Path("out/step-1")) == expected
        assert not list(Path("out").rglob(".mir-*"))
        assert not Path("out/step-2").exists()
    assert run_command() == 0
    assert get_weights_digest("out/step-2") == compute_digest(fitted_models[2].params)

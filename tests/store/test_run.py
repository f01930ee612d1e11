"""Checkpoints and the run directory, with a small state in place of a network."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from mir_jax.errors import InputError
from mir_jax.store import arrays
from mir_jax.store.run import Run, open_run, read_request
from mir_jax.training.metric_writer import open_metric_writer
from tests.write_faults import fail_call, read_tree

REQUEST = {"classes": [["field"]], "parent": None}


def create_state(value):
    return {"params": {"kernel": np.full(5000, value, np.float32)}}


def get_checkpoint_names(run_directory):
    return sorted(path.name for path in (run_directory / "checkpoints").iterdir())


def overwrite_array_data(checkpoint_directory):
    path = max(checkpoint_directory.glob("ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)
    path.write_bytes(bytes(path.stat().st_size))


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    with open_run(tmp_path_factory.mktemp("run"), REQUEST, {}) as run:
        for iteration in (8, 9, 10):
            run.save_checkpoint(1, iteration, create_state(iteration))
    return run.run_directory


@pytest.fixture
def run_directory(template_directory, tmp_path):
    """A run that has saved iterations 8, 9 and 10 of step 1."""
    return shutil.copytree(template_directory, tmp_path / "run")


def test_latest_checkpoint_is_restored(run_directory):
    assert get_checkpoint_names(run_directory) == ["1-10", "1-9"]
    np.testing.assert_equal(Run(run_directory).restore_checkpoint(1, create_state(0)), (10, create_state(10)))
    np.testing.assert_equal(Run(run_directory).restore_checkpoint(2, create_state(0)), (0, create_state(0)))


@pytest.mark.parametrize("damage", [overwrite_array_data, lambda directory: (directory / "manifest.ocdbt").unlink()])
def test_damaged_checkpoint_is_kept_and_saved_again(run_directory, damage):
    run = Run(run_directory)
    for number in (1, 2):
        damage(run_directory / "checkpoints/1-10")
        damaged_files = read_tree(run_directory / "checkpoints/1-10")
        np.testing.assert_equal(run.restore_checkpoint(1, create_state(0)), (9, create_state(9)))
        assert read_tree(run_directory / f"damaged-checkpoints/1-10.{number}") == damaged_files
        run.save_checkpoint(1, 10, create_state(10))
        assert run.restore_checkpoint(1, create_state(0))[0] == 10
    run.drop_checkpoints(1)
    assert not (run_directory / "checkpoints").exists()
    assert len(list(run_directory.glob("damaged-checkpoints/*"))) == 2


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ImportError("No module named 'orbax'"), "No module named 'orbax'"),
        (OSError(errno.EMFILE, os.strerror(errno.EMFILE)), "Too many open files"),
        (OSError(errno.EACCES, os.strerror(errno.EACCES)), "Permission denied"),
        (MemoryError("Unable to allocate"), "Unable to allocate"),
    ],
)
def test_read_failure_changes_no_file(run_directory, monkeypatch, error, message):
    def fail():
        raise error

    expected_files = read_tree(run_directory)
    monkeypatch.setattr(arrays, "_create_checkpointer", fail)
    with pytest.raises((InputError, MemoryError), match=message), open_run(run_directory, REQUEST, {}) as run:
        run.restore_checkpoint(1, create_state(0))
    assert read_tree(run_directory) == expected_files


def test_unlistable_checkpoints_are_not_treated_as_absent(tmp_path, monkeypatch):
    list_directory = Path.iterdir

    def fail_on_checkpoints(path):
        if path.name == "checkpoints":
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return list_directory(path)

    def save_then_restore(run):
        run.save_checkpoint(1, 1, create_state(1))
        monkeypatch.setattr(Path, "iterdir", fail_on_checkpoints)
        run.restore_checkpoint(1, create_state(0))

    with pytest.raises(OSError, match="Too many open files"), open_run(tmp_path, REQUEST, {}) as run:
        save_then_restore(run)
    monkeypatch.undo()
    assert read_request(tmp_path)["classes"] == [["field"]]
    assert Run(tmp_path).restore_checkpoint(1, create_state(0))[0] == 1


def test_checkpoint_of_other_structure_is_rejected(run_directory):
    expected_files = read_tree(run_directory)
    with pytest.raises(InputError, match=r"no array params-kernel of shape \(3,\)"):
        Run(run_directory).restore_checkpoint(1, {"params": {"kernel": np.zeros(3)}})
    assert read_tree(run_directory) == expected_files


def test_failed_resume_keeps_earlier_files(run_directory):
    shutil.rmtree(run_directory / "checkpoints")
    (run_directory / "metrics.jsonl").write_text('{"step": 1, "iteration": 1}\n')
    expected_files = read_tree(run_directory)
    with pytest.raises(RuntimeError), open_run(run_directory, REQUEST, {}):
        raise RuntimeError
    assert read_tree(run_directory) == expected_files


def test_dependencies_are_synced_before_checkpoint_appears(tmp_path, monkeypatch):
    run_directory = tmp_path / "runs/first"
    checkpoint_directory = run_directory / "checkpoints/1-1"
    inodes_synced_before = set()
    inodes_synced_after = set()

    def record_sync(descriptor):
        inodes = inodes_synced_after if checkpoint_directory.exists() else inodes_synced_before
        inodes.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_sync)
    with open_run(run_directory, REQUEST, {}) as run, open_metric_writer(run_directory, 1, 0) as write:
        write(1, {"loss": 0.5})
        run.save_checkpoint(1, 1, create_state(1))
    dependencies = [tmp_path, run_directory.parent, run_directory / "run.json", run_directory / "metrics.jsonl"]
    for path in (*dependencies, checkpoint_directory, *checkpoint_directory.rglob("*")):
        assert path.stat().st_ino in inodes_synced_before, path
    assert checkpoint_directory.parent.stat().st_ino in inodes_synced_after


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_failed_save_keeps_earlier_checkpoints(run_directory, function_name):
    expected_files = read_tree(run_directory)
    with fail_call(function_name, 0), pytest.raises(InputError, match=r"1-11.*Input/output error"):
        Run(run_directory).save_checkpoint(1, 11, create_state(11))
    assert read_tree(run_directory) == expected_files

"""Writing and reading trees of arrays, and telling damage from other failures."""

import contextlib
import errno
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

from mir_jax.errors import DamagedFileError, InputError
from mir_jax.store import arrays
from tests.write_faults import limit_file_size

TREE = {"kernel": np.arange(10_000, dtype=np.float32), "norm": {"scale": np.full(3, np.nan), "count": np.int32(7)}}
DAMAGE = {
    "truncate": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: path.write_bytes(b""),
    "zero": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "delete": Path.unlink,
}


@pytest.fixture(scope="module")
def saved_tree(tmp_path_factory):
    path = tmp_path_factory.mktemp("arrays") / "weights"
    arrays.save_arrays(path, TREE)
    return path


def find_largest_file(directory):
    return max((path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def test_tree_round_trips(saved_tree):
    np.testing.assert_equal(arrays.restore_arrays(saved_tree), TREE)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["_METADATA", "manifest.ocdbt", "d/*", "ocdbt.process_0/d/*"])
def test_damage_is_recognized(saved_tree, tmp_path, pattern, damage):
    directory = shutil.copytree(saved_tree, tmp_path / "weights")
    for path in directory.glob(pattern):
        DAMAGE[damage](path)
    with contextlib.suppress(DamagedFileError):
        assert arrays.compute_digest(arrays.restore_arrays(directory)) != arrays.compute_digest(TREE)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ImportError("No module named 'uvloop'"), "ImportError: No module named 'uvloop'"),
        (ValueError("NOT_FOUND: Error opening file [OS error 24: Too many open files]"), "ulimit -n"),
        (ValueError("RESOURCE_EXHAUSTED: no thread"), "RESOURCE_EXHAUSTED: no thread"),
        (FileNotFoundError("libtensorstore.so"), "libtensorstore.so"),
    ],
)
def test_other_failure_is_not_called_damage(saved_tree, monkeypatch, error, message):
    def fail(*_):
        raise error

    monkeypatch.setattr(ocp.Checkpointer, "restore", fail)
    with pytest.raises(InputError, match=message) as raised:
        arrays.restore_arrays(saved_tree)
    assert not isinstance(raised.value, DamagedFileError)


def test_unreadable_file_is_not_called_missing(saved_tree, tmp_path, monkeypatch):
    """Orbax reports a file that it may not access as missing. Root ignores modes, so the denial is mocked."""
    directory = shutil.copytree(saved_tree, tmp_path / "weights")
    (directory / "_METADATA").rename(directory / "denied")
    open_path = Path.open

    def deny_or_open(path, *arguments, **options):
        if path.name == "denied":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return open_path(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", deny_or_open)
    with pytest.raises(InputError, match="denied: Permission denied") as raised:
        arrays.restore_arrays(directory)
    assert not isinstance(raised.value, DamagedFileError)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::pytest.PytestUnraisableExceptionWarning")  # asyncio's
def test_real_descriptor_limit_is_named(saved_tree):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(InputError, match="Too many open files"):
            arrays.restore_arrays(saved_tree)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_failed_write_is_reported(tmp_path):
    with pytest.raises(InputError, match="Free some space"), limit_file_size(10_000):
        arrays.save_arrays(tmp_path / "weights", TREE)


@pytest.mark.parametrize("damage", ["truncate", "zero"])
def test_silent_short_write_is_detected(tmp_path, monkeypatch, damage):
    save = ocp.Checkpointer.save

    def save_and_damage(checkpointer, path, tree):
        save(checkpointer, path, tree)
        DAMAGE[damage](find_largest_file(path))

    monkeypatch.setattr(ocp.Checkpointer, "save", save_and_damage)
    with pytest.raises(InputError, match="differs from the data written"):
        arrays.save_arrays(tmp_path / "weights", TREE)

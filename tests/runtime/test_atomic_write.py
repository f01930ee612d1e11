import errno
import itertools
import os
import shutil
import stat
from pathlib import Path

import pytest

from mir_jax.errors import InputError
from mir_jax.runtime.atomic_write import open_transaction, write_atomically
from tests.write_faults import fail_call, read_tree


def write_text(path, text):
    with write_atomically(path) as staging_path:
        staging_path.write_text(text)


def write_directory(path):
    with write_atomically(path) as staging_path:
        (staging_path / "weights").mkdir(parents=True)
        (staging_path / "weights/data").write_text("new")


def test_outputs_get_default_permissions(tmp_path):
    write_text(tmp_path / "a/b/file", "new")
    write_directory(tmp_path / "model")
    (tmp_path / "reference").touch()
    assert (tmp_path / "a/b/file").stat().st_mode == (tmp_path / "reference").stat().st_mode
    assert stat.S_IMODE((tmp_path / "model").stat().st_mode) == stat.S_IMODE((tmp_path / "a").stat().st_mode)
    assert not list(tmp_path.rglob(".*"))


def test_contents_are_synced_before_rename(tmp_path, monkeypatch):
    path = tmp_path / "run/model"
    synced = {}
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.update({os.fstat(descriptor).st_ino: path.exists()}))
    write_directory(path)
    expected = {file.stat().st_ino: False for file in (path, *path.rglob("*"))}
    assert synced == expected | {path.parent.stat().st_ino: True, tmp_path.stat().st_ino: True}


def test_nonempty_directory_is_never_replaced(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/notes").write_text("user")
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match=r"Cannot write .*model: "):
        write_directory(tmp_path / "model")
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), ValueError("No space left on device")])
def test_failure_names_output_and_cause(tmp_path, error):
    with (
        pytest.raises(InputError, match=r"Cannot write .*/a/b/file: (Input|No space)"),
        write_atomically(tmp_path / "a/b/file"),
    ):
        raise error
    assert not list(tmp_path.iterdir())


def test_errors_omit_staging_paths(tmp_path):
    with pytest.raises(InputError) as raised, write_atomically(tmp_path / "model") as staging_path:
        raise InputError(f"Cannot write {staging_path / 'weights'}.")
    assert str(raised.value) == f"Cannot write {tmp_path / 'model/weights'}."


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_failed_transaction_restores_every_output(tmp_path, monkeypatch, function_name, has_hard_links):
    def refuse_link(*_):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse_link)
    for name in ("map", "map.xml", "map.ovr", "polygons"):
        (tmp_path / name).write_text("old")
    before = read_tree(tmp_path)
    for call_index in itertools.count():
        try:
            with fail_call(function_name, call_index), open_transaction() as transaction:
                staging_path = transaction.stage(tmp_path / "map", (".xml", ".ovr"))
                staging_path.write_text("new")
                staging_path.with_name("map.xml").write_text("new")
                transaction.stage(tmp_path / "extra/file").write_text("new")
                transaction.stage(tmp_path / "polygons").write_text("new")
                transaction.publish()
            break
        except InputError:
            assert read_tree(tmp_path) == before
    assert call_index >= 4
    assert read_tree(tmp_path) == {"extra": None} | dict.fromkeys(("map", "map.xml", "extra/file", "polygons"), b"new")


def test_only_stale_staging_is_removed(tmp_path):
    with write_atomically(tmp_path / "live") as staging_path:
        staging_path.write_text("live")
        [live] = tmp_path.iterdir()
        killed = shutil.copytree(live, tmp_path / (live.name[:-16] + "0" * 16))
        other_host = shutil.copytree(live, tmp_path / f".mir-{'0' * 8}-{'0' * 16}")
        expired = shutil.copytree(live, tmp_path / f".mir-{'0' * 8}-{'1' * 16}")
        user_directory = shutil.copytree(live, tmp_path / ".mir-cache")
        for path in (expired, *expired.rglob("*"), user_directory, *user_directory.rglob("*")):
            os.utime(path, (0, 0))
        write_text(tmp_path / "later", "new")
        assert not killed.exists()
        assert set(tmp_path.glob(".*")) == {live, other_host, user_directory}
    assert (tmp_path / "live").read_text() == "live"

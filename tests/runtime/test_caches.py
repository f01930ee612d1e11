"""The cache directories, `mir cache`, and the cache of compiled programs."""

import json
import os
import subprocess
import sys
import tempfile

import platformdirs
import pytest

import mir_jax
from mir_jax import InputError
from mir_jax.data.checks import resolve_input_spec
from mir_jax.data.dataset import open_dataset
from mir_jax.data.tile_store import load_training_tiles
from mir_jax.runtime.atomic_write import write_atomically
from mir_jax.runtime.caches import get_cache_directory
from mir_jax.runtime.compilation_cache import _AtomicFileCache
from tests.write_faults import limit_file_size

# Compiles one program four times as process 1, truncating its entry after the second, and prints the cache hits.
COMPILE_REPEATEDLY = """
import json, jax, numpy
from jax._src import distributed
from mir_jax.runtime import caches, compilation_cache, context

compilation_cache._MIN_COMPILE_SECONDS = 0
jax.devices()
distributed.global_state.process_id = 1
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
hits = []
with context.configure_runtime():
    for index in range(4):
        if index == 2:
            [entry] = caches.get_cache_directory("compiled").glob("*lambda*")
            entry.write_bytes(entry.read_bytes()[:100])
        jax.clear_caches()
        events.clear()
        assert float(jax.jit(lambda x: x + 1)(numpy.float32(1))) == 2
        hits.append("/jax/compilation_cache/cache_hits" in events)
print(json.dumps(hits))
"""


@pytest.fixture
def unwritable_directory(tmp_path):
    """A path under a regular file, which even root cannot create."""
    (tmp_path / "file").touch()
    return tmp_path / "file" / "cache"


def test_unwritable_home_uses_private_temporary_cache(unwritable_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("MIR_CACHE")
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda _: str(unwritable_directory))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    root = get_cache_directory("tiles").parent
    assert root.parent == tmp_path
    assert root.stat().st_mode & 0o777 == 0o700
    assert get_cache_directory("compiled").parent == root
    assert capsys.readouterr().err.count("Set MIR_CACHE") == 1


def test_unwritable_mir_cache_is_named(unwritable_directory, monkeypatch):
    monkeypatch.setenv("MIR_CACHE", str(unwritable_directory))
    with pytest.raises(InputError, match=f"{unwritable_directory}: Not a directory. Set MIR_CACHE"):
        get_cache_directory("tiles")


def test_clearing_spares_tiles_in_use(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("MIR_CACHE", str(tmp_path))
    data = open_dataset(dataset)
    used_tiles = load_training_tiles(data, resolve_input_spec(data, None), 128, 128)
    [used_directory] = tmp_path.glob("tiles/*/")
    load_training_tiles(data, resolve_input_spec(data, None), 256, 256)
    [unused_directory] = set(tmp_path.glob("tiles/*/")) - {used_directory}
    listed_paths = {entry["path"] for entry in mir_jax.cache()["entries"] if entry["bytes"]}
    assert listed_paths == {str(used_directory), str(unused_directory)}
    deleted_by_path = {entry["path"]: entry["deleted"] for entry in mir_jax.cache(clear=True)["entries"]}
    assert not deleted_by_path[str(used_directory)]
    assert deleted_by_path[str(unused_directory)]
    assert used_directory.exists()
    assert not unused_directory.exists()
    del used_tiles


def test_clearing_spares_tiles_being_written(tmp_path, monkeypatch):
    monkeypatch.setenv("MIR_CACHE", str(tmp_path))
    entry = get_cache_directory("tiles") / "entry"
    with write_atomically(entry) as staging_directory:
        staging_directory.mkdir()
        (staging_directory / "shard").write_text("tiles")
        mir_jax.cache(clear=True)
    assert (entry / "shard").read_text() == "tiles"


def test_any_process_writes_and_repairs_compiled_programs(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"MIR_CACHE": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", COMPILE_REPEATEDLY]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == [False, True, False, True]
    assert "Warning" not in process.stderr


def test_full_disk_leaves_no_partial_program(tmp_path):
    cache = _AtomicFileCache(tmp_path)
    with limit_file_size(100):
        cache.put("program", bytes(1000))
    assert list(tmp_path.iterdir()) == []
    assert cache.get("program") is None

"""`cache`: list or clear the per-user caches."""

import contextlib
import datetime
import shutil
from pathlib import Path
from typing import Literal

from mir_jax.results import CacheEntry, CacheResult
from mir_jax.runtime.atomic_write import remove_stale_staging
from mir_jax.runtime.caches import get_cache_directory, lock_cache_entry

_COMPILED_ENTRY_PATTERN = "*-cache*"  # Also matches the partial entries of killed processes.


def cache(*, clear: bool = False) -> CacheResult:
    """List each set of cached tiles, and the compiled programs, with their sizes.

    Args:
        clear: Also delete the compiled programs, and the tiles that no run is using.
    """
    tile_root = get_cache_directory("tiles")
    entries = []
    for directory in sorted(path for path in tile_root.iterdir() if path.is_dir()):
        with contextlib.suppress(FileNotFoundError):  # Another process renamed or deleted it meanwhile.
            entries.append(_describe_entry("tiles", directory))
    if clear:
        for entry in entries:
            _delete_unused_tiles(Path(entry["path"]))
            entry["deleted"] = not Path(entry["path"]).exists()
    compiled_directory = get_cache_directory("compiled")
    entries.append(_describe_entry("compiled", compiled_directory))
    if clear:
        for path in compiled_directory.glob(_COMPILED_ENTRY_PATTERN):
            path.unlink(missing_ok=True)
        entries[-1]["deleted"] = True
    return {"folder": str(tile_root.parent), "entries": entries}


def _describe_entry(kind: Literal["tiles", "compiled"], directory: Path) -> CacheEntry:
    byte_count = 0
    for path in directory.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            byte_count += path.stat().st_size if path.is_file() else 0
    last_used = datetime.datetime.fromtimestamp(directory.stat().st_mtime).isoformat(" ", "minutes")
    return {"kind": kind, "path": str(directory), "bytes": byte_count, "last_used": last_used, "deleted": False}


def _delete_unused_tiles(directory: Path) -> None:
    """Delete a set of tiles unless a process is reading or writing it."""
    if directory.name.startswith("."):
        remove_stale_staging(directory.parent)
        return
    with contextlib.suppress(BlockingIOError, FileNotFoundError), lock_cache_entry(directory, exclusive=True):
        if not directory.suffix:  # Rename a complete entry first, so that no process ever finds part of one.
            shutil.rmtree(directory.with_suffix(".deleted"), ignore_errors=True)
            directory = directory.rename(directory.with_suffix(".deleted"))
        shutil.rmtree(directory)

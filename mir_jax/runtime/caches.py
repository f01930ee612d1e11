"""The per-user caches of tiles and compiled programs. Deleting either loses only time."""

import atexit
import fcntl
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

import platformdirs

from mir_jax.errors import InputError
from mir_jax.runtime.console import log


def get_cache_directory(name: str) -> Path:
    """Return the writable directory of one cache, creating it if necessary.

    It is under `MIR_CACHE` if that is set, else in the user's cache directory. If the latter is not writable, a
    temporary directory replaces it until the process exits.

    Args:
        name: The cache, such as "tiles" or "compiled".

    Raises:
        InputError: If `MIR_CACHE` is set and not writable.
    """
    configured_root = os.environ.get("MIR_CACHE")
    root = Path(configured_root or platformdirs.user_cache_dir("mir-jax")).expanduser().absolute()
    try:
        return _create_private_directory(root / name)
    except OSError as error:
        problem = f"Cannot write to the cache {root}: {error.strerror}. Set MIR_CACHE to a writable directory"
        if configured_root:
            raise InputError(f"{problem}.") from error
        return _create_private_directory(_create_temporary_root(problem) / name)


def lock_cache_entry(entry: Path, *, exclusive: bool = False) -> IO[bytes]:
    """Protect a cache entry from `mir cache --clear` until the returned file is closed.

    Args:
        entry: The entry's directory, which need not exist yet.
        exclusive: Take the lock in order to delete the entry.

    Raises:
        BlockingIOError: If `exclusive` is true and the entry is in use.
    """
    lock_file = entry.with_suffix(".use").open("ab+")
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
    except OSError:
        lock_file.close()
        raise
    return lock_file


def _create_private_directory(path: Path) -> Path:
    """Create `path` with mode 700, because whoever can write a compiled program can run code as this user."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(path, os.W_OK | os.X_OK):
        tempfile.TemporaryFile(dir=path).close()  # Raises the OSError that gives the cause.
    return path


@functools.cache
def _create_temporary_root(problem: str) -> Path:
    try:
        root = Path(tempfile.mkdtemp(prefix="mir-jax-cache-"))
    except OSError as error:
        raise InputError(f"{problem}.") from error
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    log(f"{problem} to keep tiles and compiled programs between commands. Using a temporary directory.")
    return root

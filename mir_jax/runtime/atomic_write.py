"""Write outputs so that they appear complete and durable, or not at all.

An output is written in a hidden staging directory beside its destination, synced, and then published by rename.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mir_jax.errors import InputError, translate_write_errors
from mir_jax.runtime.signals import unwind_on_termination

_STAGING_NAME = re.compile(r"\.mir-(?P<host_id>[0-9a-f]{8})-[0-9a-f]{16}")
_FOREIGN_STAGING_TIMEOUT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class _Rename:
    """One file or directory to publish. If `is_sidecar` and `staging_path` does not exist, `path` is removed."""

    path: Path
    staging_path: Path
    backup_path: Path
    is_sidecar: bool


class OutputTransaction:
    """Outputs that are published together or not at all. Create one with `open_transaction`."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._staging_directories: dict[Path, Path] = {}
        self._changed_directories: set[Path] = set()
        self._renames: dict[Path, _Rename] = {}

    def stage(self, path: Path, sidecar_suffixes: Sequence[str] = ()) -> Path:
        """Register an output, and return the path, not yet existing, at which to write it.

        Args:
            path: The destination. A file there is replaced; a directory that is not empty never is.
            sidecar_suffixes: Suffixes such as `.aux.xml` that, appended to the name, give files that belong to the
                output. Each is published if it was written beside the staging path, and removed otherwise.
        """
        directory = self.get_scratch_directory(path)
        for suffix in (*sidecar_suffixes, ""):
            name = path.name + suffix
            rename = _Rename(path.with_name(name), directory / "new" / name, directory / "old" / name, bool(suffix))
            self._renames[rename.path] = rename
        return self._renames[path].staging_path

    def get_scratch_directory(self, path: Path) -> Path:
        """Return a directory for intermediate files, on the file system of `path`. It is deleted at the end."""
        if path.parent not in self._staging_directories:
            with self.translate_errors(path):
                self._create_parent_directories(path)
                remove_stale_staging(path.parent)
                self._staging_directories[path.parent] = self._cleanup.enter_context(_open_staging(path.parent))
        return self._staging_directories[path.parent]

    @contextlib.contextmanager
    def translate_errors(self, path: Path) -> Iterator[None]:
        """Turn a write failure in the block into an `InputError` that names `path`, never its staging path."""
        try:
            with translate_write_errors(path):
                yield
        except OSError as error:
            cause = error.strerror or str(error).rstrip(".")
            message = f"Cannot write {path}: {cause}. Check the free space and permissions, or choose another path."
            raise InputError(self._hide_staging_paths(message)) from error
        except InputError as error:
            error.args = (self._hide_staging_paths(str(error)),)
            raise

    def sync(self) -> None:
        """Flush every staged output to the disk. Some file systems report a failed write only here."""
        for rename in self._renames.values():
            if not rename.is_sidecar or rename.staging_path.exists():
                with self.translate_errors(rename.path):
                    _sync_tree(rename.staging_path)

    def publish(self) -> None:
        """Sync the staged outputs and rename them. If any step fails, restore what was at every destination."""
        self.sync()
        with contextlib.ExitStack() as rollback:
            for rename in self._renames.values():
                with self.translate_errors(rename.path):
                    _apply_rename(rename, rollback)
            for directory in sorted(self._changed_directories):
                with self.translate_errors(next(reversed(self._renames), directory)):
                    sync_path(directory)
            rollback.pop_all()
        self._renames.clear()
        self._changed_directories.clear()

    def _create_parent_directories(self, path: Path) -> None:
        self._changed_directories.add(path.parent)
        for directory in reversed(path.parents):
            if not directory.exists():
                directory.mkdir(exist_ok=True)
                self._changed_directories.add(directory.parent)
                self._cleanup.callback(_remove_if_empty, directory)

    def _hide_staging_paths(self, message: str) -> str:
        for parent, directory in self._staging_directories.items():
            message = message.replace(str(directory / "new"), str(parent))
        return message


@contextlib.contextmanager
def open_transaction() -> Iterator[OutputTransaction]:
    """Yield a transaction. Whatever it has not published when the block ends, even by SIGTERM, is deleted."""
    with unwind_on_termination(), contextlib.ExitStack() as cleanup:
        yield OutputTransaction(cleanup)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging path at which to create one file or directory, and publish it if the block succeeds.

    Args:
        path: The destination. Missing parents are created. A file there is replaced; a directory that is not
            empty never is.

    Raises:
        InputError: If writing, syncing or renaming fails. `path` is then unchanged, and nothing is left behind.
    """
    with open_transaction() as transaction:
        staging_path = transaction.stage(path)
        with transaction.translate_errors(path):
            yield staging_path
        transaction.publish()


def remove_stale_staging(parent: Path) -> None:
    """Delete the staging directories that killed processes left in `parent`.

    A live process locks its directory before it puts anything there. A lock may be invisible on another host, so
    another host's directory, like an empty one, is deleted only once nothing in it has changed for a week.
    """
    for directory in parent.glob(".mir-*"):
        match = _STAGING_NAME.fullmatch(directory.name)
        if not match:
            continue
        with contextlib.suppress(OSError):
            if match["host_id"] != _get_host_id() or not any(directory.iterdir()):
                modified = max(path.lstat().st_mtime for path in (directory, *directory.rglob("*")))
                if time.time() - modified < _FOREIGN_STAGING_TIMEOUT_SECONDS:
                    continue
            with _open_descriptor(directory) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(directory)


def _get_host_id() -> str:
    return hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:8]


@contextlib.contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _open_staging(parent: Path) -> Iterator[Path]:
    directory = parent.absolute() / f".mir-{_get_host_id()}-{secrets.token_hex(8)}"
    try:
        directory.mkdir()
        with _open_descriptor(directory) as descriptor:
            with contextlib.suppress(OSError):  # Where locks are unsupported, remove_stale_staging gets none either.
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            (directory / "new").mkdir()
            (directory / "old").mkdir()
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()


def sync_path(path: Path) -> None:
    """Flush the file or the directory entries at `path` to the disk."""
    with _open_descriptor(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # The file system has no such operation.
                raise


def _sync_tree(path: Path) -> None:
    if path.is_dir():
        for child in path.iterdir():
            _sync_tree(child)
    sync_path(path)


def _apply_rename(rename: _Rename, rollback: contextlib.ExitStack) -> None:
    """Publish one path, and push the action that undoes it onto `rollback`."""
    is_staged = rename.staging_path.exists()
    if not rename.path.is_file() and not rename.path.is_symlink():
        if is_staged:
            rename.staging_path.replace(rename.path)
            rollback.callback(rename.path.replace, rename.staging_path)
        return
    try:
        rename.backup_path.hardlink_to(rename.path)
    except OSError:  # The file system has no hard links.
        shutil.copy2(rename.path, rename.backup_path, follow_symlinks=False)
    if is_staged:
        rename.staging_path.replace(rename.path)
    else:
        rename.path.unlink()
    rollback.callback(rename.backup_path.replace, rename.path)

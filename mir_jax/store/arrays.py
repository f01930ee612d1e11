"""Trees of arrays on disk, in Orbax's format. Reading one never runs code."""

import contextlib
import hashlib
import json
import logging
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mir_jax.errors import (
    DamagedFileError,
    InputError,
    describe_errno,
    describe_error,
    find_system_errno,
    translate_write_errors,
)

type ArrayTree = dict[str, Any]  # Each value is an array or another tree.

# TensorStore raises ValueError for everything. These status codes mean corrupt, truncated or missing data.
_DAMAGE_STATUS = re.compile("DATA_LOSS|OUT_OF_RANGE|NOT_FOUND|FAILED_PRECONDITION.*Not enough data")
_READ_CHUNK_BYTES = 2**20


def save_arrays(path: Path, tree: ArrayTree) -> None:
    """Write a tree, and verify it by reading it back. Call this inside `write_atomically`, which syncs and cleans up.

    Args:
        path: The directory to create. It records no devices and no paths.
        tree: Nested dicts of arrays.
    """
    tree = jax.device_get(tree)
    checkpointer = _create_checkpointer()
    # In another thread, a signal cannot abandon TensorStore's writes, which would recreate a deleted directory.
    with _suppress_duplicate_reports(), translate_write_errors(path), ThreadPoolExecutor(1) as pool:
        pool.submit(checkpointer.save, path.absolute(), tree).result()
        for marker in path.glob("commit_success.txt"):  # Orbax writes the absolute path into it.
            marker.write_text("")
    with contextlib.suppress(DamagedFileError):
        if _are_trees_identical(restore_arrays(path), tree):
            return
    raise InputError(
        f"Cannot write {path}: the data read back differs from the data written. "
        "Check the disk and its free space, and repeat the command."
    )


def restore_arrays(path: Path) -> ArrayTree:
    """Read the tree in the directory `path` as NumPy arrays.

    Raises:
        DamagedFileError: If every file is readable, but the data is incomplete or corrupt.
        InputError: For any other failure, which says nothing about the data.
    """
    try:
        with _suppress_duplicate_reports():
            return _create_checkpointer().restore(path.absolute())
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types.
        _check_files_readable(path)
        if code := find_system_errno(error):
            raise InputError(f"Cannot read {path}: {describe_errno(code)}") from error
        if _indicates_damage(error, path):
            raise DamagedFileError(f"{path} is missing or damaged. Copy its whole directory again.") from error
        raise InputError(
            f"Cannot read {path}: {type(error).__name__}: {error}. Nothing was changed. "
            "Fix that cause, and repeat the command."
        ) from error


def compute_digest(tree: ArrayTree) -> str:
    """Return the SHA-256 of the key path and bytes of every array in `tree`."""
    digest = hashlib.sha256()
    for key_path, leaf in jax.tree.leaves_with_path(tree):
        digest.update("/".join(entry.key for entry in key_path).encode())
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def _create_checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Slow to import, and not needed to describe a model.

    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=process_index, active_processes={process_index})
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


@contextlib.contextmanager
def _suppress_duplicate_reports() -> Iterator[None]:
    """Hide the tracebacks that Orbax and TensorStore print for an error that they also raise."""
    logger = logging.getLogger("absl")
    previous_hook = sys.unraisablehook

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    def report_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    logger.addFilter(has_no_traceback)
    sys.unraisablehook = report_unraisable
    try:
        yield
    finally:
        logger.removeFilter(has_no_traceback)
    # After a failure the hook stays: TensorStore's other operations end later, when Orbax has closed their event loop.
    sys.unraisablehook = previous_hook


def _are_trees_identical(actual: ArrayTree, expected: ArrayTree) -> bool:
    if jax.tree.structure(actual) != jax.tree.structure(expected):  # type: ignore[operator]
        return False
    leaf_pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return all(np.asarray(first).tobytes() == np.asarray(second).tobytes() for first, second in leaf_pairs)


def _check_files_readable(path: Path) -> None:
    """Raise InputError if a file under `path` exists but cannot be read. Orbax may report such a file as missing."""
    try:
        with path.open("rb") as file:
            while file.read(_READ_CHUNK_BYTES):
                pass
    except FileNotFoundError:
        return
    except IsADirectoryError:
        for child in path.iterdir():
            _check_files_readable(child)
    except OSError as error:
        error.filename = path
        raise InputError(f"Cannot read {describe_error(error)}") from error


def _indicates_damage(error: Exception, path: Path) -> bool:
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
        return True
    if isinstance(error, FileNotFoundError):
        return str(path.absolute()) in str(error)
    return isinstance(error, ValueError) and _DAMAGE_STATUS.match(str(error)) is not None

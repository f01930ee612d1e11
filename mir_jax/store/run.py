"""A run directory: the request, the finished steps, and the checkpoints of the step in progress."""

import contextlib
import functools
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

import filelock
import jax
import numpy as np

from mir_jax.errors import DamagedFileError, InputError, translate_write_errors
from mir_jax.runtime import processes
from mir_jax.runtime.atomic_write import remove_stale_staging, sync_path, write_atomically
from mir_jax.runtime.console import log
from mir_jax.store import arrays
from mir_jax.store.migrations import migrate_checkpoint, migrate_run_request
from mir_jax.store.model import FORMAT_VERSION

METRICS_FILE_NAME = "metrics.jsonl"
TENSORBOARD_DIRECTORY_NAME = "tensorboard"
_REQUEST_FILE_NAME = "run.json"
_CHECKPOINT_NAME = re.compile(r"(?P<step>\d+)-(?P<iteration>\d+)")
_RETAINED_CHECKPOINT_COUNT = 2
_DIGEST_DIFFERENCES = {"data": "the training data has changed", "parent": "it started from another model"}


class RunRequest(TypedDict, total=False):
    """The file `run.json`. It also holds the other keys of `Settings.get_resume_key`, which are only compared."""

    format: int
    classes: list[list[str]]  # The class names of each step.
    parent: str | None  # The digest of the model that the run starts from.
    data: list[str | list[str]]  # The digest of the training tiles, and the dataset's class names.
    paths: dict[str, str]  # Of "dataset" and any parent "model", relative to the run directory.
    method: str
    protocol: str | None
    shots: int | None
    confidence_weighting: str


class Run:
    """A run directory that this job has locked. Create one with `open_run`."""

    def __init__(self, run_directory: Path) -> None:
        self.run_directory = run_directory
        self._checkpoint_root = run_directory / "checkpoints"

    def get_step_directory(self, step: int) -> Path:
        """Return the directory of the model of step number `step`."""
        return self.run_directory / f"step-{step}"

    def save_checkpoint(self, step: int, iteration: int, state: Any) -> None:
        """Save a checkpoint durably, and delete all but the previous one. Every process must call this.

        Args:
            step: The step number.
            iteration: The number of completed iterations.
            state: A pytree of arrays.
        """
        processes.run_on_primary_process(lambda: self._write_checkpoint(step, iteration, state))

    def restore_checkpoint(self, step: int, initial_state: Any) -> tuple[int, Any]:
        """Restore the latest checkpoint that is not damaged. Every process must call this.

        A damaged one is moved to `damaged-checkpoints/`. Any other failure to read raises, and changes nothing.

        Args:
            step: The step number.
            initial_state: A pytree with the structure and shapes of the saved state.

        Returns:
            The number of completed iterations and the state after them, or 0 and `initial_state`.
        """

        @functools.cache
        def read_state(iteration: int) -> Any:
            return _read_checkpoint(self._get_checkpoint_directory(step, iteration), initial_state)

        def find_intact_iteration() -> int | None:
            for iteration in reversed(self._list_iterations(step)):
                try:
                    read_state(iteration)
                except DamagedFileError:
                    self._quarantine_checkpoint(self._get_checkpoint_directory(step, iteration))
                else:
                    return iteration
            return None

        iteration = processes.run_on_primary_process(find_intact_iteration)
        return (0, initial_state) if iteration is None else (iteration, read_state(iteration))

    def drop_checkpoints(self, step: int) -> None:
        """Delete the checkpoints of step number `step`, once its model is stored."""
        for path in self._checkpoint_root.glob(f"{step}-*"):
            shutil.rmtree(path, ignore_errors=True)
        remove_stale_staging(self._checkpoint_root)
        with contextlib.suppress(OSError):
            self._checkpoint_root.rmdir()

    def _get_checkpoint_directory(self, step: int, iteration: int) -> Path:
        return self._checkpoint_root / f"{step}-{iteration}"

    def _list_iterations(self, step: int) -> list[int]:
        matches = filter(None, map(_CHECKPOINT_NAME.fullmatch, _list_names(self._checkpoint_root)))
        return sorted(int(match["iteration"]) for match in matches if int(match["step"]) == step)

    def _write_checkpoint(self, step: int, iteration: int, state: Any) -> None:
        if iteration not in self._list_iterations(step):
            self._sync_metrics()
            tree = {_format_key_path(key_path): leaf for key_path, leaf in jax.tree.leaves_with_path(state)}
            with write_atomically(self._get_checkpoint_directory(step, iteration)) as staging_path:
                arrays.save_arrays(staging_path, {arrays.compute_digest(tree): tree})
        for old_iteration in self._list_iterations(step)[:-_RETAINED_CHECKPOINT_COUNT]:
            shutil.rmtree(self._get_checkpoint_directory(step, old_iteration), ignore_errors=True)

    def _sync_metrics(self) -> None:
        """Make the metrics durable before a checkpoint is: a resumed run does not write them again."""
        path = self.run_directory / METRICS_FILE_NAME
        if path.exists():
            with translate_write_errors(path):
                sync_path(path)
                sync_path(self.run_directory)

    def _quarantine_checkpoint(self, path: Path) -> None:
        """Move a damaged checkpoint away, so that its iteration can be saved again."""
        directory = self.run_directory / "damaged-checkpoints"
        directory.mkdir(exist_ok=True)
        candidates = (directory / f"{path.name}.{number}" for number in itertools.count(1))
        destination = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
        log(f"The checkpoint {path} is damaged. It was moved to {destination}, and its iterations will be repeated.")


def read_request(run_directory: Path) -> RunRequest:
    """Return the `run.json` of `run_directory` in the current format, or an empty record if there is none."""
    path = run_directory / _REQUEST_FILE_NAME
    try:
        record = dict(json.loads(path.read_bytes()))
    except FileNotFoundError, NotADirectoryError:
        return {}
    except (ValueError, TypeError) as error:
        raise DamagedFileError(
            f"{path} is damaged. The finished steps can still be used; train into another --out."
        ) from error
    return cast(RunRequest, migrate_run_request(record))


def check_request(run_directory: Path, request: RunRequest) -> None:
    """Raise InputError unless a directory is absent, empty, or holds the requested run.

    Args:
        run_directory: The directory to check.
        request: The keys to compare with the stored request.
    """
    stored_request = read_request(run_directory)
    if not stored_request:
        if run_directory.is_file() or any(not name.startswith(".") for name in _list_names(run_directory)):
            raise InputError(f"{run_directory} exists and is not a run directory. Give --out a new or empty directory.")
        return
    differences = [
        _DIGEST_DIFFERENCES.get(key) or f"{key} was {stored_request.get(key)!r} and is now {value!r}"
        for key, value in json.loads(json.dumps(request)).items()
        if stored_request.get(key) != value
    ]
    if differences:
        raise InputError(
            f"{run_directory} holds a run with other settings: {'; '.join(differences)}. "
            "Repeat the first command to resume it, or choose another --out."
        )


@contextlib.contextmanager
def open_run(run_directory: Path, request: RunRequest, paths: Mapping[str, Path]) -> Iterator[Run]:
    """Start or resume a run, and lock its directory for the block. Every process must call this.

    If the block fails before anything is saved, the run's files are deleted, so that other settings can be tried.

    Args:
        run_directory: The directory, which is created if necessary.
        request: The settings and digests that identify the run.
        paths: The dataset and any parent model, recorded for reports.
    """
    if len(set(processes.run_and_gather(lambda: json.dumps(request)))) > 1:
        raise InputError("The processes differ in their flags or data. Give them all the same.")
    with contextlib.ExitStack() as stack:
        processes.run_on_primary_process(lambda: stack.enter_context(_claim_directory(run_directory, request, paths)))
        yield Run(run_directory)


@contextlib.contextmanager
def _claim_directory(run_directory: Path, request: RunRequest, paths: Mapping[str, Path]) -> Iterator[None]:
    check_request(run_directory, request)
    with _lock_directory(run_directory):
        check_request(run_directory, request)  # Another process may have started a run before the lock was taken.
        remove_stale_staging(run_directory)
        is_new_run = not read_request(run_directory)
        if is_new_run:
            _write_request(run_directory, request, paths)
        try:
            yield
        except BaseException:
            if is_new_run:
                _discard_if_unsaved(run_directory)
            raise


def _lock_directory(run_directory: Path) -> contextlib.AbstractContextManager:
    try:
        run_directory.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(run_directory / ".lock", blocking=False).acquire()
    except filelock.Timeout as error:
        raise InputError(
            f"Another process is training in {run_directory}. Wait for it, or choose another --out."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot write to {run_directory}: {error.strerror}. Choose another --out.") from error


def _write_request(run_directory: Path, request: RunRequest, paths: Mapping[str, Path]) -> None:
    relative_paths = {name: os.path.relpath(path.resolve(), run_directory.resolve()) for name, path in paths.items()}
    record = {"format": FORMAT_VERSION, **request, "paths": relative_paths}
    with write_atomically(run_directory / _REQUEST_FILE_NAME) as staging_path:
        staging_path.write_text(json.dumps(record, indent=1, ensure_ascii=False), encoding="utf-8")
        for directory in run_directory.resolve().parents:  # Any of them may have been created for this run.
            with contextlib.suppress(PermissionError):
                sync_path(directory)


def _discard_if_unsaved(run_directory: Path) -> None:
    """Delete the request and metrics of a new run, if a listing proves that it has saved no step or checkpoint."""
    with contextlib.suppress(OSError):
        has_step = any(name.startswith("step-") for name in _list_names(run_directory))
        if has_step or _list_names(run_directory / "checkpoints"):
            return
        with contextlib.suppress(FileNotFoundError):
            (run_directory / "checkpoints").rmdir()
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(run_directory / TENSORBOARD_DIRECTORY_NAME)
        (run_directory / METRICS_FILE_NAME).unlink(missing_ok=True)
        (run_directory / _REQUEST_FILE_NAME).unlink()


def _list_names(directory: Path) -> list[str]:
    """Return the names in `directory`, or none if it is absent. `Path.glob` would also hide a failure to read it."""
    try:
        return [path.name for path in directory.iterdir()]
    except FileNotFoundError:
        return []


def _format_key_path(key_path: tuple) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator="-")


def _read_checkpoint(path: Path, initial_state: Any) -> Any:
    """Read the checkpoint at `path` into the structure of `initial_state`. Its one top-level key is its digest."""
    trees_by_digest = arrays.restore_arrays(path)
    digests = [arrays.compute_digest(tree) for tree in trees_by_digest.values()]
    if len(digests) != 1 or digests != list(trees_by_digest):
        raise DamagedFileError(f"The checkpoint {path} does not match its digest. Repeat the command.")
    tree = migrate_checkpoint(trees_by_digest[digests[0]])

    def get_saved_leaf(key_path: tuple, initial_leaf: Any) -> Any:
        name = _format_key_path(key_path)
        if name not in tree or np.shape(tree[name]) != np.shape(initial_leaf):
            raise InputError(
                f"The checkpoint {path} has no array {name} of shape {np.shape(initial_leaf)}. "
                "Resume with the code that wrote it, or choose another --out."
            )
        return tree[name]

    return jax.tree.map_with_path(get_saved_leaf, initial_state)

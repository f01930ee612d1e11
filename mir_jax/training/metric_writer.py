"""A run's metrics, as JSON Lines and as TensorBoard events."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from mir_jax.errors import translate_write_errors
from mir_jax.runtime import processes
from mir_jax.runtime.atomic_write import sync_path
from mir_jax.store.run import METRICS_FILE_NAME, TENSORBOARD_DIRECTORY_NAME

_EVENT_FLUSH_INTERVAL_SECONDS = 10  # Each flush includes an fsync.

type MetricRecord = dict[str, Any]  # "step", "iteration", and values under names that the method chooses.


def read_metric_records(run_directory: Path) -> list[MetricRecord]:
    """Return the metrics of the run in `run_directory`, up to the first incomplete or damaged line."""
    return [record for record, _ in _iterate_lines(run_directory / METRICS_FILE_NAME)]


@contextlib.contextmanager
def open_metric_writer(run_directory: Path, step: int, completed_iterations: int) -> Iterator[Callable[..., None]]:
    """Append to a run's metrics, after removing the records that a resumed run will write again.

    Only process 0 writes. `metrics.jsonl` is synced when the block succeeds.

    Args:
        run_directory: The run's directory.
        step: The step number.
        completed_iterations: The last iteration of `step` whose record is kept.

    Yields:
        `write(iteration, scalars, **details)`. TensorBoard gets only `scalars`.
    """
    if not processes.is_primary_process():
        yield lambda *_, **__: None
        return
    path = run_directory / METRICS_FILE_NAME
    retained_size = sum(
        line_size
        for record, line_size in _iterate_lines(path)
        if (record["step"], record["iteration"], "scores" in record) <= (step, completed_iterations, False)
    )
    event_directory = run_directory / TENSORBOARD_DIRECTORY_NAME / f"step-{step}"
    with contextlib.ExitStack() as stack:
        with translate_write_errors(path):
            file = path.open("ab")
            stack.callback(_close_quietly, file)
            file.truncate(retained_size)
        write_events = stack.enter_context(_open_event_writer(event_directory, completed_iterations))

        def write(iteration: int, scalars: Mapping[str, float], **details: Any) -> None:
            record = {"step": step, "iteration": iteration, **scalars, **details}
            with translate_write_errors(path):
                file.write(json.dumps(record).encode() + b"\n")
                file.flush()
            write_events(iteration, scalars)

        yield write
    with translate_write_errors(path):
        sync_path(path)


def _close_quietly(file: IO[bytes]) -> None:
    """Close a file that was flushed, or whose failure to flush has been raised already."""
    with contextlib.suppress(OSError):
        file.close()


def _iterate_lines(path: Path) -> Iterator[tuple[MetricRecord, int]]:
    """Yield the record and size in bytes of each line, up to the first incomplete or damaged one."""
    with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n"):
                yield json.loads(line), len(line)


@contextlib.contextmanager
def _open_event_writer(
    directory: Path, completed_iterations: int
) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """Write events in the caller's thread. `SummaryWriter` blocks forever once a full disk has ended its thread."""
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        writer = EventsWriter(str(directory.absolute() / "events"), f".{completed_iterations}")
    last_flush_time = -math.inf

    def write_events(iteration: int, scalars: Mapping[str, float]) -> None:
        nonlocal last_flush_time
        with translate_write_errors(directory):
            for name, value in scalars.items():
                writer.write_event(Event(wall_time=time.time(), step=iteration, summary=scalar(name, value)))
            if time.monotonic() - last_flush_time > _EVENT_FLUSH_INTERVAL_SECONDS:
                writer.flush()
                last_flush_time = time.monotonic()

    try:
        with translate_write_errors(directory):
            # On this event, TensorBoard discards what earlier files hold for this iteration and later ones.
            restart = SessionLog(status=SessionLog.START)
            writer.write_event(Event(wall_time=time.time(), step=completed_iterations + 1, session_log=restart))
        yield write_events
        with translate_write_errors(directory):
            writer.flush()
    finally:
        _close_quietly(writer._py_recordio_writer)  # `writer.close` would flush again.

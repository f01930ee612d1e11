"""Coordinate the processes of one job. With a single process, nothing here communicates.

Every process runs the same command on a shared file system, and only process 0, the primary, writes the run.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from mir_jax.errors import InputError, describe_error
from mir_jax.runtime.console import silence_console


def join(coordinator: str, processes: int | None = None, process_id: int | None = None) -> bool:
    """Make this process part of a job. Call it before anything computes.

    Args:
        coordinator: The HOST:PORT of process 0, or "slurm".
        processes: The number of processes in the job. Not needed with "slurm".
        process_id: The index of this process, from 0. Not needed with "slurm".

    Returns:
        Whether this is process 0. The others print no messages.
    """
    # It uses private parts of JAX, on which a single process should not depend.
    from mir_jax.runtime.cluster import connect_processes

    connect_processes(coordinator, processes, process_id)
    if not is_primary_process():
        silence_console()
    return is_primary_process()


def is_primary_process() -> bool:
    """Return whether this is process 0."""
    return jax.process_index() == 0


def get_process_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this process's shard of `items`. The shards are interleaved."""
    return items[jax.process_index() :: jax.process_count()]


def gather_arrays(tree: Any) -> Any:
    """Stack each leaf of `tree` over the processes, on a new first axis. Every process must call this."""
    if jax.process_count() == 1:
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)
    return multihost_utils.process_allgather(tree)


def run_and_gather(function: Callable[[], Any]) -> list[Any]:
    """Call `function` and return its result from each process. Every process must call this.

    Args:
        function: Returns a JSON-serializable value. If it raises InputError or OSError in one process, all raise.
    """
    if jax.process_count() == 1:
        return [function()]
    try:
        outcome = {"result": function()}
    except (InputError, OSError) as error:
        outcome = {"error": describe_error(error)}
    payload = json.dumps(outcome).encode()
    padded_payload = payload.ljust(gather_arrays(len(payload)).max())
    outcomes = [json.loads(row.tobytes()) for row in gather_arrays(np.frombuffer(padded_payload, np.uint8))]
    for outcome in outcomes:
        if "error" in outcome:
            raise InputError(outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def run_on_primary_process(function: Callable[[], Any]) -> Any:
    """Call `function` on process 0 and broadcast its JSON-serializable result. Every process must call this."""
    return run_and_gather(lambda: function() if is_primary_process() else None)[0]

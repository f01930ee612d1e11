"""The loop around one jitted update: logging, checkpoints and signals."""

import contextlib
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from mir_jax.data.loader import Batch
from mir_jax.errors import InputError
from mir_jax.methods.base import LossTerms
from mir_jax.results import TrainingRecord
from mir_jax.runtime import processes, sharding
from mir_jax.runtime.console import log, track_progress
from mir_jax.store.run import Run
from mir_jax.training.metric_writer import open_metric_writer
from mir_jax.training.step_plan import StepPlan
from mir_jax.training.update import TrainState

# From the state, a batch and the iteration (from 1), to the next state, the loss terms and the learning rate.
UpdateFunction = Callable[[TrainState, Batch, int], tuple[TrainState, LossTerms, float]]
_SYNC_INTERVAL = 5  # iterations between several processes' decisions to save or stop, each of which is a barrier
# After the last update comes scoring, which may be long and does not save on a signal.
_FINAL_CHECKPOINT_FRACTION = 1 / 30  # of `checkpoint_seconds`


@contextlib.contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Collect SIGINT or SIGTERM in the yielded list, and raise it when the block ends. A second one acts at once."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, _: object) -> None:
        received.append(signal_number)
        restore_handlers()

    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, record_signal) for number in signal_numbers}
    try:
        yield received
    finally:
        restore_handlers()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # if the caller's handler did not raise


def check_finite(tree: Any, iteration: int) -> None:
    """Raise `InputError` if any array in `tree`, the result of `iteration` updates, is not finite."""
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        cause = f"Training diverged by iteration {iteration}" if iteration else "The step failed"
        fix = "Try a lower --learning-rate, and check" if iteration else "Check"
        raise InputError(
            f"{cause}: the loss or the weights are not finite, and were not saved. "
            f"{fix} the images for nodata values that are not declared."
        )


def run_loop(
    update: UpdateFunction,
    state: TrainState,
    batches: Iterator[Batch],
    iterations: range,
    plan: StepPlan,
    run: Run | None,
) -> tuple[TrainState, TrainingRecord]:
    """Apply `update` to each of `batches`, and return the final state on the host, with the timing.

    Args:
        update: One iteration.
        state: The state after `iterations.start` iterations. It is donated.
        batches: One for each remaining iteration.
        iterations: From the number that are done to the step's length.
        plan: The step.
        run: Receives metrics and checkpoints. With None, nothing is written and no signal is deferred.
    """
    pending: deque[tuple[int, float, LossTerms]] = deque()

    def log_pending(max_pending: int) -> None:
        """Wait for updates until only `max_pending` are running, and log those that finished."""
        while len(pending) > max_pending:
            iteration, rate, terms = pending.popleft()
            scalars = {name: float(value) for name, value in jax.device_get(terms).items()}
            check_finite(scalars["loss"], iteration)
            if run:
                write_metrics(iteration, scalars | {"learning_rate": rate})
            advance(1, f"loss {scalars['loss']:.3f}")

    def copy_state_to_host(iteration: int) -> TrainState:
        log_pending(0)
        host_state = jax.tree.map(np.array, state)
        check_finite(host_state, iteration)
        return host_state

    input_wait_seconds = 0.0
    batch = next(batches, None)
    start_time = checkpoint_time = time.monotonic()
    with contextlib.ExitStack() as stack:
        advance = stack.enter_context(track_progress(plan.title, iterations.stop, iterations.start))
        if run:
            write_metrics = stack.enter_context(open_metric_writer(run.run_directory, plan.number, iterations.start))
            signals = stack.enter_context(_defer_signals())
        iteration = iterations.start
        while batch is not None:
            iteration += 1
            state, terms, rate = update(state, batch, iteration)
            pending.append((iteration, rate, terms))
            if iteration == iterations.start + 1:  # the first call is slow, so it is not timed
                log_pending(0)
                start_time = time.monotonic()
            request_time = time.monotonic()
            batch = next(batches, None)
            if terms["loss"].is_ready():  # type: ignore[attr-defined]
                input_wait_seconds += time.monotonic() - request_time
            log_pending(sharding.get_queue_depth())

            is_last = iteration == iterations.stop
            if not run or (jax.process_count() > 1 and iteration % _SYNC_INTERVAL and not is_last):
                continue
            interval = plan.settings.checkpoint_seconds * (_FINAL_CHECKPOINT_FRACTION if is_last else 1)
            local_decision = np.array([max(signals, default=0), time.monotonic() - checkpoint_time > interval])
            signal_number, is_due = processes.gather_arrays(local_decision).max(0)
            if signal_number or is_due:
                run.save_checkpoint(plan.number, iteration, copy_state_to_host(iteration))
                checkpoint_time = time.monotonic()
            if signal_number:
                signals.append(int(signal_number))
                log(f"Stopped after iteration {iteration} of step {plan.number}. Repeat the command to resume.")
                break
        log_pending(0)
    seconds = time.monotonic() - start_time
    return copy_state_to_host(iterations.stop), TrainingRecord(
        iterations=iterations.stop,
        seconds_per_iteration=seconds / (len(iterations) - 1) if len(iterations) > 1 else None,
        input_wait_fraction=input_wait_seconds / seconds if seconds else 0.0,
    )

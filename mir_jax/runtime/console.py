"""Log messages and progress bars, on standard error. No text is interpreted as markup."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskProgressColumn, TextColumn, TimeRemainingColumn

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_LOG_INTERVAL_SECONDS = 20


def log(message: str) -> None:
    """Print `message` to standard error."""
    _console.print(message, soft_wrap=True)


def silence_console() -> None:
    """Suppress all further messages and progress bars of this process."""
    _console.quiet = True


@contextlib.contextmanager
def track_progress(title: str, total: int, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Show a progress bar, or a line every 20 seconds if standard error is not a terminal.

    Args:
        title: The text before the bar.
        total: The number of work units.
        completed: The number of units that are complete already.

    Yields:
        `advance(amount=1, note="")`, which adds `amount` units and shows `note` after the bar.
    """
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=_console,
        transient=True,
        disable=not _console.is_interactive,
        speed_estimate_period=300,
    )
    with progress:
        task_id = progress.add_task(title, total=total, completed=completed, note="")
        last_log_time = time.monotonic()

        def advance(amount: int = 1, note: str = "") -> None:
            nonlocal last_log_time
            progress.update(task_id, advance=amount, note=note)
            if progress.disable and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                log(_format_progress(progress.tasks[0]))

        yield advance


def _format_progress(task: Task) -> str:
    remaining_time = "?" if task.time_remaining is None else datetime.timedelta(seconds=task.time_remaining)
    return f"{task.description}: {task.percentage:.0f}%, {remaining_time} left  {task.fields['note']}".rstrip()

"""Unwind the stack on SIGTERM and SIGHUP, as Python does on Ctrl-C, so that `with` and `finally` blocks run."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


class TerminationInterrupt(KeyboardInterrupt):
    """The process received the termination signal `signal_number`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def _raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
    # `timeout` and job schedulers send the signal twice, and the second must not abort the cleanup.
    if not isinstance(sys.exception(), TerminationInterrupt):
        raise TerminationInterrupt(signal_number)


@contextlib.contextmanager
def unwind_on_termination(*, resend: bool = True) -> Iterator[None]:
    """Raise `TerminationInterrupt` in the block when a termination signal arrives.

    A signal that is ignored or already has a handler is left alone, so nested blocks do nothing. Only the main thread
    can handle signals.

    Args:
        resend: After unwinding the block, let the signal end the process, as it would have without this handler.
            If false, the exception propagates.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in _TERMINATION_SIGNALS if is_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in numbers:
            signal.signal(number, _raise_interrupt)
        yield
    except TerminationInterrupt as interrupt:
        if resend and interrupt.signal_number in numbers:
            signal.signal(interrupt.signal_number, signal.SIG_DFL)
            signal.raise_signal(interrupt.signal_number)
        raise
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

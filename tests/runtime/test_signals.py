"""Termination signals unwind the stack."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mir_jax.runtime.signals import TerminationInterrupt, unwind_on_termination

API_CALLER = """
import pathlib, signal, sys
from mir_jax.runtime.atomic_write import write_atomically
from mir_jax.runtime.signals import unwind_on_termination

with unwind_on_termination(), write_atomically(pathlib.Path(sys.argv[1])) as staging_path:
    staging_path.write_text("partial")
    signal.raise_signal(int(sys.argv[2]))
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_api_caller_cleans_up_then_terminates(tmp_path, signal_number):
    if signal.getsignal(signal_number) == signal.SIG_IGN:
        pytest.skip("The subprocess would inherit the ignored signal, as under nohup.")
    process = subprocess.run([sys.executable, "-c", API_CALLER, tmp_path / "map.tif", str(signal_number)])
    assert process.returncode == -signal_number
    assert list(tmp_path.iterdir()) == []


def test_repeated_signal_does_not_abort_cleanup():
    completed_cleanups = []

    def receive_signal_twice():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            completed_cleanups.append(True)

    with pytest.raises(TerminationInterrupt), unwind_on_termination(resend=False), unwind_on_termination():
        receive_signal_twice()
    assert completed_cleanups == [True]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_existing_handler_is_kept():
    received_signals = []
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: received_signals.append(number))
    try:
        with unwind_on_termination():
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert received_signals == [signal.SIGTERM] * 2


def test_worker_thread_installs_no_handler():
    get_handler = unwind_on_termination()(lambda: signal.getsignal(signal.SIGTERM))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_handler).result() == signal.SIG_DFL

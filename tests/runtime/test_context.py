"""`configure_runtime` and the command line explain exhausted resources and handle signals."""

import errno
import os
import signal
import subprocess
import sys

import jax.numpy as jnp
import pytest

import mir_jax
from mir_jax import InputError
from mir_jax.cli import main
from mir_jax.runtime.atomic_write import write_atomically
from mir_jax.runtime.context import configure_runtime


def test_out_of_memory_names_flags():
    with pytest.raises(InputError, match=r"--accumulate.*--rematerialise"), configure_runtime():
        jnp.zeros(2**55).block_until_ready()


def test_descriptor_limit_names_ulimit():
    with pytest.raises(InputError, match="ulimit -n"), configure_runtime():
        raise RuntimeError("open() failed: Too many open files")


def test_api_call_handles_sigterm():
    with configure_runtime():
        assert callable(signal.getsignal(signal.SIGTERM))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_signal_leaves_no_staging_directory(tmp_path, monkeypatch, signal_number, expected_status):
    @configure_runtime()
    def write_until_signal():
        with write_atomically(tmp_path / "map.tif") as staging_path:
            staging_path.write_text("partial")
            signal.raise_signal(signal_number)

    monkeypatch.setitem(vars(mir_jax), "cache", write_until_signal)
    assert main(["cache"]) == expected_status
    assert list(tmp_path.iterdir()) == []


def test_command_reports_os_error(monkeypatch, capsys):
    def deny_access():
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), "/data/scene.tif")

    monkeypatch.setitem(vars(mir_jax), "cache", deny_access)
    assert main(["cache"]) == 2
    assert "mir cache: error: /data/scene.tif: Permission denied. Check its permissions" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="/dev/full is Linux's")
def test_full_standard_output_is_reported():
    with open("/dev/full", "w") as full_device:  # noqa: PTH123
        command = [sys.executable, "-m", "mir_jax", "cache", "--json"]
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 2
    assert process.stderr.startswith("mir cache: error: Cannot write standard output: No space left")

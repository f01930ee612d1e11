"""Real processes that are killed, signalled or out of disk space, alone and in jobs of two."""

import json
import os
import resource
import socket
import subprocess
import sys
import time

import chex
import numpy as np
import pytest

import mir_jax
from benchmarks import kills
from mir_jax.runtime.caches import get_cache_directory
from mir_jax.store.model import read_model
from mir_jax.training.metric_writer import read_metric_records
from tests.files import TINY, get_weights_digest, read_raster

# Where a gradient is near zero, Adam amplifies its rounding error to a whole step, so the learning rate is low.
OPTIONS = {**TINY, "head": "deeplabv3", "iterations": 40, "learning_rate": 1e-5, "classes": "field,forest"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
SIGTERM_STATUS = 143
TIMEOUT_SECONDS = 200


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def start_command():
    """Return a function that runs `mir` in `process_count` subprocesses, none of which outlives the test."""
    processes = []

    def start_command(*arguments, process_count=1):
        job_flags = [f"--coordinator=127.0.0.1:{find_free_port()}", f"--processes={process_count}"]
        for process_id in range(process_count):
            command = [sys.executable, "-m", "mir_jax", *arguments]
            if process_count > 1:
                command += [*job_flags, f"--process-id={process_id}"]
            environment = os.environ | {"JAX_PLATFORMS": "cpu"}
            processes.append(
                subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            )
        return processes[-process_count:]

    yield start_command
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def reference_run(shared, dataset):
    return shared("uninterrupted-run", lambda directory: mir_jax.train(dataset, directory, **OPTIONS))


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def collect_outputs(processes):
    """Wait for `processes` to succeed, and return the standard output of each."""
    outputs = [process.communicate(timeout=TIMEOUT_SECONDS) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return [stdout for stdout, _ in outputs]


def list_checkpoint_names(run_directory):
    return [path.name for path in run_directory.glob("checkpoints/*")]


def read_losses(run_directory):
    return [record["loss"] for record in read_metric_records(run_directory) if "loss" in record]


@pytest.mark.slow
def test_randomly_killed_run_resumes_exactly(monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(get_cache_directory("compiled")))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    assert kills.main(["--kills", "1", "--iterations", "30", "--seed", "0"]) == 0


def test_sigterm_and_full_disk_lose_nothing(reference_run, dataset, tmp_path, start_command):
    [process] = start_command("train", dataset, "--out", tmp_path, *FLAGS)
    wait_until(lambda: read_metric_records(tmp_path), process)
    process.terminate()
    assert process.wait(TIMEOUT_SECONDS) == SIGTERM_STATUS
    checkpoint_name = f"1-{len(read_metric_records(tmp_path))}"
    assert list_checkpoint_names(tmp_path) == [checkpoint_name]

    [process] = start_command("train", dataset, "--out", tmp_path, *FLAGS)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 2, stderr
    assert "Free some space" in stderr
    assert "Traceback" not in stderr
    assert checkpoint_name in list_checkpoint_names(tmp_path)

    mir_jax.train(dataset, tmp_path, **OPTIONS)
    assert get_weights_digest(tmp_path) == get_weights_digest(reference_run)


@pytest.mark.slow
def test_two_process_run_resumes_in_one(reference_run, dataset, tmp_path, start_command):
    arguments = ["train", dataset, "--out", tmp_path, *FLAGS, "--checkpoint-seconds=0"]
    primary, secondary = start_command(*arguments, process_count=2)
    wait_until((tmp_path / "checkpoints/1-20").exists, primary)
    secondary.kill()
    primary.kill()
    primary.wait()
    assert "2 x cpu in 2 processes" in primary.stderr.read()
    mir_jax.train(dataset, tmp_path, **OPTIONS)
    np.testing.assert_allclose(read_losses(tmp_path), read_losses(reference_run), rtol=1e-3)
    chex.assert_trees_all_close(read_model(tmp_path).params, read_model(reference_run).params, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_signal_or_lost_process_stops_job(dataset, tmp_path, start_command):
    arguments = ["train", dataset, "--out", tmp_path, *FLAGS, "--iterations=5000"]
    primary, secondary = start_command(*arguments, process_count=2)
    wait_until(lambda: read_metric_records(tmp_path), primary)
    secondary.terminate()
    assert primary.wait(60) == SIGTERM_STATUS
    assert secondary.wait(60) == SIGTERM_STATUS
    completed_iterations = len(read_metric_records(tmp_path))
    assert list_checkpoint_names(tmp_path) == [f"1-{completed_iterations}"]

    primary, secondary = start_command(*arguments, process_count=2)
    wait_until(lambda: len(read_metric_records(tmp_path)) > completed_iterations, primary)
    secondary.kill()
    _, stderr = primary.communicate(timeout=TIMEOUT_SECONDS)
    assert primary.returncode != 0
    assert "Lost the connection to another process" in stderr


@pytest.mark.slow
def test_two_processes_shard_tile_pass_and_scoring(reference_run, dataset, tmp_path, start_command):
    job_run = tmp_path / "two"
    arguments = ["learn", reference_run, dataset, "--out", job_run, "--method=plop", "--iterations=2", "--json"]
    primary_output, secondary_output = collect_outputs(start_command(*arguments, process_count=2))
    assert secondary_output == ""
    expected_scores = mir_jax.evaluate(job_run, dataset, split="val", precision="float32")
    assert json.loads(primary_output)["steps"][0]["scores"] == expected_scores
    mir_jax.learn(reference_run, dataset, tmp_path / "one", method="plop", iterations=2)
    expected_record = read_metric_records(tmp_path / "one")[0]
    assert read_metric_records(job_run)[0] == pytest.approx(expected_record, rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_two_processes_shard_prediction(reference_run, dataset, tmp_path, start_command):
    images = sorted(dataset.glob("train/[012]_image.tif"))
    arguments = ["predict", reference_run, *images, "--out", tmp_path / "two", "--json"]
    primary_output, _ = collect_outputs(start_command(*arguments, process_count=2))
    expected_results = mir_jax.predict(reference_run, images, tmp_path / "one")
    for actual, expected in zip(json.loads(primary_output), expected_results, strict=True):
        np.testing.assert_array_equal(read_raster(tmp_path / actual["map"]), read_raster(tmp_path / expected["map"]))

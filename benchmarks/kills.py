"""Send SIGKILL to a two-step run at random times, and check that it resumes to the uninterrupted run's weights."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mir_jax.data.synthetic import write_dataset

FLAGS = "--setting 2-2 --backbone resnet-nano --head deeplabv3 --crop 64 --precision float32 --checkpoint-seconds 0.5"


class RunContents(NamedTuple):
    """What must be equal between a resumed run and an uninterrupted one."""

    digests: list[tuple[str, str]]  # of each step's weights and memory
    metrics: str
    file_names: list[str]


def read_run_contents(run_directory: Path) -> RunContents:
    steps = [json.loads(file.read_bytes()) for file in sorted(run_directory.glob("step-*/model.json"))]
    return RunContents(
        digests=[(step["digest"], step["memory_digest"]) for step in steps],
        metrics=(run_directory / "metrics.jsonl").read_text(),
        file_names=sorted(path.name for path in run_directory.iterdir()),
    )


def run_trials(directory: Path, kill_count: int, method: str, iterations: int, seed: int) -> bool:
    """Kill and resume a run repeatedly, and return whether every result equals the uninterrupted run's.

    Args:
        directory: An empty directory for the data, the cache and the runs.
        kill_count: The run's duration is divided into this many intervals, with one kill in each.
        method: The value of `--method`.
        iterations: The value of `--iterations`.
        seed: Draws the time of each kill within its interval.
    """
    dataset = write_dataset(directory / "data", 256, train=4, val=1)
    cache_directory = directory / "cache"
    reference_run = directory / "uninterrupted"
    killed_run = directory / "killed"
    flags = [*FLAGS.split(), "--method", method, "--iterations", str(iterations)]
    environment = os.environ | {"MIR_CACHE": str(cache_directory), "JAX_PLATFORMS": "cpu"}

    def resume_training(run_directory: Path, timeout: float | None = None) -> None:
        command = [sys.executable, "-m", "mir_jax", "train", str(dataset), "--out", str(run_directory), *flags]
        with (directory / "log").open("a") as log:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=log, timeout=timeout, env=environment)

    def restart_training(run_directory: Path, timeout: float | None = None) -> None:
        """Keep only the compilation cache, so that few kills arrive during compilation."""
        shutil.rmtree(run_directory, ignore_errors=True)
        shutil.rmtree(cache_directory / "tiles", ignore_errors=True)
        resume_training(run_directory, timeout)

    restart_training(reference_run)  # fills the compilation cache
    start = time.monotonic()
    restart_training(reference_run)
    duration = time.monotonic() - start
    rng = random.Random(seed)
    matches: list[bool] = []
    while len(matches) < kill_count:
        timeout = duration * (len(matches) + rng.random()) / kill_count
        try:
            restart_training(killed_run, timeout)
            duration *= 0.9  # The run finished before the kill.
        except subprocess.TimeoutExpired:
            saved_paths = [*killed_run.glob("*step-*"), *killed_run.glob("checkpoints/*")]
            saved_names = sorted(str(path.relative_to(killed_run)) for path in saved_paths)
            resume_training(killed_run)
            matches.append(read_run_contents(killed_run) == read_run_contents(reference_run))
            print(f"{timeout:5.1f} s  {'same' if matches[-1] else 'DIFFERENT'}  {' '.join(saved_names)}", flush=True)
    return all(matches)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--method", default="mir")
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory:
        return 0 if run_trials(Path(directory), options.kills, options.method, options.iterations, options.seed) else 1


if __name__ == "__main__":
    sys.exit(main())

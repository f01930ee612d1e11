"""Time whole commands, including start-up, on generated files. This needs all of mir-jax's dependencies."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

SCENE_SIDES = (400, 6000)
LARGE_SIDES = (512, 6325, 20_000)  # The second has a tenth of the area of the third.
Rows = Iterator[tuple[str, object]]  # what was measured, and the result


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_bytes / 1e9:.1f} GB"


def measure_module(*arguments: object, run_count: int = 1) -> Measurement:
    """Run `python -m` with `arguments`, and return the best time of `run_count` runs with the last run's memory."""
    command = [sys.executable, "-m", *map(str, arguments)]
    best_seconds = math.inf
    for _ in range(run_count):
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed")
        best_seconds = min(best_seconds, time.perf_counter() - start)
    return Measurement(best_seconds, 1024 * usage.ru_maxrss, output)


def measure_prediction(directory: Path, side: int, run_count: int = 1) -> Measurement:
    arguments = (directory / "model", directory / f"{side}.tif", "--out", directory / "map.tif")
    return measure_module("mir_jax", "predict", *arguments, run_count=run_count)


def measure_start_up(directory: Path) -> Rows:
    side = SCENE_SIDES[0]
    yield "`mir --help`", measure_module("mir_jax", "--help", run_count=3)
    yield f"`mir predict`, {side} px, empty cache", measure_prediction(directory, side)
    yield f"`mir predict`, {side} px, warm cache", measure_prediction(directory, side, run_count=3)


def measure_scene(directory: Path, forms: Sequence[str]) -> Rows:
    side = SCENE_SIDES[1]
    yield f"`mir predict`, {side} px", measure_prediction(directory, side)
    for form in forms:
        arguments = (directory / f"{side}.tif", directory / "torch.tif", form)
        run_count = 2 if "compile" in form else 1  # The second run finds its compiled program in the cache.
        yield f"PyTorch {form}, {side} px", measure_module("benchmarks.torch_scene", *arguments, run_count=run_count)


def measure_large_scenes(directory: Path) -> Rows:
    measure_module("benchmarks.command_inputs", "large", directory)
    for side in LARGE_SIDES:
        dataset = directory / f"data/{side}.toml"
        scene = directory / f"data/{side}/0_image.tif"
        run = directory / f"run-{side}"
        flags = ("--backbone", "swin-nano", "--iterations", 1, "--classes", "field", "--out", run)
        yield f"`mir train`, {side} px, 1 iteration", measure_module("mir_jax", "train", dataset, *flags)
        yield f"`mir predict`, {side} px", measure_module("mir_jax", "predict", run, scene, "--out", run / "map.tif")
        yield f"`mir evaluate`, {side} px", measure_module("mir_jax", "evaluate", run, dataset, "--split", "train")


def measure_training(directory: Path, iterations: int) -> Rows:
    flags = f"--backbone swin-t --crop 256 --weights none --setting 2-2 --iterations {iterations}"
    training = measure_module(
        "mir_jax", "train", directory / "data", "--out", directory / "run", "--json", *flags.split()
    )
    yield f"`mir train {flags}`, empty cache", training
    for step in json.loads(training.output)["steps"]:
        duration = f"{1000 * step['seconds_per_iteration']:.0f} ms an iteration"
        yield f"Its step {step['step']}", f"{duration}, {step['input_wait_fraction']:.1%} of it waiting for data"
    tile_rate = measure_module("benchmarks.command_inputs", "loader", directory).output.strip()
    yield "The loader alone, 512 px", f"{tile_rate} tiles a second a core"


def measure_parts(directory: Path, parts: Sequence[str], forms: Sequence[str], iterations: int) -> Rows:
    measure_module("benchmarks.command_inputs", "inputs", directory)
    if "start" in parts or "scene" in parts:
        yield from measure_start_up(directory)
    if "scene" in parts:
        yield from measure_scene(directory, forms)
    if "large" in parts:
        yield from measure_large_scenes(directory)
    if "train" in parts:
        yield from measure_training(directory, iterations)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=("start", "scene", "large", "train"), help="(default: scene train)")
    parser.add_argument("--forms", nargs="*", default=["bfloat16"], help="PyTorch's, for the scene")
    parser.add_argument("--iterations", type=int, default=30, help="of each step, for train")
    options = parser.parse_args()
    parts = options.parts or ["scene", "train"]
    print("| Command | Time, peak host memory |\n|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["MIR_CACHE"] = f"{directory}/cache"
        for subject, result in measure_parts(Path(directory), parts, options.forms, options.iterations):
            print(f"| {subject} | {result} |", flush=True)


if __name__ == "__main__":
    main()

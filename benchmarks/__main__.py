"""Time mir-jax and PyTorch alternately, on the same shapes with random data, and print a Markdown table."""

import argparse
import dataclasses
import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from statistics import median

from benchmarks.cases import CASES

JAX_CONTENDER = "jax:auto"
ROUND_COUNT = 5
DEFAULT_FORMS = ["float32", "bfloat16", "bfloat16+sdpa", "bfloat16+compile"]


@dataclasses.dataclass
class Result:
    """The measurements of one contender on one case."""

    case: str
    contender: str  # FRAMEWORK:FORM
    seconds: float | None = None  # the median of one call, or None if the contender failed
    ratio: float = 1  # `seconds` over mir-jax's in the same rounds
    compile_seconds: float = 0
    peak_bytes: float = 0
    floor_seconds: float = 0  # mir-jax's matmul operations over the measured matmul throughput


class Worker:
    """A `benchmarks.worker` process, which starts to compile at once."""

    def __init__(self, case: str, contender: str) -> None:
        command = [sys.executable, "-m", "benchmarks.worker", case, contender]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.result = Result(case, contender)
        self._is_ready: bool | None = None

    def _read_message(self) -> dict[str, float]:
        """Return the next line of JSON, or an empty message if the process has exited."""
        assert self.process.stdout
        return json.loads(next((line for line in self.process.stdout if line.startswith("{")), "{}"))

    def wait_until_ready(self) -> bool:
        """Block until the worker has compiled or failed, and return whether it compiled."""
        if self._is_ready is None:
            message = self._read_message()
            self._is_ready = bool(message)
            self.result.compile_seconds = message.get("compile_seconds", 0)
        return self._is_ready

    def measure_seconds(self) -> float:
        print(file=self.process.stdin, flush=True)
        return self._read_message()["seconds"]

    def finish(self) -> Result:
        """End the process, and log and return its result."""
        assert self.process.stdin
        self.process.stdin.close()
        message = self._read_message()
        self.process.wait()
        self.result.peak_bytes = message.get("peak_bytes", 0)
        self.result.floor_seconds = message.get("floor_seconds", 0)
        print(json.dumps(dataclasses.asdict(self.result)), file=sys.stderr, flush=True)
        return self.result


def measure_case(case: str, forms: Sequence[str], compile_together: bool) -> list[Result]:
    """Time each PyTorch form alternately with mir-jax, so that drift in the machine's speed affects both equally.

    Args:
        case: A key of `CASES`.
        forms: PyTorch's configurations; see `torch_runner`.
        compile_together: Whether all workers start at once, instead of one PyTorch worker at a time.
    """
    jax_worker = Worker(case, JAX_CONTENDER)
    torch_workers: Iterable[Worker] = (Worker(case, f"torch:{form}") for form in forms)
    if compile_together:
        torch_workers = list(torch_workers)
        for worker in torch_workers:
            worker.wait_until_ready()
    if not jax_worker.wait_until_ready():
        raise SystemExit(f"mir-jax failed on {case}")
    all_jax_seconds: list[float] = []
    torch_results = []
    for worker in torch_workers:
        if worker.wait_until_ready():
            rounds = [(jax_worker.measure_seconds(), worker.measure_seconds()) for _ in range(ROUND_COUNT)]
            jax_seconds, torch_seconds = zip(*rounds, strict=True)
            worker.result.seconds = median(torch_seconds)
            worker.result.ratio = median(torch_seconds) / median(jax_seconds)
            all_jax_seconds += jax_seconds
        torch_results.append(worker.finish())
    jax_worker.result.seconds = median(all_jax_seconds or [jax_worker.measure_seconds() for _ in range(ROUND_COUNT)])
    return [jax_worker.finish(), *torch_results]


def format_table(results: Iterable[Result]) -> str:
    lines = ["| Case | Contender | Median ms | Ratio | Peak GB | Compile s | Floor ms |", "|---|---|" + "--:|" * 5]
    for result in results:
        cells = ["failed", "", "", "", ""]
        if result.seconds is not None:
            cells = [
                f"{1000 * result.seconds:,.1f}",
                f"{result.ratio:.2f}",
                f"{result.peak_bytes / 1e9:.1f}",
                f"{result.compile_seconds:.0f}",
                f"{1000 * result.floor_seconds:,.1f}" if result.floor_seconds > 0 else "",
            ]
        lines.append(f"| {' | '.join([result.case, result.contender, *cells])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", choices=CASES, metavar="CASE", help="of %(choices)s (default: all but nano)"
    )
    parser.add_argument(
        "--forms", nargs="*", default=DEFAULT_FORMS, help="PyTorch's; on a GPU add bfloat16+compile+graphs"
    )
    parser.add_argument("--together", action="store_true", help="compile a case's contenders in parallel")
    options = parser.parse_args()
    cases = options.cases or [name for name in CASES if "nano" not in name]
    print(format_table(result for case in cases for result in measure_case(case, options.forms, options.together)))


if __name__ == "__main__":
    main()

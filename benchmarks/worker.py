"""Time one contender on one case. It has its own process, so that its peak memory can be measured.

It prints a line of JSON after compiling, one with a time for each line of standard input, and one at the end.
"""

import importlib
import json
import os
import resource
import sys
import time

from benchmarks.cases import CASES
from mir_jax.runtime.allocator import retain_freed_memory, trim_heap

_RUNNER_MODULES = {"jax": "benchmarks.jax_runner", "torch": "benchmarks.torch_runner"}
_ROUND_SECONDS = 0.3  # Shorter calls are queued back to back for this long, as in a training loop.


def _send_message(**values: float) -> None:
    print(json.dumps(values), flush=True)


def main(case: str, contender: str) -> None:
    """Serve timings of `case`, a key of `CASES`, for `contender`, which is `jax:PRECISION` or `torch:FORM`."""
    framework, form = contender.split(":")
    runner = importlib.import_module(_RUNNER_MODULES[framework])
    compiled = runner.compile_case(CASES[case], form)

    def measure_seconds(call_count: int) -> float:
        start = time.perf_counter()
        for _ in range(call_count):
            result = compiled.run()
        runner.synchronize_device(result)
        return (time.perf_counter() - start) / call_count

    trim_heap()
    measure_seconds(1)  # warm-up
    call_count = max(1, int(_ROUND_SECONDS / measure_seconds(1)))
    _send_message(compile_seconds=compiled.compile_seconds)
    for _ in sys.stdin:
        _send_message(seconds=measure_seconds(call_count))
    peak_bytes = runner.get_peak_device_bytes() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    floor_seconds = compiled.flop_count / runner.measure_matmul_throughput(form) if framework == "jax" else 0
    _send_message(peak_bytes=peak_bytes, floor_seconds=floor_seconds)


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share one GPU.
    with retain_freed_memory():
        main(*sys.argv[1:])

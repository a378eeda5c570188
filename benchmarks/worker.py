"""Measures one workload in this process, and prints the result as a line of JSON.

python -m benchmarks.worker steady WORKLOAD RUNNER...
python -m benchmarks.worker first WORKLOAD RUNNER
"""

import ctypes
import json
import statistics
import sys
import time
import warnings
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.runners import RUNNERS, Forward
from benchmarks.work import count_bytes, count_flops

ROUNDS = 9
BLOCK_SECONDS = 0.3
PAUSE_SECONDS = 0.15
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_pages() -> None:
    """As jemalloc would: otherwise page faults swamp the kernels, at random."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def time_block(forward: Forward, inputs: tuple[torch.Tensor, ...]) -> float:
    """The median milliseconds of a call."""
    time.sleep(PAUSE_SECONDS)  # lets the previous runner's spinning threads park
    forward(*inputs)
    calls: list[float] = []
    end = time.perf_counter() + BLOCK_SECONDS
    while len(calls) < 2 or time.perf_counter() < end:
        begin = time.perf_counter()
        forward(*inputs)
        calls.append(time.perf_counter() - begin)
    return 1e3 * statistics.median(calls)


def steady_state(name: str, *runners: str) -> dict[str, Any]:
    """The runners take turns, so that a drift in the machine's speed reaches all of them alike."""
    model, inputs = workloads.build(name)
    forwards, outputs = {}, {}
    for runner in runners:
        forwards[runner] = RUNNERS[runner](name, model)
        outputs[runner] = forwards[runner](*inputs).clone()
    rounds: dict[str, list[float]] = {runner: [] for runner in runners}
    for _ in range(ROUNDS):
        for runner, forward in forwards.items():
            rounds[runner].append(time_block(forward, inputs))
    expected = outputs["eager"]
    result: dict[str, Any] = {
        "rounds_ms": rounds,
        "error": {
            runner: float((out - expected).norm() / expected.norm()) for runner, out in outputs.items()
        },
        "flops": count_flops(model, inputs),
        "bytes": count_bytes(model, inputs),
    }
    if "fuseline" in forwards:
        import fuseline

        report = fuseline.explain(forwards["fuseline"], *inputs)
        result |= {"kernels": len(report.kernels), "fallbacks": len(report.fallbacks)}
    return result


def first_call_seconds(name: str, runner: str) -> float:
    model, inputs = workloads.build(name)
    begin = time.perf_counter()
    RUNNERS[runner](name, model)(*inputs)
    return time.perf_counter() - begin


def main(mode: str, name: str, *runners: str) -> None:
    warnings.filterwarnings("ignore")
    keep_freed_pages()
    with torch.no_grad():
        result = first_call_seconds(name, *runners) if mode == "first" else steady_state(name, *runners)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])

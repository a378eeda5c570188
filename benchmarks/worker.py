"""Measures one workload in this process, and prints the result as a line of JSON.

python -m benchmarks.worker steady WORKLOAD RUNNER...
python -m benchmarks.worker first WORKLOAD RUNNER
python -m benchmarks.worker memory WORKLOAD RUNNER...
"""

import ctypes
import json
import statistics
import sys
import time
import warnings
from functools import partial
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.memory import peak_megabytes, return_freed_pages
from benchmarks.runners import RUNNERS, Forward, Inputs, as_training_step
from benchmarks.work import count_bytes, count_flops

ROUNDS = 9
BLOCK_SECONDS = 0.3
PAUSE_SECONDS = 0.15
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_pages() -> None:
    """Makes malloc keep freed memory, as jemalloc does. Otherwise page faults add noise to the timings."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def time_block(
    forward: Forward, inputs: Inputs, seconds: float = BLOCK_SECONDS, pause: float = PAUSE_SECONDS
) -> float:
    """The median milliseconds of a call."""
    time.sleep(pause)  # lets the previous runner's spinning threads park
    forward(*inputs)
    calls: list[float] = []
    end = time.perf_counter() + seconds
    while len(calls) < 2 or time.perf_counter() < end:
        begin = time.perf_counter()
        forward(*inputs)
        calls.append(time.perf_counter() - begin)
    return 1e3 * statistics.median(calls)


def start(runner: str, name: str, model: torch.nn.Module, inputs: Inputs) -> tuple[Forward, Forward]:
    """The runner's model, and the call to time."""
    torch.set_grad_enabled(model.training)
    forward = RUNNERS[runner](name, model, inputs)
    return forward, as_training_step(forward, model) if model.training else forward


def steady_state(name: str, *runners: str) -> dict[str, Any]:
    """The runners take turns, so that a drift in the machine's speed reaches all of them alike."""
    keep_freed_pages()
    model, inputs = workloads.build(name)
    compiled, forwards, outputs = {}, {}, {}
    for runner in runners:
        compiled[runner], forwards[runner] = start(runner, name, model, inputs)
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
        "flops": count_flops(forwards["eager"], inputs),
        "bytes": count_bytes(model, inputs),
    }
    if ours := [runner for runner in runners if runner.startswith("fuseline") and runner != "fuseline_saved"]:
        import fuseline

        result["kernels"] = {
            runner: len(fuseline.explain(compiled[runner], *inputs).kernels) for runner in ours
        }
    return result


def first_call_seconds(name: str, runner: str) -> float:
    keep_freed_pages()
    model, inputs = workloads.build(name)
    begin = time.perf_counter()
    start(runner, name, model, inputs)[1](*inputs)
    return time.perf_counter() - begin


def peak_memory(name: str, *runners: str) -> dict[str, float]:
    return_freed_pages()
    model, inputs = workloads.build(name)
    peaks = {}
    for runner in runners:
        call = partial(start(runner, name, model, inputs)[1], *inputs)
        call()
        model.zero_grad()
        peaks[runner] = peak_megabytes(call)
    return peaks


def main(mode: str, name: str, *runners: str) -> None:
    warnings.filterwarnings("ignore")
    measure = {"steady": steady_state, "first": first_call_seconds, "memory": peak_memory}[mode]
    print(json.dumps(measure(name, *runners)))


if __name__ == "__main__":
    main(*sys.argv[1:])

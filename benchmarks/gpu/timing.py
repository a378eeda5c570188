"""Times the workloads in bfloat16 beside eager and Inductor, and compares the figures with the goals."""

import fcntl
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

import fuseline
from benchmarks.gpu import models
from benchmarks.gpu.table import table
from benchmarks.gpu.turns import Failure, take_turns
from benchmarks.work import count_bytes

Row = dict[str, float]
Call = Callable[[], torch.Tensor]

ROUNDS, ROUND_SECONDS = 5, 0.05
WORKLOAD_BYTES = 3.5e9  # of the GPU's memory, on average
LARGEST_ERROR = 0.05  # relative to eager's result; bfloat16 rounds to 0.004
COLUMNS = ("eager ms", "inductor ms", "fuseline ms", "vs inductor", "of copy", "error", "first calls s")
# A group, a column, how its workloads' figures are combined, and the least that is wanted.
GOALS = (
    ("fusions", "of copy", statistics.geometric_mean, 0.85),
    ("models", "vs inductor", statistics.geometric_mean, 1.1),
    ("models", "vs inductor", min, 0.95),
    ("training", "vs inductor", min, 1.0),
)


def measure_all(names: Sequence[str], device: str, jobs: int, deadline: float) -> dict[str, Row | Failure]:
    if device == "cuda":
        jobs = min(jobs, max(int(torch.cuda.get_device_properties().total_memory // WORKLOAD_BYTES), 1))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return take_turns(partial(_measurement, device, folder), names, jobs, deadline)


def _measurement(device: str, folder: str, name: str) -> Iterator[Row | None]:
    """It runs in a process of its own. Tuning starts from an empty cache, so that it is today's."""
    os.environ |= {"FUSELINE_CACHE_DIR": os.path.join(folder, "cache"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    warnings.filterwarnings("ignore")
    warnings.filterwarnings("error", "Fuseline failed to compile")
    torch.set_num_threads(1)
    torch.set_grad_enabled(name in models.TRAINING)
    model, inputs = models.build(name, device)
    calls, results, row = _calls(name, model, inputs), {}, {}
    with _tuning_in_turn(os.path.join(folder, "lock")):
        for runner, call in calls.items():
            start = time.perf_counter()
            for _ in range(3):  # the later ones record CUDA graphs
                results[runner] = call()
            results[runner] = results[runner].detach().clone()  # a CUDA graph would overwrite it
            if runner == "fuseline":
                row["first calls s"] = time.perf_counter() - start
    if name not in models.TRAINING:  # whose dropout draws other numbers
        expected = results["eager"].float()
        row["error"] = float((results["fuseline"] - expected).norm() / expected.norm())
        del expected
    moved = count_bytes(model, inputs) if name in models.FUSIONS else None
    results.clear()
    torch.cuda.empty_cache()
    yield None

    milliseconds = partial(_milliseconds, synchronize=torch.get_device_module(device).synchronize)
    rounds = [{runner: milliseconds(call) for runner, call in calls.items()} for _ in range(ROUNDS)]
    row |= {f"{runner} ms": statistics.median(times[runner] for times in rounds) for runner in calls}
    row["vs inductor"] = row["inductor ms"] / row["fuseline ms"]
    if moved:
        source = torch.rand(models.FUSION_BYTES // 4, device=device)
        copy = partial(torch.empty_like(source).copy_, source)
        copy_rate = 2 * source.nbytes / min(milliseconds(copy) for _ in range(ROUNDS))
        row["of copy"] = moved / row["fuseline ms"] / copy_rate
        del source, copy
    torch.cuda.empty_cache()
    yield row


def _calls(name: str, model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> dict[str, Call]:
    """Fusions and training steps are large, so CUDA graphs would only add copies to them."""
    graphs = name not in models.FUSIONS and name not in models.TRAINING
    forwards = {
        "eager": model,
        "fuseline": fuseline.compile(model, cuda_graphs=graphs, strict=name in models.FUSIONS),
        "inductor": torch.compile(model, mode="reduce-overhead" if graphs else None),
    }

    def training_step(forward: Callable[..., torch.Tensor]) -> torch.Tensor:
        model.zero_grad()
        loss = forward(*inputs).square().mean()
        loss.backward()
        return loss

    if name in models.TRAINING:
        return {runner: partial(training_step, forward) for runner, forward in forwards.items()}
    return {runner: partial(forward, *inputs) for runner, forward in forwards.items()}


@contextmanager
def _tuning_in_turn(path: str) -> Iterator[None]:
    """Several processes share the GPU, so both compilers hold a lock while they time a candidate."""
    from torch._inductor.runtime.benchmarking import benchmarker

    from fuseline.runtime.triton.gpu import Gpu

    def locked(timer: Callable[..., Any]) -> Callable[..., Any]:
        def in_turn(*args: Any, **kwargs: Any) -> Any:
            with open(path, "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                return timer(*args, **kwargs)

        return in_turn

    with (
        mock.patch.object(Gpu, "time", locked(Gpu.time)),
        mock.patch.object(benchmarker, "benchmark_gpu", locked(benchmarker.benchmark_gpu)),
    ):
        yield


def _milliseconds(call: Call, synchronize: Callable[[], None]) -> float:
    """The mean of many calls in a row. Their number doubles, so that few of them are waited for."""
    call()
    synchronize()
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < ROUND_SECONDS:
        for _ in range(more := calls or 2):
            call()
        calls += more
        synchronize()
    return 1e3 * (time.perf_counter() - start) / calls


def problems(results: Mapping[str, Row | Failure]) -> dict[str, str]:
    """Why each workload that failed did so. A missed goal is no failure."""
    found = {}
    for name, result in results.items():
        if isinstance(result, Failure):
            found[name] = result.reason
        elif not result.get("error", 0) <= LARGEST_ERROR:
            found[name] = f"Its result differs from eager's by {result['error']:.3g}."
    return found


def tables(results: Mapping[str, Row | Failure]) -> str:
    rows = [
        [name, "failed"]
        if isinstance(result, Failure)
        else [name, *(f"{result[column]:.3g}" if column in result else "" for column in COLUMNS)]
        for name, result in results.items()
    ]
    goals = []
    for group, column, combine, wanted in GOALS:
        members = (results.get(name) for name in models.GROUPS[group])
        figures = [row[column] for row in members if isinstance(row, dict)]
        label = f"{group}: {column}, {'least' if combine is min else 'geometric mean'}"
        if figures:
            count = f"{len(figures)} of {len(models.GROUPS[group])}"
            verdict = "met" if combine(figures) >= wanted else "missed"
            goals.append([label, wanted, f"{combine(figures):.3g}", count, verdict])
        else:
            goals.append([label, wanted, "", "none"])
    goal_columns = ("goal", "wanted", "measured", "workloads", "")
    return f"{table(('workload', *COLUMNS), rows)}\n\n{table(goal_columns, goals)}"

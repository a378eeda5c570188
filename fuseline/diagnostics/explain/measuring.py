"""Runs a program for `explain`, timing each step. A short one is rehearsed, and the least times count."""

import time
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuseline.diagnostics.explain.snapshot import Snapshot
from fuseline.diagnostics.report.records import Compilation, Measure
from fuseline.plan.expressions import evaluate, measured_by
from fuseline.plan.plan import THREADS, Plan
from fuseline.plan.program import Program
from fuseline.plan.step_graph import StepGraph
from fuseline.runtime import measures
from fuseline.runtime.launch import Around

MOST_REHEARSALS = 4
REHEARSAL_SECONDS = 0.5  # for all the graphs of one call

Load = Callable[[Program, Around | None], Callable[..., Any]]


@dataclass(frozen=True, eq=False)
class Source:
    """What a compiled graph was loaded from."""

    program: Program
    load: Load
    compilation: Compilation | None


class Stopwatch:
    """Times the runs of one program."""

    def __init__(self, source: Source) -> None:
        program = source.program
        assert program.step_graph is not None
        self.step_graph: StepGraph = program.step_graph
        self._plan = program.plan
        devices = [torch.device(run.device) for run in program.plan.runs if not run.is_native]
        self.is_interpreted = any(device.type == "cpu" for device in devices)
        self._gpu = next((device for device in devices if device.type == "cuda"), None)
        self._is_warm = False
        self._laps: list[list[tuple[int, Any, Any]]] = []  # in each run: a launch, its start and its end
        self._launch = source.load(program, self._timed)

    def run(self, inputs: Sequence[Any], spare_seconds: float) -> tuple[Any, list[Measure], int, float]:
        """The result, each step's measure, the bytes without fusion, and the seconds spent on rehearsals."""
        graph, start = self.step_graph, time.perf_counter()
        values = _symbols(self._plan, self.given(inputs))
        self._laps.clear()
        for _ in range(MOST_REHEARSALS if graph.is_repeatable and not self.is_interpreted else 0):
            # The first run also pays for fresh memory and for tuning.
            if self._is_warm and time.perf_counter() - start > spare_seconds:
                break
            with Snapshot() as snapshot:
                snapshot.keep_tensors(self.given(inputs)[at] for at in graph.written)
                self._timed_run([list(inputs[0])] if self._plan.takes_over else inputs)
            self._is_warm = True
        rehearsed = time.perf_counter() - start
        with measures.recorded(values):
            result = self._timed_run(inputs)
        launches = Counter(at for at, _, _ in self._laps[-1])  # a step in a loop has many
        measured = [
            Measure(
                seconds,
                *(launches[step.launch] * evaluate(amount, values) for amount in (step.bytes, step.flops)),
            )
            for step, seconds in zip(graph.steps, self._least_seconds(), strict=True)
        ]
        return result, measured, evaluate(graph.unfused_bytes, values), rehearsed

    def given(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[0] if self._plan.takes_over else inputs

    def _timed_run(self, inputs: Sequence[Any]) -> Any:
        self._laps.append([])
        return self._launch(*inputs)

    def _timed(self, at: int, launch: Callable[[], None]) -> None:
        start = self._now()
        launch()
        self._laps[-1].append((at, start, self._now()))

    def _now(self) -> Any:
        if self._gpu is None:
            return time.perf_counter()
        return torch.cuda.current_stream(self._gpu).record_event(torch.cuda.Event(enable_timing=True))

    def _least_seconds(self) -> list[float]:
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        runs = [defaultdict[int, float](float) for _ in self._laps]
        for seconds, laps in zip(runs, self._laps, strict=True):
            for at, start, end in laps:
                seconds[at] += end - start if self._gpu is None else start.elapsed_time(end) / 1e3
        return [min(seconds[step.launch] for seconds in runs) for step in self.step_graph.steps]


def _symbols(plan: Plan, inputs: Sequence[Any]) -> dict[str, int]:
    """Those that the inputs decide. Prepared weights follow the inputs, and no size depends on them."""
    given = {declared.name: value for declared, value in zip(plan.inputs, inputs, strict=False)}
    symbols = {THREADS: torch.get_num_threads()}
    from_data = measured_by(plan.sizes, plan.measures)
    for name, size in plan.sizes.items():
        symbols[name] = 0 if name in from_data else evaluate(size, ChainMap(symbols, given))
    return symbols

"""Runs a program for `explain`, timing each step. A short one is rehearsed, and the least times count."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fuseline.diagnostics.explain.snapshot import Snapshot
from fuseline.diagnostics.report.records import Compilation, Measure
from fuseline.plan.program import Program, resolved
from fuseline.plan.step_graph import Amount, Outline
from fuseline.runtime import formulas, stepping

MOST_REHEARSALS = 4
REHEARSAL_SECONDS = 0.5  # for all the graphs of one call

Load = Callable[[Program, stepping.Around | None], Callable[..., Any]]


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
        assert program.outline is not None
        self.outline: Outline = program.outline
        self.is_interpreted = any(run.device.type == "cpu" for run in program.triton_runs)
        self._gpu = next((run.device for run in program.triton_runs if run.device.type == "cuda"), None)
        self._is_warm = False
        self._laps: list[tuple[int, Any, Any]] = []  # a step, its start and its end
        steps = list(enumerate(self.outline.steps))
        self._step_of_kernel = {step.kernel: at for at, step in steps}
        timed = {
            step.constant: functools.partial(self._timed, at, resolved(program.constants[step.constant]))
            for at, step in steps
            if step.constant
        }
        self._launch = source.load(replace(program, constants={**program.constants, **timed}), self._around)

    def run(self, inputs: Sequence[Any], spare_seconds: float) -> tuple[Any, list[Measure], int, float]:
        """The result, each step's measure, the bytes without fusion, and the seconds spent on rehearsals."""
        outline, start = self.outline, time.perf_counter()
        values = _symbols(outline, self.given(inputs))
        self._laps.clear()
        for _ in range(MOST_REHEARSALS if outline.is_repeatable and not self.is_interpreted else 0):
            # The first run also pays for fresh memory and for tuning.
            if self._is_warm and time.perf_counter() - start > spare_seconds:
                break
            with Snapshot() as snapshot:
                snapshot.keep_tensors(self.given(inputs)[at] for at in outline.written)
                self._launch(*([list(inputs[0])] if outline.takes_list else inputs))
            self._is_warm = True
        rehearsed = time.perf_counter() - start
        result = self._launch(*inputs)
        measures = [
            Measure(seconds, _evaluate(step.bytes, values), _evaluate(step.flops, values))
            for step, seconds in zip(outline.steps, self._least_seconds(), strict=True)
        ]
        return result, measures, _evaluate(outline.unfused_bytes, values), rehearsed

    def given(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[0] if self.outline.takes_list else inputs

    def _around(self, step: stepping.Step) -> None:
        self._timed(self._step_of_kernel[step.kernel], step.launch)

    def _timed(self, at: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        start = self._now()
        result = function(*args, **kwargs)
        self._laps.append((at, start, self._now()))
        return result

    def _now(self) -> Any:
        if self._gpu is None:
            return time.perf_counter()
        return torch.cuda.current_stream(self._gpu).record_event(torch.cuda.Event(enable_timing=True))

    def _least_seconds(self) -> list[float]:
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        least = [math.inf] * len(self.outline.steps)
        for at, start, end in self._laps:
            least[at] = min(least[at], end - start if self._gpu is None else start.elapsed_time(end) / 1e3)
        return least


def _symbols(outline: Outline, inputs: Sequence[Any]) -> dict[str, Any]:
    """Prepared weights follow the inputs, and no size depends on them."""
    scope = {**formulas.NAMES, **dict(zip(outline.inputs, inputs, strict=False))}
    for name, formula in outline.symbols.items():
        scope[name] = _evaluate(formula, scope)
    return {
        **formulas.NAMES,
        "threads": torch.get_num_threads(),
        **{name: scope[name] for name in outline.symbols},
    }


def _evaluate(amount: Amount, values: Mapping[str, Any]) -> int:
    return amount if isinstance(amount, int) else eval(_compiled(amount), {}, values)


@functools.lru_cache(maxsize=1 << 12)
def _compiled(formula: str) -> Any:
    return compile(formula, "<fuseline outline>", "eval")

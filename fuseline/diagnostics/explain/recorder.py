"""Records what a call runs, for `explain`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from fuseline.diagnostics.explain.measuring import REHEARSAL_SECONDS, Source, Stopwatch
from fuseline.diagnostics.explain.snapshot import Snapshot
from fuseline.diagnostics.report.records import GraphRun
from fuseline.diagnostics.report.report import Report


class Recorder:
    """Runs compiled graphs so that they add themselves to a report."""

    def __init__(self, report: Report, snapshot: Snapshot | None) -> None:
        self.report, self._snapshot = report, snapshot
        self._stopwatches: dict[Source, Stopwatch] = {}
        self._spare_seconds = REHEARSAL_SECONDS
        self.seconds_off_the_clock = 0.0

    def run(self, source: Source, inputs: Sequence[Any]) -> Any:
        with off_the_clock():
            return self._run(source, inputs)

    def _run(self, source: Source, inputs: Sequence[Any]) -> Any:
        if source not in self._stopwatches:
            self._stopwatches[source] = Stopwatch(source)
        stopwatch = self._stopwatches[source]
        if self._snapshot is not None:  # these may be out of reach of the callable and its arguments
            self._snapshot.keep_tensors(
                value
                for at, value in enumerate(stopwatch.given(inputs))
                if at in stopwatch.step_graph.written or isinstance(value, torch.nn.Parameter)
            )
        result, measures, unfused_bytes, rehearsed = stopwatch.run(inputs, self._spare_seconds)
        self._spare_seconds -= rehearsed
        is_backward = torch._C._current_graph_task_id() != -1
        self.report._add(
            GraphRun(
                source.program,
                measures,
                unfused_bytes,
                source.compilation,
                is_backward,
                stopwatch.is_interpreted,
            )
        )
        return result

    def close(self) -> None:
        """A stopwatch and its launcher refer to each other, and would keep an arena until collected."""
        for stopwatch in self._stopwatches.values():
            vars(stopwatch).clear()


current_recorder: ContextVar[Recorder | None] = ContextVar("fuseline_recorder", default=None)


@contextmanager
def recording(subject: str = "a call", snapshot: Snapshot | None = None) -> Iterator[Report]:
    """Whatever compiled code runs meanwhile, in this thread, adds itself to the report."""
    recorder = Recorder(Report(_subject=subject), snapshot)
    token = current_recorder.set(recorder)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # a GPU's backward pass has its own thread
            yield recorder.report
    finally:
        current_recorder.reset(token)
        recorder.close()


def clock() -> float:
    """A time in seconds that stands still during compiled graphs and compilations."""
    recorder = current_recorder.get()
    return time.perf_counter() - (recorder.seconds_off_the_clock if recorder else 0)


@contextmanager
def off_the_clock() -> Iterator[None]:
    start = clock()
    try:
        yield
    finally:
        if recorder := current_recorder.get():
            recorder.seconds_off_the_clock += clock() - start

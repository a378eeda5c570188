"""What the table and the page both show: equal steps as one row, and figures as people read them."""

from collections import Counter
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from typing import Any

from fuseline.report.records import GraphRun, Measure, billions_per_second
from fuseline.report.report import UNCAPTURED, Report
from fuseline.runtime.outline import RefusedFusion, Step
from fuseline.runtime.program import Fallback, KernelReport

INTERPRETER_NOTE = "These kernels ran in Triton's interpreter: their times say nothing about a GPU."


@dataclass(eq=False)
class Row:
    """All the runs of one kernel, as in equal layers, or of one op in PyTorch. The amounts are totals."""

    number: int
    step: Step
    code: KernelReport | None
    runs: int = 0
    seconds: float = 0
    bytes: int = 0
    flops: int = 0
    is_backward: bool = False
    refused: dict[RefusedFusion, None] = field(default_factory=dict)

    def add(self, measure: Measure) -> None:
        self.runs += 1
        self.seconds += measure.seconds
        self.bytes += measure.bytes
        self.flops += measure.flops

    @property
    def name(self) -> str:
        return self.code.name if self.code else self.step.op

    @property
    def title(self) -> str:
        return f"{self.name} (backward)" if self.is_backward else self.name

    @property
    def ops(self) -> str:
        return tally(map(short, self.code.ops)) if self.code else ""

    @property
    def bandwidth(self) -> str:
        return figure(billions_per_second(self.bytes, self.seconds))

    @property
    def throughput(self) -> str:
        return figure(billions_per_second(self.flops, self.seconds)) if self.flops else "-"


@dataclass(frozen=True)
class Left:
    """A fallback, with what its steps took."""

    fallback: Fallback
    times: int
    seconds: float | None
    lines: list[str]


class Summary:
    def __init__(self, report: Report) -> None:
        self._rows: dict[Any, Row] = {}
        for run in report._runs:
            for step, measure in run.steps:
                row = self.row_of(run, step)
                row.add(measure)
                row.refused |= dict.fromkeys(step.refused)
        self.rows = list(self._rows.values())
        self.kernels = [row for row in self.rows if row.code]
        self.seconds = sum(row.seconds for row in self.rows)
        self.kernel_seconds = sum(row.seconds for row in self.kernels)
        self.is_interpreted = any(run.is_interpreted for run in report._runs)
        self.refused = Counter(report.refused_fusions)
        counts = Counter(each for each in report.fallbacks if each.op != UNCAPTURED)
        self.left = [self._left(each, times) for each, times in counts.items()]

    def row_of(self, run: GraphRun, step: Step) -> Row:
        code = None if step.kernel is None else run.program.kernels[step.kernel]
        key = run.is_backward, (code.name, code.source) if code else (step.op, step.reason, step.lines)
        if key not in self._rows:
            self._rows[key] = Row(len(self._rows), step, code, is_backward=run.is_backward)
        return self._rows[key]

    def share(self, seconds: float) -> float:
        return seconds / self.seconds if self.seconds else 0

    def _left(self, fallback: Fallback, times: int) -> Left:
        rows = [row for row in self.rows if (row.step.op, row.step.reason) == (fallback.op, fallback.reason)]
        lines = list(dict.fromkeys(line for row in rows for line in row.step.lines))
        return Left(fallback, times, sum(row.seconds for row in rows) if rows else None, lines)


def figure(number: float) -> str:
    """About three digits, and never an exponent."""
    return f"{number:.{0 if number >= 99.95 else 1 if number >= 9.995 else 2}f}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{figure(seconds * scale)} {unit}"


def scaled(amount: float, unit: str) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if amount >= scale:
            return f"{figure(amount / scale)} {prefix}{unit}"
    return f"{amount:.0f} {unit}"


def counted(items: Sized | int, noun: str) -> str:
    count = items if isinstance(items, int) else len(items)
    return f"{count} {noun}{'' if count == 1 else 's'}"


def tally(names: Iterable[str]) -> str:
    return ", ".join(name if times == 1 else f"{name} x{times}" for name, times in Counter(names).items())


def short(op: str) -> str:
    """An op without its overload, and without "aten."."""
    return (op.rpartition(".")[0] if op.count(".") == 2 else op).removeprefix("aten.")


def printable(text: str) -> str:
    """On one line, and without what would steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)

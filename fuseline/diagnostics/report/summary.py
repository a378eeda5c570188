"""What the table and the page both show: equal steps as one row, with their totals."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from fuseline.diagnostics.report.findings import UNCAPTURED, Findings
from fuseline.diagnostics.report.records import GraphRun, Measure, billions_per_second
from fuseline.diagnostics.report.wording import figure, short, with_counts
from fuseline.plan.program import Fallback, KernelReport
from fuseline.plan.step_graph import RefusedFusion, Step

INTERPRETER_NOTE = "These kernels ran in Triton's interpreter: their times say nothing about a GPU."
IDLE_NOTE = "This call ran nothing that Fuseline has compiled."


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
        return with_counts(map(short, self.code.ops)) if self.code else ""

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
    def __init__(self, report: Findings) -> None:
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
        self.notes = [INTERPRETER_NOTE] if any(run.is_interpreted for run in report._runs) else []
        self.notes += [] if report._runs or report.fallbacks else [IDLE_NOTE]
        self.refused = Counter(report.refused_fusions)
        counts = Counter(fallback for fallback in report.fallbacks if fallback.op != UNCAPTURED)
        self.left = [self._left(fallback, times) for fallback, times in counts.items()]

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

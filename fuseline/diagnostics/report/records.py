"""The facts that a report is made of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fuseline.plan.program import Program
    from fuseline.plan.step_graph import Step


@dataclass(frozen=True)
class Kernel:
    """One launch of a generated kernel."""

    name: str
    ops: tuple[str, ...]  # the ATen ops fused in it
    lines: tuple[str, ...]  # where they were called: "model.py:12"
    ir: str = field(repr=False)
    source: str = field(repr=False)
    bytes: int  # read and written
    flops: int
    seconds: float = field(compare=False)

    @property
    def gb_per_second(self) -> float:
        return billions_per_second(self.bytes, self.seconds)

    @property
    def gflop_per_second(self) -> float:
        return billions_per_second(self.flops, self.seconds)


@dataclass(frozen=True)
class Recompile:
    """Code that was compiled again, and what the versions before it had assumed."""

    code: str
    reason: str


@dataclass(eq=False)
class Compilation:
    """The compilation of one version of a code object."""

    code: str
    reason: str | None = None  # why the earlier versions did not fit
    versions: list[Compilation] = field(default_factory=list, repr=False)  # of the same code, in order
    seconds: dict[str, float] = field(default_factory=dict)  # by step


@dataclass(frozen=True)
class Measure:
    seconds: float
    bytes: int
    flops: int


@dataclass(frozen=True)
class GraphRun:
    """One run of a compiled graph."""

    program: Program
    measures: Sequence[Measure]  # of each step
    unfused_bytes: int
    compilation: Compilation | None
    is_backward: bool
    is_interpreted: bool

    @property
    def steps(self) -> list[tuple[Step, Measure]]:
        assert self.program.step_graph is not None
        return list(zip(self.program.step_graph.steps, self.measures, strict=True))


def billions_per_second(amount: int, seconds: float) -> float:
    return amount / seconds / 1e9 if seconds else 0.0

"""What a call ran: recorded for `explain`, and refused under `strict`."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fuseline.runtime.program import Fallback, KernelReport

_LAST_COLUMN_WIDTH = 80


@dataclass(frozen=True)
class Report:
    """The kernels that one call launched, in order, and what it left to PyTorch."""

    kernels: list[KernelReport] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)

    def __str__(self) -> str:
        parts = [f"{_count(self.kernels, 'kernel')}, {_count(self.fallbacks, 'fallback')}"]
        if self.kernels:
            rows = [(str(at), each.name, _tally(each.ops)) for at, each in enumerate(self.kernels)]
            parts.append(_table(("#", "kernel", "ops"), rows))
        if self.fallbacks:
            counts = Counter(self.fallbacks)
            rows = [(str(times), each.op, each.reason) for each, times in counts.items()]
            parts.append(_table(("times", "in PyTorch", "reason"), rows))
        return "\n\n".join(parts)

    __repr__ = __str__  # the fields hold pages of source


current_report: ContextVar[Report | None] = ContextVar("fuseline_report", default=None)


@contextmanager
def recording() -> Iterator[Report]:
    """Whatever compiled code runs meanwhile, in this thread, adds itself to the report."""
    report = Report()
    token = current_report.set(report)
    try:
        yield report
    finally:
        current_report.reset(token)


def refusal(option: str, fallbacks: Iterable[Fallback]) -> str:
    """The message of the `Unsupported` error that `option` raises."""
    lines = "".join(f"\n  {each.op}: {each.reason}" for each in dict.fromkeys(fallbacks))
    return f"{option}=True, but this would run in PyTorch:{lines}\nDrop {option}=True to allow that."


def _count(items: Sequence[object], noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"


def _tally(names: Iterable[str]) -> str:
    return ", ".join(name if times == 1 else f"{name} x{times}" for name, times in Counter(names).items())


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)][:-1]
    lines = []
    for *cells, last in (header, *rows):
        start = "".join(cell.ljust(width + 2) for cell, width in zip(cells, widths, strict=True))
        lines.append(start + ("\n" + " " * len(start)).join(textwrap.wrap(last, _LAST_COLUMN_WIDTH)))
    return "\n".join(lines)

"""The report for a terminal."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from fuseline.diagnostics.report.findings import Findings
from fuseline.diagnostics.report.summary import Summary
from fuseline.diagnostics.report.wording import counted, duration, printable, scaled, short, with_counts

_NUMERIC = frozenset({"runs", "times", "time", "share", "GB/s", "GFLOP/s"})
_USUAL_SIZE = (110, 24)
_LEAST_LAST_WIDTH = 30

Cell = str | Sequence[str]  # or several paragraphs


def render(report: Findings) -> str:
    summary = Summary(report)
    tables: dict[tuple[str, ...], Sequence[Sequence[Cell]]] = {
        ("runs", "time", "share", "GB/s", "GFLOP/s", "kernel, its ops and its source lines"): [
            (
                *(str(row.runs), duration(row.seconds), f"{summary.share(row.seconds):.0%}"),
                *(row.bandwidth, row.throughput),
                [row.title, f"  {row.ops}", f"  {_places(row.step.lines)}"],
            )
            for row in summary.kernels
        ],
        ("times", "time", "in PyTorch", "reason"): [
            (
                *(str(left.times), "" if left.seconds is None else duration(left.seconds), left.fallback.op),
                [left.fallback.reason, _places(left.lines)],
            )
            for left in summary.left
        ],
        ("graph breaks and other uncaptured code",): [(fallback.reason,) for fallback in report.graph_breaks],
        ("recompiled", "reason"): [(event.code, event.reason) for event in report.recompiles],
        ("times", "refused fusions, by reason"): [
            (str(len(pairs)), [reason, f"  {with_counts(pairs)}"])
            for reason, pairs in _by_reason(report).items()
        ],
    }
    parts = (_table(header, rows) for header, rows in tables.items() if rows)
    return "\n\n".join(["\n".join([*_headline(report, summary), *summary.notes]), *parts])


def _headline(report: Findings, summary: Summary) -> Iterator[str]:
    yield f"{counted(report.kernels, 'kernel')}, {counted(report.fallbacks, 'fallback')}"
    if not summary.rows:
        return
    rest = summary.seconds - summary.kernel_seconds
    in_pytorch = f", {duration(rest)} in PyTorch's ops" if len(summary.rows) > len(summary.kernels) else ""
    outside = f", up to {duration(report._seconds_outside)} outside compiled graphs"
    yield f"Time            {duration(summary.kernel_seconds)} in kernels{in_pytorch}{outside}"
    before, after = scaled(report.bytes_before, "B"), scaled(report.bytes_after, "B")
    yield f"Memory traffic  {before} before fusion, {after} after"
    if steps := report.compile_seconds:
        listed = ", ".join(
            f"{step} {duration(seconds)}".replace(" ", "\0") for step, seconds in steps.items()
        )
        line = f"Compile time    {duration(sum(steps.values()))}: {listed}"
        yield textwrap.fill(line, _width(), subsequent_indent=" " * 16).replace("\0", " ")


def _places(lines: Sequence[str]) -> str:
    """Names each file once: "model.py:3,7"."""
    numbers: dict[str, list[str]] = {}
    for file, _, number in (line.rpartition(":") for line in lines):
        numbers.setdefault(file, []).append(number)
    return " ".join(f"{file}:{','.join(listed)}" for file, listed in numbers.items())


def _by_reason(report: Findings) -> dict[str, list[str]]:
    pairs: dict[str, list[str]] = {}
    for refusal in report.refused_fusions:
        pairs.setdefault(refusal.reason, []).append(f"{short(refusal.first)}->{short(refusal.second)}")
    return pairs


def _width() -> int:
    return shutil.get_terminal_size(_USUAL_SIZE).columns


def _table(header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    """Only the last column wraps."""
    lines = [[printable(str(cell)) for cell in row[:-1]] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    indent = sum(widths) + 2 * len(widths)
    text = []
    for cells, (*_, last) in zip(lines, (header, *rows), strict=True):
        start = "".join(
            f"{cell.rjust(width) if title in _NUMERIC else cell.ljust(width)}  "
            for cell, width, title in zip(cells, widths, header, strict=False)
        )
        wrapped = _wrapped(
            [last] if isinstance(last, str) else last, max(_width() - indent, _LEAST_LAST_WIDTH)
        )
        text += [(a + b).rstrip() for a, b in zip_longest([start], wrapped, fillvalue=" " * indent)]
    return "\n".join([text[0], "-" * min(max(map(len, text)), _width()), *text[1:]])


def _wrapped(paragraphs: Sequence[str], width: int) -> list[str]:
    return [
        line
        for paragraph in map(printable, paragraphs)
        for line in textwrap.wrap(
            paragraph, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    ]

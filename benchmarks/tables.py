"""Measurements as Markdown tables."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.ceiling import Ceiling
from benchmarks.runners import PEERS
from benchmarks.workloads import GROUP_OF, GROUPS, SETS

Results = dict[str, dict[str, Any]]  # by workload


@dataclass(frozen=True)
class Ratio:
    """A cell that has a geometric mean."""

    value: float
    style: str = "{:.2f}x"

    def __str__(self) -> str:
        return self.style.format(self.value)


Row = dict[str, str | Ratio]  # by column


def _subject(runners: Sequence[str]) -> str:
    """The runner that the others are compared with."""
    return "fuseline" if "fuseline" in runners else runners[-1]


def _steady_row(result: dict[str, Any], subject: str, rivals: Sequence[str], ceiling: Ceiling) -> Row:
    rounds = result["rounds_ms"]
    row: Row = {f"{runner} ms": f"{statistics.median(rounds[runner]):.4g}" for runner in (subject, *rivals)}
    speedups = {
        runner: statistics.median(
            theirs / ours for theirs, ours in zip(rounds[runner], rounds[subject], strict=True)
        )
        for runner in rivals
    }
    row |= {f"vs {runner}": Ratio(speedup) for runner, speedup in speedups.items() if runner not in PEERS}
    if over_peers := [speedup for runner, speedup in speedups.items() if runner in PEERS]:
        row["vs best peer"] = Ratio(min(over_peers))
    row["error"] = f"{result['error'][subject]:.1e}"
    if subject in result.get("kernels", ()):
        row["kernels"] = str(result["kernels"][subject])
    floor, bound = ceiling.floor_ms(result["flops"], result["bytes"])
    return row | {"of ceiling": Ratio(floor / statistics.median(rounds[subject]), "{:.0%}"), "bound": bound}


def steady_table(results: Results, runners: Sequence[str], ceiling: Ceiling) -> str:
    """If runners with frozen weights were measured too, they get a table of their own."""
    subjects = [runner for runner in runners if runner.startswith("fuseline")] or [runners[-1]]
    tables = []
    for subject in subjects:
        rivals = [runner for runner in runners if runner not in subjects]
        if len(subjects) > 1:
            rivals = [
                rival for rival in rivals if rival == "eager" or (rival in PEERS) == (subject != "fuseline")
            ]
        tables.append(
            _markdown(
                {name: _steady_row(result, subject, rivals, ceiling) for name, result in results.items()}
            )
        )
    return "\n\n".join(tables) + (
        "\n\nSpeed-ups, relative L2 error against eager and share of the ceiling are the first runner's.\n"
        f"Ceiling on {ceiling.threads} threads: {ceiling.flops_per_second / 1e9:.0f} GFLOP/s; "
        f"{ceiling.read_bytes_per_second / 1e9:.1f} GB/s reading, "
        f"{ceiling.copy_bytes_per_second / 1e9:.1f} GB/s copying.\n"
        "A share can pass 100% through caches, skipped masked scores or Winograd."
    )


def memory_table(results: Results) -> str:
    rows = {
        name: {f"{runner} MB": f"{peak:.1f}" for runner, peak in peaks.items()}
        for name, peaks in results.items()
    }
    return f"{_markdown(rows)}\n\nHow far one call raises the resident memory of the process, at its peak."


def _first_call_row(result: dict[str, Any], subject: str) -> Row:
    row: Row = {}
    for cache in ("cold", "warm"):
        seconds = {runner: both[cache] for runner, both in result.items()}
        row |= {f"{runner} {cache} s": f"{value:.2f}" for runner, value in seconds.items()}
        ours = seconds.pop(subject)
        row |= {f"{cache} vs {runner}": Ratio(theirs / ours) for runner, theirs in seconds.items()}
    return row


def first_call_table(results: Results, runners: Sequence[str]) -> str:
    subject = _subject(runners)
    table = _markdown({name: _first_call_row(result, subject) for name, result in results.items()})
    return (
        f"{table}\n\n"
        "Seconds to the first result in a new process, with an empty cache and with a filled one.\n"
        f"Ratios say how many times sooner {subject} gets there."
    )


def _geometric_means(rows: Sequence[Row]) -> Row:
    return {
        column: Ratio(statistics.geometric_mean(row[column].value for row in rows), cell.style)
        for column, cell in rows[0].items()
        if isinstance(cell, Ratio)
    }


def _markdown(rows: dict[str, Row]) -> str:
    columns = list(next(iter(rows.values())))
    lines = [["workload", *columns]]
    for title, members in SETS.items():
        measured = {name: row for name, row in rows.items() if name in members}
        shown = dict(measured) if title in GROUPS else {}
        is_telling = len(measured if title in GROUPS else {GROUP_OF[name] for name in measured}) > 1
        if is_telling and (means := _geometric_means(list(measured.values()))):
            shown[f"**{title}, geometric mean**"] = means
        lines += [[name, *(str(row.get(column, "")) for column in columns)] for name, row in shown.items()]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    padded = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)

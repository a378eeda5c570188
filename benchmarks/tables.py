"""Measurements as Markdown tables."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.ceiling import Ceiling
from benchmarks.workloads import GROUP_OF, GROUPS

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


def _steady_row(result: dict[str, Any], subject: str, ceiling: Ceiling) -> Row:
    rounds = result["rounds_ms"]
    row: Row = {f"{runner} ms": f"{statistics.median(times):.4g}" for runner, times in rounds.items()}
    for runner, times in rounds.items():
        if runner != subject:
            speedups = [theirs / ours for theirs, ours in zip(times, rounds[subject], strict=True)]
            row[f"vs {runner}"] = Ratio(statistics.median(speedups))
    row["error"] = f"{result['error'][subject]:.1e}"
    row |= {count: str(result[count]) for count in ("kernels", "fallbacks") if count in result}
    floor, bound = ceiling.floor_ms(result["flops"], result["bytes"])
    return row | {"of ceiling": Ratio(floor / statistics.median(rounds[subject]), "{:.0%}"), "bound": bound}


def steady_table(results: Results, runners: Sequence[str], ceiling: Ceiling) -> str:
    subject = _subject(runners)
    table = _markdown({name: _steady_row(result, subject, ceiling) for name, result in results.items()})
    return (
        f"{table}\n\n"
        f"Speed-ups, relative L2 error against eager and share of the ceiling are those of {subject}.\n"
        f"Ceiling on {ceiling.threads} threads: {ceiling.flops_per_second / 1e9:.0f} GFLOP/s; "
        f"{ceiling.read_bytes_per_second / 1e9:.1f} GB/s reading, "
        f"{ceiling.copy_bytes_per_second / 1e9:.1f} GB/s copying.\n"
        "A share can pass 100% where the data stays in a cache or masked scores are skipped."
    )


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
    for group in GROUPS:
        members = {name: row for name, row in rows.items() if GROUP_OF[name] == group}
        if len(members) > 1:
            members[f"**{group}, geometric mean**"] = _geometric_means(list(members.values()))
        lines += [[name, *(str(row.get(column, "")) for column in columns)] for name, row in members.items()]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    padded = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)

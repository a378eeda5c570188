"""Lays out the picture of a graph: a box for each step in launch order, with its ops inside.

An edge to the next step goes straight down. Longer ones run in lanes on the left, one for each source.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fuseline.diagnostics.report.records import GraphRun
from fuseline.diagnostics.report.summary import Row, Summary
from fuseline.diagnostics.report.wording import printable, short

WIDTH, FIGURES_WIDTH = 600, 150
_LANE, _WIDEST_GUTTER, _BEND = 9, 110, 4
_GAP, _PADDING, _TITLE_HEIGHT = 16, 10, 24
_CHARACTER, _PILL_PADDING, _PILL_GAP, _LINE_HEIGHT = 6.7, 7, 5, 23
_MOST_LINES, _LONGEST_OP = 3, 44


@dataclass(frozen=True)
class Pill:
    text: str
    x: int
    y: int
    width: int


@dataclass(frozen=True)
class Box:
    row: Row
    title: str
    total: Row  # of this step alone, over the runs of its graph
    pills: list[Pill]  # placed from the box's corner
    y: int
    height: int


@dataclass(frozen=True)
class Picture:
    runs: Sequence[GraphRun]  # of one graph
    boxes: list[Box]
    edges: list[str]  # SVG paths
    left: int
    box_width: int
    height: int


def draw(runs: Sequence[GraphRun], summary: Summary) -> Picture:
    steps = [step for step, _ in runs[0].steps]
    readers: dict[int, list[int]] = defaultdict(list)  # other than the next step
    for at, step in enumerate(steps):
        for source in step.sources:
            if source != at - 1:
                readers[source].append(at)
    lanes = _lanes(readers)
    count = max(lanes.values(), default=0)
    left = 2 + min(count * _LANE + _BEND * 2, _WIDEST_GUTTER) * bool(count)
    width = WIDTH - FIGURES_WIDTH - left

    boxes, y = [], 2
    for at, step in enumerate(steps):
        row = summary.row_of(runs[0], step)
        pills = _pills([short(op) for op in (row.code.ops if row.code else [step.op])], width)
        total = Row(at, step, row.code)
        for run in runs:
            total.add(run.measures[at])
        title = _cut(row.name if row.code else "in PyTorch", int(width / _CHARACTER) - 2)
        height = pills[-1].y + _LINE_HEIGHT + 3
        boxes.append(Box(row, title, total, pills, y, height))
        y += height + _GAP

    edges = [
        f"M{left + width // 2} {box.y - _GAP}v{_GAP - 1}"
        for at, box in enumerate(boxes)
        if at - 1 in steps[at].sources
    ]
    for source, lane in lanes.items():
        x, start = round(left - _BEND * 2 - (left - 2 - _BEND * 2) * lane / count), boxes[source]
        way_down = f"M{left} {start.y + start.height - 12}H{x + _BEND}q-{_BEND} 0 -{_BEND} {_BEND}"
        edges += (
            f"{way_down}V{boxes[at].y + 12 - _BEND}q0 {_BEND} {_BEND} {_BEND}H{left - 1}"
            for at in readers[source]
        )
    return Picture(runs, boxes, edges, left, width, y - _GAP + 2)


def _lanes(readers: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """Each source's lane, counted from 1. Short edges take the inner lanes, so that few edges cross."""
    taken: dict[int, int] = defaultdict(int)  # a bit for each gap between steps that the lane passes
    lanes = {}
    for source in sorted(readers, key=lambda step: readers[step][-1] - step):
        gaps, lane = (1 << readers[source][-1]) - (1 << source), 1
        while taken[lane] & gaps:
            lane += 1
        taken[lane] |= gaps
        lanes[source] = lane
    return lanes


def _pills(ops: Sequence[str], room: int) -> list[Pill]:
    pills: list[Pill] = []
    x, y, last_line = _PADDING, _TITLE_HEIGHT, _TITLE_HEIGHT + (_MOST_LINES - 1) * _LINE_HEIGHT
    for at, op in enumerate(ops):
        text, rest = _cut(op, _LONGEST_OP), f"+{len(ops) - at} more"
        if y < last_line and x + _pill_width(text) > room - _PADDING:
            x, y = _PADDING, y + _LINE_HEIGHT
        if y == last_line and x + _pill_width(text) + _pill_width(rest) > room - _PADDING - _PILL_GAP:
            return [*pills, Pill(rest, x, y, _pill_width(rest))]
        pills.append(Pill(text, x, y, _pill_width(text)))
        x += _pill_width(text) + _PILL_GAP
    return pills


def _pill_width(text: str) -> int:
    return round(len(text) * _CHARACTER) + 2 * _PILL_PADDING


def _cut(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else f"{text[: length - 1]}…"

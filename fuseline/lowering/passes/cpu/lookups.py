"""Copies a table with its channels innermost, where data says which of its columns to read.

    before:  y[c, p] = x[c, at[p]] + x[c, at[p] + 1]
    after:   table[q, c] = x[c, q]
             y[c, p] = table[at[p], c] + table[at[p] + 1, c]

Lanes then run along the channels, so each lookup is one load and not a gather. The stage's other operands
follow if it reads them more than once, as do those of a scatter into such a table. Indices that come from
positions alone, as in resizing, are left as they are: their lanes lie close together.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import Axis, Index, flat_index, make_axes, unravel, volume
from fuseline.ir.rewrite import Rewriter, loads
from fuseline.ir.sizes import Size, estimate
from fuseline.ir.stages import Call, Define, Graph, Scatter, Stage
from fuseline.ir.values import Attend, Contract, Load, Scan, Sort, Value, load, reduced_axes
from fuseline.lowering.passes.tables import stored
from fuseline.lowering.rules.indexing import FEWEST_CHANNELS
from fuseline.target import Target

FEWEST_READS = 2  # of each element, to repay its copy

Shape = tuple[Size, Size, Size]  # of a buffer, as its samples, its channels and its columns


def transpose_lookup_tables(graph: Graph, target: Target) -> Graph:
    positional: set[str] = set()
    tables: dict[tuple[Buffer, Shape], Define] = {}
    stages: list[Stage] = []
    for stage in graph.stages:
        if isinstance(stage, Call) or not target.is_cpu(stage.buffer.device):
            stages.append(stage)
            continue
        if positional.issuperset(stage.reads):
            positional.add(stage.name)
        moved: dict[Value, Value] = {}
        for source, shape in _worth_transposing(stage, positional):
            if (table := tables.get((source.buffer, shape))) is None:
                sample, channel, column = axes = make_axes("i", shape)
                element = load(source.buffer.flat, [flat_index(axes)])
                table = stored(stage, f"lookups{len(tables)}", (sample, column, channel), element)
                stages.append(tables.setdefault((source.buffer, shape), table))
            first, middle, last = unravel(source.address, shape)
            moved[source] = load(table.buffer, (first, last, middle))
        stages.append(stage.rewritten(Rewriter(done=moved)) if moved else stage)
    return replace(graph, stages=tuple(stages))


def _worth_transposing(stage: Define | Scatter, positional: set[str]) -> Iterator[tuple[Load, Shape]]:
    if isinstance(stage.value, Attend | Contract | Scan | Sort):
        return
    points = estimate(volume(stage.axes + reduced_axes(stage.value)))
    lookups = [
        source
        for source in stage.loads
        if not positional.issuperset(index.buffer.name for index in loads(source.operands))
    ]
    if isinstance(stage, Scatter):
        address = stage.buffer.address(stage.position)
        channel = _channel(address) if address.indirects else None
        channel = channel if channel and address.coefficient(channel) == 1 else None
    else:
        channel = next(filter(None, (_channel(source.address) for source in lookups)), None)
    if channel is None:
        return
    strided: dict[tuple[Buffer, Shape], list[Load]] = defaultdict(list)
    for source in stage.loads:
        if shape := _shape(source, channel):
            strided[source.buffer, shape].append(source)
    chosen = [
        (source, shape)
        for (buffer, shape), sources in strided.items()
        for source in sources
        if len(sources) * points >= FEWEST_READS * estimate(buffer.span)
    ]
    if isinstance(stage, Scatter) or any(source in lookups for source, _ in chosen):
        yield from chosen


def _channel(address: Index) -> Axis | None:
    """Of the axes that no index from data varies with, that of the shortest step, if it is long enough."""
    looked_up = frozenset().union(*(atom.value.axes for atom in address.indirects))
    steps = {atom: step for atom, step in address.terms if isinstance(atom, Axis) and atom not in looked_up}
    nearest = min(steps, key=lambda axis: estimate(steps[axis]), default=None)
    return nearest if nearest and sizes.at_most(FEWEST_CHANNELS, nearest.extent) else None


def _shape(source: Load, channel: Axis) -> Shape | None:
    """The load's buffer in three dimensions, if it is strided along the channel and fits them."""
    stride = source.address.coefficient(channel)
    if source.guard or not sizes.at_most(1, stride) or stride == 1:
        return None
    samples = sizes.exact_quotient(source.buffer.span, sizes.normal(channel.extent * stride))
    if samples is None or any(
        index.divisions for index in unravel(source.address, (samples, channel.extent, stride))
    ):
        return None
    return samples, channel.extent, stride

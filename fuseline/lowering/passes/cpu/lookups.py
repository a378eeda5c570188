"""Copies a table with its channels innermost, where data says which of its columns to read.

    before:  y[c, p] = x[c, at[p]] + x[c, at[p] + 1]
    after:   table[q, c] = x[c, q]
             y[c, p] = table[at[p], c] + table[at[p] + 1, c]

Lanes then run along the channels, so each lookup is one load and not a gather. Indices that follow from
positions alone, as in resizing, are left as they are: their lanes lie close together.
"""

from dataclasses import replace

from fuseline.ir import sizes
from fuseline.ir.index import Axis, flat_index, make_axes, unravel, volume
from fuseline.ir.rewrite import Rewriter, loads
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Aggregate, Load, Reduce, Value, load, reduced_axes
from fuseline.lowering.passes.tables import stored
from fuseline.target import Target

FEWEST_CHANNELS = 8
FEWEST_READS = 2  # of each element, to repay its copy


def transpose_lookup_tables(graph: Graph, target: Target) -> Graph:
    positional: set[str] = set()
    for stage in graph.defines.values():
        if positional.issuperset(stage.reads):
            positional.add(stage.name)
    return graph.expanded(lambda stage: _with_tables(stage, positional), target.is_cpu)


def _with_tables(stage: Define, positional: set[str]) -> list[Define]:
    if isinstance(stage.value, Aggregate) and not isinstance(stage.value, Reduce):
        return [stage]
    lookups: dict[tuple[str, Axis, sizes.Size], list[Load]] = {}
    for source in stage.loads:
        indices = loads(atom.value for atom in source.address.indirects)
        if not positional.issuperset(index.buffer.name for index in indices) and (
            channel := _channel(source)
        ):
            lookups.setdefault((source.buffer.name, channel, source.address.coefficient(channel)), []).append(
                source
            )
    tables: list[Define] = []
    moved: dict[Load, Value] = {}
    points = sizes.estimate(volume(stage.axes + reduced_axes(stage.value)))
    for (_, channel, stride), sources in lookups.items():
        buffer = sources[0].buffer
        samples = sizes.exact_quotient(buffer.span, sizes.normal(channel.extent * stride))
        if samples is None or len(sources) * points < FEWEST_READS * sizes.estimate(buffer.span):
            continue
        sample, own, column = axes = make_axes("i", (samples, channel.extent, stride))
        table = stored(
            stage, f"lookups{len(tables)}", (sample, column, own), load(buffer.flat, [flat_index(axes)])
        )
        positions = [unravel(source.address, (samples, channel.extent, stride)) for source in sources]
        if not any(index.divisions for position in positions for index in position):
            tables.append(table)
            for source, (first, middle, last) in zip(sources, positions, strict=True):
                moved[source] = load(table.buffer, (first, last, middle))
    if not tables:
        return [stage]
    return [
        *tables,
        replace(stage, value=Rewriter(replace_load=lambda old: moved.get(old, old)).value(stage.value)),
    ]


def _channel(source: Load) -> Axis | None:
    """An axis that no index from data varies with, if the address has none that it is contiguous along."""
    address = source.address
    looked_up = frozenset().union(*(atom.value.axes for atom in address.indirects))
    steps = {atom: step for atom, step in address.terms if isinstance(atom, Axis) and atom not in looked_up}
    wide = [axis for axis in steps if sizes.at_most(FEWEST_CHANNELS, axis.extent)]
    if source.guard or not looked_up or 1 in steps.values():
        return None
    return min(wide, key=lambda axis: sizes.estimate(steps[axis]), default=None)

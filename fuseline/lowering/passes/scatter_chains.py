"""Lets a scatter go on in the memory of the one before it, as when each expert adds its rows to one result.

before:  a = base; a[i] += x;  copy = a;  b = copy; b[j] += y
after:   a = base; a[i] += x;  b = a; b[j] += y
"""

from dataclasses import replace

from fuseline.ir.stages import Graph, Scatter, Stage
from fuseline.lowering.passes.updates import is_copy
from fuseline.lowering.uses import overwrites_input, seen_outside_kernels


def chain_scatters(graph: Graph) -> Graph:
    seen = seen_outside_kernels(graph)
    results = {
        stage.name: stage.buffer
        for stage in graph.stages
        if isinstance(stage, Scatter) and not overwrites_input(stage, graph) and stage.name not in seen
    }
    last_reader = {name: at for at, stage in enumerate(graph.stages) for name in stage.reads}
    stages: list[Stage] = list(graph.stages)
    for at, stage in enumerate(stages):
        copy = graph.defines.get(stage.base.name) if isinstance(stage, Scatter) else None
        if isinstance(stage, Scatter) and copy and (earlier := results.get(next(iter(copy.reads), ""))):
            is_free = last_reader[earlier.name] < at and earlier.renamed(copy.name) is copy.buffer
            if is_free and is_copy(copy, earlier):
                stages[at] = replace(stage, base=results.pop(earlier.name))
    return replace(graph, stages=tuple(stages))

"""Writes a partial update of an input, such as a key-value cache, where the input lies.

Tracing spells it as a copy of the input, changed and then copied back.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fuseline.ir.buffers import Buffer
from fuseline.ir.index import always_equal
from fuseline.ir.stages import Define, Graph, Scatter, Stage
from fuseline.ir.values import Load
from fuseline.lowering.uses import overwrites_input, seen_outside_kernels


def update_in_place(graph: Graph) -> Graph:
    """Drops both copies, if the input's old elements are no longer needed when the update is made."""
    stages = {stage.name: stage for stage in graph.stages}
    positions = {name: position for position, name in enumerate(stages)}
    seen = seen_outside_kernels(graph)
    for overwrite, staged, update in list(_updates(graph, stages)):
        if not seen.isdisjoint((update.name, staged.name)):
            continue
        copy, target = stages[update.base.name], overwrite.base
        later = (stage for stage in graph.stages[positions[update.name] :] if stage is not overwrite)
        if (
            _is_copy(copy, target)
            and update.buffer.renamed(target.name) is target
            and all({target.name, staged.name}.isdisjoint(stage.reads) for stage in later)
        ):
            stages[update.name] = replace(update, base=target)
            del stages[copy.name], stages[staged.name], stages[overwrite.name]
    return replace(graph, stages=tuple(stages.values()))


def _updates(graph: Graph, stages: Mapping[str, Stage]) -> Iterator[tuple[Scatter, Define, Scatter]]:
    """Each overwrite of an input, the stage that holds the new elements, and the scatter that it copies."""
    for overwrite in graph.stages:
        if isinstance(overwrite, Scatter) and overwrites_input(overwrite, graph):
            staged = stages.get(overwrite.reads[-1])
            update = stages.get(staged.reads[0]) if staged and staged.reads else None
            if isinstance(staged, Define) and isinstance(update, Scatter) and _is_copy(staged, update.buffer):
                yield overwrite, staged, update


def _is_copy(stage: Stage, original: Buffer) -> bool:
    return (
        isinstance(stage, Define)
        and isinstance(stage.value, Load)
        and stage.value.buffer.name == original.name
        and not stage.value.guard
        and stage.buffer.shape == original.shape
        and always_equal(stage.value.address, original.address(stage.position))
    )

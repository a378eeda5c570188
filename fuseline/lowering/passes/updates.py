"""Writes a partial update of an input, such as a key-value cache, where the input lies.

    before:  copy = cache;  copy[position] = key;  staged = copy;  cache[:] = staged
    after:   cache[position] = key

Tracing spells such an update as a copy of the input, which is changed and then copied back.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from fuseline.ir.buffers import Buffer, contiguous
from fuseline.ir.index import Index, Indirect, always_equal, as_index, make_axes, substitute
from fuseline.ir.rewrite import Rewriter, at, can_fault
from fuseline.ir.stages import Define, Graph, Scatter, Stage
from fuseline.ir.values import Load, const, index_value, indirect
from fuseline.lowering.uses import may_raise, overwrites_input, seen_outside_kernels


def update_in_place(graph: Graph) -> Graph:
    """Drops both copies, if the input's old elements are no longer needed when the update is made."""
    by_name = {stage.name: stage for stage in graph.stages}
    replacements: dict[Stage, Sequence[Stage]] = {}
    seen = seen_outside_kernels(graph)
    for overwrite, staged, update in _updates(graph, by_name):
        copy, written, position = by_name[update.base.name], overwrite.base, graph.stages.index(update)
        earlier = [stage for stage in graph.stages[:position] if stage is not copy]
        later = [stage for stage in graph.stages[position:] if stage not in (overwrite, staged)]
        if not (
            seen.isdisjoint((update.name, staged.name))
            and is_copy(copy, written)
            and update.buffer.renamed(written.name) is written
            and all({written.name, staged.name}.isdisjoint(stage.reads) for stage in later)
        ):
            continue
        in_place, dropped = replace(update, base=written), dict.fromkeys((copy, staged, overwrite), ())
        is_repeatable = update.combiner is None and all(written.name not in stage.reads for stage in earlier)
        if is_repeatable or not any(may_raise(stage) for stage in later):
            replacements |= dropped | {update: [in_place]}
            continue
        checks, in_place = _checked_first(in_place)
        is_read = any(update.name in stage.reads for stage in later)
        if can_fault([in_place.value]):
            continue
        if not any(may_raise(stage) for stage in later[1:]):
            replacements |= dropped | {update: [*checks, in_place]}
        elif not is_read and _written_inputs(graph).isdisjoint(update.reads):  # so it can come last
            replacements |= dropped | {update: checks, overwrite: [in_place]}
    return replace(graph, stages=tuple(new for old in graph.stages for new in replacements.get(old, [old])))


def checks_before_updates(graph: Graph) -> set[str]:
    """The stages that may raise ahead of an update. Inlining one could move its check behind the update."""
    written = _written_inputs(graph)
    copies = {name for name, stage in graph.defines.items() if not written.isdisjoint(stage.reads)}
    updates = (
        position
        for position, stage in enumerate(graph.stages)
        if isinstance(stage, Scatter) and stage.base.name in copies
    )
    return {stage.name for stage in graph.stages[: max(updates, default=0)] if may_raise(stage)}


def _written_inputs(graph: Graph) -> set[str]:
    scatters = (stage for stage in graph.stages if isinstance(stage, Scatter))
    return {scatter.base.name for scatter in scatters if overwrites_input(scatter, graph)}


def _checked_first(update: Scatter) -> tuple[list[Stage], Scatter]:
    """Gives each index from data a stage of its own, so that a bad one cannot stop the update halfway."""
    checks: list[Stage] = []
    checked: dict[Indirect, Index] = {}
    atoms = dict.fromkeys(atom for index in update.position for atom in index.indirects)
    for atom in atoms if may_raise(update) else ():
        axes = [axis for axis in update.axes if axis in atom.value.axes]
        shape = [axis.extent for axis in axes]
        buffer = contiguous(f"{update.name}_index{len(checks)}", torch.int64, shape, update.buffer.device)
        own = make_axes("i", shape)
        value = at(index_value(as_index(atom)), axes, [axis.index for axis in own])
        checks.append(check := Define(buffer, own, value, update.origins))
        checked[atom] = indirect(check.element(axes), atom.bound, wraps=False)
    position = tuple(substitute(index, {}, checked) for index in update.position)
    repeated = {
        index_value(as_index(atom)): const(0, torch.int64) for atom in checked
    }  # see `values.checking`
    return checks, replace(update, position=position, value=Rewriter(done=repeated).value(update.value))


def _updates(graph: Graph, stages: Mapping[str, Stage]) -> Iterator[tuple[Scatter, Define, Scatter]]:
    """Each overwrite of an input, the stage that holds the new elements, and the scatter that it copies."""
    for overwrite in graph.stages:
        if isinstance(overwrite, Scatter) and overwrites_input(overwrite, graph):
            staged = stages.get(overwrite.reads[-1])
            update = stages.get(staged.reads[0]) if staged and staged.reads else None
            if isinstance(staged, Define) and isinstance(update, Scatter) and is_copy(staged, update.buffer):
                yield overwrite, staged, update


def is_copy(stage: Stage, original: Buffer) -> bool:
    return (
        isinstance(stage, Define)
        and isinstance(stage.value, Load)
        and stage.value.buffer.name == original.name
        and not stage.value.guard
        and stage.buffer.shape == original.shape
        and always_equal(stage.value.address, original.address(stage.position))
    )

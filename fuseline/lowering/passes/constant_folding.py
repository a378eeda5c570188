"""Moves whatever follows from frozen weights alone out of a graph, into graphs that run once.

before:  y = contract(x, w * scale for k)
after:   folded = w * scale                  once, in a graph of its own
         y = contract(x, folded for k)       in each call, with `folded` as a further input
"""

import hashlib
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace

from fuseline.ir.buffers import Buffer, View
from fuseline.ir.control import controls
from fuseline.ir.index import ZERO, Axis, memory_order, volume
from fuseline.ir.origin import Origin
from fuseline.ir.printer import graph_text
from fuseline.ir.rewrite import Rewriter, loads, walk
from fuseline.ir.stages import Call, Define, Graph, Signature, Stage, fixed_values
from fuseline.ir.values import Contract, Op, Value
from fuseline.lowering.passes.inlining import prune
from fuseline.lowering.passes.tables import stored
from fuseline.lowering.uses import seen_by_pytorch, taken_over

SMALL_TABLE = 1 << 16  # bytes; a larger value is only stored if it is no larger than what it is made from

_ORIGINS = (Origin("aten.clone.default", "prepare"),)


@dataclass(frozen=True)
class FoldedConstant:
    graph: Graph  # under canonical names
    weights: tuple[int, ...]  # positions among the inputs of the graph that it came from
    key: str  # the same for graphs that compute the same


def fold_constants(graph: Graph) -> tuple[Graph, list[FoldedConstant]]:
    """Gives the rest of the graph, and the constants that it takes as further inputs."""
    if not graph.signature.frozen:
        return graph, []
    graph = with_fixed_parts_apart(graph)
    flags = {control.flag.name for control in controls(graph.stages) if control.flag}
    movable = graph.fixed - seen_by_pytorch(graph) - taken_over(graph) - flags
    left = prune(replace(graph, stages=tuple(stage for stage in graph.stages if stage.name not in movable)))
    needed = movable & {name for stage in left.stages for name in stage.reads}
    results = [stage for name, stage in graph.defines.items() if name in needed]
    inputs = (*graph.signature.inputs, *(stage.buffer for stage in results))
    return (
        replace(left, signature=replace(graph.signature, inputs=inputs)),
        [_folded_constant(stage, graph.defines, graph.signature) for stage in results],
    )


def with_fixed_parts_apart(graph: Graph) -> Graph:
    """Gives a stage of its own to each fixed part of a value that is not fixed as a whole."""
    stages: list[Stage] = []
    for stage in graph.stages:
        if not isinstance(stage, Call) and stage.name not in graph.fixed:
            parts: dict[Value, Value] = {}
            for part in _fixed_parts(stage.value, graph.fixed):
                axes = _table_axes(part)
                stages.append(table := stored(stage, f"fixed{len(parts)}", axes, part))
                parts[part] = table.element(axes)
            stage = replace(stage, value=Rewriter(done=parts).value(stage.value)) if parts else stage
        stages.append(stage)
    return replace(graph, stages=tuple(stages))


def _fixed_parts(root: Value, names: Container[str]) -> list[Value]:
    fixed = fixed_values(root, names)
    parts = [operand for value in walk([root], fixed) for operand in value.operands if operand in fixed]
    if isinstance(root, Contract):  # an operand that has a format stays in it
        packed = [operand for operand, format in zip(root.operands, root.formats, strict=True) if format]
        parts = [part for part in parts if part not in packed]
    return [part for part in dict.fromkeys(map(_narrowest, parts)) if _is_worth_storing(part)]


def _narrowest(value: Value) -> Value:
    """The value before any widening, so that half-precision weights stay half in memory."""
    while (
        isinstance(value, Op) and value.name == "cast" and value.dtype.itemsize > value.args[0].dtype.itemsize
    ):
        value = value.args[0]
    return value


def _is_worth_storing(value: Value) -> bool:
    sources = loads([value])
    # A load may meet an element many times, as it does a word of codes or a group's scale.
    read = sum(min(volume(load.axes) * load.dtype.itemsize, load.buffer.estimated_bytes) for load in sources)
    is_computed = bool(sources and value.operands)
    return is_computed and volume(value.axes) * value.dtype.itemsize <= max(read, SMALL_TABLE)


def _table_axes(value: Value) -> list[Axis]:
    """The value's axes in the order of its largest load. Axes that do not move that load come first."""
    guide = max(
        (load.address for load in loads([value])), key=lambda address: volume(address.axes), default=ZERO
    )
    axes = memory_order(sorted(value.axes, key=lambda axis: axis.name), guide)
    return sorted(axes, key=lambda axis: guide.coefficient(axis) != 0)


def _folded_constant(result: Define, defines: Mapping[str, Define], signature: Signature) -> FoldedConstant:
    names = {name: f"t_{at}" for at, name in enumerate(_upstream(result.name, defines))}
    positions = {given.name: at for at, given in enumerate(signature.inputs)}
    weights = tuple(positions[name] for name in names if name not in defines)

    def renamed(buffer: Buffer) -> Buffer:
        return buffer.renamed(names[buffer.name])

    rewriter = Rewriter(replace_load=lambda old: old.from_buffer(renamed(old.buffer)))
    stages = tuple(
        Define(renamed(stage.buffer), stage.axes, rewriter.value(stage.value), _ORIGINS)
        for stage in (defines[name] for name in names if name in defines)
    )
    inputs = tuple(renamed(signature.inputs[at]) for at in weights)  # type: ignore[arg-type]
    graph = Graph(Signature(inputs, (View.of(renamed(result.buffer)),)), stages)
    layouts = [(buffer.strides, buffer.device) for buffer in (*inputs, *(stage.buffer for stage in stages))]
    return FoldedConstant(
        graph, weights, hashlib.sha256(f"{graph_text(graph)}{layouts}".encode()).hexdigest()
    )


def _upstream(name: str, defines: Mapping[str, Define]) -> Iterable[str]:
    """The names of a buffer and of all that it is computed from, each after those that it reads."""
    order: dict[str, None] = {}
    stack = [name]
    while stack:
        reads = defines[stack[-1]].reads if stack[-1] in defines else []
        if waiting := [read for read in reads if read not in order]:
            stack += waiting[::-1]
        else:
            order[stack.pop()] = None
    return order

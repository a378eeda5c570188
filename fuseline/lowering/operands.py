"""Has a product store its result as the next matmul reads it, so that a head transpose costs nothing."""

from dataclasses import replace

from fuseline.ir.buffers import contiguous
from fuseline.ir.index import make_axes, volume
from fuseline.ir.rewrite import Rewriter, at
from fuseline.ir.stages import Define, Graph, Stage
from fuseline.ir.values import Attend, Contract, Load, Value, load
from fuseline.lowering.inlining import seen_outside_kernels, uses_of


def store_as_read(graph: Graph, disabled: frozenset[str]) -> Graph:
    """Adds a copy of each operand that is read through divisions. Fusion then makes it an epilogue."""
    if "epilogue" in disabled:
        return graph
    uses, seen = uses_of(graph), seen_outside_kernels(graph)
    products = {
        stage.name: stage
        for stage in graph.stages
        if isinstance(stage, Define) and isinstance(stage.value, Attend | Contract)
        if len(uses[stage.name]) == 1 and stage.name not in seen
    }
    stages: list[Stage] = []
    for stage in graph.stages:
        if isinstance(stage, Define) and type(stage.value) is Contract and len(stage.value.over) == 1:
            copies: dict[Value, Value] = {}
            for operand in stage.value.operands:
                if isinstance(operand, Load) and _is_shuffled(operand, products.get(operand.buffer.name)):
                    used = [axis for axis in stage.axes + stage.value.over if axis in operand.axes]
                    axes = make_axes("i", (axis.extent for axis in used))
                    name, shape = f"{operand.buffer.name}_as_read", [axis.extent for axis in axes]
                    buffer = contiguous(name, operand.dtype, shape, operand.buffer.device)
                    element = at(operand, used, [axis.index for axis in axes])
                    stages.append(Define(buffer, axes, element, products[operand.buffer.name].origins))
                    copies[operand] = load(buffer, [axis.index for axis in used])
            stage = replace(stage, value=Rewriter(done=copies).value(stage.value)) if copies else stage
        stages.append(stage)
    return replace(graph, stages=tuple(stages))


def _is_shuffled(operand: Load, source: Define | None) -> bool:
    if source is None or operand.guard or operand.operands:
        return False
    return not operand.address.is_affine and volume(operand.axes) == volume(source.axes)

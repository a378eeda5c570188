"""Treats the bfloat16 matrices of a large model as if they were not frozen, so that none is copied.

    before:  frozen w;  y[i, j] = contract(x[i, k], float32(w[j, k]) for k)
    after:              y[i, j] = contract(x[i, k], float32(w[j, k]) for k)

Such a model comes from memory in each call, and the driver reads its rows about as fast as panels.
That holds only if it multiplies them as they are. To widen them first would slow a small batch by half.
"""

from dataclasses import replace

from fuseline.ir.buffers import Buffer
from fuseline.ir.index import volume
from fuseline.ir.sizes import at_most
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Contract, Load, unwidened
from fuseline.lowering.passes.cpu.narrow_weights import FEWEST_ELEMENTS
from fuseline.lowering.passes.cpu.pairs import suits_pairs
from fuseline.target import Target

LARGE_MODEL = 200_000_000  # bytes; below, a copy's few percent of speed are worth its memory


def leave_large_weights(graph: Graph, target: Target) -> Graph:
    stages = [stage for stage in graph.defines.values() if target.is_cpu(stage.buffer.device)]
    folded = {name for stage in stages if stage.name in graph.fixed for name in stage.reads}
    weights = graph.signature.frozen - folded
    matrices = filter(None, (_matrix_of_pairs(stage, target) for stage in stages))
    sizes = {matrix.name: matrix.estimated_bytes for matrix in matrices if matrix.name in weights}
    if sum(sizes.values()) < LARGE_MODEL:
        return graph
    return replace(graph, signature=replace(graph.signature, frozen=graph.signature.frozen - sizes.keys()))


def _matrix_of_pairs(stage: Define, target: Target) -> Buffer | None:
    """The weight of a product, if it is large and lies along the depth."""
    product = stage.value
    if not isinstance(product, Contract) or product.roles or len(product.over) > 1:
        return None
    weight = unwidened(product.right)
    if not suits_pairs(product, target) or not isinstance(weight, Load):
        return None
    is_large = at_most(FEWEST_ELEMENTS, volume(weight.axes))
    return weight.buffer if is_large and weight.address.coefficient(product.over[0]) == 1 else None

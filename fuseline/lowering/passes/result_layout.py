"""Makes a product store its result as the next matmul reads it, so that a head transpose costs nothing.

before:  y[t, n] = sum(heads[k // 64, t, k % 64] * w[k, n] for k)
after:   merged[t, k] = heads[k // 64, t, k % 64]
         y[t, n] = sum(merged[t, k] * w[k, n] for k)
"""

from collections.abc import Mapping

from fuseline.ir.index import volume
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Attend, Contract, Load, Value
from fuseline.lowering.passes.tables import stored
from fuseline.lowering.uses import seen_outside_kernels, uses_of


def store_as_read(graph: Graph, disabled: frozenset[str]) -> Graph:
    """Adds a copy of each operand that is read through divisions. Fusion then makes it an epilogue."""
    if "epilogue" in disabled:
        return graph
    uses, seen = uses_of(graph), seen_outside_kernels(graph)
    products = {
        name: stage
        for name, stage in graph.defines.items()
        if isinstance(stage.value, Attend | Contract) and len(uses[name]) == 1 and name not in seen
    }
    return graph.expanded(lambda stage: _with_copies(stage, products))


def _with_copies(stage: Define, products: Mapping[str, Define]) -> list[Define]:
    if type(stage.value) is not Contract or len(stage.value.over) != 1:
        return [stage]
    copies: list[Define] = []
    elements: dict[Value, Value] = {}
    for operand in stage.value.operands:
        if isinstance(operand, Load) and _is_shuffled(operand, products.get(operand.buffer.name)):
            axes = [axis for axis in stage.axes + stage.value.over if axis in operand.axes]
            copies.append(stored(products[operand.buffer.name], "as_read", axes, operand))
            elements[operand] = copies[-1].element(axes)
    return [*copies, stage.rewritten(Rewriter(done=elements)) if copies else stage]


def _is_shuffled(operand: Load, source: Define | None) -> bool:
    if source is None or operand.guard or operand.operands:
        return False
    return not operand.address.is_affine and volume(operand.axes) == volume(source.axes)

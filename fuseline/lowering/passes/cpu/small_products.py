"""Turns a product of small matrices, or of many rows with a small matrix, into a plain reduction.

    before:  y[b, i, j] = contract(x[b, i, k], w[b, k, j] for k)
    after:   y[b, i, j] = sum(x[b, i, k] * w[b, k, j] for k)

The matmul driver plans, packs and calls back for each matrix, and passes the sums through memory of its own.
With so few terms that takes longer than the arithmetic, which the ordinary loops keep in registers.
"""

from dataclasses import replace

from fuseline.ir.index import Axis, volume
from fuseline.ir.rewrite import loads
from fuseline.ir.sizes import at_most, estimate
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Contract, Reduce, Value
from fuseline.lowering.passes.transposes import FEWEST_REUSES
from fuseline.target import Target

SMALL_SIDE = 32
SMALL_IN_SCALARS = 512  # multiplications in one product, if its operands do not lie along its columns
SHALLOW = 8  # terms
FEWEST_ROWS = 64  # in the whole batch


def multiply_small_matrices(graph: Graph, target: Target) -> Graph:
    return graph.expanded(_as_reduction, target.is_cpu)


def _as_reduction(stage: Define) -> list[Define]:
    product = stage.value
    if not isinstance(product, Contract) or product.roles or any(product.formats):
        return [stage]
    (*batch, row, column), depth = stage.axes, volume(product.over)
    if not product.dtype.is_floating_point or len(product.over) != 1 or depth == 1:
        return [stage]
    if estimate(volume((*batch, row))) < FEWEST_ROWS:
        return [stage]
    if product.right.axes.isdisjoint(batch) or at_most(SMALL_SIDE + 1, row.extent):
        is_small = at_most(depth, SHALLOW)
    else:
        # If enough rows meet a matrix, a later pass stores it along its columns.
        has_vectors = _lies_along(product.right, column) or at_most(FEWEST_REUSES, row.extent)
        is_small = all(at_most(side, SMALL_SIDE) for side in (row.extent, column.extent, depth)) and (
            has_vectors or at_most(volume((row, column, *product.over)), SMALL_IN_SCALARS)
        )
    total = Reduce(product.dtype, "add", product.over, product.left * product.right)
    return [replace(stage, value=total) if is_small else stage]


def _lies_along(operand: Value, axis: Axis) -> bool:
    return all(load.address.coefficient(axis) == 1 for load in loads([operand]) if axis in load.axes)

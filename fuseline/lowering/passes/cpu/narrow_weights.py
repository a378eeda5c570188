"""Multiplies one row by a large operand of codes or halves in plain loops, which widen them in registers.

    before:  y[0, j] = contract(x[0, k], float32(codes[j, k]) * scale[j, k // 32] for k)
    after:   y[0, j] = sum(x[0, k] * (float32(codes[j, k]) * scale[j, k // 32]) for k)

One row uses each element once, so the driver would gain nothing by the block that it fills with them.
With more rows it does. Neither keeps a copy in floating point, which would take several times the memory.
"""

from collections.abc import Container
from dataclasses import replace

from fuseline.ir import sizes
from fuseline.ir.index import Axis, volume
from fuseline.ir.rewrite import loads
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import Contract, Load, Reduce, Value, unwidened
from fuseline.target import Target

FEWEST_ELEMENTS = 1 << 16  # a smaller operand stays in the cache, in any type


def stream_narrow_weights(graph: Graph, target: Target) -> Graph:
    return graph.expanded(lambda stage: _as_reduction(stage, graph.fixed), target.is_cpu)


def is_narrow(product: Contract, operand: Value) -> bool:
    """Whether it is a large matrix that is computed from integers, in under half of its own bytes."""
    elements = volume(operand.axes)
    if product.roles or not operand.dtype.is_floating_point or not sizes.at_most(FEWEST_ELEMENTS, elements):
        return False
    tables = {load.buffer for load in loads([operand])}
    codes = max(tables, key=lambda table: table.estimated_bytes, default=None)
    stored = sum(table.estimated_bytes for table in tables)
    is_coded = codes is not None and not codes.dtype.is_floating_point
    return is_coded and 2 * stored < sizes.estimate(elements) * operand.dtype.itemsize


def _lies_in_halves(product: Contract, column: Axis, fixed: Container[str]) -> bool:
    """Whether the right operand is a large matrix of halves that the driver could not read in place."""
    weight = unwidened(product.right)
    if weight is product.right or not isinstance(weight, Load) or weight.buffer.name in fixed:
        return False
    is_large = not sizes.at_most(volume(weight.axes), FEWEST_ELEMENTS - 1) and not product.roles
    contiguous = [column] if product.algorithm == "pairs" else [column, *product.over]
    return is_large and 1 in map(weight.address.coefficient, contiguous)


def _as_reduction(stage: Define, fixed: Container[str]) -> list[Define]:
    product = stage.value
    if not isinstance(product, Contract) or product.right_format or volume(stage.axes[:-1]) != 1:
        return [stage]
    if not (is_narrow(product, product.right) or _lies_in_halves(product, stage.axes[-1], fixed)) or any(
        axis.extent == 1 for axis in product.over
    ):
        return [stage]
    return [replace(stage, value=Reduce(product.dtype, "add", product.over, product.left * product.right))]

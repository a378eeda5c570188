"""A nest with contractions as a batch of matrix products: one axis each for rows, columns and depth."""

from collections.abc import Sequence
from itertools import product

from fuseline.codegen.cpp.drivers import block_address, block_buffer, block_cost
from fuseline.codegen.cpp.operands import panels
from fuseline.ir.index import Axis, as_one
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.values import Contract, Value, cast, load
from fuseline.ir.vnni import Vnni

TOLERATED_COST = 1.5  # of an epilogue, against the cheapest, for the sake of larger matrices


def as_matrices(nest: Nest, vector_bytes: int) -> Nest:
    """The same nest with batch axes joined to the rows or columns, and the epilogue's lanes along the last.

    An axis that only one side varies with can join that side, as the positions of a convolution do.
    """
    *batch, row, column = nest.outer
    lefts = frozenset().union(*(each.left.axes for each in nest.contracts))
    rights = frozenset().union(*(each.right.axes for each in nest.contracts))
    packed = packed_axis(nest, vector_bytes)
    rows = [axis for axis in batch if axis in lefts - rights and row is not packed] + [row]
    columns = [axis for axis in batch if axis in rights - lefts and column is not packed] + [column]
    choices = []
    for row_start, column_start in product(range(len(rows)), range(len(columns))):
        joined = _joined(nest, rows[row_start:], columns[column_start:])
        ways = [joined] if isinstance(nest.contracts[0], Vnni) else [joined, _transposed(joined)]
        choices.append(min(ways, key=lambda each: _epilogue_cost(each, vector_bytes)))
    limit = TOLERATED_COST * min(_epilogue_cost(each, vector_bytes) for each in choices)
    return next(each for each in choices if _epilogue_cost(each, vector_bytes) <= limit)


def sides(nest: Nest) -> dict[Axis, list[Value]]:
    """The operands that vary with the row, and those that vary with the column."""
    row, column = nest.outer[-2:]
    return {
        row: [cast(each.left, each.factor_type) for each in nest.contracts],
        column: [each.panels if isinstance(each, Vnni) else each.right for each in nest.contracts],
    }


def packed_axis(nest: Nest, vector_bytes: int) -> Axis | None:
    """The row or the column, if all operands along it lie in panels of one kind."""
    if isinstance(nest.contracts[0], Vnni):
        return nest.outer[-1]
    found = []
    for outer, values in sides(nest).items():
        layouts = (panels(value, outer, nest.inner, vector_bytes) for value in values)
        kinds = {each and (each[0].dtype, each[1]) for each in layouts}
        found += [outer] if len(kinds) == 1 and None not in kinds else []
    return max(found, key=lambda axis: axis.extent, default=None)


def epilogue(nest: Nest) -> Nest:
    """The nest with each contraction replaced by a load from the driver's block of sums."""
    address = block_address(*nest.outer[-2:])
    tiles: dict[Value, Value] = {
        each: load(block_buffer(f"product{at}", each.dtype), [address])
        for at, each in enumerate(nest.contracts)
    }
    rewriter = Rewriter(done=tiles)
    return Nest(nest.outer, (), (), tuple(each.rewritten(rewriter) for each in nest.stores))


def _epilogue_cost(nest: Nest, vector_bytes: int) -> float:
    return block_cost(epilogue(nest), vector_bytes)


def _joined(nest: Nest, rows: Sequence[Axis], columns: Sequence[Axis]) -> Nest:
    (row, row_moves), (column, column_moves) = as_one("row", rows), as_one("column", columns)
    moves = row_moves | column_moves
    return nest.rewritten(
        (*(axis for axis in nest.outer if axis not in moves), row, column), nest.inner, moves
    )


def _transposed(nest: Nest) -> Nest:
    *batch, row, column = nest.outer
    swapped: dict[Value, Value] = {
        each: Contract(each.dtype, each.over, each.right, each.left) for each in nest.contracts
    }
    rewriter = Rewriter(done=swapped)
    return Nest(
        (*batch, column, row), nest.inner, (), tuple(each.rewritten(rewriter) for each in nest.stores)
    )

"""A nest with contractions as a batch of matrix products: one axis each for rows, columns and depth."""

import itertools
from collections.abc import Sequence

from fuseline.codegen.cpp.drivers import block_cost, tile_element
from fuseline.ir.formats import Format
from fuseline.ir.index import Axis, as_one
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter, walk
from fuseline.ir.values import Contract, Value, cast

TOLERATED_COST = 1.5  # of an epilogue, against the cheapest, for the sake of larger matrices


def as_matrices(nest: Nest, vector_bytes: int) -> Nest:
    """The same nest with batch axes joined to the rows or columns, and the epilogue's lanes along the last.

    An axis that only one side varies with can join that side, as the positions of a convolution do.
    """
    *batch, row, column = nest.outer
    lefts = frozenset().union(*(product.left.axes for product in nest.contracts))
    rights = frozenset().union(*(product.right.axes for product in nest.contracts))
    packed = packed_side(nest)
    indices = (index for value in walk(nest.contracts) for index in value.indices)
    choosing = {axis for index in indices for atom in index.indirects for axis in atom.value.axes}
    batch = [axis for axis in batch if axis not in choosing]  # each of those matrices lies somewhere else
    rows = [axis for axis in batch if axis in lefts - rights and row not in packed] + [row]
    columns = [axis for axis in batch if axis in rights - lefts and column not in packed] + [column]
    choices = []
    for row_start, column_start in itertools.product(range(len(rows)), range(len(columns))):
        joined = _joined(nest, rows[row_start:], columns[column_start:])
        ways = [joined, _transposed(joined)] if _may_transpose(nest) else [joined]
        choices.append(min(ways, key=lambda way: _epilogue_cost(way, vector_bytes)))
    limit = TOLERATED_COST * min(_epilogue_cost(choice, vector_bytes) for choice in choices)
    return next(choice for choice in choices if _epilogue_cost(choice, vector_bytes) <= limit)


def sides(nest: Nest) -> dict[Axis, list[Value]]:
    """The operands that vary with the row, and those that vary with the column."""
    row, column = nest.outer[-2:]
    return {
        row: [cast(product.left, product.factor_type) for product in nest.contracts],
        column: [cast(product.right, product.factor_type) for product in nest.contracts],
    }


def packed_side(nest: Nest) -> dict[Axis, Format]:
    """The row or the column with its format, if all operands along it have the same one."""
    by_side = zip(*(product.formats for product in nest.contracts), strict=True)
    for outer, (format, *others) in zip(nest.outer[-2:], by_side, strict=True):
        if (panels := _in_panels(format)) and all(other is format for other in others):
            return {outer: panels}
    return {}


def epilogue(nest: Nest) -> Nest:
    """The nest with each contraction replaced by a load from the driver's block of sums."""
    row, column = nest.outer[-2:]
    tiles: dict[Value, Value] = {
        product: tile_element(product.dtype, row, column, number)
        for number, product in enumerate(nest.contracts)
    }
    rewriter = Rewriter(done=tiles)
    return Nest(nest.outer, (), (), tuple(store.rewritten(rewriter) for store in nest.stores))


def _may_transpose(nest: Nest) -> bool:
    """The staged driver needs any panels on the right, and one left operand for all products."""
    first, *others = nest.contracts
    if first.algorithm == "rounded":
        return not others and not first.right_format
    return first.dtype.is_floating_point


def _in_panels(format: object) -> Format | None:
    return format if isinstance(format, Format) else None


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
        old: Contract(
            old.dtype,
            old.over,
            old.right,
            old.left,
            (),
            _in_panels(old.right_format),
            old.left_format,
            old.algorithm,
        )
        for old in nest.contracts
    }
    rewriter = Rewriter(done=swapped)
    return Nest(
        (*batch, column, row), nest.inner, (), tuple(store.rewritten(rewriter) for store in nest.stores)
    )

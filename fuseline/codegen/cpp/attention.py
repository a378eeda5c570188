"""A nest with attention, as a problem for its driver (see native/attention/attention.h).

Operands, scores and the epilogue are ordinary elementwise nests, over the blocks that the driver asks for.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuseline.codegen.cpp.drivers import (
    DriverCall,
    Problem,
    braced,
    driver_source,
    tile_buffer,
    tile_element,
    tile_store,
)
from fuseline.codegen.cpp.expressions import Expressions
from fuseline.codegen.cpp.loops import declare_batch
from fuseline.codegen.cpp.writer import ELEMENT_TYPES
from fuseline.ir import sizes
from fuseline.ir.attention import Visibility, is_per_row, sums_of, visibility
from fuseline.ir.index import Axis, Quotient, is_linear, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, at, loads, walk
from fuseline.ir.sizes import Size
from fuseline.ir.values import Const, Contract, Load, Op, Value, const
from fuseline.native.constants import (
    ATTENTION_GROUP_ROWS,
    ATTENTION_KEYS,
    ATTENTION_ROUNDED_BYTES,
    ATTENTION_SPLIT_BYTES,
    ATTENTION_TILE_SIZE,
)

MOST_PADDING = 96  # elements in a row of scratch
_LARGEST_ROUNDED_SCORE = 256  # as the norms bound it. Its error is then about 0.003.

_FAR_FROM_OVERFLOW = 1e30
_STATISTICS = ("peak", "total")  # in the order of the driver's matrices


def attention_library(element: str, rounds: bool = False) -> str:
    return "#define FL_ROUNDS\n" * rounds + driver_source("attention/attention.cpp", element)


def describe(call: DriverCall, nest: Nest) -> Problem:
    *batch, row, column = nest.outer
    (key,), attend, sums = nest.inner, nest.attends[0], sums_of(nest)
    dtype, element = attend.dtype, ELEMENT_TYPES[attend.dtype]
    callbacks = _Callbacks(call, batch, dtype)
    # A few rows would leave most lanes of a panel empty.
    by_single_rows = sizes.at_most(row.extent, max(call.vector_bytes // dtype.itemsize // 4, 1))
    scored = (row, key) if by_single_rows else (key, row)

    # The scores overwrite the first matrix, so that holds no product that a factor needs.
    in_factors = walk(total.factor for total in sums)
    dots = sorted(nest.contracts, key=in_factors.__contains__)
    first_product = int(dots[0] in in_factors)
    with_products = Rewriter(
        done={dot: tile_element(dtype, *scored, number) for number, dot in enumerate(dots, first_product)}
    )
    described = []
    for number, dot in enumerate(dots):
        (depth,) = dot.over
        rows = callbacks.operand(f"rows{number}", dot.left, row, depth)
        keys = callbacks.operand(f"keys{number}", dot.right, key, depth)
        described.append(braced(depth.extent, rows, keys, f"{element}({_most_norms(dot, attend.score)!r})"))
    values = [
        callbacks.operand(f"values{number}", total.value, key, column) for number, total in enumerate(sums)
    ]
    has_factors = len(sums) > 1 or attend.factor is not const(1, dtype)
    weighted = [
        tile_store(tile_element(dtype, *scored) * with_products.value(total.factor), *scored, number)
        for number, total in enumerate(sums if has_factors else ())
    ]
    visible = visibility(nest)
    ceilings = [tile_store(visible.ceiling, row, key)] if visible.ceiling else []

    once = Axis("once", 1)
    per_row = (row, once) if by_single_rows else (once, row)
    finished = Rewriter(
        done={
            result: tile_element(dtype, *per_row, _STATISTICS.index(result.kind))
            if result.is_statistic
            else tile_element(dtype, row, column, sums.index(result))
            for result in nest.attends
        }
    )
    results = [store.rewritten(finished) for store in nest.stores if not is_per_row(store, nest)]
    statistics = [store.rewritten(finished) for store in nest.stores if is_per_row(store, nest)]

    fields = {
        "batches": volume(batch),
        "rows": row.extent,
        "keys": key.extent,
        "columns": column.extent,
        "sharing": _sharing(batch, [total.value for total in sums] + [dot.right for dot in dots]),
        "weights": f"attention::{'SOFTMAX' if attend.is_statistic else attend.kind.upper()}",
        "by_single_rows": by_single_rows,
        "first_product": first_product,
        "dot_count": len(dots),
        "dots": braced(*described),
        "sum_count": len(sums),
        "values": braced(*values),
        "score": callbacks.storing(
            "score", [tile_store(with_products.value(attend.score), *scored)], *scored
        ),
        "factor": callbacks.storing("factor", weighted, *scored),
        "reach": callbacks.reach(visible, row, key),
        "ceiling": callbacks.storing("ceiling", ceilings, row, key),
        "ceiling_varies_by_row": any(row in store.value.axes for store in ceilings),
        "results": callbacks.matrix("results", results, row, column),
        "statistics": callbacks.storing("statistics", statistics, *per_row),
    }
    rounds = any(dot.algorithm == "rounded" for dot in dots)
    library = attention_library(element, rounds)
    scratch_bytes = (
        _scratch_bytes(nest) + ATTENTION_SPLIT_BYTES * by_single_rows + ATTENTION_ROUNDED_BYTES * rounds
    )
    return Problem("attention/attention.h", f"attention::Problem<{element}>", fields, library, scratch_bytes)


def _most_norms(dot: Contract, score: Value) -> float:
    """Up to which product of its operands' norms the driver rounds them.

    An error in a score becomes a relative one in its weight. A gradient's product need only stay finite.
    """
    if dot not in (values := walk([score])):
        return _FAR_FROM_OVERFLOW
    scaling = (
        value.args[1]
        for value in values
        if isinstance(value, Op) and value.name == "mul" and value.args[0] is dot
    )
    scale = max((abs(factor.number) for factor in scaling if isinstance(factor, Const)), default=1)
    return _LARGEST_ROUNDED_SCORE / max(scale, 1 / _FAR_FROM_OVERFLOW)


def _scratch_bytes(nest: Nest) -> Size:
    """Three tiles of scores, and for each operand a block of keys and a group of rows."""
    widths = [nest.outer[-1].extent for _ in sums_of(nest)] + [volume(dot.over) for dot in nest.contracts]
    operands = sum((width + MOST_PADDING) * (ATTENTION_KEYS + ATTENTION_GROUP_ROWS) for width in widths)
    return sizes.normal((3 * ATTENTION_TILE_SIZE + operands) * nest.attends[0].dtype.itemsize)


@dataclass(frozen=True)
class _Callbacks:
    call: DriverCall
    batch: Sequence[Axis]
    dtype: torch.dtype

    def storing(self, role: str, stores: Sequence[Store], outer: Axis, inner: Axis) -> str:
        return self.call.callback(role, self.dtype, self._nest(stores, outer, inner))

    def operand(self, role: str, value: Value, outer: Axis, inner: Axis) -> str:
        return self.matrix(role, [tile_store(value, outer, inner)], outer, inner)

    def matrix(self, role: str, stores: Sequence[Store], outer: Axis, inner: Axis) -> str:
        """An `Operand`: a callback for whole rows, and the largest buffer that it goes through in order."""
        nest = self._nest(stores, outer, inner)
        visit = self.call.callback(role, self.dtype, nest, inner=("0", sizes.text(inner.extent)))
        unguarded = (load for load in loads(store.value for store in stores) if not load.guard)
        accesses: list[Load | Store] = [*stores, *unguarded]
        in_order = (
            access
            for access in accesses
            if access.buffer is not tile_buffer(self.dtype)
            and is_linear(access.address, outer, inner)
            and access.address.coefficient(inner) == 1
        )
        largest = max(in_order, key=lambda access: sizes.estimate(access.buffer.span), default=None)
        place = largest and self.call.strided_place(role, largest, nest.outer)
        return braced(visit, place, largest is stores[0].value) if place else braced(visit)

    def reach(self, visible: Visibility, row: Axis, key: Axis) -> str:
        """The function that says which keys some rows can see."""
        with self.call.function("Range", "reach", "i64 batch, Range rows") as code:
            declare_batch(code, "batch", self.batch)
            count, expressions = sizes.text(key.extent), Expressions(code, None)
            code.line(f"Range keys{{{count}, 0}};")
            with code.block(f"for (i64 {row.name} = rows.begin; {row.name} < rows.end; ++{row.name})", [row]):
                start, end = "i64(0)", f"i64({count})"
                for bound in visible.starts:
                    start = f"greater({start}, {expressions.value(bound).text})"
                for bound in visible.ends:
                    end = f"lesser({end}, {expressions.value(bound).text})"
                code.line(f"keys = {{lesser(keys.begin, {start}), greater(keys.end, {end})}};")
            code.line("return keys;")
        return self.call.name_of("reach")

    def _nest(self, stores: Sequence[Store], outer: Axis, inner: Axis) -> Nest:
        return Nest((*self.batch, outer, inner), (), (), tuple(stores))


def _sharing(batch: Sequence[Axis], operands: Sequence[Value]) -> Size:
    """How many matrices in a row have the same operands, as the heads of grouped queries do."""
    head = next((axis for axis in reversed(batch) if axis.extent != 1), None)
    if head is None:
        return 1
    indices = (index for value in walk(operands) for index in value.indices)
    divisors = [atom.divisor for index in indices for atom in index.atoms if isinstance(atom, Quotient)]
    for count in [head.extent, *sorted(dict.fromkeys(divisors), key=sizes.estimate, reverse=True)]:
        if (groups := sizes.exact_quotient(head.extent, count)) is not None:
            member = Axis("member", count)
            position = Axis("group", groups).index * count + member.index
            if not any(member in at(operand, [head], [position]).axes for operand in operands):
                return count
    return 1

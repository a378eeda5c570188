"""A nest with attention, as a description for the shared driver (see native/attention/attention.h).

Operands, scores and the epilogue are ordinary elementwise nests, over the windows that the driver asks for.
"""

from collections.abc import Mapping, Sequence

import torch

from fuseline.codegen.cpp.drivers import PITCH, block_address, block_buffer, driver_source
from fuseline.codegen.cpp.expressions import Expressions
from fuseline.codegen.cpp.lanes import choose_block_lanes
from fuseline.codegen.cpp.loops import Loops, Range, declare_batch
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Writer
from fuseline.ir import sizes
from fuseline.ir.attention import Visibility, is_per_row, sums_of, visibility
from fuseline.ir.index import ZERO, Axis, Quotient, is_linear, substitute, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, at, loads, walk
from fuseline.ir.sizes import Size
from fuseline.ir.values import Load, Value, const, load
from fuseline.native.constants import (
    ATTENTION_GROUP_ROWS,
    ATTENTION_KEYS,
    ATTENTION_MOST_LINES,
    ATTENTION_RESULT_SPACING,
    ATTENTION_TILE_SIZE,
)

TILE_SPACING, RESULT_SPACING = ATTENTION_TILE_SIZE, ATTENTION_RESULT_SPACING
ROWS_IN_SCRATCH = ATTENTION_GROUP_ROWS + ATTENTION_KEYS  # of each operand
LOOKAHEAD_BYTES = 8 * ATTENTION_MOST_LINES
MOST_PADDING = 96  # elements in a row of scratch

_OUTER, _INNER = ("window.outer.begin", "window.outer.end"), ("window.inner.begin", "window.inner.end")


def library(nest: Nest) -> str:
    return attention_library(ELEMENT_TYPES[nest.attends[0].dtype])


def attention_library(element: str) -> str:
    return driver_source("attention/attention.cpp", element)


def scratch_bytes(nest: Nest) -> Size:
    widths = [nest.outer[-1].extent for _ in sums_of(nest)] + [volume(dot.over) for dot in nest.contracts]
    rows = sum((width + MOST_PADDING) * ROWS_IN_SCRATCH for width in widths)
    elements = 2 * TILE_SPACING + rows
    return sizes.normal(LOOKAHEAD_BYTES + elements * nest.attends[0].dtype.itemsize)


def emit_attention(
    name: str, nest: Nest, arguments: Mapping[str, str], driver: str, vector_bytes: int
) -> list[str]:
    """The functions of one phase. `driver` is the driver's address."""
    *batch, row, column = nest.outer
    (key,), attend, sums = nest.inner, nest.attends[0], sums_of(nest)
    visitors = _Visitors(name, batch, attend.dtype, arguments, vector_bytes)
    # A few rows would leave most lanes of a panel empty.
    by_single_rows = sizes.at_most(row.extent, max(vector_bytes // attend.dtype.itemsize // 4, 1))
    scored = (row, key) if by_single_rows else (key, row)

    # The scores overwrite the first product, so one that a factor needs comes last.
    dots = sorted(nest.contracts, key=lambda dot: dot in walk(each.factor for each in sums))
    products = {dot: visitors.element(*scored, number * TILE_SPACING) for number, dot in enumerate(dots)}
    with_products = Rewriter(done=dict(products.items()))
    described = []
    for number, dot in enumerate(dots):
        (depth,) = dot.over
        rows = visitors.operand(f"rows{number}", dot.left, row, depth)
        keys = visitors.operand(f"keys{number}", dot.right, key, depth)
        described.append(f"{{{sizes.text(depth.extent)}, {rows}, {keys}}}")
    values = [
        visitors.operand(f"values{number}", each.value, key, column) for number, each in enumerate(sums)
    ]
    has_factors = len(sums) > 1 or attend.factor is not const(1, attend.dtype)
    weighted = [
        visitors.store(
            visitors.element(*scored) * with_products.value(each.factor), *scored, number * TILE_SPACING
        )
        for number, each in enumerate(sums if has_factors else ())
    ]
    visible = visibility(nest)
    bound = visible.ceiling

    once = Axis("once", 1)
    per_row = (row, once) if by_single_rows else (once, row)
    offsets = {"peak": 0, "total": PITCH}
    finished = Rewriter(
        done={
            each: visitors.element(*per_row, offsets[each.kind])
            if each.is_statistic
            else visitors.element(row, column, sums.index(each) * RESULT_SPACING * PITCH)
            for each in nest.attends
        }
    )
    results = [each.rewritten(finished) for each in nest.stores if not is_per_row(each, nest)]
    statistics = [each.rewritten(finished) for each in nest.stores if is_per_row(each, nest)]

    fields = {
        "batches": sizes.text(volume(batch)),
        "rows": sizes.text(row.extent),
        "keys": sizes.text(key.extent),
        "columns": sizes.text(column.extent),
        "sharing": sizes.text(_sharing(batch, [each.value for each in sums] + [dot.right for dot in dots])),
        "weights": f"attention::{'SOFTMAX' if attend.is_statistic else attend.kind.upper()}",
        "by_single_rows": str(by_single_rows).lower(),
        "dot_count": str(len(dots)),
        "dots": f"{{{', '.join(described)}}}",
        "sum_count": str(len(sums)),
        "values": f"{{{', '.join(values)}}}",
        "score": visitors.writing("score", with_products.value(attend.score), *scored),
        "factor": visitors.storing("factor", weighted, *scored),
        "reach": visitors.reach(visible, row, key),
        "ceiling": bound and visitors.writing("ceiling", bound, row, key),
        "ceiling_varies_by_row": str(bound is not None and row in bound.axes).lower(),
        "results": visitors.matrix("results", results, row, column),
        "statistics": visitors.storing("statistics", statistics, *per_row),
    }
    main = Writer(arguments)
    with main.block(f"const attention::Problem<{visitors.type}> problem", tail="};"):
        for field, text in fields.items():
            main.line(f".{field} = {text or 'nullptr'},")
    main.line(f"((attention::Driver<{visitors.type}>){driver})(problem, args, team);")
    return visitors.lines + main.phase(name)


class _Visitors:
    """The functions that the driver calls with a window and its tile."""

    def __init__(
        self,
        name: str,
        batch: Sequence[Axis],
        dtype: torch.dtype,
        arguments: Mapping[str, str],
        vector_bytes: int,
    ) -> None:
        self.name, self.batch, self.arguments, self.vector_bytes = name, batch, arguments, vector_bytes
        self.type, self.tile = ELEMENT_TYPES[dtype], block_buffer("tile", dtype)
        self.lines = ['#include "attention/attention.h"', ""]

    def element(self, outer: Axis, inner: Axis, offset: Size = 0) -> Value:
        return load(self.tile, [block_address(outer, inner) + offset])

    def store(self, value: Value, outer: Axis, inner: Axis, offset: Size = 0) -> Store:
        return Store(self.tile, block_address(outer, inner) + offset, value, None)

    def writing(self, role: str, value: Value, outer: Axis, inner: Axis) -> str | None:
        return self.storing(role, [self.store(value, outer, inner)], outer, inner)

    def operand(self, role: str, value: Value, outer: Axis, inner: Axis) -> str:
        return self.matrix(role, [self.store(value, outer, inner)], outer, inner)

    def matrix(self, role: str, stores: Sequence[Store], outer: Axis, inner: Axis) -> str:
        """An `Operand`: a visitor of whole rows, and the largest buffer that it goes through in order."""
        visit = self.storing(role, stores, outer, inner, ("0", sizes.text(inner.extent))) or "nullptr"
        accesses: list[Load | Store] = [
            *stores,
            *(x for x in loads(each.value for each in stores) if not x.guard),
        ]
        in_order = (
            each
            for each in accesses
            if each.buffer is not self.tile
            and is_linear(each.address, outer, inner)
            and each.address.coefficient(inner) == 1
        )
        largest = max(in_order, key=lambda each: sizes.estimate(each.buffer.span), default=None)
        if largest is None:
            return f"{{{visit}}}"
        code, corner = Writer(self.arguments), substitute(largest.address, {outer: ZERO, inner: ZERO})
        declare_batch(code, "batch", self.batch)
        code.line(f"return {largest.buffer.name} + ({Expressions(code, None).index(corner)});")
        self.lines += code.function(f"static const void* {visit}_locate(const i64* args, i64 batch)")
        counts = (largest.address.coefficient(outer), inner.extent)
        in_bytes = (sizes.text(sizes.normal(each * largest.buffer.dtype.itemsize)) for each in counts)
        is_plain = str(largest is stores[0].value).lower()
        return f"{{{visit}, {visit}_locate, {', '.join(in_bytes)}, {is_plain}}}"

    def storing(
        self, role: str, stores: Sequence[Store], outer: Axis, inner: Axis, across: Range = _INNER
    ) -> str | None:
        if not stores:
            return None
        nest, code = Nest((*self.batch, outer, inner), (), (), tuple(stores)), Writer(self.arguments)
        code.line("const auto window = given;")  # or each store would make the loops read their ends again
        code.line("tile -= window.outer.begin * pitch + window.inner.begin;")
        loops = Loops(code, nest, choose_block_lanes(nest, self.vector_bytes))
        loops.as_block("window.batch", {outer: _OUTER, inner: across})
        parameters = f"const i64* args, const Team& team, const attention::Window& given, {self.type}* tile"
        self.lines += code.function(f"static void {self.name}_{role}({parameters}, i64 pitch)")
        return f"{self.name}_{role}"

    def reach(self, visible: Visibility, row: Axis, key: Axis) -> str:
        code = Writer(self.arguments)
        declare_batch(code, "batch", self.batch)
        code.line(f"Range keys{{0, {sizes.text(key.extent)}}};")
        for side, outward, inward, limits in (
            ("begin", "lesser", "greater", visible.firsts),
            ("end", "greater", "lesser", [each + 1 for each in visible.lasts]),
        ):
            for limit in limits:
                at_row = f"[&](i64 {row.name}) {{ return {Expressions(code, None).index(limit)}; }}"
                name = code.fresh("limit")
                code.line(f"const auto {name} = {at_row};")
                furthest = f"{outward}({name}(rows.begin), {name}(rows.end - 1))"
                code.line(f"keys.{side} = {inward}(keys.{side}, {furthest});")
        code.line("return keys;")
        self.lines += code.function(f"static Range {self.name}_reach(const i64* args, i64 batch, Range rows)")
        return f"{self.name}_reach"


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
            if not any(member in at(each, [head], [position]).axes for each in operands):
                return count
    return 1

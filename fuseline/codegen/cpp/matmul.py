"""A nest with contractions, as a problem for the matmul driver (see native/gemm/gemm.h).

Computed operands and the epilogue are ordinary elementwise nests, over the blocks that the driver asks for.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from fuseline.codegen.cpp.drivers import DriverCall, Problem, braced, driver_source
from fuseline.codegen.cpp.fills import Depth, Fill, in_memory_order, with_depth
from fuseline.codegen.cpp.groups import groups_library, rows_operand, weight_operand
from fuseline.codegen.cpp.matrices import as_matrices, epilogue, packed_side, sides
from fuseline.codegen.cpp.operands import largest_load, pieces, strides
from fuseline.codegen.cpp.pairs import in_words
from fuseline.codegen.cpp.writer import ELEMENT_TYPES
from fuseline.ir.formats import Format, GroupFormat
from fuseline.ir.groups import RowParts, row_parts, weight_parts
from fuseline.ir.index import Axis, as_one, substitute, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, loads
from fuseline.ir.values import Load, Value
from fuseline.native.constants import GEMM_MAX_TOUCHED, GEMM_SCRATCH_BYTES

# By the format's type.
_PANEL_ACCESS = {torch.bfloat16: "BF16_PANELS", torch.float16: "F16_PANELS", torch.int32: "ROUNDED_PANELS"}
# By the algorithm.
LIBRARIES = {
    "rounded": driver_source("gemm/rounded.cpp"),
    "pairs": "#define FL_PAIRS\n" + driver_source("gemm/gemm.cpp", "f32"),
}


def gemm_library(element: str) -> str:
    return driver_source("gemm/int8.cpp") if element == "i32" else driver_source("gemm/gemm.cpp", element)


def describe(call: DriverCall, nest: Nest) -> Problem:
    first = nest.contracts[0]
    if isinstance(first.right_format, GroupFormat) and (rows := row_parts(first)):
        return _in_groups(call, nest, first.right_format, rows)
    nest = as_matrices(nest, call.vector_bytes)
    packed = packed_side(nest)
    if first.algorithm == "pairs":
        nest = in_words(nest)
        packed = {outer: Format(torch.float32, format.panel_width) for outer, format in packed.items()}
    k, moves = as_one("k", nest.inner)
    flat = sides(nest.rewritten(nest.outer, (k,), moves))
    is_flat = all(pieces(value, outer, k) for outer in flat if outer not in packed for value in flat[outer])
    nest, depth = with_depth(nest, is_flat, may_reorder=not packed)
    return _Matmul(call, nest, depth, packed).problem()


def _in_groups(call: DriverCall, nest: Nest, format: GroupFormat, rows: RowParts) -> Problem:
    """Fusion has seen to it that all products have these rows and this format."""
    (*batch, row, column), (k,) = nest.outer, nest.inner
    call.main.line(f"const Operand<Grouped> left{rows_operand(call, rows, (*batch, row), k)};")
    pairs = []
    for product in nest.contracts:
        name = call.main.fresh("right")
        operand = weight_operand(call, name, weight_parts(product), (*batch, column), k)
        call.main.line(f"const Operand<Grouped> {name}{operand};")
        pairs.append(("left", name))
    return _problem(call, nest, "Grouped", format.group_size, pairs, groups_library(format))


def _problem(
    call: DriverCall, nest: Nest, factor: str, depth_unit: int, pairs: Sequence[tuple[str, str]], library: str
) -> Problem:
    """`pairs` has the names of each product's operands."""
    (*batch, row, column), dtype = nest.outer, nest.contracts[0].dtype
    fields = {
        "batches": volume(batch),
        "rows": row.extent,
        "columns": column.extent,
        "depth": volume(nest.inner),
        "depth_unit": depth_unit,
        "product_count": len(pairs),
        "products": braced(*(braced(f"&{left}", f"&{right}") for left, right in pairs)),
        "epilogue": call.callback("epilogue", dtype, epilogue(nest)),
        "touched": braced(*_touched(call, nest)),
    }
    if getattr(nest.contracts[0].right_format, "is_repeated", False):
        fields["is_repeated"] = True
    return Problem(
        "gemm/gemm.h", f"Gemm<{ELEMENT_TYPES[dtype]}, {factor}>", fields, library, GEMM_SCRATCH_BYTES
    )


def _touched(call: DriverCall, nest: Nest) -> list[str]:
    """The memory that the epilogue streams through."""
    accesses: list[Load | Store] = [*nest.stores, *nest.loads]
    distinct = {(access.buffer, access.address): access for access in accesses}
    streams = [access for access in distinct.values() if access.address.axes.issuperset(nest.outer[-2:])]
    places = (
        call.strided_place(f"result_{at}", access, nest.outer)
        for at, access in enumerate(streams[:GEMM_MAX_TOUCHED])
    )
    return list(filter(None, places))


@dataclass(frozen=True)
class _Matmul:
    call: DriverCall
    nest: Nest
    depth: Depth
    packed: Mapping[Axis, Format]  # the row or the column, if the operands along it lie in panels

    @property
    def batch(self) -> tuple[Axis, ...]:
        return self.nest.outer[:-2]

    def problem(self) -> Problem:
        (row, column), main, first = self.nest.outer[-2:], self.call.main, self.nest.contracts[0]
        element, factor = ELEMENT_TYPES[first.dtype], ELEMENT_TYPES[first.factor_type]
        names: dict[tuple[Value, Axis], str] = {}
        operands = sides(self.nest)
        for outer, values in operands.items():
            for value in dict.fromkeys(values):
                name = names[value, outer] = main.fresh("left" if outer is row else "right")
                main.line(f"const Operand<{factor}> {name}{self._operand(name, value, outer)};")
        pairs = zip(operands[row], operands[column], strict=True)
        products = [(names[left, row], names[right, column]) for left, right in pairs]
        library = LIBRARIES.get(first.algorithm) or gemm_library(element)
        return _problem(self.call, self.nest, factor, self.depth.unit, products, library)

    def _operand(self, name: str, value: Value, outer: Axis) -> str:
        if format := self.packed.get(outer):
            (*_, stored), steps = loads([value]), (volume(self.depth.axes), format.panel_width)
            place = self.call.place(name, stored, self.batch, (outer, *self.depth.axes), steps)
            return braced(f"Access::{_PANEL_ACCESS.get(format.dtype, 'PANELS')}", place)
        k, moves = as_one("k", self.depth.axes)
        flat = Rewriter(moves).value(value)
        if parts := pieces(flat, outer, k):
            outer_step, step = strides(parts[0].address, outer, k)
            access = "Access::STRIDED"
            place = self.call.place(name, flat, self.batch, (outer, k), (outer_step, step))
            if len(parts) == 1 and not parts[0].guard and (step == 1 or value.dtype.is_floating_point):
                return braced(access, place)
        else:
            access, place = "Access::COMPUTED", self._source(name, value, outer) or braced()
        fill = Fill(value, self.batch, outer, self.depth, self.call.vector_bytes)
        with self.call.callback_body(f"fill_{name}", value.dtype) as code:
            fill.emit(code)
        return braced(access, place, braced(self.call.name_of(f"fill_{name}")), fill.is_along_k)

    def _source(self, name: str, value: Value, outer: Axis) -> str | None:
        """The memory that a block of a computed operand comes from, if that is a block too."""
        if (source := largest_load(value)) is None:
            return None
        k, moves = as_one("k", [self.depth.counted, *in_memory_order(source, self.depth.within)])
        flat = source.replaced(position=(substitute(source.address, moves),))
        return self.call.strided_place(name, flat, (*self.batch, outer, k))

"""A nest with contractions, as a description for the shared driver (see native/gemm/gemm.h).

Computed operands and the epilogue are ordinary elementwise nests, over the blocks that the driver asks for.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fuseline.codegen.cpp.drivers import driver_source
from fuseline.codegen.cpp.expressions import Expressions
from fuseline.codegen.cpp.fills import INNER, OUTER, Depth, Fill, in_memory_order, with_depth
from fuseline.codegen.cpp.lanes import choose_block_lanes
from fuseline.codegen.cpp.loops import Loops, declare_batch
from fuseline.codegen.cpp.matrices import as_matrices, epilogue, packed_side, sides
from fuseline.codegen.cpp.operands import largest_load, pieces, strides
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Writer
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.formats import Format
from fuseline.ir.index import ZERO, Axis, Index, as_one, is_linear, substitute, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, loads
from fuseline.ir.sizes import Size
from fuseline.ir.values import Load, Op, Value
from fuseline.native.constants import GEMM_MAX_TOUCHED, GEMM_SCRATCH_BYTES

_PANEL_ACCESS = {torch.bfloat16: "BF16_PANELS", torch.float16: "F16_PANELS"}


def library(nest: Nest) -> str:
    return gemm_library(ELEMENT_TYPES[nest.contracts[0].dtype])


def scratch_bytes(nest: Nest) -> Size:
    return GEMM_SCRATCH_BYTES


def gemm_library(element: str) -> str:
    return driver_source("gemm/int8.cpp") if element == "i32" else driver_source("gemm/gemm.cpp", element)


def emit_matmul(
    name: str, nest: Nest, arguments: Mapping[str, str], driver: str, vector_bytes: int
) -> list[str]:
    """The functions of one phase. `driver` is the driver's address."""
    nest = as_matrices(nest, vector_bytes)
    packed = packed_side(nest)
    k, moves = as_one("k", nest.inner)
    flat = sides(nest.rewritten(nest.outer, (k,), moves))
    is_flat = all(pieces(value, outer, k) for outer in flat if outer not in packed for value in flat[outer])
    nest, depth = with_depth(nest, is_flat, may_reorder=not packed)
    return _Description(name, nest, depth, packed, arguments, vector_bytes).emit(driver)


@dataclass
class _Description:
    name: str
    nest: Nest
    depth: Depth
    packed: Mapping[Axis, Format]  # the row or the column, if the operands along it lie in panels
    arguments: Mapping[str, str]
    vector_bytes: int
    helpers: list[str] = field(default_factory=list)

    @property
    def element(self) -> str:
        return ELEMENT_TYPES[self.nest.contracts[0].dtype]

    @property
    def factor(self) -> str:
        return ELEMENT_TYPES[self.nest.contracts[0].factor_type]

    def emit(self, driver: str) -> list[str]:
        *batch, row, column = self.nest.outer
        main = Writer(self.arguments)
        names: dict[tuple[Value, Axis], str] = {}
        operands = sides(self.nest)
        for outer, values in operands.items():
            for value in dict.fromkeys(values):
                name = names[value, outer] = main.fresh("left" if outer is row else "right")
                main.line(f"const Operand<{self.factor}> {name}{{{self._operand(name, value, outer)}}};")
        pairs = zip(operands[row], operands[column], strict=True)
        products = (f"{{&{names[left, row]}, &{names[right, column]}}}" for left, right in pairs)
        counts = (volume(batch), row.extent, column.extent, volume(self.depth.axes), self.depth.unit)
        fields = [*map(sizes.text, counts), str(len(self.nest.contracts)), f"{{{', '.join(products)}}}"]
        fields += [self._epilogue(), f"{{{', '.join(self._touched())}}}"]
        main.line(f"const Gemm<{self.element}, {self.factor}> gemm{{{', '.join(fields)}}};")
        main.line(f"((GemmDriver<{self.element}, {self.factor}>){driver})(gemm, args, team);")
        return self.helpers + main.phase(self.name)

    def _operand(self, name: str, value: Value, outer: Axis) -> str:
        if format := self.packed.get(outer):
            (stored,), steps = loads([value]), (volume(self.depth.axes), format.panel_width)
            place = self._place(name, stored, outer, self.depth.axes, steps)
            return f"Access::{_PANEL_ACCESS.get(format.dtype, 'PANELS')}, {place}"
        k, moves = as_one("k", self.depth.axes)
        flat = Rewriter(moves).value(value)
        if parts := pieces(flat, outer, k):
            outer_step, step = strides(parts[0].address, outer, k)
            access, place = "STRIDED", self._place(name, flat, outer, (k,), (outer_step, step))
            if len(parts) == 1 and not parts[0].guard and (step == 1 or value.dtype.is_floating_point):
                return f"Access::{access}, {place}"
        else:
            access, place = "COMPUTED", self._source(name, value, outer)
        fill, code = (
            Fill(value, self.nest.outer[:-2], outer, self.depth, self.vector_bytes),
            Writer(self.arguments),
        )
        fill.emit(code)
        parameters = f"const i64* args, const Block& block, {self.factor}* to, i64 pitch"
        self.helpers += code.function(f"static void {self.name}_fill_{name}({parameters})")
        return f"Access::{access}, {place}, {self.name}_fill_{name}, {str(fill.is_along_k).lower()}"

    def _source(self, name: str, value: Value, outer: Axis) -> str:
        """The memory that a block of a computed operand comes from, if that is a block too."""
        if (source := largest_load(value)) is None:
            return "{}"
        k, moves = as_one("k", [self.depth.counted, *in_memory_order(source, self.depth.within)])
        return self._strided(name, source.buffer, substitute(source.address, moves), outer, k) or "{}"

    def _touched(self) -> list[str]:
        """The memory that the epilogue streams through."""
        row, column = self.nest.outer[-2:]
        accesses: list[Load | Store] = [*self.nest.stores, *self.nest.loads]
        distinct = dict.fromkeys((each.buffer, each.address) for each in accesses)
        streams = [each for each in distinct if {row, column} <= each[1].axes]
        places = (
            self._strided(f"result_{at}", *each, row, column)
            for at, each in enumerate(streams[:GEMM_MAX_TOUCHED])
        )
        return list(filter(None, places))

    def _strided(self, name: str, buffer: Buffer, address: Index, outer: Axis, inner: Axis) -> str | None:
        steps = strides(address, outer, inner)
        if not is_linear(address, outer, inner) or 1 not in steps:
            return None
        return self._place(name, Load(buffer.dtype, buffer, (address,), ()), outer, (inner,), steps)

    def _place(
        self, name: str, value: Value, outer: Axis, inner: tuple[Axis, ...], steps: tuple[Size, ...]
    ) -> str:
        """For a load, or a choice among loads along `outer`."""
        code = Writer(self.arguments)
        declare_batch(code, "batch", self.nest.outer[:-2])
        text = Expressions(code, None).index
        ends = (sizes.symbol("outer.begin"), sizes.symbol("outer.end") - 1)

        def all_hold(tests: tuple[Index, ...]) -> str:
            at_ends = (substitute(test, {outer: ZERO + end}) for test in tests for end in ends)
            return " && ".join(f"{text(each)} >= 0" for each in at_ends)

        def origin(value: Value) -> str:
            if isinstance(value, Op):
                (test,), then, otherwise = value.args[0].indices, *map(origin, value.args[1:])
                return (
                    f"({all_hold((test,))} ? {then} : {all_hold((test * -1 - 1,))} ? {otherwise} : nullptr)"
                )
            assert isinstance(value, Load)
            corner = substitute(value.address, dict.fromkeys((outer, *inner), ZERO))
            pointer = f"{value.buffer.name} + ({text(corner)})"
            return f"({all_hold(value.guard)} ? {pointer} : nullptr)" if value.guard else pointer

        code.line(f"return {origin(value)};")
        function = f"{self.name}_locate_{name}"
        self.helpers += code.function(
            f"static const void* {function}(const i64* args, i64 batch, Range outer)"
        )
        return f"{{{function}, {', '.join(map(sizes.text, steps))}, {value.dtype.itemsize}}}"

    def _epilogue(self) -> str:
        code, nest = Writer(self.arguments), epilogue(self.nest)
        for at in range(len(self.nest.contracts)):
            code.line(f"const {self.element}* product{at} = tiles[{at}] - {OUTER[0]} * pitch - {INNER[0]};")
        ranges = {nest.outer[-2]: OUTER, nest.outer[-1]: INNER}
        Loops(code, nest, choose_block_lanes(nest, self.vector_bytes)).as_block("block.batch", ranges)
        parameters = (
            f"const i64* args, const Team& team, const Block& block, const {self.element}* const* tiles"
        )
        self.helpers += code.function(f"static void {self.name}_epilogue({parameters}, i64 pitch)")
        return f"{self.name}_epilogue"

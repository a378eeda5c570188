"""Writes a phase that calls a driver, with the callbacks that native/driver/driver.h defines."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fuseline.codegen.cpp.expressions import Expressions
from fuseline.codegen.cpp.lanes import choose_block_lanes, cost
from fuseline.codegen.cpp.loops import Loops, Range, declare_batch
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Writer
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, contiguous
from fuseline.ir.index import ZERO, Axis, Index, is_linear, start_of, substitute
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.sizes import Size
from fuseline.ir.values import Load, Op, Value, load

Field = str | Size | bool  # of a struct; text is C++

# The parameters of a callback.
PITCH, SPACING = sizes.symbol("pitch", positive=True), sizes.symbol("spacing", positive=True)
OUTER: Range = ("block.outer.begin", "block.outer.end")
INNER: Range = ("block.inner.begin", "block.inner.end")


@dataclass(frozen=True)
class Problem:
    """What the emitter for one driver makes of a nest."""

    header: str  # the file of native/ that declares `type`
    type: str
    fields: Mapping[str, Field]  # in the order of the declaration
    library: str  # the driver's source
    scratch_bytes: Size  # for each thread


def driver_source(file: str, element: str | None = None) -> str:
    """A file of native/, built for one element type if it takes one."""
    return (f"#define FL_ELEMENT {element}\n" if element else "") + f'#include "{file}"\n'


def tile_buffer(dtype: torch.dtype) -> Buffer:
    """The driver's memory, as a callback sees it."""
    return contiguous("tile", dtype, [PITCH], torch.device("cpu"))


def tile_element(dtype: torch.dtype, outer: Axis, inner: Axis, matrix: int = 0) -> Value:
    return load(tile_buffer(dtype), [_tile_address(outer, inner, matrix)])


def tile_store(value: Value, outer: Axis, inner: Axis, matrix: int = 0) -> Store:
    return Store(tile_buffer(value.dtype), _tile_address(outer, inner, matrix), value, None)


def _tile_address(outer: Axis, inner: Axis, matrix: int) -> Index:
    return outer.index * PITCH + inner.index + matrix * SPACING


def block_cost(nest: Nest, vector_bytes: int) -> float:
    return cost(nest, choose_block_lanes(nest, vector_bytes))


def braced(*fields: Field) -> str:
    """The initializer of a struct or an array."""
    return f"{{{', '.join(map(_text, fields))}}}"


def _text(field: Field) -> str:
    if isinstance(field, bool):
        return str(field).lower()
    return field if isinstance(field, str) else sizes.text(field)


class DriverCall:
    """Collects the functions of one phase. Each `role` names one, and each method gives a field's text."""

    def __init__(self, name: str, arguments: Mapping[str, str], vector_bytes: int) -> None:
        self.name, self.arguments, self.vector_bytes = name, arguments, vector_bytes
        self.main = Writer(arguments)  # the phase itself, up to its problem
        self._functions: list[str] = []

    def lines(self, problem: Problem, driver: str) -> list[str]:
        """The finished phase. `driver` is the driver's address."""
        with self.main.block(f"const {problem.type} problem", tail="};"):
            for name, field in problem.fields.items():
                self.main.line(f".{name} = {_text(field)},")
        self.main.line(f"call_driver({driver}, problem, args, team);")
        return [f'#include "{problem.header}"', "", *self._functions, *self.main.phase(self.name)]

    @contextmanager
    def function(self, result: str, role: str, parameters: str) -> Iterator[Writer]:
        """Opens the body of a function whose first parameter is the kernel's arguments."""
        yield (code := Writer(self.arguments))
        self._functions += code.function(
            f"static {result} {self.name_of(role)}(const i64* args, {parameters})"
        )

    def name_of(self, role: str) -> str:
        return f"{self.name}_{role}"

    @contextmanager
    def callback_body(self, role: str, dtype: torch.dtype) -> Iterator[Writer]:
        """Opens a callback, in which `tile` is addressed by positions in the whole matrix."""
        memory = f"{ELEMENT_TYPES[dtype]}* __restrict tile, i64 pitch, i64 spacing"
        with self.function("void", role, f"const Team& team, const Block& given, {memory}") as code:
            code.line(
                "const Block block = given;"
            )  # or each store would make the loops read their ends again
            code.line(f"tile -= {OUTER[0]} * pitch + {INNER[0]};")
            yield code

    def callback(self, role: str, dtype: torch.dtype, nest: Nest, inner: Range = INNER) -> str:
        """A `Callback` that runs an elementwise nest over a block of its last two axes, if it has stores."""
        if not nest.stores:
            return braced()
        with self.callback_body(role, dtype) as code:
            loops = Loops(code, nest, choose_block_lanes(nest, self.vector_bytes))
            loops.as_block("block.batch", {nest.outer[-2]: OUTER, nest.outer[-1]: inner})
        return braced(self.name_of(role))

    def strided_place(self, role: str, access: Load | Store, axes: Sequence[Axis]) -> str | None:
        """The `Place` of an access over the batch and two more axes, if it is contiguous along either."""
        *batch, outer, inner = axes
        address = access.address
        steps = address.coefficient(outer), address.coefficient(inner)
        if not is_linear(address, outer, inner) or 1 not in steps:
            return None
        unguarded = Load(access.buffer.dtype, access.buffer, (address,), ())
        return self.place(role, unguarded, batch, (outer, inner), steps)

    def place(
        self, role: str, value: Value, batch: Sequence[Axis], axes: Sequence[Axis], steps: Sequence[Size]
    ) -> str:
        """The `Place` of a load over the axes of one matrix, or of a choice among loads along the first."""
        ends = (sizes.symbol("outer.begin"), sizes.symbol("outer.end") - 1)

        def all_hold(tests: Sequence[Index]) -> str:
            at_ends = (substitute(test, {axes[0]: ZERO + end}) for test in tests for end in ends)
            return " && ".join(f"{text(test)} >= 0" for test in at_ends)

        def origin(part: Value) -> str:
            if isinstance(part, Op):
                (test,), then, otherwise = part.args[0].indices, *map(origin, part.args[1:])
                return f"({all_hold([test])} ? {then} : {all_hold([test * -1 - 1])} ? {otherwise} : nullptr)"
            assert isinstance(part, Load)
            pointer = f"{part.buffer.name} + ({text(start_of(part.address, axes))})"
            return f"({all_hold(part.guard)} ? {pointer} : nullptr)" if part.guard else pointer

        with self.function("const void*", f"locate_{role}", "i64 batch, Range outer") as code:
            declare_batch(code, "batch", batch)
            text = Expressions(code, None).index
            code.line(f"return {origin(value)};")
        return braced(self.name_of(f"locate_{role}"), *steps, value.dtype.itemsize)

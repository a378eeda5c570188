"""A nest with contractions, as a description for the shared driver (see include/gemm.h).

Computed operands and the epilogue are ordinary elementwise nests, over the blocks that the driver asks for.
"""

from collections.abc import Mapping, Sequence

from fuseline.codegen.cpp.expressions import Expressions
from fuseline.codegen.cpp.lanes import choose_block_lanes
from fuseline.codegen.cpp.loops import Loops, declare_batch
from fuseline.codegen.cpp.matrices import PITCH, as_matrices, as_one, block_buffer, block_cost, epilogue
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Writer
from fuseline.ir import sizes
from fuseline.ir.index import ZERO, Axis, substitute, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.values import Load, Value

SCRATCH_BYTES = 2 << 20  # GEMM_SCRATCH_BYTES

_OUTER, _INNER = ("block.outer.begin", "block.outer.end"), ("block.inner.begin", "block.inner.end")


def emit_matmul(
    name: str, nest: Nest, arguments: Mapping[str, str], driver: str, vector_bytes: int
) -> list[str]:
    """The functions of one phase. `driver` is the driver's address."""
    nest = as_matrices(nest, vector_bytes)
    depth, moves = as_one("k", nest.inner)
    nest = nest.rewritten(nest.outer, (depth,), moves)
    *batch, row, column = nest.outer
    element = ELEMENT_TYPES[nest.contracts[0].dtype]
    sides = [(each.left, each.right) for each in nest.contracts]

    lines: list[str] = []
    main = Writer(arguments)
    operands: dict[tuple[Value, Axis], str] = {}
    for operand in dict.fromkeys(each for pair in sides for each in zip(pair, (row, column), strict=True)):
        value, outer = operand
        operands[operand] = main.fresh("left" if outer is row else "right")
        helper = f"{name}_{operands[operand]}"
        if _lies_in_memory(value, outer, depth):
            assert isinstance(value, Load)
            strides = ", ".join(sizes.text(value.address.coefficient(axis)) for axis in (outer, depth))
            lines += _locate(helper, element, value, nest, arguments)
            main.line(f"const Operand<{element}> {operands[operand]}{{{helper}, {strides}, nullptr}};")
        else:
            fills = [_filling(value, batch, *axes) for axes in ((outer, depth), (depth, outer))]
            fill = min(fills, key=lambda each: block_cost(each, vector_bytes))
            lines += _fill(helper, element, fill, {outer: _OUTER, depth: _INNER}, arguments, vector_bytes)
            strides = "0, 1" if fill is fills[0] else "1, 0"
            main.line(f"const Operand<{element}> {operands[operand]}{{nullptr, {strides}, {helper}}};")

    code = Writer(arguments)
    for at in range(len(sides)):
        code.line(
            f"const {element}* product{at} = tiles[{at}] - block.outer.begin * pitch - block.inner.begin;"
        )
    _block_loops(code, epilogue(nest), {row: _OUTER, column: _INNER}, vector_bytes)
    parameters = (
        f"const i64* args, const Team& team, const Block& block, const {element}* const* tiles, i64 pitch"
    )
    lines += code.function(f"static void {name}_epilogue({parameters})")

    extents = ", ".join(map(sizes.text, (volume(batch), row.extent, column.extent, depth.extent)))
    products = ", ".join(f"{{&{operands[left, row]}, &{operands[right, column]}}}" for left, right in sides)
    main.line(f"const Gemm<{element}> gemm{{{extents}, {len(sides)}, {{{products}}}, {name}_epilogue}};")
    main.line(f"((GemmDriver<{element}>){driver})(gemm, args, team);")
    return lines + main.function(f"FL_EXPORT void {name}(const i64* args, const Team& team)")


def _lies_in_memory(value: Value, *axes: Axis) -> bool:
    if not isinstance(value, Load) or value.guard or value.operands:
        return False
    return all(value.address.atoms.count(axis) == (value.address.coefficient(axis) != 0) for axis in axes)


def _locate(name: str, element: str, operand: Load, nest: Nest, arguments: Mapping[str, str]) -> list[str]:
    code = Writer(arguments)
    declare_batch(code, "batch", nest.outer[:-2])
    corner = substitute(operand.address, dict.fromkeys(nest.outer[-2:] + nest.inner, ZERO))
    code.line(f"return {operand.buffer.name} + ({Expressions(code, None).index(corner)});")
    return code.function(f"static const {element}* {name}(const i64* args, i64 batch)")


def _filling(value: Value, batch: Sequence[Axis], slow: Axis, fast: Axis) -> Nest:
    store = Store(block_buffer("to", value), slow.index * PITCH + fast.index, value, None)
    return Nest((*batch, slow, fast), (), (), (store,))


def _fill(
    name: str,
    element: str,
    nest: Nest,
    ranges: dict[Axis, tuple[str, str]],
    arguments: Mapping[str, str],
    vector_bytes: int,
) -> list[str]:
    code = Writer(arguments)
    code.line(f"to -= {ranges[nest.outer[-2]][0]} * pitch + {ranges[nest.outer[-1]][0]};")
    _block_loops(code, nest, ranges, vector_bytes)
    return code.function(f"static void {name}(const i64* args, const Block& block, {element}* to, i64 pitch)")


def _block_loops(code: Writer, nest: Nest, ranges: dict[Axis, tuple[str, str]], vector_bytes: int) -> None:
    Loops(code, nest, choose_block_lanes(nest, vector_bytes)).as_block("block.batch", ranges)

"""A nest with contractions, as a description for the shared driver (see include/gemm.h).

Computed operands and the epilogue are ordinary elementwise nests, over the blocks that the driver asks for.
"""

from collections.abc import Mapping, Sequence

import torch

from fuseline.codegen.cpp.expressions import Expressions
from fuseline.codegen.cpp.lanes import choose_block_lanes, cost
from fuseline.codegen.cpp.loops import Loops, declare_batch
from fuseline.codegen.cpp.writer import ELEMENT_TYPES, Writer
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, contiguous
from fuseline.ir.index import ZERO, Axis, substitute, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.values import Load, Value, load

SCRATCH_BYTES = 2 << 20  # GEMM_SCRATCH_BYTES

_PITCH = sizes.symbol("pitch", positive=True)
_OUTER, _INNER = ("block.outer.begin", "block.outer.end"), ("block.inner.begin", "block.inner.end")


def emit_matmul(
    name: str, nest: Nest, arguments: Mapping[str, str], driver: str, vector_bytes: int
) -> list[str]:
    """The functions of one phase. `driver` is the driver's address."""
    *batch, first, second = nest.outer
    (depth,) = nest.inner
    element = ELEMENT_TYPES[nest.contracts[0].dtype]
    # The epilogue's lanes run along the columns, so a transposed result swaps the two sides.
    row, column = min(
        (first, second), (second, first), key=lambda axes: _cost(_epilogue(nest, *axes), vector_bytes)
    )
    sides = [(each.left, each.right) if row is first else (each.right, each.left) for each in nest.contracts]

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
            fill = min(fills, key=lambda each: _cost(each, vector_bytes))
            lines += _fill(helper, element, fill, {outer: _OUTER, depth: _INNER}, arguments, vector_bytes)
            strides = "0, 1" if fill is fills[0] else "1, 0"
            main.line(f"const Operand<{element}> {operands[operand]}{{nullptr, {strides}, {helper}}};")

    code = Writer(arguments)
    for at in range(len(sides)):
        code.line(
            f"const {element}* product{at} = tiles[{at}] - block.outer.begin * pitch - block.inner.begin;"
        )
    _block_loops(code, _epilogue(nest, row, column), {row: _OUTER, column: _INNER}, vector_bytes)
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
    store = Store(_block_buffer("to", value), slow.index * _PITCH + fast.index, value, None)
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


def _epilogue(nest: Nest, row: Axis, column: Axis) -> Nest:
    address = row.index * _PITCH + column.index
    tiles: dict[Value, Value] = {
        each: load(_block_buffer(f"product{at}", each), [address]) for at, each in enumerate(nest.contracts)
    }
    rewriter = Rewriter(done=tiles)
    return Nest(
        (*nest.outer[:-2], row, column), (), (), tuple(each.rewritten(rewriter) for each in nest.stores)
    )


def _block_buffer(name: str, value: Value) -> Buffer:
    return contiguous(name, value.dtype, [_PITCH], torch.device("cpu"))


def _block_loops(code: Writer, nest: Nest, ranges: dict[Axis, tuple[str, str]], vector_bytes: int) -> None:
    Loops(code, nest, choose_block_lanes(nest, vector_bytes)).as_block("block.batch", ranges)


def _cost(nest: Nest, vector_bytes: int) -> float:
    return cost(nest, choose_block_lanes(nest, vector_bytes))

"""With precision="fast", chooses the products that multiply in 16 bits, and rounds frozen weights.

    before:  y[i, j] = contract(x[i, k], w[j, k] for k)
    after:   s[j, block] = the step of w[j, 128*block : 128*block + 128], from its norm
             p[panel, line, lane] = a step, or a word with two codes of w / s
             y[i, j] = rounded(x[i, k], panels(code * step) for k)

The driver rounds every other operand as it reads it, as native/gemm/rounding.h describes.
"""

from dataclasses import replace

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.formats import RoundedFormat
from fuseline.ir.index import Axis, Index, as_index, flat_index, make_axes, unravel, volume
from fuseline.ir.rewrite import at
from fuseline.ir.stages import Define, Graph
from fuseline.ir.values import (
    Contract,
    Reduce,
    Value,
    at_least_zero,
    cast,
    index_value,
    inside,
    load,
    op,
    where,
)
from fuseline.lowering.passes.cpu.narrow_weights import is_narrow
from fuseline.lowering.passes.cpu.packing import Operand, is_frozen
from fuseline.lowering.passes.tables import stored
from fuseline.native.constants import ROUNDED_BLOCK, ROUNDED_FROZEN_NORM, ROUNDED_NORM
from fuseline.target import Target

# Rounding an element costs as much as some tens of products, so each must enter many.
FEWEST_COLUMNS, FEWEST_ROWS, LEAST_DEPTH = 64, 64, 64
_LEAST_STEP = 2.0**-149  # is added to each step, or a denormal one could be rounded down

Roundings = dict[tuple[Value, tuple[Axis, ...]], Define]  # by value and axes: layers may share a weight


def round_operands(graph: Graph, target: Target) -> Graph:
    if target.precision != "fast" or not target.cpu.has_fast_int16:
        return graph
    roundings: Roundings = {}

    def expand(stage: Define) -> list[Define]:
        product = stage.value
        if not isinstance(product, Contract) or product.dtype != torch.float32 or stage.name in graph.fixed:
            return [stage]
        if product.algorithm != "matmul" or any(product.formats):
            return [stage]
        right = Operand(stage, product.replaced(algorithm="rounded"), False)
        is_packed = is_frozen(right, graph) and not is_narrow(product, product.right)
        if not _pays(stage, product, is_packed):
            return [stage]
        if is_packed:
            return _packed(right, _format(right.outer, target.cpu.vector_bytes), roundings)
        return [replace(stage, value=right.product)]

    return graph.expanded(expand, target.is_cpu)


def _pays(stage: Define, product: Contract, is_packed: bool) -> bool:
    """Frozen weights pay for any number of rows, since they halve."""
    lefts, rights = product.left.axes, product.right.axes
    rows, columns, depth = (
        sizes.estimate(volume(axes))
        for axes in (
            (lefts - rights).intersection(stage.axes),
            stage.axes[-1:] if is_packed else (rights - lefts).intersection(stage.axes),
            product.over,
        )
    )
    return columns >= FEWEST_COLUMNS and depth >= LEAST_DEPTH and (is_packed or rows >= FEWEST_ROWS)


def _format(column: Axis, vector_bytes: int) -> RoundedFormat:
    """As wide as the driver's tiles. With AVX-512, three vectors match four, in finer tasks."""
    lanes = vector_bytes // 4
    vectors = 2 if vector_bytes < 64 else 4 if sizes.rounded_up_quotient(column.extent, lanes) % 3 else 3
    return RoundedFormat(torch.int32, vectors * lanes, 2)


def _packed(weight: Operand, format: RoundedFormat, roundings: Roundings) -> list[Define]:
    """The stages that make the panels, unless there are some already, and the stage that reads them."""
    batch = [axis for axis in weight.stage.axes[:-2] if axis in weight.value.axes]
    outer, over = weight.outer, weight.product.over
    key = weight.value, (*batch, outer, *over)
    added = [] if key in roundings else _rounding_stages(weight, batch, format)
    panels = roundings.setdefault(key, added[-1]) if added else roundings[key]
    k = flat_index(over)
    word, step = (
        load(panels.buffer, [*(axis.index for axis in batch), *position(outer.index, k)])
        for position in (format.position, format.step_position)
    )
    code = op("shift_right", op("shift_left", word, index_value(k % 2 * -16 + 16, torch.int32)), 16)
    return [*added, weight.replaced(_widened(cast(code, torch.float32), op("bitcast", step)), format)]


def _rounding_stages(weight: Operand, batch: list[Axis], format: RoundedFormat) -> list[Define]:
    stage, outer, over = weight.stage, weight.outer, weight.product.over
    depth = volume(over)
    panels, lines, width = format.shape(outer.extent, depth)

    def element(own_batch: list[Axis], column: Index, k: Index) -> Value:
        guard = [as_index(outer.extent - 1) - column, as_index(depth - 1) - k]
        position = [*(axis.index for axis in own_batch), column, *unravel(k, (axis.extent for axis in over))]
        return where(inside(guard), at(weight.value, [*batch, outer, *over], position, guard), 0)

    extents = [axis.extent for axis in batch]
    *own_batch, column, block = axes = make_axes(
        "i", [*extents, panels * width, sizes.rounded_up_quotient(depth, ROUNDED_BLOCK)]
    )
    within = Axis("r0", ROUNDED_BLOCK)
    size = op(
        "abs",
        cast(element(own_batch, column.index, block.index * ROUNDED_BLOCK + within.index), torch.float64),
    )
    squares = stored(stage, "squares", axes, Reduce(size.dtype, "add", (within,), size * size))
    peaks = stored(stage, "peaks", axes, Reduce(size.dtype, "maximum", (within,), size))
    step = op(
        "maximum", op("sqrt", squares.element(axes)) / ROUNDED_FROZEN_NORM, peaks.element(axes) / ROUNDED_NORM
    )
    step = cast(where(step > 0, step + _LEAST_STEP, step), torch.float32)
    steps = stored(stage, "steps", [*own_batch, block, column], step)

    *own_batch, panel, line, lane = axes = make_axes("i", [*extents, panels, lines, width])
    own_column, own_block = panel.index * width + lane.index, line.index // format.block_lines
    step = load(steps.buffer, [*(axis.index for axis in own_batch), own_block, own_column])
    k = own_block * ROUNDED_BLOCK + (line.index % format.block_lines * 2 + ROUNDED_BLOCK - 2) % ROUNDED_BLOCK
    low, high = (_code(element(own_batch, own_column, k + half), step) for half in (0, 1))
    word = (low & 0xFFFF) | op("shift_left", high, 16)
    value = where(at_least_zero(line.index % format.block_lines - 1), word, op("bitcast", step))
    buffer = contiguous(
        f"{stage.name}_panels", format.dtype, [axis.extent for axis in axes], stage.buffer.device
    )
    return [squares, peaks, steps, Define(buffer, axes, value, stage.origins)]


def _code(element: Value, step: Value) -> Value:
    """Only zero becomes zero, so that its product with an infinity is right. An infinity becomes 2."""
    size = op("abs", element)
    code = op("round", size / step)
    code = where(size < torch.inf, where(code > 1, code, 1), 2)
    return cast(where(size > 0, op("copysign", code, element), 0), torch.int32)


def _widened(code: Value, step: Value) -> Value:
    """In a block with an infinity, the finite weights keep only their signs, which is all that can matter."""
    return where((op("abs", code) < 2) & op("eq", step, torch.inf), code, code * step)

"""With precision="fast", chooses the products that multiply in 16 bits, and rounds frozen weights.

    before:  y[i, j] = contract(x[i, k], w[j, k] for k)
    after:   s[j, block] = the step of w[j, 128*block : 128*block + 128], from its norm
             p[panel, line, lane] = a step, or a word with two codes of w / s
             y[i, j] = rounded(x[i, k], panels(code * step) for k)

Frozen weights are first balanced, as balancing.py describes. The driver rounds every other operand as it
reads it, as native/gemm/rounding.h describes.
"""

from dataclasses import replace
from itertools import chain

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.formats import RoundedFormat
from fuseline.ir.index import Axis, Index, as_index, flat_index, make_axes, unravel, volume
from fuseline.ir.rewrite import at
from fuseline.ir.stages import Define, Graph, Stage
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
from fuseline.lowering.passes.cpu.balancing import balanced, channel_axes, scale_stages
from fuseline.lowering.passes.cpu.narrow_weights import is_narrow
from fuseline.lowering.passes.cpu.packing import Operand, is_frozen
from fuseline.lowering.passes.tables import stored
from fuseline.native.constants import ROUNDED_BLOCK, ROUNDED_FROZEN_NORM, ROUNDED_NORM
from fuseline.target import Target

# Rounding an element costs as much as some tens of products, so each must enter many.
FEWEST_COLUMNS, FEWEST_ROWS, LEAST_DEPTH = 64, 64, 64
FEWEST_PRODUCTS = 400_000  # in each matrix, unless its weights are frozen
_LEAST_STEP = 2.0**-149  # is added to each step, or a denormal one could be rounded down

_Key = tuple[object, ...]


def round_operands(graph: Graph, target: Target) -> Graph:
    rounded: dict[Stage, Define] = {}
    siblings: dict[_Key, list[Operand]] = {}
    for stage in graph.defines.values():
        if isinstance(stage.value, Contract) and is_worth_rounding(stage, graph, target):
            right = Operand(stage, stage.value.replaced(algorithm="rounded"), False)
            rounded[stage] = replace(stage, value=right.product)
            if _is_packed(right, graph):
                siblings.setdefault((right.product.left, *channel_axes(right)), []).append(right)
    tables: dict[_Key, list[Define]] = {}  # layers may share a weight
    for weights in siblings.values():
        key = ("scales", *(weight.value for weight in weights), *channel_axes(weights[0]))
        scales = tables.setdefault(key, scale_stages(weights))[-1]
        for weight in (balanced(weight, scales) for weight in weights):
            format = _format(weight.outer, target.cpu.vector_bytes)
            key = ("panels", weight.value, weight.outer, *channel_axes(weight))
            panels = tables.setdefault(key, _rounding_stages(weight, format))[-1]
            rounded[weight.stage] = weight.replaced(_element(weight, panels, format), format)
    if not rounded:
        return graph
    # The first of some siblings needs the weights of them all.
    fixed = [stage for stage in graph.stages if stage.name in graph.fixed]
    others = [rounded.get(stage, stage) for stage in graph.stages if stage.name not in graph.fixed]
    return replace(graph, stages=(*fixed, *chain.from_iterable(tables.values()), *others))


def is_worth_rounding(stage: Define, graph: Graph, target: Target) -> bool:
    """Frozen weights pay for any number of rows, since they halve."""
    product = stage.value
    if not target.rounds_on_cpu or not target.is_cpu(stage.buffer.device):
        return False
    if not isinstance(product, Contract) or product.dtype != torch.float32 or stage.name in graph.fixed:
        return False
    if product.algorithm != "matmul" or any(product.formats):
        return False
    is_packed = _is_packed(Operand(stage, product, False), graph)
    lefts, rights = product.left.axes, product.right.axes
    rows = (lefts - rights).intersection(stage.axes)
    columns = stage.axes[-1:] if is_packed else (rights - lefts).intersection(stage.axes)
    height, width, depth = (sizes.estimate(volume(axes)) for axes in (rows, columns, product.over))
    has_enough_rows = is_packed or (height >= FEWEST_ROWS and height * width * depth >= FEWEST_PRODUCTS)
    return width >= FEWEST_COLUMNS and depth >= LEAST_DEPTH and has_enough_rows


def _is_packed(right: Operand, graph: Graph) -> bool:
    return is_frozen(right, graph) and not is_narrow(right.product, right.value)


def _format(column: Axis, vector_bytes: int) -> RoundedFormat:
    """As wide as the driver's tiles. With AVX-512, three vectors match four, in finer tasks."""
    lanes = vector_bytes // 4
    vectors = 2 if vector_bytes < 64 else 4 if sizes.rounded_up_quotient(column.extent, lanes) % 3 else 3
    return RoundedFormat(torch.int32, vectors * lanes, 2)


def _element(weight: Operand, panels: Define, format: RoundedFormat) -> Value:
    """The weight as its panels hold it.

    In a block with an infinity, the finite weights keep only their signs, which is all that can matter.
    """
    k = flat_index(weight.product.over)
    word, bits = (
        load(panels.buffer, [*(axis.index for axis in weight.batch), *position(weight.outer.index, k)])
        for position in (format.position, format.step_position)
    )
    high_half = op("shift_left", word, index_value(k % 2 * -16 + 16, torch.int32))
    code, step = cast(op("shift_right", high_half, 16), torch.float32), op("bitcast", bits)
    return where((op("abs", code) < 2) & op("eq", step, torch.inf), code, code * step)


def _rounding_stages(weight: Operand, format: RoundedFormat) -> list[Define]:
    """The last holds the panels."""
    stage, batch, outer, over = weight.stage, weight.batch, weight.outer, weight.product.over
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

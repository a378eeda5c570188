"""Lays each frozen operand of a contraction out in the panels that the CPU's matmul driver streams.

The layout follows from the weight's shape alone, so graphs for any number of rows share one copy.
The integer driver reads only panels: a right operand that is not frozen is laid out for it in each call.
"""

from dataclasses import replace

import torch

from fuseline.ir import vnni
from fuseline.ir.buffers import contiguous
from fuseline.ir.index import Axis, as_index, flat_index, make_axes, unravel, volume
from fuseline.ir.rewrite import at, loads
from fuseline.ir.sizes import rounded_up_quotient
from fuseline.ir.stages import Define, Graph, is_fixed
from fuseline.ir.values import Contract, Op, Value, at_least_zero, cast, inside, load, uncast, where
from fuseline.ir.vnni import WORD
from fuseline.target import Target

Packed = dict[tuple[Value, tuple[Axis, ...]], Define]  # by value and axes: a weight may serve several layers


def pack_weights(graph: Graph, target: Target) -> Graph:
    vector_bytes = target.cpu.vector_bytes
    packed: Packed = {}

    def expand(stage: Define) -> list[Define]:
        if _is_integer_product(stage):
            return _in_vnni_layout(stage, vector_bytes, packed)
        weight = _weight_of(stage, graph, vector_bytes)
        return _with_panels(stage, *weight, vector_bytes, packed) if weight else [stage]

    return graph.expanded(expand)


def _weight_of(stage: Define, graph: Graph, vector_bytes: int) -> tuple[Value, Axis] | None:
    """The operand that is worth packing, and its row or column axis."""
    product = stage.value
    if type(product) is not Contract or stage.name in graph.fixed or stage.buffer.device.type != "cpu":
        return None
    for value, outer in ((product.right, stage.axes[-1]), (product.left, stage.axes[-2])):
        axes = [axis for axis in (outer, *product.over) if axis.extent != 1]
        # For a few columns the driver does better than to pad them to a vector.
        if is_fixed(value, graph.fixed, axes) and value.axes.issuperset(axes) and loads([value]):
            return (value, outer) if 2 * outer.extent * value.dtype.itemsize > vector_bytes else None
    return None


def _with_panels(
    stage: Define, weight: Value, outer: Axis, vector_bytes: int, packed: Packed
) -> list[Define]:
    """The stage that makes the panels, unless there is one already, and the stage reading from them."""
    product = stage.value
    assert isinstance(product, Contract)
    dtype = _stored_type(weight)
    width = _panel_width(outer.extent, weight.dtype, dtype, vector_bytes)
    batch = [axis for axis in stage.axes[:-2] if axis in weight.axes]
    shape = [*(axis.extent for axis in batch), rounded_up_quotient(outer.extent, width)]
    shape += [*(axis.extent for axis in product.over), width]
    own = make_axes("i", shape)
    panel, lane = own[len(batch)], own[-1]
    column = panel.index * width + lane.index
    room = as_index(outer.extent - 1) - column
    position = [column if axis is panel else axis.index for axis in own[:-1]]
    element = at(weight, [*batch, outer, *product.over], position, [room])
    element = cast(where(at_least_zero(room), element, 0), dtype)

    buffer = contiguous(f"{stage.name}_panels", dtype, shape, stage.buffer.device)
    panels = packed.setdefault((element, own), Define(buffer, own, element, stage.origins))
    position = [*(axis.index for axis in batch), outer.index // width]
    position += [*(axis.index for axis in product.over), outer.index % width]
    operand = cast(load(panels.buffer, position), weight.dtype)
    sides = (product.left, operand) if outer is stage.axes[-1] else (operand, product.right)
    reader = replace(stage, value=Contract(product.dtype, product.over, *sides))
    return [panels, reader] if panels.buffer is buffer else [reader]


def _is_integer_product(stage: Define) -> bool:
    is_product = isinstance(stage.value, Contract) and stage.value.dtype == torch.int32
    return is_product and stage.buffer.device.type == "cpu"


def _in_vnni_layout(stage: Define, vector_bytes: int, packed: Packed) -> list[Define]:
    """As `_with_panels`, for an integer product."""
    product, column = stage.value, stage.axes[-1]
    assert isinstance(product, Contract)
    extents, depth = [axis.extent for axis in product.over], volume(product.over)
    width = vnni.panel_width(column.extent, vector_bytes)
    batch = [axis for axis in stage.axes[:-2] if axis in product.right.axes]
    shape = [*(axis.extent for axis in batch), rounded_up_quotient(column.extent, width)]
    shape += [rounded_up_quotient(depth, WORD), width, WORD]
    own = make_axes("i", shape)
    *own_batch, panel, word, lane, byte = (axis.index for axis in own)
    own_column, k = panel * width + lane, word * WORD + byte
    guard = [as_index(column.extent - 1) - own_column, as_index(depth - 1) - k]
    position = [*own_batch, own_column, *unravel(k, extents)]
    element = where(inside(guard), at(product.right, [*batch, column, *product.over], position, guard), 0)
    element = cast(element + vnni.OFFSET, torch.uint8) if vector_bytes >= 32 else cast(element, torch.int8)

    buffer = contiguous(f"{stage.name}_panels", element.dtype, shape, stage.buffer.device)
    panels = packed.setdefault((element, own), Define(buffer, own, element, stage.origins))
    k = flat_index(product.over)
    position = [*(axis.index for axis in batch), column.index // width]
    position += [k // WORD, column.index % width, k % WORD]
    right = cast(load(panels.buffer, position), product.dtype)
    reader = replace(stage, value=vnni.Vnni(product.dtype, product.over, product.left, right))
    return [panels, reader] if panels.buffer is buffer else [reader]


def _stored_type(weight: Value) -> torch.dtype:
    """Half precision, if every element is a widened half."""
    pending, sources = [weight], set()
    while pending:
        value = pending.pop()
        if isinstance(value, Op) and value.name == "where":
            pending += value.args[1:]
        else:
            sources.add(uncast(value).dtype)
    is_half = weight.dtype == torch.float32 and sources in ({torch.bfloat16}, {torch.float16})
    return sources.pop() if is_half else weight.dtype


def _panel_width(columns: int, dtype: torch.dtype, stored: torch.dtype, vector_bytes: int) -> int:
    """Tiles of three vectors are the fastest with AVX2, and with AVX-512 as fast as four, in finer tasks."""
    lanes = vector_bytes // dtype.itemsize
    vectors, widest = rounded_up_quotient(columns, lanes), 2 if vector_bytes == 32 else 4
    if vector_bytes >= 32 and vectors % 3 == 0:
        return 3 * lanes
    return (vectors if vectors <= 2 and stored == dtype else widest) * lanes

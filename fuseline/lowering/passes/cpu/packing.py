"""Chooses a `Format` for the operands that the CPU's matmul drivers stream, and lays them out in it.

    before:  y[i, j] = contract(x[i, k], w[j, k] for k)
    after:   p[panel, k, lane] = w[48*panel + lane, k]
             y[i, j] = contract(x[i, k], panels48(p[j // 48, k, j % 48]) for k)

The format follows from the weight's shape alone, so graphs for any number of rows share one copy.
The integer driver reads only panels, so a right operand that is not frozen is packed for it in each call.
"""

from dataclasses import dataclass, replace

import torch

from fuseline.ir.buffers import contiguous
from fuseline.ir.convolution import roles_of
from fuseline.ir.formats import Format
from fuseline.ir.index import Axis, always_equal, as_index, flat_index, make_axes, start_of, unravel, volume
from fuseline.ir.rewrite import at, loads
from fuseline.ir.sizes import Size, rounded_up_quotient
from fuseline.ir.stages import Define, Graph, is_fixed
from fuseline.ir.values import Contract, Load, Value, cast, inside, load, stored_type, unwidened, where
from fuseline.lowering.passes.cpu.narrow_weights import is_narrow
from fuseline.native.constants import VNNI_WORD, VNNI_ZERO_POINT
from fuseline.target import Target

# By the bytes in a vector, the vectors in a panel that the driver can read: of its own type, and of halves.
_READABLE_VECTORS = {64: ((1, 2, 3, 4), (3, 4)), 32: ((1, 2, 3), (2, 3)), 16: ((1, 2, 4), (4,))}

Packings = dict[tuple[Value, tuple[Axis, ...]], Define]  # by value and axes: layers may share a weight


@dataclass(frozen=True)
class Operand:
    """One side of the product that a stage computes."""

    stage: Define
    product: Contract
    is_left: bool

    @property
    def value(self) -> Value:
        return self.product.left if self.is_left else self.product.right

    @property
    def outer(self) -> Axis:
        """The row or the column."""
        return self.stage.axes[-2 if self.is_left else -1]

    @property
    def batch(self) -> list[Axis]:
        return [axis for axis in self.stage.axes[:-2] if axis in self.value.axes]

    def replaced(self, value: Value, format: Format) -> Define:
        """The stage, with this value and format on this side."""
        side = "left" if self.is_left else "right"
        return replace(self.stage, value=self.product.replaced(**{side: value, f"{side}_format": format}))


def pack_weights(graph: Graph, target: Target) -> Graph:
    vector_bytes = target.cpu.vector_bytes
    packings: Packings = {}

    def expand(stage: Define) -> list[Define]:
        product = stage.value
        if (
            not isinstance(product, Contract)
            or product.algorithm not in ("matmul", "pairs")
            or any(product.formats)
        ):
            return [stage]
        left, right = Operand(stage, product, True), Operand(stage, product, False)
        if product.dtype == torch.int32:
            return _packed(right, _vnni_format(right.outer.extent, vector_bytes), packings)
        if stage.name in graph.fixed:
            return [stage]
        weight = next((operand for operand in (right, left) if is_frozen(operand, graph)), None)
        is_in_pairs = product.algorithm == "pairs"
        if is_in_pairs and not weight and _are_spread_filters(right):
            weight = right
        if weight and is_narrow(product, weight.value):
            return [stage]
        # For a few columns the driver does better than to pad them to a vector.
        if weight and 2 * weight.outer.extent * product.dtype.itemsize > vector_bytes:
            return _packed(weight, _float_format(weight, vector_bytes), packings)
        if is_in_pairs:
            return [stage]
        ready = {side: format for side in (left, right) if (format := _format_in_place(side, vector_bytes))}
        if widest := max(ready, key=lambda side: side.outer.extent, default=None):
            return [widest.replaced(widest.value, ready[widest])]
        return [stage]

    return graph.expanded(expand, target.is_cpu)


def is_frozen(operand: Operand, graph: Graph) -> bool:
    axes = [axis for axis in (operand.outer, *operand.product.over) if axis.extent != 1]
    value = operand.value
    return is_fixed(value, graph.fixed, axes) and value.axes.issuperset(axes) and bool(loads([value]))


def _are_spread_filters(operand: Operand) -> bool:
    """Whether they are filters whose taps lie between the two halves of each pair."""
    roles = roles_of(operand.product, operand.stage.axes)
    if roles is None or roles.is_gradient or not isinstance(roles.target.extent, int):
        return False
    return any(filters.address.coefficient(roles.source) != 1 for filters in loads([operand.value]))


def _packed(operand: Operand, format: Format, packings: Packings) -> list[Define]:
    """The stage that makes the panels, unless there is one already, and the stage that reads them."""
    stage, value, outer, over = operand.stage, operand.value, operand.outer, operand.product.over
    batch, depth = operand.batch, volume(over)
    shape = [*(axis.extent for axis in batch), *format.shape(outer.extent, depth)]
    own = make_axes("i", shape)
    *own_batch, panel, step, lane, neighbour = (axis.index for axis in own)
    own_outer, k = panel * format.panel_width + lane, step * format.interleave + neighbour
    guard = [as_index(outer.extent - 1) - own_outer, as_index(depth - 1) - k]
    position = [*own_batch, own_outer, *unravel(k, (axis.extent for axis in over))]
    element = where(inside(guard), at(value, [*batch, outer, *over], position, guard), 0)
    element = cast(element + format.zero_point if format.zero_point else element, format.dtype)

    buffer = contiguous(f"{stage.name}_panels", format.dtype, shape, stage.buffer.device)
    packing = packings.setdefault((element, own), Define(buffer, own, element, stage.origins))
    position = [*(axis.index for axis in batch), *format.position(outer.index, flat_index(over))]
    stored = cast(load(packing.buffer, position), value.dtype)
    reader = operand.replaced(stored - format.zero_point if format.zero_point else stored, format)
    return [packing, reader] if packing.buffer is buffer else [reader]


def _format_in_place(operand: Operand, vector_bytes: int) -> Format | None:
    """The format of an operand whose matrices are each one panel as they lie, and so need no copy."""
    stored, outer = unwidened(operand.value), operand.outer
    over = [axis for axis in operand.product.over if axis.extent != 1]
    if not isinstance(stored, Load) or stored.guard or stored.operands or not over:
        return None
    lanes, is_half = vector_bytes // operand.value.dtype.itemsize, stored is not operand.value
    width = stored.address.coefficient(over[-1])
    if width not in (vectors * lanes for vectors in _READABLE_VECTORS[vector_bytes][is_half]):
        return None
    if not isinstance(outer.extent, int) or not (0 if is_half else width - lanes) < outer.extent <= width:
        return None
    start = start_of(stored.address, (outer, *over))
    is_panel = always_equal(stored.address, start + flat_index(over) * width + outer.index)
    is_padded = (start + (width * volume(over) - 1)).within(stored.buffer.span)
    return Format(stored.dtype, width) if is_panel and is_padded else None


def _float_format(weight: Operand, vector_bytes: int) -> Format:
    """Panels of three vectors are the fastest with AVX2. With AVX-512 they match four, in finer tasks."""
    dtype, stored = weight.value.dtype, stored_type(weight.value)
    lanes = vector_bytes // dtype.itemsize
    vectors = rounded_up_quotient(weight.outer.extent, lanes)
    interleave = 2 if weight.product.algorithm == "pairs" else 1
    if vector_bytes >= 32 and vectors % 3 == 0:
        return Format(stored, 3 * lanes, interleave)
    is_narrow = vectors <= 2 and stored.itemsize * interleave == dtype.itemsize
    return Format(stored, (vectors if is_narrow else _widest(vector_bytes)) * lanes, interleave)


def _vnni_format(columns: Size, vector_bytes: int) -> Format:
    """From AVX2 on, the instructions that multiply bytes take one factor unsigned."""
    lanes, vectors = vector_bytes // VNNI_WORD, _widest(vector_bytes)
    if isinstance(columns, int):
        vectors = min(rounded_up_quotient(columns, lanes), vectors)
    if vector_bytes >= 32:
        return Format(torch.uint8, vectors * lanes, VNNI_WORD, VNNI_ZERO_POINT)
    return Format(torch.int8, vectors * lanes, VNNI_WORD)


def _widest(vector_bytes: int) -> int:
    """The vectors across a register tile of six rows."""
    return 2 if vector_bytes == 32 else 4

"""How the elements of a contraction's operand lie in memory, if the matmul driver can read them there."""

from collections.abc import Sequence

import torch

from fuseline.ir import sizes
from fuseline.ir.index import ZERO, Axis, Index, always_equal, flat_index, is_linear, substitute, volume
from fuseline.ir.rewrite import loads
from fuseline.ir.scalar_ops import HALVES
from fuseline.ir.sizes import Size, estimate
from fuseline.ir.values import IndexValue, Load, Op, Value, uncast

# By the bytes in a vector, the vectors in a panel that the driver reads: of its own type, and of halves.
_PANEL_VECTORS = {64: ((1, 2, 3, 4), (3, 4)), 32: ((1, 2, 3), (2, 3)), 16: ((1, 2, 4), (4,))}


def strides(index: Index, *axes: Axis) -> tuple[Size, ...]:
    return tuple(index.coefficient(axis) for axis in axes)


def largest_load(value: Value) -> Load | None:
    return max(loads([value]), key=lambda each: estimate(volume(each.axes)), default=None)


def pieces(value: Value, outer: Axis, depth: Axis) -> list[Load]:
    """The strided matrices, with equal strides, that the value joins along `outer`. Empty if it does not."""
    found: list[Load] = []
    tests: list[Index] = []
    pending = [value]
    while pending:
        each = pending.pop()
        if isinstance(each, Load) and is_linear(each.address, outer, depth):
            found.append(each)
            tests += each.guard
        elif isinstance(each, Op) and each.name == "where" and isinstance(each.args[0], IndexValue):
            pending += each.args[1:]
            tests.append(each.args[0].index)
        else:
            return []
    is_regular = len({strides(each.address, outer, depth) for each in found}) == 1
    return (
        found
        if is_regular and all(is_linear(each, outer) and depth not in each.axes for each in tests)
        else []
    )


def panels(value: Value, outer: Axis, over: Sequence[Axis], vector_bytes: int) -> tuple[Load, int] | None:
    """The load and the width of its panels, if the value lies in panels as gemm.h defines them."""
    lanes = vector_bytes // value.dtype.itemsize
    if is_half := value.dtype == torch.float32 and uncast(value).dtype in HALVES:
        value = uncast(value)
    over = [axis for axis in over if axis.extent != 1]
    if not isinstance(value, Load) or value.guard or value.operands or not over:
        return None
    width, depth = value.address.coefficient(over[-1]), volume(over)
    if width not in (vectors * lanes for vectors in _PANEL_VECTORS[vector_bytes][is_half]):
        return None
    if not isinstance(outer.extent, int) or (outer.extent <= width - lanes and not is_half):
        return None
    corner = substitute(value.address, dict.fromkeys((outer, *over), ZERO))
    k = flat_index(over)
    address = corner + ((outer.index // width) * depth + k) * width + outer.index % width
    padded_size = sizes.rounded_up(outer.extent, width) * depth
    is_padded = (corner + (padded_size - 1)).within(value.buffer.span)
    return (value, width) if is_padded and always_equal(value.address, address) else None

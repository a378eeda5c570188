"""Counting elements into bins of equal width."""

import math

import torch

from fuseline.errors import Requirement
from fuseline.ir import sizes
from fuseline.ir.scalar_ops import HALVES
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, cast, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Tensor, require_fitting, widen
from fuseline.lowering.rules.bits import neighbour
from fuseline.lowering.rules.indexing import checked, occurrences
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.requirements import required

aten = torch.ops.aten


@lowers(aten.histc.default)
def histc(builder: Builder, x: Tensor, bins: Size = 100, min: Operand = 0, max: Operand = 0) -> Value:
    if x.dtype in HALVES:
        raise CannotLower("eager counts in half precision, so its answer depends on the number of threads")
    if not all(isinstance(end, int | float) and math.isfinite(end) for end in (min, max)):
        raise CannotLower("its range is not two finite constants")
    require_fitting(x.dtype, min, max)
    if x.is_empty:
        return const(0, builder.dtype)
    element = widen(x.value) if x.dtype.is_floating_point else cast(x.value, torch.int64)
    low, high = (builder.element(end, element.dtype) for end in (min, max))
    if min == max:
        low, high = _own_range(builder, Tensor(x.axes, element))
    elif low is high:
        raise CannotLower("its range rounds to nothing")
    count = index_value(bins, element.dtype)
    is_counted = (element >= low) & (element <= high)
    if x.dtype.is_floating_point:  # in a range whose width overflows, eager's edges are NaN
        is_counted &= high - low < math.inf
    scaled = where(is_counted, element - low, 0) * count
    place = scaled / (high - low) if x.dtype.is_floating_point else op("quotient", scaled, high - low)
    place = op("maximum", op("minimum", cast(place, torch.int64), index_value(bins - 1)), 0)
    room = sizes.normal(bins + 1)  # the last bin takes what lies outside the range
    counts = occurrences(builder, [room], x.axes, checked(where(is_counted, place, index_value(bins)), room))
    return counts.at(builder.axes)


def _own_range(builder: Builder, x: Tensor) -> tuple[Value, Value]:
    low, high = (builder.reduce(combiner, x.value, x.axes) for combiner in ("minimum", "maximum"))
    is_finite, is_point = op("eq", (low - low) + (high - high), 0), op("eq", low, high)
    below, above = low - 1, high + 1
    if x.dtype.is_floating_point:  # a large number absorbs the 1
        most = torch.finfo(x.dtype).max
        below = op("minimum", below, neighbour(low, const(-most, x.dtype)))
        above = op("maximum", above, neighbour(high, const(most, x.dtype)))
    low, high = where(is_point, below, low), where(is_point, above, high)
    return builder.share(required(low, is_finite, Requirement.RANGE)), builder.share(high)

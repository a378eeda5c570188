"""Distances between all pairs of points, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fuseline.ir.index import Axis
from fuseline.ir.scalar_ops import FLOATS
from fuseline.ir.values import Value, cast, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Tensor, require_same_type, widen
from fuseline.lowering.rules.elementwise import is_nan, power, sign
from fuseline.lowering.rules.indexing import checked
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten


def _known(order: Operand) -> float:
    if not isinstance(order, int | float):
        raise CannotLower("its order is only known at run time")
    return order


def norm(builder: Builder, x: Value, order: Operand, over: Sequence[Axis]) -> Value:
    p, size = _known(order), op("abs", x)
    if p == 0:
        return builder.reduce("add", op("minimum", op("ceil", size), 1), over)
    if math.isinf(p):
        return builder.reduce("maximum" if p > 0 else "minimum", size, over)
    return power(builder.reduce("add", power(size, const(p, x.dtype)), over), const(1 / p, x.dtype))


def _slope(difference: Value, distance: Value, order: Operand) -> Value:
    """The derivative of the distance with respect to one coordinate."""
    p, size = _known(order), op("abs", difference)
    if p == 0:
        return const(0, size.dtype)
    if p == 1:
        return where(is_nan(size), size, sign(difference))
    if p == math.inf:
        gap = size - distance
        return where(is_nan(gap), gap, where(op("eq", gap, 0), sign(difference), 0))
    exponent = const(p - 1, size.dtype)
    slope = difference / distance if p == 2 else sign(difference) * power(size / distance, exponent)
    return where(op("eq", size if p < 1 else distance, 0), 0, slope)


def _require_points(*tensors: Tensor) -> None:
    require_same_type(*tensors)
    if tensors[0].dtype not in FLOATS:
        raise CannotLower(f"its points are {tensors[0].dtype}")


@lowers(aten._cdist_forward)
def cross_distances(builder: Builder, a: Tensor, b: Tensor, order: Operand, _: int | None) -> Value:
    _require_points(a, b)
    (*batch, row, column), feature = builder.axes, Axis("feature", a.shape[-1])
    difference = a.at([*batch, row, feature]) - b.at([*batch, column, feature])
    if order == math.inf:  # here alone, eager's maximum passes over a NaN
        difference = where(is_nan(difference), 0, difference)
    return const(0, a.dtype) if a.is_empty else norm(builder, difference, order, [feature])


@lowers(aten._cdist_backward)
def cross_gradient(builder: Builder, grad: Tensor, a: Tensor, b: Tensor, order: Operand, y: Tensor) -> Value:
    _require_points(a, b)
    if y.is_empty:
        return const(0, a.dtype)
    (*batch, row, feature), other = builder.axes, Axis("other", b.shape[-2])
    difference = a.at(builder.axes) - b.at([*batch, other, feature])
    pair = [*batch, row, other]
    return builder.reduce("add", grad.at(pair) * _slope(difference, y.at(pair), order), [other])


def _pairs_before(row: Value, count: Value) -> Value:
    """The number of pairs before a row, in the upper triangle without its diagonal."""
    return op("shift_right", row * (count * 2 - row - 1), 1)


@lowers(aten._pdist_forward)
def own_distances(builder: Builder, x: Tensor, order: Operand = 2) -> Value:
    _require_points(x)
    pair, count, feature = index_value(builder.axes[0]), index_value(x.shape[0]), x.axes[1]
    middle = cast(count, torch.float64) - 0.5
    row = cast(middle - op("sqrt", middle * middle - cast(pair, torch.float64) * 2 - 1), torch.int64)
    ends = (row, pair - _pairs_before(row, count) + row + 1)
    first, second = (x.at([checked(builder.share(end), x.shape[0]), feature]) for end in ends)
    return const(0, x.dtype) if x.is_empty else norm(builder, first - second, order, [feature])


@lowers(aten._pdist_backward)
def own_gradient(builder: Builder, grad: Tensor, x: Tensor, order: Operand, y: Tensor) -> Any:
    _require_points(x)
    if y.is_empty:
        return const(0, x.dtype)
    (row, feature), other = x.axes, Axis("other", x.shape[0])
    low, high = (op(name, index_value(row), index_value(other)) for name in ("minimum", "maximum"))
    place = _pairs_before(low, index_value(row.extent)) + high - low - 1
    pair = [checked(where(low < high, place, 0), y.shape[0])]
    term = widen(grad.at(pair)) * _slope(x.value - x.at([other, feature]), y.at(pair), order)
    return builder.reduce("add", where(low < high, term, 0), [other])

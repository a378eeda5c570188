"""Tensors made from scalars alone."""

from functools import partial
from typing import Any

import torch

from fuseline.ir.scalar_ops import HALVES
from fuseline.ir.values import Value, cast, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, widen
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.requirements import filler

aten = torch.ops.aten


def _filled(number: Operand, builder: Builder, *_: Any, pin_memory: bool = False, **__: Any) -> Value:
    if pin_memory:
        raise CannotLower("pinned memory")
    return builder.element(number, builder.dtype)


_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
lowers(*_ZEROS, *_EMPTY, aten.empty_permuted)(partial(_filled, 0))
lowers(aten.ones, aten.ones_like, aten.new_ones)(partial(_filled, 1))


@lowers(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def full(builder: Builder, *args: Any, **options: Any) -> Value:
    return _filled(args[-1], builder, **options)


@lowers(aten.arange)
def arange(builder: Builder, *limits: Operand, **_: Any) -> Value:
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1
    is_whole = not builder.dtype.is_floating_point or all(isinstance(number, int) for number in (start, step))
    dtype = torch.int64 if is_whole else torch.float64
    return builder.element(start, dtype) + builder.element(step, dtype) * index_value(builder.axes[0], dtype)


@lowers(torch.ops.prims.iota)
def iota(builder: Builder, length: Operand, *, start: Operand, step: Operand, **_: Any) -> Value:
    return arange(builder, start, length, step)


@lowers(aten.linspace)
def linspace(
    builder: Builder, start: Operand, end: Operand, _: Operand, *, pin_memory: bool = False, **__: Any
) -> Value:
    """Rounds at the same steps as eager, since the points are often cut off to serve as indices."""
    dtype, (axis,) = builder.dtype, builder.axes
    if pin_memory or dtype == torch.bool:
        raise CannotLower("pinned memory, or booleans")
    if axis.extent == 1:  # eager lets a single number of half precision overflow
        return builder.element(start if dtype in HALVES else filler(builder, start, dtype), dtype)

    def rounded(x: Value) -> Value:
        return widen(cast(x, dtype)) if dtype.is_floating_point else cast(x, torch.float64)

    first, last = (rounded(builder.element(filler(builder, limit, dtype), dtype)) for limit in (start, end))
    at, steps = index_value(axis), index_value(axis.extent - 1)
    step = builder.share(rounded(rounded(last - first) / rounded(op("maximum", steps, 1))))
    is_early = at + at < steps  # each point is measured from the nearer end
    origin, count = where(is_early, first, last), rounded(where(is_early, at, at - steps))
    return origin + rounded(step * count) if dtype in HALVES else op("muladd", step, count, origin)


@lowers(aten.eye)
def eye(builder: Builder, *_: Any, **__: Any) -> Value:
    return op("eq", *map(index_value, builder.axes))

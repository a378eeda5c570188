"""Tensors made from scalars alone."""

from functools import partial
from typing import Any

import torch

from fuseline.ir.values import Value, index_value, op
from fuseline.lowering.builder import Builder, CannotLower, Operand
from fuseline.lowering.rules.registry import lowers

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
    is_whole = not builder.dtype.is_floating_point or all(isinstance(each, int) for each in (start, step))
    dtype = torch.int64 if is_whole else torch.float64
    return builder.element(start, dtype) + builder.element(step, dtype) * index_value(builder.axes[0], dtype)


@lowers(torch.ops.prims.iota)
def iota(builder: Builder, length: Operand, *, start: Operand, step: Operand, **_: Any) -> Value:
    return arange(builder, start, length, step)


@lowers(aten.eye)
def eye(builder: Builder, *_: Any, **__: Any) -> Value:
    return op("eq", *map(index_value, builder.axes))

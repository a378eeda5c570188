"""Ops whose result has a size that comes from data. Each rule measures that size before it uses it."""

from typing import Any

import torch

from fuseline.errors import Requirement
from fuseline.ir.index import make_axes
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, cast, checking, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Scattered, Tensor
from fuseline.lowering.rules.indexing import checked, filled, selected, selected_coordinates
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.requirements import required

aten = torch.ops.aten


@lowers(aten.nonzero.default)
def nonzero(builder: Builder, x: Tensor) -> Value:
    row, column = builder.axes
    *others, coordinate = (digits.at([row]) for digits in selected_coordinates(builder, x, row.extent))
    for dim, digit in enumerate(others):
        coordinate = where(op("eq", index_value(column), dim), digit, coordinate)
    return coordinate


@lowers(aten.masked_select.default)
def masked_select(builder: Builder, x: Tensor, mask: Tensor) -> Value:
    if mask.dtype != torch.bool:
        raise CannotLower(f"its mask is {mask.dtype}")
    rank = max(x.rank, mask.rank)
    shapes = [(1,) * (rank - tensor.rank) + tensor.shape for tensor in (x, mask)]
    axes = make_axes("i", (own if other == 1 else other for own, other in zip(*shapes, strict=True)))
    builder.require_shape(x.shape, [axis.extent for axis in axes], broadcasts=True)
    spread = (Tensor(axes, tensor.at(axes)) for tensor in (x, mask))
    return selected(builder, next(spread), next(spread), *builder.result.shape).value


@lowers(aten.bincount.default)
def bincount(builder: Builder, x: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Any:
    if x.rank != 1 or x.is_empty or x.dtype.is_floating_point or x.dtype == torch.bool:
        raise CannotLower("it takes a row of integers")
    if not builder.at_most(0, minlength):
        raise CannotLower("its least length is negative")
    if weights is not None:
        builder.require_shape(weights.shape, x.shape)
        if builder.dtype == torch.int64:
            raise CannotLower("tracing has given it a wrong type")
    bins, shape = cast(x.value, torch.int64), builder.result.shape
    needed = builder.reduce("maximum", required(bins, bins >= 0, Requirement.BINS) + 1, x.axes)
    builder.measure(op("maximum", needed, index_value(minlength)), *shape)
    term = const(1, torch.int64) if weights is None else cast(weights.at(x.axes), builder.dtype)
    place = checked(bins, *shape)
    return Scattered(filled(shape, 0, builder.dtype), x.axes, (place,), checking([place], term), "add")

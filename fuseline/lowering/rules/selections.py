"""Ops whose result has a size that comes from data. Each rule measures that size before it uses it."""

from typing import Any

import torch

from fuseline.errors import Requirement
from fuseline.ir.index import Index, flat_index, make_axes
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, cast, checking, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Scattered, Tensor, widen
from fuseline.lowering.rules.indexing import (
    after_scatter,
    checked,
    filled,
    flattened,
    occurrences,
    selected,
    selected_coordinates,
)
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.requirements import required

aten = torch.ops.aten


@lowers(aten.nonzero.default)
def nonzero(builder: Builder, x: Tensor) -> Value:
    row, column = builder.axes
    digits = [coordinates.at([row]) for coordinates in selected_coordinates(builder, x, row.extent)]
    *others, coordinate = digits or [const(0, torch.int64)]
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
    bins, shape = cast(x.value, torch.int64), builder.result.shape
    needed = builder.reduce("maximum", required(bins, bins >= 0, Requirement.BINS) + 1, x.axes)
    builder.measure(op("maximum", needed, index_value(minlength)), *shape)
    term = const(1, torch.int64) if weights is None else cast(weights.at(x.axes), builder.dtype)
    place = checked(bins, *shape)
    return Scattered(filled(shape, 0, builder.dtype), x.axes, (place,), checking([place], term), "add")


@lowers(aten._unique2.default)
def unique(builder: Builder, x: Tensor, *_: Any, **__: Any) -> tuple[Any, ...]:
    flat = _as_row(x)
    (axis,) = flat.axes
    order = builder.sort(flat.value, axis, axis.extent, False, "unstable")
    return _runs(builder, x, checked(order, axis.extent))


@lowers(aten.unique_consecutive.default)
def unique_consecutive(builder: Builder, x: Tensor, *options: Any, dim: int | None = None) -> tuple[Any, ...]:
    if dim is not None or options[2:] not in ((), (None,)):
        raise CannotLower("it compares whole slices")
    return _runs(builder, x, _as_row(x).axes[0].index)


def _as_row(x: Tensor) -> Tensor:
    if x.is_empty:
        raise CannotLower("it has no elements")
    return flattened(x)


def _runs(builder: Builder, x: Tensor, order: Index) -> tuple[Any, ...]:
    """The runs of equal elements in this order: their values, each element's run, and their lengths."""
    flat = flattened(x)
    (axis,), (count,) = flat.axes, builder.result.shape
    row = Tensor(flat.axes, builder.share(flat.at([order])))
    before = axis.index - 1
    is_new = op("ne", widen(row.value), widen(row.at([before], [before])))
    starts = Tensor(flat.axes, builder.share((index_value(axis) < 1) | is_new))
    values = selected(builder, row, starts, count)
    run = builder.scan("add", cast(starts.value, torch.int64), axis) - 1
    runs = after_scatter(builder, Scattered(filled(flat.shape, 0, torch.int64), flat.axes, (order,), run))
    lengths = occurrences(builder, [count], flat.axes, checked(run, count))
    return values, Tensor(x.axes, runs.at([flat_index(x.axes)])), lengths

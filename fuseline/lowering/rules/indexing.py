"""Reads and writes at positions that come from data."""

from collections.abc import Sequence
from typing import Any

import torch

from fuseline.ir.index import Axis, Index, make_axes
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, cast, checking, indirect, where
from fuseline.lowering.builder import (
    Builder,
    CannotLower,
    Operand,
    Scattered,
    Tensor,
    replace_at,
    require_fitting,
    require_same_type,
    widen,
)
from fuseline.lowering.rules.promotion import is_constant
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten

_COMBINERS = {
    None: None,
    "add": "add",
    "sum": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
}


def checked(index: Value, extent: Size, *, wraps: bool = False) -> Index:
    if index.dtype not in (torch.int64, torch.int32):
        raise CannotLower(f"its indices are {index.dtype}")
    if extent == 0:
        raise CannotLower("it indexes an empty dimension")
    return indirect(index, extent, wraps=wraps)


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else Tensor(make_axes("i", [1]), x.value)


def looked_up(x: Tensor, position: Sequence[Index]) -> Value:
    return checking(position, x.at(position))


@lowers(aten.embedding)
def embedding(builder: Builder, table: Tensor, ids: Tensor, *_: Any) -> Value:
    *token, feature = builder.axes
    return looked_up(table, [checked(ids.at(token), table.shape[0]), feature.index])


@lowers(aten.index_select)
def index_select(builder: Builder, x: Tensor, dim: int, index: Tensor) -> Value:
    x, axes = _at_least_1d(x), builder.axes or make_axes("i", [1])
    return looked_up(x, replace_at(axes, dim, checked(index.at([axes[dim]]), x.shape[dim])))


@lowers(aten.gather)
def gather(builder: Builder, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Value:
    x, index = _at_least_1d(x), _at_least_1d(index)
    return looked_up(x, replace_at(index.axes, dim, checked(index.value, x.shape[dim])))


def _advanced(
    builder: Builder, x: Tensor, indices: Sequence[Tensor | None]
) -> tuple[tuple[Axis, ...], list[Index]]:
    """The axes of `x[indices]`, and the position in `x` of the element at them."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise CannotLower("a mask selects a number of elements that depends on data")
    rank = max(index.rank for index in given.values())
    padded = [(1,) * (rank - index.rank) + index.shape for index in given.values()]
    shape = [next((each for each in extents if each != 1), 1) for extents in zip(*padded, strict=True)]
    sliced = [dim for dim in range(x.rank) if dim not in given]
    # The indices' dimensions stand where the indexed ones stood, unless those were apart.
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    extents = [x.shape[dim] for dim in sliced]
    axes = make_axes("i", extents[:first] + shape + extents[first:])
    position = dict(zip(sliced, (axis.index for axis in axes[:first] + axes[first + rank :]), strict=True))
    for dim, index in given.items():
        builder.require_shape(index.shape, shape, broadcasts=True)
        position[dim] = checked(index.at(axes[first : first + rank]), x.shape[dim], wraps=True)
    return axes, [position[dim] for dim in range(x.rank)]


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(builder: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> Value:
    return looked_up(x, _advanced(builder, x, indices)[1])


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(
    builder: Builder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Value | Scattered:
    require_same_type(x, values)
    *skipped, mask = indices
    if mask is not None and mask.dtype == torch.bool and not any(skipped) and set(values.shape) <= {1}:
        builder.require_shape(mask.shape, x.shape[len(skipped) :][: mask.rank])
        value = builder.element(values, x.dtype, [Axis("i", 1)] * values.rank)
        value = cast(widen(x.value) + widen(value), x.dtype) if accumulate else value
        return where(mask.at(x.axes[: len(skipped) + mask.rank]), value, x.value)
    axes, position = _advanced(builder, x, indices)
    builder.require_shape(values.shape, [axis.extent for axis in axes], broadcasts=True)
    value = values.at([Axis("i", 1)] * values.rank + list(axes))
    return _scattered(x, axes, position, value, "add" if accumulate else None)


@lowers(aten.scatter)
def scatter(
    builder: Builder,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value | Scattered:
    if reduce not in _COMBINERS or not include_self:
        raise CannotLower(f"it reduces with {reduce}" if include_self else "it leaves out the old elements")
    if index.is_empty:
        return x.value
    index = _at_least_1d(index)
    position = replace_at(index.axes, dim, checked(index.value, _at_least_1d(x).shape[dim]))
    return _scattered(x, index.axes, position, builder.element(source, x.dtype, index.axes), reduce)


lowers(aten.scatter_reduce)(scatter)
lowers(aten.scatter_add)(lambda builder, *args: scatter(builder, *args, reduce="add"))


@lowers(aten.index_copy)
def index_copy(
    builder: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None = None
) -> Value | Scattered:
    source, shape = _at_least_1d(source), list(_at_least_1d(x).shape)
    extent, shape[dim] = shape[dim], _at_least_1d(index).shape[0]
    builder.require_shape(source.shape, shape)
    builder.require_shape(_at_least_1d(index).shape, [shape[dim]])
    row = checked(index.at([source.axes[dim]]), extent)
    return _scattered(x, source.axes, replace_at(source.axes, dim, row), source.value, reduce)


@lowers(aten.index_fill)
def index_fill(builder: Builder, x: Tensor, dim: int, index: Tensor, value: Operand) -> Value | Scattered:
    require_fitting(x.dtype, value)
    shape, index = list(_at_least_1d(x).shape), _at_least_1d(index)
    extent, shape[dim] = shape[dim], index.shape[0]
    builder.require_shape(index.shape, [shape[dim]])
    axes = make_axes("i", shape)
    row = checked(index.at([axes[dim]]), extent, wraps=True)
    return _scattered(x, axes, replace_at(axes, dim, row), builder.element(value, x.dtype, ()), None)


@lowers(aten.index_add)
def index_add(
    builder: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Operand = 1
) -> Any:
    require_same_type(x, source)
    scale = widen(builder.element(alpha, x.dtype))
    scaled = source if is_constant(scale, 1) else Tensor(source.axes, widen(source.value) * scale)
    return index_copy(builder, x, dim, index, scaled, "add")


def _scattered(
    x: Tensor, axes: tuple[Axis, ...], position: Sequence[Index], value: Value, reduce: str | None
) -> Value | Scattered:
    if any(axis.extent == 0 for axis in axes):
        return x.value
    if x.dtype == torch.bool and reduce:
        raise CannotLower("it accumulates truth values")
    return Scattered(
        x, axes, tuple(position) if x.rank else (), checking(position, value), _COMBINERS[reduce]
    )

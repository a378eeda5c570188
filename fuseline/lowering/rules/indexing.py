"""Reads and writes at positions that come from data."""

from collections.abc import Sequence
from typing import Any

import torch

from fuseline.ir.buffers import contiguous
from fuseline.ir.index import Axis, Index, flat_index, make_axes, unravel, volume
from fuseline.ir.scalar_ops import INTEGERS, identity
from fuseline.ir.sizes import Size, at_most, normal
from fuseline.ir.values import Number, Value, cast, checking, const, index_value, indirect, op, where
from fuseline.lowering.builder import (
    Builder,
    CannotLower,
    Operand,
    Scattered,
    Tensor,
    replace_at,
    require_same_type,
    widen,
)
from fuseline.lowering.rules import requirements
from fuseline.lowering.rules.elementwise import floored_quotient
from fuseline.lowering.rules.promotion import is_constant
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten

FEWEST_CHANNELS = 8  # for lanes to run along the channels of a table, and not along the lookups

_COMBINERS = {
    None: None,
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
}


def checked(index: Value, extent: Size, *, wraps: bool = False) -> Index:
    if index.dtype not in INTEGERS:
        raise CannotLower(f"its indices are {index.dtype}")
    if extent == 0:
        raise CannotLower("it indexes an empty dimension")
    return indirect(index, extent, wraps=wraps)


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else Tensor(make_axes("i", [1]), x.value)


def looked_up(x: Tensor, position: Sequence[Index]) -> Value:
    return checking(position, x.at(position))


def filled(shape: Sequence[Size], number: Number, dtype: torch.dtype) -> Tensor:
    return Tensor(make_axes("i", shape), const(number, dtype))


def flattened(x: Tensor) -> Tensor:
    axis = Axis("i0", volume(x.axes))
    return Tensor((axis,), x.value if x.is_empty else x.at(unravel(axis.index, x.shape)))


def after_scatter(builder: Builder, update: Scattered) -> Tensor:
    """Adds the stages of an intermediate scatter, and gives its result."""
    base = update.base
    buffer = contiguous(f"{builder.fresh_name()}_table", base.dtype, base.shape, builder.device)
    return Tensor(make_axes("i", base.shape), builder.scatter(buffer, update))


def occurrences(builder: Builder, shape: Sequence[Size], axes: Sequence[Axis], *position: Index) -> Tensor:
    """For each element of a table, how many points of the axes lead to it."""
    zeros = filled(shape, 0, torch.int64)
    return after_scatter(builder, Scattered(zeros, tuple(axes), position, const(1, torch.int64), "add"))


@lowers(aten.embedding)
def embedding(builder: Builder, table: Tensor, ids: Tensor, *_: Any) -> Value:
    *token, feature = builder.axes
    return looked_up(table, [checked(ids.at(token), table.shape[0]), feature.index])


@lowers(aten.embedding_dense_backward)
def embedding_gradient(
    builder: Builder, grad: Tensor, ids: Tensor, rows: Size, padding: Size, by_frequency: bool
) -> Value | Scattered:
    zero, value = const(0, builder.dtype), widen(grad.value)
    if grad.is_empty:
        return zero
    *token, feature = grad.axes
    row = checked(ids.at(token), rows)
    if by_frequency:
        value = value / cast(occurrences(builder, [rows], token, row).at([row]), value.dtype)
    if padding != -1:
        value = where(
            op("eq", cast(ids.at(token), torch.int64), builder.element(padding, torch.int64)), 0, value
        )
    return Scattered(
        Tensor(builder.axes, zero), grad.axes, (row, feature.index), checking([row], value), "add"
    )


@lowers(aten.index_select)
def index_select(builder: Builder, x: Tensor, dim: int, index: Tensor) -> Value:
    x, axes = _at_least_1d(x), builder.axes or make_axes("i", [1])
    return looked_up(x, replace_at(axes, dim, checked(index.at([axes[dim]]), x.shape[dim])))


@lowers(aten.gather)
def gather(builder: Builder, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Value:
    x, index = _at_least_1d(x), _at_least_1d(index)
    return looked_up(x, replace_at(index.axes, dim, checked(index.value, x.shape[dim])))


def _advanced(
    builder: Builder, x: Tensor, indices: Sequence[Tensor | None], indexed: Sequence[Size]
) -> tuple[tuple[Axis, ...], list[Index]]:
    """The axes of `x[indices]`, and the position in `x` of the element at them.

    `indexed` broadcasts to the shape of those axes, and so tells how many elements a mask selects.
    """
    given: dict[int, Tensor] = {}
    masks, dim = list[tuple[int, Tensor]](), 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            masks.append((dim, index))
            given |= dict.fromkeys(range(dim, dim + index.rank), filled([1], 0, torch.int64))
            dim += index.rank
        else:
            given, dim = given if index is None else given | {dim: index}, dim + 1
    if any(mask.rank == 0 for _, mask in masks):
        raise CannotLower("its mask has no dimensions")
    rank = max(index.rank for index in given.values())
    # The indices' dimensions stand where the indexed ones stood, unless those were apart.
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    for dim, mask in masks:
        builder.require_shape(mask.shape, x.shape[dim : dim + mask.rank])
        from_the_end = x.rank - len(given) - first + 1
        known = [index.shape[-1] for index in given.values() if index.rank and index.shape[-1] != 1]
        count = next(iter([*known, *indexed[::-1][from_the_end - 1 :]]), 1)
        if count == 1 and len(given) > mask.rank:
            raise CannotLower("nothing tells how many elements its masks select")
        given |= enumerate(selected_coordinates(builder, mask, count), dim)
    padded = [(1,) * (rank - index.rank) + index.shape for index in given.values()]
    shape = [next((extent for extent in extents if extent != 1), 1) for extents in zip(*padded, strict=True)]
    sliced = [dim for dim in range(x.rank) if dim not in given]
    extents = [x.shape[dim] for dim in sliced]
    axes = make_axes("i", extents[:first] + shape + extents[first:])
    position = dict(zip(sliced, (axis.index for axis in axes[:first] + axes[first + rank :]), strict=True))
    for dim, index in given.items():
        builder.require_shape(index.shape, shape, broadcasts=True)
        position[dim] = checked(index.at(axes[first : first + rank]), x.shape[dim], wraps=True)
    return axes, [position[dim] for dim in range(x.rank)]


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(builder: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> Value:
    return looked_up(x, _advanced(builder, x, indices, builder.result.shape)[1])


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(
    builder: Builder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Value | Scattered:
    require_same_type(x, values)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    masks = [index for _, index in given if index.dtype in (torch.bool, torch.uint8)]
    if masks and len(given) == 1:
        after = x.rank - given[0][0] - masks[0].rank
        if values.rank <= after or values.shape[-after - 1] == 1:
            return _put_under_mask(builder, x, *given[0], values, accumulate)
    axes, position = _advanced(builder, x, indices, values.shape)
    builder.require_shape(values.shape, [axis.extent for axis in axes], broadcasts=True)
    value = values.at([Axis("i", 1)] * values.rank + list(axes))
    return _scattered(builder, x, axes, position, value, "add" if accumulate else None)


def _put_under_mask(
    builder: Builder, x: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool
) -> Value:
    """Assigns under a mask, if the values do not depend on how many elements the mask selects."""
    end = dim + mask.rank
    builder.require_shape(mask.shape, x.shape[dim:end])
    axes = [*[Axis("selected", 1)] * values.rank, *x.axes[:dim], Axis("selected", 1), *x.axes[end:]]
    builder.require_shape(values.shape, [axis.extent for axis in axes], broadcasts=True)
    value = values.at(axes)
    value = cast(widen(x.value) + widen(value), x.dtype) if accumulate else value
    return where(cast(mask.at(x.axes[:end]), torch.bool), value, x.value)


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
    if index.is_empty:
        return x.value
    index = _at_least_1d(index)
    position = replace_at(index.axes, dim, checked(index.value, _at_least_1d(x).shape[dim]))
    value = builder.element(source, x.dtype, index.axes)
    return _scattered(builder, x, index.axes, position, value, reduce, include_self)


lowers(aten.scatter_reduce)(scatter)
lowers(aten.scatter_add)(lambda builder, *args: scatter(builder, *args, reduce="add"))


@lowers(aten.index_copy, aten.index_reduce)
def index_copy(
    builder: Builder,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value | Scattered:
    source, shape = _at_least_1d(source), list(_at_least_1d(x).shape)
    extent, shape[dim] = shape[dim], _at_least_1d(index).shape[0]
    builder.require_shape(source.shape, shape)
    builder.require_shape(_at_least_1d(index).shape, [shape[dim]])
    position = replace_at(source.axes, dim, checked(index.at([source.axes[dim]]), extent))
    return _scattered(builder, x, source.axes, position, source.value, reduce, include_self)


@lowers(aten.index_fill)
def index_fill(builder: Builder, x: Tensor, dim: int, index: Tensor, value: Operand) -> Value | Scattered:
    value = requirements.filler(builder, value, x.dtype)
    shape, index = list(_at_least_1d(x).shape), _at_least_1d(index)
    extent, shape[dim] = shape[dim], index.shape[0]
    builder.require_shape(index.shape, [shape[dim]])
    axes = make_axes("i", shape)
    row = checked(index.at([axes[dim]]), extent, wraps=True)
    return _scattered(builder, x, axes, replace_at(axes, dim, row), builder.element(value, x.dtype, ()), None)


@lowers(aten.index_add)
def index_add(
    builder: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Operand = 1
) -> Any:
    require_same_type(x, source)
    scale = widen(builder.element(alpha, x.dtype))
    scaled = source if is_constant(scale, 1) else Tensor(source.axes, widen(source.value) * scale)
    return index_copy(builder, x, dim, index, scaled, "add")


@lowers(aten.take)
def take(builder: Builder, x: Tensor, index: Tensor) -> Value:
    return looked_up(flattened(x), [checked(index.value, volume(x.axes), wraps=True)])


@lowers(aten.put)
def put(builder: Builder, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    require_same_type(x, source)
    index, source = flattened(index), flattened(source)
    builder.require_shape(source.shape, index.shape)
    place = checked(index.value, volume(x.axes), wraps=True)
    value, reduce = checking([place], source.at(index.axes)), "add" if accumulate else None
    return _scattered(builder, x, index.axes, unravel(place, x.shape), value, reduce)


def _selected_so_far(builder: Builder, mask: Tensor) -> Tensor:
    """At each element in row-major order, the number of true ones up to and including it."""
    flat = flattened(mask)
    return Tensor(flat.axes, builder.scan("add", cast(cast(flat.value, torch.bool), torch.int64), *flat.axes))


@lowers(aten.masked_scatter)
def masked_scatter(builder: Builder, x: Tensor, mask: Tensor, source: Tensor) -> Value:
    require_same_type(x, source)
    axes, is_selected = builder.axes, builder.element(mask, torch.bool)
    count = _selected_so_far(builder, Tensor(axes, is_selected)).at([flat_index(axes)])
    if not at_most(1, volume(source.axes)):  # it may be empty
        place = checked(where(is_selected, count, 0), normal(volume(source.axes) + 1)) - 1
        return where(is_selected, checking([place], flattened(source).at([place], [place])), x.at(axes))
    place = checked(where(is_selected, count - 1, 0), volume(source.axes))
    return where(is_selected, looked_up(flattened(source), [place]), x.at(axes))


def _packed(builder: Builder, x: Tensor, mask: Tensor, length: Size, filler: int) -> Tensor:
    """The first `length` selected elements. All others go to one more place, which nothing reads."""
    x, count = flattened(x), _selected_so_far(builder, mask).value
    is_kept = cast(flattened(mask).value, torch.bool) & (count <= index_value(length))
    place = checked(where(is_kept, count - 1, index_value(length)), length + 1)
    return after_scatter(builder, Scattered(filled([length + 1], filler, x.dtype), x.axes, (place,), x.value))


def selected(builder: Builder, x: Tensor, mask: Tensor, count: Size) -> Tensor:
    """The elements under a mask, in row-major order. Their number is measured here."""
    is_true = cast(mask.value, torch.bool)
    builder.measure(builder.reduce("add", cast(is_true, torch.int64), mask.axes), count)
    if mask.is_empty or count == 0:
        return filled([count], 0, x.dtype)
    axis = Axis("i0", count)
    return Tensor((axis,), _packed(builder, x, Tensor(mask.axes, is_true), count, 0).at([axis]))


def selected_coordinates(builder: Builder, mask: Tensor, count: Size) -> list[Tensor]:
    """For each dimension of a mask, the coordinates of its true elements."""
    places = selected(builder, Tensor(mask.axes, index_value(flat_index(mask.axes))), mask, count)
    digits = unravel(checked(places.value, volume(mask.axes)), mask.shape)
    return [Tensor(places.axes, index_value(digit)) for digit in digits]


@lowers(aten.masked_scatter_backward)
def masked_scatter_backward(builder: Builder, grad: Tensor, mask: Tensor, _: Sequence[Size]) -> Value:
    if grad.is_empty:
        return const(0, builder.dtype)
    packed = _packed(builder, grad, Tensor(grad.axes, mask.at(grad.axes)), volume(builder.axes), 0)
    return packed.at([flat_index(builder.axes)])


@lowers(aten.nonzero_static)
def nonzero_static(builder: Builder, x: Tensor, *, size: Size, fill_value: Operand = -1) -> Value:
    (row, column), coordinate = builder.axes, builder.element(fill_value, torch.int64)
    if x.is_empty:
        return coordinate
    places = Tensor(x.axes, index_value(flat_index(x.axes)))
    place, filler = _packed(builder, places, x, size, -1).at([row]), coordinate
    for dim, digit in enumerate(unravel(checked(op("maximum", place, 0), volume(x.axes)), x.shape)):
        coordinate = where(op("eq", index_value(column), dim), index_value(digit), coordinate)
    return where(place < 0, filler, coordinate)


def _scattered(
    builder: Builder,
    x: Tensor,
    axes: tuple[Axis, ...],
    position: Sequence[Index],
    value: Value,
    reduce: str | None,
    include_self: bool = True,
) -> Value | Scattered:
    if any(axis.extent == 0 for axis in axes):
        return x.value
    if reduce not in _COMBINERS or (reduce == "mean" and x.dtype == torch.bool):
        raise CannotLower(f"it reduces with {reduce}")
    combiner, value = _COMBINERS[reduce], checking(position, value)
    position = tuple(position) if x.rank else ()
    if combiner and x.dtype == torch.bool:  # as numbers, of which one that is not zero is true
        numbers = Tensor(x.axes, widen(x.value))
        update = _scattered(
            builder, numbers, axes, position, widen(cast(value, x.dtype)), reduce, include_self
        )
        assert isinstance(update, Scattered)
        return after_scatter(builder, update).value
    if combiner is None or (include_self and reduce != "mean"):
        return Scattered(x, axes, position, value, combiner)
    count = occurrences(builder, x.shape, axes, *position).value
    if not include_self:
        x = Tensor(x.axes, where(count > 0, identity(combiner, x.dtype), x.value))
    if reduce != "mean":
        return Scattered(x, axes, position, value, combiner)
    total = widen(after_scatter(builder, Scattered(x, axes, position, value, combiner)).value)
    divisor = cast(op("maximum", count + int(include_self), 1), total.dtype)
    return total / divisor if x.dtype.is_floating_point else floored_quotient(total, divisor)

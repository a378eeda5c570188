"""Ops that copy elements to other places: concatenation, padding, flips and slice assignment."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import View, coordinates, nesting_order
from fuseline.ir.index import ZERO, Axis, Index, as_index, range_guard, row_major, unravel, volume
from fuseline.ir.rewrite import loads
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, at_least_zero, cast, const, index_value, indirect, inside, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Scattered, Tensor, replace_at, widen
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten

_MOST_PIECES = 8  # each piece costs a test for every element


@lowers(aten.cat)
def concatenate(builder: Builder, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    pieces = [
        Tensor(tensor.axes, cast(tensor.value, builder.dtype)) for tensor in tensors if not tensor.is_empty
    ]
    dim %= len(builder.axes)
    while len(pieces) > _MOST_PIECES:
        groups = [joined(pieces[at : at + _MOST_PIECES], dim) for at in range(0, len(pieces), _MOST_PIECES)]
        pieces = [Tensor(group.axes, builder.share(group.value)) for group in groups]
    return joined(pieces, dim)


def joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    axes = list(pieces[0].axes)
    axes[dim] = Axis(axes[dim].name, sizes.normal(sum(piece.shape[dim] for piece in pieces)))
    start, value = axes[dim].extent, None
    for piece in reversed(pieces):
        start = sizes.normal(start - piece.shape[dim])
        index = axes[dim].index - start
        guard = range_guard(index, piece.shape[dim])
        element = piece.at(replace_at(axes, dim, index), guard)
        value = element if value is None else where(at_least_zero(guard[1]), element, value)
    assert value is not None
    return Tensor(tuple(axes), value)


@lowers(aten.constant_pad_nd)
def pad(builder: Builder, x: Tensor, padding: Sequence[Size], value: Operand = 0) -> Value:
    position = [axis.index for axis in builder.axes]
    guard: list[Index] = []
    for dim, before in zip(range(x.rank - 1, -1, -1), padding[::2], strict=False):
        position[dim] -= before
        guard += range_guard(position[dim], x.shape[dim])
    filler = builder.element(value, builder.dtype)
    return filler if x.is_empty else where(inside(guard), x.at(position, guard), filler)


def _pad_with_edges(mirrors: bool, builder: Builder, x: Tensor, padding: Sequence[Size]) -> Value:
    """The last dimension is three pieces, which vectorize. Along the others, whole rows are looked up."""
    position = [axis.index for axis in builder.axes]
    for dim, before in zip(range(-1, -x.rank - 1, -1), padding[::2], strict=False):
        position[dim] -= before
        if dim != -1 and not position[dim].within(x.shape[dim]):
            own, first, last = map(index_value, _edges(mirrors, position[dim], x.shape[dim]))
            chosen = where(own < 0, first, where(own < index_value(x.shape[dim]), own, last))
            position[dim] = indirect(chosen, x.shape[dim], wraps=False)
    own, first, last = (
        x.at(replace_at(position, -1, index), range_guard(index, x.shape[-1]))
        for index in _edges(mirrors, position[-1], x.shape[-1])
    )
    has_begun, has_not_ended = map(at_least_zero, range_guard(position[-1], x.shape[-1]))
    return where(has_begun, where(has_not_ended, own, last), first)


def _edges(mirrors: bool, index: Index, extent: Size) -> tuple[Index, Index, Index]:
    """Where an index leads if it is in range, before the range, and after it."""
    end = as_index(extent - 1)
    return (index, index * -1, end * 2 - index) if mirrors else (index, ZERO, end)


def _pad_with_edges_backward(
    mirrors: bool, builder: Builder, grad: Tensor, x: Tensor, padding: Sequence[Size]
) -> Value:
    """Folds the margins back in, one dimension after another."""
    folded = Tensor(grad.axes, widen(grad.value))
    for dim, before, after in zip(range(x.rank - 1, -1, -1), padding[::2], padding[1::2], strict=False):
        axes = (*folded.axes[:dim], *x.axes[dim:])
        own, end = axes[dim].index, as_index(x.shape[dim] - 1)
        total = _padded_element(folded, axes, dim, own + before)
        for width, edge, outward in ((before, ZERO, -1), (after, end, 1)):
            if builder.at_most(width, 0):
                continue
            depth = (edge - own) * outward  # the element's distance from this edge
            if mirrors:
                margin = _padded_element(folded, axes, dim, edge + depth * outward + before, depth - 1)
            else:
                step = Axis("step", width)
                element = _padded_element(folded, axes, dim, edge + (step.index + 1) * outward + before)
                margin = where(at_least_zero(depth * -1), builder.reduce("add", element, [step]), 0)
            total = total + margin
        folded = Tensor(axes, builder.share(total))
    return folded.value


def _padded_element(x: Tensor, axes: Sequence[Axis], dim: int, index: Index, *conditions: Index) -> Value:
    guard = [*range_guard(index, x.shape[dim]), *conditions]
    return where(inside(guard), x.at(replace_at(axes, dim, index), guard), 0)


for _kind, _mirrors in (("reflection", True), ("replication", False)):
    _names = [f"aten.{_kind}_pad{dims}d" for dims in (1, 2, 3)]
    lowers(*_names)(partial(_pad_with_edges, _mirrors))
    lowers(*(f"{name}_backward" for name in _names))(partial(_pad_with_edges_backward, _mirrors))


@lowers(aten.slice_scatter)
def assign_slice(
    builder: Builder,
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value | Scattered:
    extent, length = x.shape[dim], source.shape[dim] if source.rank == x.rank else 0
    start, end = (
        _slice_bound(builder, start or 0, extent),
        _slice_bound(builder, extent if end is None else end, extent),
    )
    builder.require_shape(source.shape, [length if axis is x.axes[dim] else axis.extent for axis in x.axes])
    if not builder.at_most(end - start, length * step) or not (
        length == 0 or builder.at_most((length - 1) * step, end - start - 1)
    ):
        raise CannotLower("its shapes do not fit")
    if source.is_empty:
        return x.value
    if builder.is_written_back:
        position = replace_at(source.axes, dim, source.axes[dim].index * step + start)
        return Scattered(x, source.axes, tuple(position), source.value)
    distance = builder.axes[dim].index - start
    guard = [*range_guard(distance, sizes.normal(source.shape[dim] * step)), (distance % step) * -1]
    element = source.at(replace_at(builder.axes, dim, distance // step), guard)
    return where(inside(guard), cast(element, x.dtype), x.value)


def _slice_bound(builder: Builder, bound: Size, extent: Size) -> Size:
    """Where a slice's start or end lies, by Python's rules."""
    if not builder.at_most(0, bound):
        return sizes.normal(bound + extent) if builder.at_most(-extent, bound) else 0
    is_endless = isinstance(bound, int) and bound >= 2**62
    return bound if not is_endless and builder.at_most(bound, extent) else extent


@lowers(aten.select_scatter)
def assign_element(builder: Builder, x: Tensor, source: Tensor, dim: int, index: Size) -> Value | Scattered:
    axis = builder.axes[dim]
    others = [other for other in builder.axes if other is not axis]
    builder.require_shape(source.shape, [other.extent for other in others])
    if not (builder.at_most(-axis.extent, index) and builder.at_most(index + 1, axis.extent)):
        raise CannotLower("its index is out of range")
    chosen, element = as_index(index if builder.at_most(0, index) else index + axis.extent), source.at(others)
    if builder.is_written_back:
        return Scattered(x, tuple(others), tuple(replace_at(builder.axes, dim, chosen)), element)
    return where(inside(range_guard(axis.index - chosen, 1)), cast(element, x.dtype), x.value)


@lowers(aten.diagonal_scatter)
def assign_diagonal(
    builder: Builder, x: Tensor, source: Tensor, offset: Size = 0, first: int = 0, second: int = 1
) -> Value:
    row, column = x.axes[first], x.axes[second]
    others, shift = [axis for axis in x.axes if axis not in (row, column)], offset
    if not builder.at_most(0, offset):
        row, column, shift = column, row, -offset
    length = sizes.normal(column.extent - shift) if builder.at_most(shift, column.extent) else 0
    length = length if builder.at_most(length, row.extent) else row.extent
    builder.require_shape(source.shape, [*(axis.extent for axis in others), length])
    if source.is_empty:
        return x.value
    element = cast(source.at([*others, row], range_guard(row.index, length)), x.dtype)
    return where(inside(range_guard(column.index - row.index - shift, 1)), element, x.value)


@lowers(aten.diagonal_backward)
def diagonal_gradient(builder: Builder, grad: Tensor, _: Sequence[Size], *diagonal: Any) -> Value:
    return assign_diagonal(builder, Tensor(builder.axes, const(0, builder.dtype)), grad, *diagonal)


@lowers(aten.as_strided_scatter)
def assign_strided(
    builder: Builder,
    x: Tensor,
    source: Tensor,
    shape: Sequence[Size],
    steps: Sequence[Size],
    start: Size | None = None,
) -> Value | Scattered:
    example, window = builder.example_args[0], View(builder.result, tuple(shape), tuple(steps), start or 0)
    # Where an input lies in its storage may change from call to call.
    is_placed = start is None or {read.buffer for read in loads([x.value])} <= set(builder.defined.values())
    is_whole = bool(example.untyped_storage().nbytes() == example.numel() * example.itemsize)
    if not (is_placed and is_whole) or nesting_order(window.shape, window.strides) is None:
        raise CannotLower("it depends on how the storage is laid out")
    builder.require_shape(source.shape, shape)
    if source.is_empty:
        return x.value
    address = window.address([axis.index for axis in source.axes])
    if not address.within(volume(x.axes)):
        raise CannotLower("its shapes do not fit")
    return Scattered(x, source.axes, coordinates(address, x.shape, builder.result.strides), source.value)


@lowers(aten.flip)
def flip(builder: Builder, x: Tensor, dims: Sequence[int]) -> Value:
    flipped = x.along(dims) if dims else ()
    return x.at([as_index(axis.extent - 1) - axis.index if axis in flipped else axis for axis in x.axes])


@lowers(aten.roll)
def roll(builder: Builder, x: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    position = [axis.index for axis in x.axes]
    if not dims:
        return x.at(unravel((row_major(position, x.shape) - shifts[0]) % volume(x.axes), x.shape))
    for shift, dim in zip(shifts, dims, strict=True):
        position[dim] = (position[dim] - shift) % x.shape[dim]
    return x.at(position)


@lowers(aten.repeat)
def repeat(builder: Builder, x: Tensor, _: Sequence[Size]) -> Value:
    own = builder.axes[len(builder.axes) - x.rank :]
    return x.at([axis.index % extent for axis, extent in zip(own, x.shape, strict=True)])


@lowers(aten.tril)
def lower_triangle(builder: Builder, x: Tensor, diagonal: Size = 0) -> Value:
    row, column = builder.axes[-2:]
    return where(at_least_zero(row.index + diagonal - column.index), x.value, 0)


@lowers(aten.triu)
def upper_triangle(builder: Builder, x: Tensor, diagonal: Size = 0) -> Value:
    row, column = builder.axes[-2:]
    return where(at_least_zero(column.index - row.index - diagonal), x.value, 0)

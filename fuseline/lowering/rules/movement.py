"""Ops that copy elements to other places: concatenation, padding, flips and slice assignment."""

import operator
from collections.abc import Sequence
from functools import reduce

import torch

from fuseline.ir import sizes
from fuseline.ir.index import Axis, Index, as_index, row_major, unravel, volume
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, at_least_zero, cast, const, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Tensor, replace_at
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten

_MOST_PIECES = 8  # each piece costs a test for every element


def _inside(guard: Sequence[Index]) -> Value:
    return reduce(operator.and_, map(at_least_zero, guard), const(True, torch.bool))


def _range_guard(index: Index, extent: Size) -> list[Index]:
    return [index, as_index(extent - 1) - index]


@lowers(aten.cat)
def concatenate(builder: Builder, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    pieces = [Tensor(each.axes, cast(each.value, builder.dtype)) for each in tensors if not each.is_empty]
    dim %= len(builder.axes)
    while len(pieces) > _MOST_PIECES:
        groups = [_joined(pieces[at : at + _MOST_PIECES], dim) for at in range(0, len(pieces), _MOST_PIECES)]
        pieces = [Tensor(each.axes, builder.share(each.value)) for each in groups]
    return _joined(pieces, dim)


def _joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    axes = list(pieces[0].axes)
    axes[dim] = Axis(axes[dim].name, sizes.normal(sum(piece.shape[dim] for piece in pieces)))
    start, value = axes[dim].extent, None
    for piece in reversed(pieces):
        start = sizes.normal(start - piece.shape[dim])
        index = axes[dim].index - start
        guard = _range_guard(index, piece.shape[dim])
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
        guard += _range_guard(position[dim], x.shape[dim])
    filler = builder.element(value, builder.dtype)
    return filler if x.is_empty else where(_inside(guard), x.at(position, guard), filler)


@lowers(aten.slice_scatter)
def assign_slice(
    builder: Builder,
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value:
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
    distance = builder.axes[dim].index - start
    guard = [*_range_guard(distance, sizes.normal(source.shape[dim] * step)), (distance % step) * -1]
    element = source.at(replace_at(builder.axes, dim, distance // step), guard)
    return where(_inside(guard), cast(element, x.dtype), x.value)


def _slice_bound(builder: Builder, bound: Size, extent: Size) -> Size:
    """Where a slice's start or end lies, by Python's rules."""
    if not builder.at_most(0, bound):
        return sizes.normal(bound + extent) if builder.at_most(-extent, bound) else 0
    is_endless = isinstance(bound, int) and bound >= 2**62
    return bound if not is_endless and builder.at_most(bound, extent) else extent


@lowers(aten.select_scatter)
def assign_element(builder: Builder, x: Tensor, source: Tensor, dim: int, index: Size) -> Value:
    axis = builder.axes[dim]
    others = [each for each in builder.axes if each is not axis]
    builder.require_shape(source.shape, [each.extent for each in others])
    distance = axis.index - (index if builder.at_most(0, index) else index + axis.extent)
    element = source.at(others)
    return where(_inside(_range_guard(distance, 1)), cast(element, x.dtype), x.value)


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

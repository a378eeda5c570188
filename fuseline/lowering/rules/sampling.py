"""Sampling an image or a volume at the points of a grid, and its gradients."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from fuseline.ir import sizes
from fuseline.ir.index import Axis, Index, as_index, flat_index, make_axes, volume
from fuseline.ir.scalar_ops import FLOATS
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, cast, const, index_value, indirect, op, where
from fuseline.lowering.builder import Builder, CannotLower, Scattered, Tensor, require_same_type
from fuseline.lowering.rules.indexing import FEWEST_CHANNELS, after_scatter, filled
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.upsampling import CUBIC_SHARPNESS, far_cubic, near_cubic

aten = torch.ops.aten

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_NEIGHBOURS = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}


@dataclass(frozen=True)
class _Neighbours:
    """A point's neighbour along one dimension, or all of them if its tap is an axis."""

    number: Value  # zero if it is outside
    index: Index
    is_inside: Value
    weight: Value
    slope: Value  # of the weight, as the grid's coordinate moves


def _brought_inside(x: Value, last: Value, padding: int, aligns_corners: bool) -> tuple[Value, Value]:
    """A coordinate after padding, and its derivative."""
    slope = const(1, x.dtype)
    if padding == _ZEROS:
        return x, slope
    if padding == _REFLECTION:
        low, span = (0, last) if aligns_corners else (-0.5, last + 1)
        distance = op("abs", x - low)
        rest = distance - op("trunc", distance / (span * 2)) * (span * 2)
        turned = where(op("bit_xor", x < low, rest > span), -slope, slope)
        x, slope = op("minimum", rest, span * 2 - rest) + low, turned
    return where(x > 0, op("minimum", x, last), 0), where((x > 0) & (x < last), slope, 0)


def _neighbours(
    share: Callable[[Value], Value],
    coordinate: Value,
    extent: Size,
    tap: Index,
    mode: int,
    padding: int,
    aligns_corners: bool,
) -> _Neighbours:
    last = index_value(extent - 1, coordinate.dtype)
    scale = (last if aligns_corners else last + 1) * 0.5
    x = (coordinate + 1) * scale if aligns_corners else op("muladd", coordinate + 1, scale, -0.5)
    x, slope = _brought_inside(x, last, _ZEROS if mode == _CUBIC else padding, aligns_corners)
    step, left = index_value(tap, x.dtype), op("floor", x)
    if mode == _NEAREST:
        position, weight, tilt = op("round", x), const(1, x.dtype), const(0, x.dtype)
    elif mode == _LINEAR:
        position, weight, tilt = left + step, where(step > 0, x - left, 1 - (x - left)), step * 2 - 1
    else:
        position, _ = _brought_inside(left + step - 1, last, padding, aligns_corners)
        weight, tilt = _cubic(x - left + (1 - step), (step > 0) & (step < 3), step > 1)
    is_inside = (position >= 0) & (position <= last)
    number = share(cast(where(is_inside, position, 0), torch.int32))
    index = indirect(number, extent, wraps=False)
    return _Neighbours(number, index, share(is_inside), share(weight), tilt * slope * scale)


def _cubic(offset: Value, is_near: Value, is_ahead: Value) -> tuple[Value, Value]:
    """The weight of a neighbour this far behind the point, and its derivative."""
    distance, a = op("abs", offset), CUBIC_SHARPNESS
    near, far = (
        (3 * (a + 2) * distance - 2 * (a + 3)) * distance,
        (3 * a * distance - 10 * a) * distance + 8 * a,
    )
    slope = where(is_near, near, far)
    return where(is_near, near_cubic(distance), far_cubic(distance)), where(is_ahead, -slope, slope)


def _is_placed(coordinate: Value, padding: int) -> Value:
    """Whether a coordinate leads to a place in the image. Reflection turns an infinity into a NaN."""
    return op("eq", coordinate, coordinate) if padding == _BORDER else op("abs", coordinate) < math.inf


def _coordinates(
    builder: Builder, x: Tensor, grid: Tensor, settings: Sequence[Any]
) -> tuple[tuple[Axis, ...], list[Value]]:
    """The axes of the samples, and each point's coordinates in the order of the dimensions."""
    require_same_type(x, grid)
    dims = x.rank - 2
    if x.dtype not in FLOATS:
        raise CannotLower(f"PyTorch computes its positions in {x.dtype}")
    if x.is_empty or grid.is_empty or grid.rank != x.rank or (settings[0] == _CUBIC and dims == 3):
        raise CannotLower("its arguments do not fit")
    builder.require_shape((grid.shape[0], grid.shape[-1]), (x.shape[0], dims))
    sample, _, *points = axes = make_axes("i", (*x.shape[:2], *grid.shape[1:-1]))
    coordinates = (grid.at([sample, *points, as_index(dims - 1 - dim)]) for dim in range(dims))
    if dims == 3 and settings[1] != _ZEROS:  # in a volume, eager moves a NaN coordinate to the far edge
        coordinates = (where(_is_placed(given, settings[1]), given, 1) for given in coordinates)
    return axes, list(coordinates)


def _are_inside(around: Sequence[_Neighbours]) -> Value:
    return reduce(operator.and_, (neighbours.is_inside for neighbours in around))


def _weighted(element: Value, is_inside: Value, factors: Sequence[Value]) -> Value:
    """Eager's kernel for images multiplies by the weights even outside, so a NaN in the grid gives NaN."""
    weight = math.prod(factors[1:], start=factors[0])
    return (
        where(is_inside, element, 0) * weight if len(factors) == 2 else where(is_inside, element * weight, 0)
    )


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def sample_grid(builder: Builder, x: Tensor, grid: Tensor, *settings: Any) -> Value:
    """The taps are written out, so that the samples are elementwise work."""
    axes, coordinates = _coordinates(builder, x, grid, settings)
    # With few channels, lanes run along the points, and the loop over the channels lies inside that one.
    is_on_cpu = builder.target.is_cpu(builder.device)
    share = (
        (lambda value: value)
        if is_on_cpu and not sizes.at_most(FEWEST_CHANNELS, x.shape[1])
        else builder.share
    )
    taps = [as_index(tap) for tap in range(_NEIGHBOURS[settings[0]])]
    sides = [
        [_neighbours(share, coordinate, extent, tap, *settings[:3]) for tap in taps]
        for coordinate, extent in zip(coordinates, x.shape[2:], strict=True)
    ]
    terms = []
    for corner in itertools.product(*sides):
        element = x.at([*axes[:2], *(neighbour.index for neighbour in corner)])
        terms.append(_weighted(element, _are_inside(corner), [neighbour.weight for neighbour in corner]))
    return reduce(operator.add, terms)


def _channels_last(items: Sequence[Any]) -> tuple[Any, ...]:
    return items[0], *items[2:], items[1]


def _summed_in_planes(
    builder: Builder, grad: Value, axes: tuple[Axis, ...], x: Tensor, around: Sequence[_Neighbours]
) -> Tensor:
    """The scatter runs in scalars, so it gets one place for each tap. Those outside share a spare one."""
    area = volume(x.axes[2:])
    dtype = torch.int32 if sizes.at_most(area, 2**31 - 1) else torch.int64
    place = cast(around[0].number, dtype)
    for neighbours, extent in zip(around[1:], x.shape[3:], strict=True):
        place = place * index_value(extent, dtype) + cast(neighbours.number, dtype)
    place = builder.share(where(_are_inside(around), place, index_value(area, dtype)))
    weight = builder.share(reduce(operator.mul, (neighbours.weight for neighbours in around)))
    position = (axes[0].index, axes[1].index, indirect(place, area + 1, wraps=False))
    zeros = filled([*x.shape[:2], area + 1], 0, x.dtype)
    table = after_scatter(builder, Scattered(zeros, axes, position, grad * weight, "add"))
    return Tensor(x.axes, table.at([*x.axes[:2], flat_index(x.axes[2:])]))


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def gradients(builder: Builder, grad: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> tuple[Any, ...]:
    axes, coordinates = _coordinates(builder, x, grid, settings)
    sample, channel, *points = axes
    taps = make_axes("tap", [_NEIGHBOURS[settings[0]]] * len(coordinates))
    around = [
        _neighbours(builder.share, coordinate, extent, tap.index, *settings[:3])
        for coordinate, extent, tap in zip(coordinates, x.shape[2:], taps, strict=True)
    ]
    is_inside, weights = _are_inside(around), [neighbours.weight for neighbours in around]
    position = (sample.index, channel.index, *(neighbours.index for neighbours in around))
    share = where(is_inside, math.prod(weights, start=grad.at(axes)), 0)
    of_input: Scattered | Tensor = Scattered(
        filled(x.shape, 0, x.dtype), (*axes, *taps), position, share, "add"
    )
    if builder.target.is_cpu(builder.device) and sizes.at_most(FEWEST_CHANNELS, channel.extent):
        # With the channels innermost, each point adds whole vectors.
        zeros = filled(_channels_last(x.shape), 0, x.dtype)
        table = after_scatter(
            builder, Scattered(zeros, (*axes, *taps), _channels_last(position), share, "add")
        )
        of_input = Tensor(x.axes, table.at(_channels_last(x.axes)))
    elif builder.target.is_cpu(builder.device):
        of_input = _summed_in_planes(builder, grad.at(axes), (*axes, *taps), x, around)

    coordinate, of_grid = Axis("coordinate", len(around)), const(0, x.dtype)
    for dim, neighbours in enumerate(around if settings[0] != _NEAREST else ()):
        factors = [*weights[:dim], builder.share(neighbours.slope), *weights[dim + 1 :]]
        term = _weighted(x.at(position) * grad.at(axes), is_inside, factors)
        is_its = op("eq", index_value(coordinate), len(around) - 1 - dim)
        of_grid = where(is_its, builder.reduce("add", term, [channel, *taps]), of_grid)
    return of_input, Tensor((sample, *points, coordinate), of_grid)

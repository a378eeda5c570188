"""Upsampling and its gradient, one dimension after another. Both gather.

Positions are computed in floating point, step for step as in eager, whose rounding decides the neighbours.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from fuseline.ir import sizes
from fuseline.ir.index import Axis, Index, as_index
from fuseline.ir.scalar_ops import widened
from fuseline.ir.sizes import Size
from fuseline.ir.values import Reduce, Value, cast, const, index_value, indirect, op, where
from fuseline.lowering.builder import Builder, CannotLower, Tensor, replace_at, widen
from fuseline.lowering.rules.registry import lowers

MODES = {
    **{f"upsample_nearest{dims}d": "nearest" for dims in (1, 2, 3)},
    **{f"_upsample_nearest_exact{dims}d": "nearest-exact" for dims in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
}
_NEIGHBOURS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "cubic": 4}
CUBIC_SHARPNESS = -0.75
FEW_TAPS = 8


@dataclass(frozen=True)
class Resampling:
    """How outputs map to inputs along one dimension."""

    mode: str
    inputs: Size
    outputs: Size
    aligns_corners: bool
    factor: float | None  # the scale factor, as the user gave it
    dtype: torch.dtype

    @property
    def repeats(self) -> Size | None:
        """How many outputs copy each input, if the resampling only repeats inputs."""
        ratio = sizes.exact_quotient(self.outputs, self.inputs)
        if _NEIGHBOURS[self.mode] > 1:
            return 1 if ratio == 1 and self.mode == "linear" else None
        if not isinstance(ratio, int) or self.factor not in (None, ratio):
            return None
        return ratio if float(np.float32(1 / ratio)) * ratio >= 1 else None

    @property
    def step(self) -> Value:
        """The distance between outputs, in inputs."""
        if self.aligns_corners:
            gaps = index_value(self.outputs - 1, self.dtype)
            return where(gaps > 0, index_value(self.inputs - 1, self.dtype) / gaps, 0)
        if self.factor:
            return const(1 / self.factor, self.dtype)
        return index_value(self.inputs, self.dtype) / index_value(self.outputs, self.dtype)

    @property
    def centre(self) -> float:
        return 0 if self.aligns_corners or self.mode == "nearest" else 0.5

    def neighbours(self, output: Value) -> list[tuple[Value, Value]]:
        """The inputs that an output is made of, as whole floats, and their weights."""
        one, last = const(1, self.dtype), index_value(self.inputs - 1, self.dtype)
        if _NEIGHBOURS[self.mode] == 1:
            return [(op("minimum", op("floor", self.step * (output + self.centre)), last), one)]
        source = op("muladd", self.step, output + self.centre, -self.centre)
        source = op("maximum", source, 0) if self.mode == "linear" else source
        left = op("minimum", op("floor", source), last)
        share = op("minimum", source - left, 1)
        if self.mode == "linear":
            return [(left, 1 - share), (op("minimum", left + 1, last), share)]
        weights = (far_cubic(share + 1), near_cubic(share), near_cubic(1 - share), far_cubic(1 - share + 1))
        return [
            (op("minimum", op("maximum", left + at, 0), last), weight)
            for at, weight in enumerate(weights, -1)
        ]

    def first_reader(self, position: Value) -> Value:
        """A lower bound on the first output that reads the input at this position."""
        radius = _NEIGHBOURS[self.mode] // 2
        edge = position - radius + (self.centre if radius else 0)
        return where(edge > 0, op("maximum", op("floor", edge / self.step - self.centre), 0), 0)

    @property
    def most_readers(self) -> Size:
        """An upper bound on the outputs that read one input, counted from `first_reader`."""
        width = _NEIGHBOURS[self.mode]
        if self.factor and not self.aligns_corners:
            return math.ceil(width * self.factor) + 2
        spans = [
            sizes.normal(length - int(self.aligns_corners)) for length in (width * self.outputs, self.inputs)
        ]
        return self.outputs if spans[1] == 0 else sizes.normal(sizes.rounded_up_quotient(*spans) + 2)


def near_cubic(distance: Value, sharpness: float = CUBIC_SHARPNESS) -> Value:
    return ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1


def far_cubic(distance: Value, sharpness: float = CUBIC_SHARPNESS) -> Value:
    return ((sharpness * distance - 5 * sharpness) * distance + 8 * sharpness) * distance - 4 * sharpness


def _resamplings(
    builder: Builder,
    mode: str,
    inputs: Sequence[Size],
    outputs: Sequence[Size],
    dtype: torch.dtype,
    settings: Sequence[Any],
) -> list[tuple[int, Resampling]]:
    """A resampling for each dimension. The last dimension comes first, as in eager's sums."""
    aligns_corners, *factors = settings if _NEIGHBOURS[mode] > 1 else (False, *settings)
    if _NEIGHBOURS[mode] > 1 and not dtype.is_floating_point:
        raise CannotLower("it interpolates integers")
    if not all(isinstance(factor, float | int | None) for factor in factors):
        raise CannotLower("its scale is only known at run time")
    real = widened(dtype) if dtype.is_floating_point else torch.float32
    found = []
    for dim, factor in itertools.zip_longest(range(2, len(inputs)), factors):
        length = outputs[dim]
        # Eager ignores the factor if a small input happens to be copied or doubled.
        if factor and factor % 1 and 1 < factor < 3 and builder.at_most(length, int(factor) * inputs[dim]):
            if mode == "nearest":
                raise CannotLower("at this size, PyTorch's kernels differ on whether the scale factor counts")
            length = sizes.normal(int(factor) * inputs[dim])
        found.append((dim, Resampling(mode, inputs[dim], length, aligns_corners, factor, real)))
    return found[::-1]


def rounded_index(builder: Builder, position: Value, extent: Size) -> Index:
    return indirect(builder.share(cast(position, torch.int32)), extent, wraps=False)


def weighted_sum(
    builder: Builder, x: Tensor, axes: tuple[Axis, ...], dim: int, first: Value, tap: Axis, weight: Value
) -> Tensor:
    """Sums `x` over the positions `first + tap` along a dimension.

    A weight of NaN says that a tap does not count. As in eager, one of zero still passes on a NaN.
    """
    last = as_index(x.shape[dim] - 1)
    start = builder.share(cast(op("minimum", first, index_value(last, first.dtype)), torch.int32))
    is_wide = sizes.estimate(tap.extent) > FEW_TAPS
    if is_wide and dim == x.rank - 1:  # the taps can fill the lanes, so they are neighbours in both operands
        place = indirect(start, x.shape[dim], wraps=False) + tap.index
        element, order = x.at(replace_at(axes, dim, place), [last - place]), (axes[dim], tap)
    else:
        nearest = op("minimum", start + index_value(tap, torch.int32), index_value(last, torch.int32))
        element, order = (
            x.at(replace_at(axes, dim, indirect(nearest, x.shape[dim], wraps=False))),
            (tap, axes[dim]),
        )
    weight = builder.stage(order, (), weight)
    term = where(op("eq", weight, weight), element * weight, 0)
    if tap.extent == 1:
        return Tensor(axes, term)
    laid_out = tuple(sorted(axes, key=lambda axis: -sizes.estimate(builder.result.strides[axes.index(axis)])))
    return Tensor(axes, builder.stage(laid_out, (tap,), Reduce(term.dtype, "add", (tap,), term)))


def _upsample(mode: str, builder: Builder, x: Tensor, _: Sequence[Size], *settings: Any) -> Value:
    for dim, along in _resamplings(builder, mode, x.shape, builder.result.shape, x.dtype, settings):
        axes = (*x.axes[:dim], *builder.axes[dim:])
        if along.repeats:
            x = Tensor(axes, x.at(replace_at(axes, dim, axes[dim].index // along.repeats)))
            continue
        is_read_again = sizes.estimate(along.outputs) * _NEIGHBOURS[mode] > sizes.estimate(along.inputs)
        if builder.result.strides[-1] == 1 and is_read_again:  # along a row, a lookup costs more than a load
            x = Tensor(x.axes, builder.share(x.value))
        terms = []
        for position, weight in along.neighbours(index_value(axes[dim], along.dtype)):
            element = x.at(replace_at(axes, dim, rounded_index(builder, position, along.inputs)))
            terms.append(element if _NEIGHBOURS[mode] == 1 else widen(element) * builder.share(weight))
        x = Tensor(axes, reduce(operator.add, terms))
    return x.value


def _upsample_backward(
    mode: str, builder: Builder, grad: Tensor, size: Sequence[Size], _: Sequence[Size], *settings: Any
) -> Value:
    builder.require_shape(grad.shape, [*builder.result.shape[:2], *size])
    position, copies = [axis.index for axis in builder.axes], []
    resamplings = _resamplings(builder, mode, builder.result.shape, grad.shape, grad.dtype, settings)
    grad = Tensor(grad.axes, widen(grad.value))
    for dim, along in reversed(resamplings):
        if along.repeats:
            copies.append(Axis(f"copy{dim}", along.repeats))
            position[dim] = position[dim] * along.repeats + copies[-1].index
            continue
        axes, reader = (
            (*grad.axes[:dim], builder.axes[dim], *grad.axes[dim + 1 :]),
            Axis("reader", along.most_readers),
        )
        own, last = index_value(axes[dim], along.dtype), index_value(along.outputs - 1, along.dtype)
        output = along.first_reader(own) + index_value(reader, along.dtype)
        neighbours = [(op("eq", place, own), weight) for place, weight in along.neighbours(output)]
        is_reader = reduce(operator.or_, (is_own for is_own, _ in neighbours)) & (output <= last)
        weight = reduce(operator.add, (where(is_own, weight, 0) for is_own, weight in neighbours))
        weight = where(is_reader, weight, math.nan)
        grad = weighted_sum(builder, grad, axes, dim, along.first_reader(own), reader, weight)
    return builder.reduce("add", grad.at(position), copies)


for _name, _mode in MODES.items():
    lowers(f"aten.{_name}.default")(partial(_upsample, _mode))
    lowers(f"aten.{_name}_backward.default")(partial(_upsample_backward, _mode))

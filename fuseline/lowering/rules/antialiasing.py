"""Resizing with a filter that widens as the image shrinks, one dimension after another, and its gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fuseline.ir import sizes
from fuseline.ir.index import Axis
from fuseline.ir.scalar_ops import FLOATS
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Tensor
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.upsampling import Resampling, far_cubic, near_cubic, rounded_index, weighted_sum

ANTIALIASED = {"_upsample_bilinear2d_aa": 1, "_upsample_bicubic2d_aa": 2}  # with the radius of each filter
_SHARPNESS = -0.5


@dataclass(frozen=True)
class _Filter:
    """The filter along one dimension. Its positions are whole numbers, held as floats."""

    along: Resampling
    radius: int  # before it is widened

    @property
    def widening(self) -> Value:
        return op("maximum", self.along.step, 1)

    def weight(self, output: Value, position: Value) -> Value:
        """The weight of an input in an output, before the weights are normalized."""
        distance = op("abs", (position - self.along.step * (output + 0.5) + 0.5) / self.widening)
        if self.radius == 1:
            return op("maximum", 1 - distance, 0)
        far = where(distance < 2, far_cubic(distance, _SHARPNESS), 0)
        return where(distance < 1, near_cubic(distance, _SHARPNESS), far)

    def first_input(self, output: Value) -> Value:
        edge = self.along.step * (output + 0.5) - self.widening * self.radius
        return op("maximum", op("floor", edge + 0.5), 0)

    def covers(self, output: Value, position: Value) -> Value:
        edge = self.along.step * (output + 0.5) + self.widening * self.radius
        return (position >= self.first_input(output)) & (position < op("floor", edge + 0.5))

    def first_output(self, position: Value) -> Value:
        edge = (position + 0.5 - self.widening * self.radius) / self.along.step
        return where(edge > 0.5, op("floor", edge - 0.5), 0)

    def most(self, builder: Builder, *, of_inputs: bool) -> Size:
        """An upper bound on the inputs that one output reads, or on the outputs that read one input."""
        along, width = self.along, 2 * self.radius
        spans = [sizes.normal(length - int(along.aligns_corners)) for length in (along.inputs, along.outputs)]
        many, few = spans if of_inputs else spans[::-1]
        if along.factor and not along.aligns_corners:
            return math.ceil(width * max(1, 1 / along.factor if of_inputs else along.factor)) + 2
        if 0 in spans:
            return along.inputs if of_inputs else along.outputs
        if builder.at_most(many, few):
            return width + 2
        return sizes.normal(sizes.rounded_up_quotient(width * many, few) + 2)


def _resize(radius: int, backward: bool, builder: Builder, x: Tensor, *settings: Any) -> Value:
    aligns_corners, *factors = settings[1 + backward :]
    if x.dtype not in FLOATS:
        raise CannotLower(f"it filters {x.dtype}")
    if not all(isinstance(factor, float | int | None) for factor in factors):
        raise CannotLower("its scale is only known at run time")
    shapes: Sequence[Sequence[Size]] = (x.shape, builder.result.shape)[:: -1 if backward else 1]
    # A pass along the rows costs more than one across them, so it comes when they are fewest.
    for dim in (2, 3) if builder.at_most(builder.result.shape[2], x.shape[2]) else (3, 2):
        inputs, outputs, factor = shapes[0][dim], shapes[1][dim], (*factors, None, None)[dim - 2]
        if builder.at_most(inputs, outputs) and builder.at_most(outputs, inputs):
            if factor in (None, 1) and not aligns_corners:
                continue
            if not aligns_corners or builder.at_most(inputs, 1):
                raise CannotLower("at this size, PyTorch's kernels differ on whether the scale factor counts")
        along = Resampling("linear", inputs, outputs, aligns_corners, factor, x.dtype)
        x = _filtered(builder, x, dim, _Filter(along, radius), backward)
    return x.at(builder.axes)


def _filtered(builder: Builder, x: Tensor, dim: int, kernel: _Filter, backward: bool) -> Tensor:
    along, axes = kernel.along, (*x.axes[:dim], builder.axes[dim], *x.axes[dim + 1 :])
    each_output, tap = Axis("output", along.outputs), Axis("tap", kernel.most(builder, of_inputs=True))
    output = index_value(each_output, x.dtype)
    position = kernel.first_input(output) + index_value(tap, x.dtype)
    weight = where(position < index_value(along.inputs, x.dtype), kernel.weight(output, position), 0)
    totals = Tensor((each_output,), builder.reduce("add", weight, [tap]))

    own, tap = index_value(axes[dim], x.dtype), Axis("tap", kernel.most(builder, of_inputs=not backward))
    first = (kernel.first_output if backward else kernel.first_input)(own)
    other, last = first + index_value(tap, x.dtype), index_value(x.shape[dim] - 1, x.dtype)
    weight = kernel.weight(other, own) if backward else kernel.weight(own, other)
    total = totals.at(
        [rounded_index(builder, op("minimum", other, last), x.shape[dim]) if backward else axes[dim]]
    )
    weight = where(op("ne", total, 0), weight / total, 0)
    counts = (other <= last) & (kernel.covers(other, own) if backward else kernel.covers(own, other))
    return weighted_sum(builder, x, axes, dim, first, tap, where(counts, weight, math.nan))


for _name, _radius in ANTIALIASED.items():
    lowers(f"aten.{_name}.default")(partial(_resize, _radius, False))
    lowers(f"aten.{_name}_backward.default")(partial(_resize, _radius, True))

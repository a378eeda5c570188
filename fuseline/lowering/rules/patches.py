"""`im2col` copies sliding windows out side by side, and `col2im` sums them back. Both are gathers."""

from collections.abc import Sequence

import torch

from fuseline.ir.index import ZERO, Index, range_guard, row_major, unravel
from fuseline.ir.sizes import Size, normal, product, rounded_up_quotient
from fuseline.ir.values import Value, const, inside, where
from fuseline.lowering.builder import Builder, CannotLower, Tensor, replace_at, widen
from fuseline.lowering.rules.pooling import Sliding, sliding
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten

Pair = Sequence[Size]


def _windows(image: Pair, lengths: Pair, dilations: Pair, paddings: Pair, strides: Pair) -> list[Sliding]:
    settings = zip(image[-2:], lengths, dilations, paddings, strides, strict=True)
    counts = [
        rounded_up_quotient(normal(extent + 2 * padding - dilation * (length - 1)), stride)
        for extent, length, dilation, padding, stride in settings
    ]
    return sliding(2, image, counts, lengths, strides, paddings, dilations)


@lowers(aten.im2col)
def unfold(builder: Builder, x: Tensor, *settings: Pair) -> Value:
    *batch, row, column = builder.axes
    windows = _windows(x.shape, *settings)
    channel, *taps = unravel(row.index, [x.shape[-3], *(window.length for window in windows)])
    outputs = unravel(column.index, [window.outputs for window in windows])
    position = [
        window.start(output) + tap * window.dilation
        for window, output, tap in zip(windows, outputs, taps, strict=True)
    ]
    guard = [
        index
        for at, window in zip(position, windows, strict=True)
        for index in range_guard(at, window.inputs)
    ]
    return where(inside(guard), x.at([*batch, channel, *position], guard), 0)


@lowers(aten.col2im)
def fold(builder: Builder, x: Tensor, _size: Pair, *settings: Pair) -> Value:
    *batch, channel, _, _ = builder.axes
    windows = _windows(builder.result.shape, *settings)
    reaches, taps, guard = [], [], list[Index]()
    for window, axis in zip(windows, builder.axes[-2:], strict=True):
        reaches.append(reach := window.covering(axis.index, f"tap_{axis.name}"))
        distance = axis.index - window.start(reach.index)
        taps.append(distance // window.dilation)
        guard += [*reach.guard, (distance % window.dilation) * -1]
    row = row_major([channel.index, *taps], [channel.extent, *(window.length for window in windows)])
    column = row_major((reach.index for reach in reaches), (window.outputs for window in windows))
    builder.require_shape(x.shape[-2:-1], [product([channel.extent, *(window.length for window in windows)])])
    element = where(inside(guard), widen(x.at([*batch, row, column], guard)), 0)
    return builder.reduce("add", element, [reach.tap for reach in reaches])


@lowers(aten.unfold_backward)
def unfold_gradient(builder: Builder, grad: Tensor, _: Pair, dim: int, length: Size, step: Size) -> Value:
    if grad.is_empty:
        return const(0, builder.dtype)
    if not builder.axes:
        return grad.at([ZERO] * grad.rank)
    if grad.rank != len(builder.axes) + 1:
        raise CannotLower("its shapes do not fit")
    dim %= len(builder.axes)
    axis = builder.axes[dim]
    window = Sliding(False, axis.extent, grad.shape[dim], length, step, 0, 1)
    reach = window.covering(axis.index, "tap")
    position = [*replace_at(builder.axes, dim, reach.index), axis.index - window.start(reach.index)]
    element = where(inside(reach.guard), widen(grad.at(position, reach.guard)), 0)
    return builder.reduce("add", element, [reach.tap])

"""The gradients of softmax and the norms, as plain reductions and elementwise ops."""

from collections.abc import Sequence
from typing import Any

import torch

from fuseline.ir.index import Axis, volume
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, cast, index_value, op
from fuseline.lowering.builder import Builder, Operand, Tensor, widen
from fuseline.lowering.rules.normalization import affine, group_axes, inverse_deviation
from fuseline.lowering.rules.reductions import average
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten


@lowers(aten._softmax_backward_data)
def softmax(builder: Builder, grad: Tensor, y: Tensor, dim: int, _: torch.dtype) -> Value:
    slope, share = widen(grad.at(y.axes)), widen(y.value)
    return share * (slope - builder.reduce("add", slope * share, y.along(dim)))


@lowers(aten._log_softmax_backward_data)
def log_softmax(builder: Builder, grad: Tensor, y: Tensor, dim: int, _: torch.dtype) -> Value:
    slope = widen(grad.at(y.axes))
    return slope - op("exp", widen(y.value)) * builder.reduce("add", slope, y.along(dim))


def _summed(builder: Builder, at: int, body: Value, axes: Sequence[Axis], kept: Sequence[Axis]) -> Any:
    """A weight's or a bias's gradient, if the op's result at position `at` is wanted."""
    if builder.results[at] is None:
        return None
    return Tensor(tuple(kept), builder.reduce("add", body, [axis for axis in axes if axis not in kept]))


@lowers(aten.native_layer_norm_backward)
def layer_norm(
    builder: Builder,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Size],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    *_: Any,
) -> tuple[Any, ...]:
    over, slope = x.axes[x.rank - len(shape) :], widen(grad.at(x.axes))
    inverse = cast(scale.at(x.axes), slope.dtype)
    normal = (widen(x.value) - cast(mean.at(x.axes), slope.dtype)) * inverse
    scaled = affine(slope, weight, None, over)
    centred = scaled - average(builder, scaled, over) - normal * average(builder, scaled * normal, over)
    sums = (_summed(builder, at, body, x.axes, over) for at, body in ((1, slope * normal), (2, slope)))
    return centred * inverse, *sums


@lowers(aten.native_group_norm_backward)
def group_norm(
    builder: Builder, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *args: Any
) -> tuple[Any, ...]:
    """One pass sums each channel of each sample. The groups' sums and the weights' follow from those."""
    *_, groups, _ = args
    sample, channel, *space = x.axes
    group, member = group_axes(channel, groups)
    slope, own_group = widen(grad.at(x.axes)), [sample.index, channel.index // member.extent]
    inverse = cast(scale.at(own_group), slope.dtype)
    normal = (widen(x.value) - cast(mean.at(own_group), slope.dtype)) * inverse
    tilt, level = (builder.reduce("add", body, space) for body in (slope * normal, slope))

    def group_mean(total: Value) -> Value:
        weighted = Tensor((sample, channel), affine(total, weight, None, [channel]))
        term = weighted.at([sample, group.index * member.extent + member.index])
        quotient = builder.reduce("add", term, [member]) / index_value(volume([member, *space]), slope.dtype)
        return Tensor((sample, group), quotient).at(own_group)

    centred = affine(slope, weight, None, [channel]) - group_mean(level) - normal * group_mean(tilt)
    sums = (_summed(builder, at, body, [sample], [channel]) for at, body in ((1, tilt), (2, level)))
    return centred * inverse, *sums


@lowers(aten.native_batch_norm_backward)
def batch_norm(
    builder: Builder,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    saved_mean: Tensor,
    saved_scale: Tensor,
    training: bool,
    eps: Operand,
    _: Sequence[bool],
) -> tuple[Value, Tensor, Tensor]:
    channel, over, slope = x.axes[1], x.axes[:1] + x.axes[2:], widen(grad.at(x.axes))
    statistics = (saved_mean, saved_scale) if training else (running_mean, running_variance)
    mean, inverse = (cast(statistic.at([channel]), slope.dtype) for statistic in statistics)
    inverse = inverse if training else inverse_deviation(builder, inverse, eps)
    deviation = widen(x.value) - mean
    level, tilt = (builder.reduce("add", body, over) for body in (slope, slope * deviation))
    if training:
        count = index_value(volume(over), slope.dtype)
        slope = (
            slope - builder.share(level / count) - deviation * builder.share(tilt * inverse * inverse / count)
        )
    result = slope * builder.share(affine(inverse, weight, None, [channel]))
    return result, Tensor((channel,), tilt * inverse), Tensor((channel,), level)


@lowers(aten._weight_norm_interface_backward)
def weight_norm(
    builder: Builder, grad: Tensor, direction: Tensor, length: Tensor, norm: Tensor, dim: int
) -> tuple[Value, Tensor]:
    kept, slope, element = direction.axes[dim], widen(grad.at(direction.axes)), widen(direction.value)
    size, gain = (cast(tensor.at([kept] * tensor.rank), slope.dtype) for tensor in (norm, length))
    along = (
        builder.reduce("add", slope * element, [axis for axis in direction.axes if axis is not kept]) / size
    )
    return gain / size * (slope - element * (along / size)), Tensor((kept,), along)

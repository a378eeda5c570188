"""Softmax and the norms. They are plain reductions and elementwise ops, with no pattern in fusion."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuseline.ir import sizes
from fuseline.ir.index import Axis, Index, volume
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, cast, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Tensor, widen
from fuseline.lowering.rules.reductions import average, corrected_variance, squared_deviations, without
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten


def _softmax(zeroes_masked_rows: bool, builder: Builder, x: Tensor, dim: int, *_: Any) -> Value:
    over, body = x.along(dim), widen(cast(x.value, builder.dtype))
    peak = builder.reduce("maximum", body, over)
    weight = builder.share(op("exp", body - peak))
    share = weight * (1 / builder.reduce("add", weight, over))
    return where(op("eq", peak, -torch.inf), 0, share) if zeroes_masked_rows else share


lowers(aten._softmax)(partial(_softmax, False))
lowers(aten._safe_softmax)(partial(_softmax, True))


@lowers(aten._log_softmax)
def log_softmax(builder: Builder, x: Tensor, dim: int, half_to_float: bool) -> Value:
    over, body = x.along(dim), widen(x.value)
    shifted = body - builder.reduce("maximum", body, over)
    return shifted - op("log", builder.reduce("add", op("exp", shifted), over))


def _mean_and_variance(builder: Builder, body: Value, over: Sequence[Axis]) -> tuple[Value, Value]:
    rough = average(builder, body, over)
    error, variance = corrected_variance(builder, body - rough, over)
    return rough + error, variance


def _statistics(builder: Builder, body: Value, over: Sequence[Axis], eps: Operand) -> tuple[Value, Value]:
    """The mean and the inverse standard deviation."""
    mean, variance = _mean_and_variance(builder, body, over)
    return mean, inverse_deviation(builder, variance, eps)


def _moments(builder: Builder, body: Value, over: Sequence[Axis]) -> tuple[Value, Value]:
    """Like `squared_deviations`, but in one pass if float64 has enough digits for the cancellation."""
    if body.dtype == torch.float64:
        return squared_deviations(builder, body, over)
    if not builder.target.is_cpu(builder.device):  # most GPUs are slow in float64
        mean, variance = _mean_and_variance(builder, body, over)
        return builder.share(mean), variance * index_value(volume(over), body.dtype)
    wide = cast(body, torch.float64)
    total, squares = (builder.reduce("add", moment, over) for moment in (wide, wide * wide))
    mean = total / index_value(volume(over), torch.float64)
    spread = op("maximum", squares - total * mean, 0)
    return builder.share(cast(mean, body.dtype)), cast(spread, body.dtype)


def inverse_deviation(builder: Builder, variance: Value, eps: Operand) -> Value:
    return 1 / op("sqrt", variance + builder.element(eps, variance.dtype))


def affine(
    value: Value, weight: Tensor | None, bias: Tensor | None, position: Sequence[Axis | Index]
) -> Value:
    value = value if weight is None else value * cast(weight.at(position), value.dtype)
    return value if bias is None else value + cast(bias.at(position), value.dtype)


@lowers(aten.native_layer_norm)
def layer_norm(
    builder: Builder,
    x: Tensor,
    shape: Sequence[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Operand,
) -> tuple[Value, Tensor, Tensor]:
    over, body = x.axes[x.rank - len(shape) :], widen(x.value)
    mean, scale = _statistics(builder, body, over, eps)
    return affine((body - mean) * scale, weight, bias, over), without(x, over, mean), without(x, over, scale)


def group_axes(channel: Axis, groups: Size) -> tuple[Axis, Axis]:
    """An axis over the groups, and an axis over the channels in a group."""
    members = sizes.exact_quotient(channel.extent, groups)
    if members is None:
        raise CannotLower("the number of channels is not fixed")
    return Axis("i1", groups), Axis("member", members)


@lowers(aten.native_group_norm)
def group_norm(
    builder: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, *args: Any
) -> tuple[Value, Tensor, Tensor]:
    *_, groups, eps = args
    sample, channel, *space = x.axes
    group, member = group_axes(channel, groups)
    body = widen(x.at([sample, group.index * member.extent + member.index, *space]))
    over = [member, *space]
    if builder.target.is_cpu(builder.device) and builder.result.strides[1] == 1 and space:
        # A group's elements lie all over the image, so a second pass would find none of them in the cache.
        center, squares = _moments(builder, body, over)
        statistics = center, inverse_deviation(builder, squares / index_value(volume(over), body.dtype), eps)
    else:
        statistics = _statistics(builder, body, over, eps)
    mean, scale = (Tensor((sample, group), statistic) for statistic in statistics)
    own_group = [sample.index, channel.index // member.extent]
    return (
        affine((widen(x.value) - mean.at(own_group)) * scale.at(own_group), weight, bias, [channel]),
        mean,
        scale,
    )


def _batch_norm(
    builder: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: Operand,
    eps: Operand,
) -> tuple[Value | Tensor, ...]:
    """The result, the saved statistics, and the new running statistics if the op returns them."""
    channel, over, body = x.axes[1], x.axes[:1] + x.axes[2:], widen(x.value)
    running = [
        cast(tensor.at([channel]), body.dtype) for tensor in (running_mean, running_variance) if tensor
    ]
    if training:
        mean, squares = _moments(builder, body, over)
        scale = builder.share(
            inverse_deviation(builder, squares / index_value(volume(over), body.dtype), eps)
        )
        observed = (mean, squares / index_value(volume(over) - 1, body.dtype))
        rate = builder.element(momentum, body.dtype)
        running = [rate * new + (1 - rate) * old for new, old in zip(observed, running, strict=False)]
    else:
        mean, scale = running[0], inverse_deviation(builder, running[1], eps)
    result = affine(
        (body - mean) * builder.share(affine(scale, weight, None, [channel])), None, bias, [channel]
    )
    per_channel = (Tensor((channel,), statistic) for statistic in (mean, scale, *running))
    results: tuple[Value | Tensor, ...] = (result, *per_channel)
    return results[: len(builder.results)]


lowers(aten._native_batch_norm_legit_functional)(_batch_norm)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_in_eval(builder: Builder, *args: Any) -> tuple[Value | Tensor, ...]:
    return _batch_norm(builder, *args[:5], False, *args[5:])  # type: ignore[call-arg]


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_history(builder: Builder, *args: Any) -> tuple[Value | Tensor, ...]:
    return _batch_norm(builder, *args[:3], None, None, *args[3:])  # type: ignore[call-arg]

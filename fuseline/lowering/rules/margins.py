"""The margin losses over many classes, and their gradients."""

from typing import Any

import torch

from fuseline.ir.index import Axis, make_axes, volume
from fuseline.ir.values import Value, cast, checking, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Tensor, require_same_type, widen
from fuseline.lowering.rules.indexing import checked, looked_up
from fuseline.lowering.rules.ordering import partner_of
from fuseline.lowering.rules.reductions import AVERAGED, UNREDUCED
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten


def _as_matrix(x: Tensor) -> Tensor:
    """The scores, with a row for each sample and a column for each class."""
    if x.rank > 2 or x.is_empty:
        raise CannotLower("its shapes do not fit")
    axes = make_axes("i", (1, 1, *x.shape)[-2:])
    return Tensor(axes, x.at(axes))


def _divisor(x: Tensor, reduction: int, dtype: torch.dtype) -> Value:
    return index_value(volume(x.axes if reduction == AVERAGED else x.axes[1:]), dtype)


def _loss(builder: Builder, x: Tensor, terms: Value, reduction: int) -> Tensor:
    total = builder.reduce("add", terms, x.axes[1:] if reduction == UNREDUCED else x.axes)
    return Tensor(x.axes[:1] if reduction == UNREDUCED else (), total / _divisor(x, reduction, total.dtype))


def _gradient(x: Tensor, grad: Tensor, slope: Value, reduction: int) -> Tensor:
    return Tensor(x.axes, slope / _divisor(x, reduction, slope.dtype) * widen(grad.at(x.axes[:1])))


def _shortfalls(
    builder: Builder, x: Tensor, target: Tensor, p: Operand, margin: Operand, weight: Tensor | None
) -> tuple[Value, Value, Value | int]:
    """Whether the class is the target, by how much it comes within the margin, and the sample's weight."""
    sample, category = x.axes
    if p not in (1, 2) or target.dtype != torch.int64 or x.dtype.itemsize < 4:
        raise CannotLower("its arguments do not fit")
    builder.require_shape(target.shape or [1], [sample.extent])
    label = target.at([sample])
    chosen = checked(label, category.extent)
    gap = builder.element(margin, x.dtype) - looked_up(x, [sample.index, chosen]) + x.value
    is_target = op("eq", label, index_value(category))
    if weight is not None:
        require_same_type(x, weight)
        builder.require_shape(weight.shape or [1], [category.extent])
    return is_target, where((gap > 0) & ~is_target, gap, 0), 1 if weight is None else weight.at([chosen])


@lowers(aten.multi_margin_loss)
def one_label(
    builder: Builder,
    x: Tensor,
    target: Tensor,
    p: Operand = 1,
    margin: Operand = 1,
    weight: Tensor | None = None,
    reduction: int = AVERAGED,
) -> Tensor:
    x = _as_matrix(x)
    _, gap, share = _shortfalls(builder, x, target, p, margin, weight)
    return _loss(builder, x, where(gap > 0, (gap if p == 1 else gap * gap) * share, 0), reduction)


@lowers(aten.multi_margin_loss_backward)
def one_label_gradient(
    builder: Builder,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    p: Operand,
    margin: Operand,
    weight: Tensor | None = None,
    reduction: int = AVERAGED,
) -> Tensor:
    x = _as_matrix(x)
    is_target, gap, share = _shortfalls(builder, x, target, p, margin, weight)
    slope = where(gap > 0, (const(1, x.dtype) if p == 1 else gap * 2) * share, 0)
    return _gradient(x, grad, where(is_target, -builder.reduce("add", slope, x.axes[1:]), slope), reduction)


def _listings(builder: Builder, x: Tensor, target: Tensor) -> tuple[Tensor, Axis]:
    """How often each class is among the labels, which end at the first negative one; and a second class."""
    (sample, category), target = x.axes, _as_matrix(target)
    if target.dtype != torch.int64 or x.dtype.itemsize < 4:
        raise CannotLower("its arguments do not fit")
    builder.require_shape(target.shape, x.shape)
    other = partner_of(builder, category)
    label = target.at([sample, other])
    label = checking([checked(label + 1, category.extent + 1)], label)
    end = builder.reduce("minimum", where(label < 0, index_value(other), index_value(other.extent)), [other])
    is_listed = op("eq", label, index_value(category)) & (index_value(other) < end)
    return Tensor(x.axes, builder.reduce("add", cast(is_listed, x.dtype), [other])), other


@lowers(aten.multilabel_margin_loss_forward)
def many_labels(builder: Builder, x: Tensor, target: Tensor, reduction: int) -> tuple[Any, ...]:
    x = _as_matrix(x)
    times, other = _listings(builder, x, target)
    label = [x.axes[0], other]
    gap = 1 - x.at(label) + x.value
    terms = builder.reduce("add", where((gap > 0) & (times.at(label) > 0), gap * times.at(label), 0), [other])
    return _loss(builder, x, where(times.value > 0, 0, terms), reduction), Tensor(x.axes, times.value > 0)


@lowers(aten.multilabel_margin_loss_backward)
def many_labels_gradient(
    builder: Builder, grad: Tensor, x: Tensor, target: Tensor, reduction: int, _: Tensor
) -> Tensor:
    x = _as_matrix(x)
    times, other = _listings(builder, x, target)
    rival, its_times = x.at([x.axes[0], other]), times.at([x.axes[0], other])
    as_label = where((1 - x.value + rival > 0) & op("eq", its_times, 0), -times.value, 0)
    as_other = where(1 - rival + x.value > 0, its_times, 0)
    slope = builder.reduce("add", where(times.value > 0, as_label, as_other), [other])
    return _gradient(x, grad, slope, reduction)

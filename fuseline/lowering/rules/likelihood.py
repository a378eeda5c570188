"""The negative log likelihood loss and its gradient, and binary cross entropy."""

import torch

from fuseline.errors import Requirement
from fuseline.ir.index import Axis
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, cast, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Tensor, require_same_type, widen
from fuseline.lowering.rules.indexing import checked, looked_up
from fuseline.lowering.rules.reductions import AVERAGED, UNREDUCED, average
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.requirements import within

aten = torch.ops.aten

_LOWEST_LOG = -100  # where eager cuts binary cross entropy off


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def negative_log_likelihood(
    builder: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: Size
) -> tuple[Value, Value]:
    label = cast(target.value, torch.int64)
    counts = op("ne", label, builder.element(ignore_index, torch.int64))
    dim = min(1, x.rank - 1)
    builder.require_shape(target.shape, x.shape[:dim] + x.shape[dim + 1 :], broadcasts=x.rank == 1)
    if weight is not None:
        builder.require_shape(weight.shape, [x.shape[dim]])
    chosen = checked(where(counts, label, 0), x.shape[dim])
    position = [axis.index for axis in target.axes[: x.rank - 1]]
    picked = widen(looked_up(x, [*position[:dim], chosen, *position[dim:]]))
    share = const(1, picked.dtype) if weight is None else widen(weight.at([chosen]))
    loss = where(counts, -picked if weight is None else -picked * share, 0)
    if reduction == UNREDUCED and x.rank > 1:
        return loss, const(0, loss.dtype)
    total, total_weight = (
        builder.reduce("add", term, target.axes) for term in (loss, where(counts, share, 0))
    )
    return total / total_weight if reduction == AVERAGED else total, total_weight


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def likelihood_gradient(
    builder: Builder,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: Size,
    total_weight: Tensor,
) -> Value:
    """It uses a comparison instead of a scatter, so that it fuses into log softmax's gradient."""
    category = x.axes[min(1, x.rank - 1)]
    position = [Axis("i", 1), *(axis for axis in x.axes if axis is not category)]
    label, slope = cast(target.at(position), torch.int64), widen(grad.at(position))
    counts = op("ne", label, builder.element(ignore_index, torch.int64))
    slope = -(slope / widen(total_weight.value) if reduction == AVERAGED else slope)
    slope = slope if weight is None else slope * widen(weight.at([category]))
    # Twice as many 32-bit lanes fit in a vector.
    narrow = torch.int32 if builder.at_most(category.extent, 2**31 - 1) else torch.int64
    chosen = cast(where(counts, label, -1), narrow)
    return where(op("eq", chosen, index_value(category, narrow)), slope, 0)


@lowers(aten.binary_cross_entropy)
def binary_cross_entropy(
    builder: Builder, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = AVERAGED
) -> Value:
    require_same_type(x, target)
    if not x.dtype.is_floating_point:
        raise CannotLower(f"its probabilities are {x.dtype}")
    builder.require_shape(target.shape, x.shape)
    given = within(widen(x.value), 0, 1, Requirement.INPUT)
    wanted = within(widen(target.at(x.axes)), 0, 1, Requirement.TARGET)
    if_false, if_true = (op("maximum", log, _LOWEST_LOG) for log in (op("log1p", -given), op("log", given)))
    loss = (wanted - 1) * if_false - wanted * if_true
    if weight is not None:
        builder.require_shape(weight.shape, x.shape, broadcasts=True)
        loss = loss * cast(weight.at(x.axes), loss.dtype)
    if reduction == UNREDUCED:
        return loss
    return average(builder, loss, x.axes) if reduction == AVERAGED else builder.reduce("add", loss, x.axes)

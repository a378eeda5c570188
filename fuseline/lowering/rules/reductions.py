"""Reductions and scans over any axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuseline.ir import sizes
from fuseline.ir.index import ZERO, Axis, flat_index, volume
from fuseline.ir.values import Value, cast, index_value, op, where
from fuseline.lowering.builder import Builder, Operand, Tensor, widen
from fuseline.lowering.rules.elementwise import is_nan
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten

Dims = int | Sequence[int] | None

UNREDUCED, AVERAGED = 0, 1  # a loss's `reduction`; any other sums


def without(x: Tensor, over: Sequence[Axis], value: Value) -> Tensor:
    """A reduction's result. Lowering puts back any dimensions of length 1."""
    return Tensor(tuple(axis for axis in x.axes if axis not in over), value)


def average(builder: Builder, body: Value, over: Sequence[Axis]) -> Value:
    return builder.reduce("add", body, over) / index_value(volume(over), body.dtype)


def squared_deviations(builder: Builder, body: Value, over: Sequence[Axis]) -> tuple[Value, Value]:
    """The mean, and the sum of squares around it. Two passes do not cancel as one would."""
    mean = average(builder, body, over)
    return mean, builder.reduce("add", (body - mean) * (body - mean), over)


def corrected_variance(builder: Builder, deviation: Value, over: Sequence[Axis]) -> tuple[Value, Value]:
    """From the deviations around a rounded mean, that mean's error and the variance.

    Without the correction, the rounding error would be all that is left of equal elements.
    """
    error, square = (average(builder, term, over) for term in (deviation, deviation * deviation))
    return error, op("maximum", square - error * error, 0)


def _reduce(combiner: str, builder: Builder, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> Tensor:
    over = x.along(dims)
    return without(x, over, builder.reduce(combiner, widen(cast(x.value, builder.dtype)), over))


lowers(aten.sum)(partial(_reduce, "add"))
lowers(aten.prod)(partial(_reduce, "mul"))
lowers(aten.amax, aten.max.default)(partial(_reduce, "maximum"))
lowers(aten.amin, aten.min.default)(partial(_reduce, "minimum"))


@lowers(aten.mean)
def mean(builder: Builder, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> Tensor:
    over = x.along(dims)
    is_widened_directly = builder.dtype.itemsize == 2
    body = cast(x.value, torch.float32 if is_widened_directly else builder.dtype)
    return without(x, over, average(builder, body, over))


def _truth(is_any: bool, builder: Builder, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    over = () if dims == [] else x.along(dims)
    found = builder.reduce("maximum" if is_any else "minimum", widen(cast(x.value, torch.bool)), over)
    return without(x, over, found > 0)


lowers(aten.any)(partial(_truth, True))
lowers(aten.all)(partial(_truth, False))


def _extreme(
    combiner: str, builder: Builder, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """The extreme value and its first position, which takes a second sweep."""
    over, body = x.along(dim), widen(x.value)
    best = builder.reduce(combiner, body, over)
    dtype = torch.int32 if sizes.at_most(volume(over), 2**31 - 1) else torch.int64
    position = index_value(flat_index(over), dtype)
    candidate = where(op("eq", body, best) | is_nan(body), position, torch.iinfo(dtype).max)
    return without(x, over, best), without(x, over, builder.reduce("minimum", candidate, over))


lowers(aten.max.dim)(partial(_extreme, "maximum"))
lowers(aten.min.dim)(partial(_extreme, "minimum"))
lowers(aten.argmax)(lambda *args: _extreme("maximum", *args)[1])
lowers(aten.argmin)(lambda *args: _extreme("minimum", *args)[1])


def _spread(
    takes_root: bool,
    builder: Builder,
    x: Tensor,
    dims: Dims = None,
    *,
    correction: Operand | None = None,
    **_: Any,
) -> tuple[Tensor, ...]:
    over = x.along(dims)
    if x.dtype == torch.float64 or (x.is_empty and builder.target.is_cpu(builder.device)):
        mean, squares = squared_deviations(builder, cast(x.value, torch.float64), over)
    elif builder.target.is_cpu(builder.device):
        # As in eager, float64 keeps the squares of very large and very small numbers. Around the first
        # element it also has the digits for one pass.
        first = cast(x.at([ZERO if axis in over else axis for axis in x.axes]), torch.float64)
        first = where(op("abs", first) < torch.inf, first, 0)
        deviation = cast(x.value, torch.float64) - first
        error, variance = corrected_variance(builder, deviation, over)
        mean, squares = first + error, variance * index_value(volume(over), torch.float64)
    else:  # Most GPUs are slow in float64, so the elements are scaled into range instead.
        body = widen(x.value)
        unit = op("maximum", builder.reduce("maximum", op("abs", body), over), torch.finfo(body.dtype).tiny)
        mean = average(builder, body, over)
        scaled = corrected_variance(builder, (body - mean) * (1 / unit), over)[1]
        unit, scaled = cast(unit, torch.float64), cast(scaled, torch.float64)
        squares = scaled * unit * unit * index_value(volume(over), torch.float64)
    lost = builder.element(1 if correction is None else correction, torch.float64)
    variance = squares / op("maximum", index_value(volume(over), torch.float64) - lost, 0)
    results = (op("sqrt", variance) if takes_root else variance, mean)
    return tuple(without(x, over, result) for result in results[: len(builder.results)])


lowers(aten.var.correction, aten.var_mean.correction)(partial(_spread, False))
lowers(aten.std.correction, aten.std_mean.correction)(partial(_spread, True))


def _accumulate(combiner: str, builder: Builder, x: Tensor, dim: int, **_: Any) -> Value:
    body = widen(cast(x.value, builder.dtype))
    if builder.dtype == torch.float32 and builder.target.is_cpu(builder.device):
        body = cast(body, torch.float64)  # as eager does there
    return builder.scan(combiner, body, x.axes[dim]) if x.rank else body


lowers(aten.cumsum)(partial(_accumulate, "add"))
lowers(aten.cumprod)(partial(_accumulate, "mul"))
lowers(aten.logcumsumexp)(partial(_accumulate, "logaddexp"))


def _running_extreme(combiner: str, builder: Builder, x: Tensor, dim: int) -> tuple[Value, Value]:
    body, axis = widen(x.value), x.axes[dim] if x.rank else Axis("i0", 1)
    best = builder.scan(combiner, body, axis)
    position = where(op("eq", body, best) | is_nan(body), index_value(axis), 0)
    return best, builder.scan("maximum", position, axis)


lowers(aten.cummax)(partial(_running_extreme, "maximum"))
lowers(aten.cummin)(partial(_running_extreme, "minimum"))

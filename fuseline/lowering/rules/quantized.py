"""Quantizing and dequantizing: PyTorch's `quantized_decomposed` ops, and its fake quantization.

Each rule keeps eager's order of operations and its types, as a last bit can decide a rounding.
A dequantized value is `(cast(integer) - zero_point) * scale`, which products then look for.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuseline.errors import Requirement
from fuseline.ir import sizes
from fuseline.ir.index import Axis, Index, row_major, unravel
from fuseline.ir.values import Value, cast, const, op, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Tensor, widen
from fuseline.lowering.rules.promotion import is_constant
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.requirements import within

aten = torch.ops.aten


def _decomposed(*names: str) -> Any:
    """The ops' full names. The ops themselves only exist once something has imported their library."""
    return lowers(*(f"quantized_decomposed.{name}" for name in names))


def _promoted(name: str, a: Value, b: Value) -> Value:
    """A binary op, with the type promotion that eager applies to two tensors."""
    dtype = torch.promote_types(a.dtype, b.dtype)
    return cast(op(name, widen(cast(a, dtype)), widen(cast(b, dtype))), dtype)


def _reciprocal(builder: Builder, scale: Value) -> Value:
    if not scale.dtype.is_floating_point:
        scale = cast(scale, torch.float32)
    return builder.share(cast(1 / widen(scale), scale.dtype))


def _rounded(x: Value) -> Value:
    return cast(op("round", widen(x)), x.dtype)


def _clamped(builder: Builder, x: Value, low: Operand, high: Operand) -> Value:
    low_value, high_value = (widen(_scalar(builder, bound, x.dtype)) for bound in (low, high))
    return op("minimum", op("maximum", widen(x), low_value), high_value)


def _scalar(builder: Builder, operand: Operand, dtype: torch.dtype) -> Value:
    """A number, or the only element of a tensor."""
    if not isinstance(operand, Tensor):
        return builder.element(operand, dtype)
    builder.require_shape(operand.shape, [1] * operand.rank)
    return cast(operand.at(operand.axes), dtype)


def _of_channel(builder: Builder, x: Tensor, axis: int, vector: Tensor) -> Value:
    if not -x.rank <= axis < x.rank:
        raise CannotLower("its axis is out of range")
    builder.require_shape([sizes.product(vector.shape)], [x.shape[axis]], broadcasts=True)
    return _flat(vector, builder.axes[axis].index)


def _of_token(builder: Builder, x: Tensor, tensor: Tensor) -> Value:
    builder.require_shape(tensor.shape, x.shape, broadcasts=True)
    return tensor.at(builder.axes)


def _of_group(builder: Builder, x: Tensor, size: int, tensor: Tensor) -> Value:
    if x.rank != 2 or not isinstance(size, int) or size < 2:
        raise CannotLower("its groups do not fit")
    rows, columns = builder.axes
    is_one_group = builder.at_most(columns.extent, size)
    groups = 1 if is_one_group else sizes.rounded_up_quotient(columns.extent, size)
    if not is_one_group:
        builder.require_shape([columns.extent], [groups * size])
    builder.require_shape([sizes.product(tensor.shape)], [rows.extent * groups], broadcasts=True)
    return _flat(
        tensor,
        rows.index if is_one_group else row_major([rows.index, columns.index // size], [rows.extent, groups]),
    )


def _flat(tensor: Tensor, position: Index) -> Value:
    return tensor.at(unravel(position, tensor.shape))


def _in_float32(builder: Builder, x: Tensor) -> Value:
    if widen(x.value).dtype != torch.float32:
        raise CannotLower(f"it does not take {x.dtype}")
    return builder.element(x, torch.float32)


def _require_range(dtype: torch.dtype, *limits: Operand) -> None:
    known = [limit for limit in limits if isinstance(limit, int)]
    if dtype.is_floating_point or not all(
        torch.iinfo(dtype).min <= limit <= torch.iinfo(dtype).max for limit in known
    ):
        raise CannotLower(f"its range does not fit {dtype}")


def _dequantized(integer: Value, zero_point: Value | None, scale: Value) -> Value:
    if zero_point is None:
        return _promoted("mul", integer, scale)
    dtype = torch.promote_types(integer.dtype, zero_point.dtype)
    result = torch.promote_types(dtype, scale.dtype)
    if integer.dtype.itemsize <= 2 and dtype.itemsize >= 4 and result.itemsize >= 4 and dtype != result:
        integer, zero_point = cast(integer, result), cast(zero_point, result)  # the difference is exact
    return _promoted("mul", _promoted("sub", integer, zero_point), scale)


@_decomposed("quantize_per_tensor")
def quantize_per_tensor(
    builder: Builder, x: Tensor, scale: Operand, zero_point: Operand, low: Operand, high: Operand, *_: Any
) -> Value:
    _require_range(builder.dtype, low, high)
    if isinstance(scale, float | int):
        if scale == 0:
            raise CannotLower("its scale is zero")
        inverse: Value = const(1 / scale, torch.float32)
    else:
        inverse = builder.share(cast(1 / _scalar(builder, scale, torch.float64), torch.float32))
    steps, shift = op("round", _in_float32(builder, x) * inverse), _scalar(builder, zero_point, torch.float32)
    return _clamped(builder, steps if is_constant(shift, 0) else steps + shift, low, high)


@_decomposed("dequantize_per_tensor")
def dequantize_per_tensor(
    builder: Builder, x: Tensor, scale: Operand, zero_point: Operand, *rest: Any, **_: Any
) -> Value:
    if x.dtype != rest[2]:
        raise CannotLower("its types differ")
    value, shift = builder.element(x, builder.dtype), _scalar(builder, zero_point, builder.dtype)
    value = widen(value if is_constant(shift, 0) else _promoted("sub", value, shift))
    return value * _scalar(builder, scale, value.dtype)


@_decomposed("quantize_per_channel")
def quantize_per_channel(
    builder: Builder, x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, *_: Any
) -> Value:
    _require_range(builder.dtype, low, high)
    scale, zero_point = (_of_channel(builder, x, axis, table) for table in (scales, zero_points))
    steps = _rounded(_promoted("mul", _in_float32(builder, x), _reciprocal(builder, scale)))
    return _clamped(builder, _promoted("add", steps, zero_point), low, high)


@_decomposed("dequantize_per_channel")
def dequantize_per_channel(
    builder: Builder, x: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: Any, **__: Any
) -> Value:
    of = partial(_of_channel, builder, x, axis)
    return _dequantized(x.at(builder.axes), of(zero_points) if zero_points else None, of(scales))


def _shifted_then_rounded(
    builder: Builder, x: Tensor, scale: Value, zero_point: Value, low: int, high: int
) -> Value:
    scaled = _promoted("mul", x.at(builder.axes), _reciprocal(builder, scale))
    return _clamped(builder, _rounded(_promoted("add", scaled, zero_point)), low, high)


@_decomposed("quantize_per_token")
def quantize_per_token(
    builder: Builder, x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, *_: Any
) -> Value:
    of = partial(_of_token, builder, x)
    return _shifted_then_rounded(builder, x, of(scales), of(zero_points), low, high)


@_decomposed("dequantize_per_token")
def dequantize_per_token(builder: Builder, x: Tensor, scales: Tensor, zero_points: Tensor, *_: Any) -> Value:
    of = partial(_of_token, builder, x)
    return _dequantized(x.at(builder.axes), of(zero_points), of(scales))


@_decomposed("quantize_per_channel_group")
def quantize_per_group(
    builder: Builder, x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, _: Any, size: int
) -> Value:
    of = partial(_of_group, builder, x, size)
    return _shifted_then_rounded(builder, x, of(scales), of(zero_points), low, high)


@_decomposed("dequantize_per_channel_group")
def dequantize_per_group(
    builder: Builder, x: Tensor, scales: Tensor, zero_points: Tensor | None, *rest: Any
) -> Value:
    of = partial(_of_group, builder, x, rest[3])
    return _dequantized(x.at(builder.axes), of(zero_points) if zero_points else None, of(scales))


_decomposed("convert_element_type")(lambda builder, x, dtype: builder.element(x, dtype))


def _extremes(builder: Builder, x: Tensor, over: Sequence[Axis]) -> tuple[Value, Value]:
    """The least and the greatest of the elements and zero."""
    if x.is_empty or x.dtype != torch.float32:
        raise CannotLower("it is compiled for float32 tensors with elements")
    low, high = (op(name, builder.reduce(name, x.value, over), 0) for name in ("minimum", "maximum"))
    return low, high


@_decomposed("choose_qparams")
def choose_affine(
    builder: Builder, x: Tensor, low: int, high: int, eps: float, *_: Any
) -> tuple[Value, Value]:
    least, greatest = _extremes(builder, x, x.axes)
    scale = builder.share(op("maximum", (greatest - least) / (high - low), eps))
    return scale, _clamped(builder, low - op("round", least / scale), low, high)


@_decomposed("choose_qparams_symmetric")
def choose_symmetric(
    builder: Builder, x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Value, Value]:
    least, greatest = _extremes(builder, x, x.axes)
    scale = op("maximum", op("maximum", -least, greatest) / ((high - low) / 2), eps)
    return scale, const(128 if dtype == torch.uint8 else 0, torch.int64)


@_decomposed("choose_qparams_per_token_asymmetric")
def choose_affine_per_token(builder: Builder, x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    least, greatest = _extremes(builder, x, x.axes[-1:])
    scale = builder.share(op("maximum", (greatest - least) / 255, torch.finfo(torch.float32).eps))
    below, above = least / scale, greatest / scale
    zero_point = where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
    zero_point = op("round", _clamped(builder, zero_point, -128, 127))
    return Tensor(x.axes[:-1], scale), Tensor(x.axes[:-1], zero_point)


@_decomposed("choose_qparams_per_token")
def choose_symmetric_per_token(builder: Builder, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if dtype != torch.int8 or x.is_empty or not x.dtype.is_floating_point:
        raise CannotLower("it takes floats with elements, for int8")
    peak = builder.reduce("maximum", op("abs", widen(x.value)), x.axes[-1:])
    scale = op("maximum", peak, widen(const(1e-5, builder.dtype))) / 127
    return Tensor(x.axes[:-1], scale), Tensor(x.axes[:-1], const(0, builder.dtype))


def _fake(steps: Value, zero_point: Value, scale: Value, low: int, high: int) -> tuple[Value, Value]:
    """The rounded value, and whether it was in range. As in eager, NaN becomes the lowest."""
    is_above_low, is_below_high = steps >= low, steps <= high
    clamped = where(is_above_low, where(is_below_high, steps, high), low)
    return (cast(clamped, scale.dtype) - cast(zero_point, scale.dtype)) * scale, is_above_low & is_below_high


def _scaled(builder: Builder, x: Tensor, scale: Value, low: int, high: int) -> Value:
    if not x.dtype.is_floating_point or low > high:
        raise CannotLower("it takes floats, and a range that is not empty")
    value = widen(x.at(builder.axes))
    return value * cast(_reciprocal(builder, scale), value.dtype)


@lowers(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_per_tensor(
    builder: Builder, x: Tensor, scale: Operand, zero_point: Operand, low: int, high: int
) -> tuple[Value, Value]:
    if isinstance(zero_point, int) and not low <= zero_point <= high:
        raise CannotLower("its zero point is out of range")
    step = _scalar(builder, scale, torch.float32)
    steps = op("round", _scaled(builder, x, step, low, high))
    shift = cast(_scalar(builder, zero_point, torch.int32), steps.dtype)
    return _fake(steps + shift, shift, step, low, high)


@lowers(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def fake_per_tensor_if_enabled(
    builder: Builder, x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, low: int, high: int
) -> tuple[Value, Value]:
    rounded, is_inside = fake_per_tensor(builder, x, scale, zero_point, low, high)
    is_on = _scalar(builder, enabled, torch.bool)
    return where(is_on, cast(rounded, x.dtype), x.at(builder.axes)), where(is_on, is_inside, True)


@lowers(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_per_channel(
    builder: Builder, x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int
) -> tuple[Value, Value]:
    takes_zero_points = zero_points.dtype in (torch.int32, torch.float32, torch.float16)
    if scales.dtype not in (torch.float32, torch.bfloat16) or not takes_zero_points:
        raise CannotLower("its scales or zero points are of another type")
    for table in (scales, zero_points):
        builder.require_shape(table.shape, x.shape[axis:][:1])
    if not zero_points.dtype.is_floating_point:
        in_range = within(zero_points.value, low, high, Requirement.ZERO_POINT)
        zero_points = Tensor(zero_points.axes, builder.share(in_range))
    scale, shift = (
        cast(_of_channel(builder, x, axis, table), torch.float32) for table in (scales, zero_points)
    )
    scaled = _scaled(builder, x, scale, low, high)
    shift = cast(shift, scaled.dtype)
    if zero_points.dtype.is_floating_point:
        steps = op("round", cast(shift + scaled, torch.float32))
        return _fake(steps, shift, cast(scale, torch.float64), low, high)
    return _fake(op("round", scaled) + shift, shift, cast(scale, scaled.dtype), low, high)

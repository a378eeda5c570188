"""Arithmetic, comparisons, logic and conversions."""

import math
from functools import partial
from typing import Any

import torch

from fuseline.ir.scalar_ops import NUMBERS
from fuseline.ir.values import Const, Value, cast, const, op, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Tensor, widen
from fuseline.lowering.rules.promotion import Formula, apply_formula, elementwise, is_constant
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.requirements import filler

aten = torch.ops.aten

for _name in (
    *("neg", "abs", "maximum", "minimum", "copysign", "sqrt", "exp", "exp2", "expm1", "erf", "erfc"),
    *("log", "log1p", "log2", "log10", "lgamma", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "hypot"),
):
    elementwise(getattr(aten, _name))(partial(op, _name))

elementwise(aten.reciprocal)(lambda x: 1 / x)
elementwise(aten.rsqrt)(lambda x: 1 / op("sqrt", x))
elementwise(aten.mul, scalars="wide")(lambda a, b: a * b)
elementwise(aten.addcmul, scalars="wide")(lambda x, a, b, value=1: x + value * a * b)
elementwise(aten.addcdiv, scalars="wide")(lambda x, a, b, value=1: x + value * a / b)
elementwise("prims.fma", scalars="wide")(lambda a, b, c: add(c, a, b))  # Dynamo defines it when it needs it
elementwise(aten.clamp_min, scalars="checked")(partial(op, "maximum"))
elementwise(aten.clamp_max, scalars="checked")(partial(op, "minimum"))
elementwise(aten.bitwise_left_shift, aten.__lshift__)(partial(op, "shift_left"))
elementwise(aten.bitwise_right_shift, aten.__rshift__)(partial(op, "shift_right"))

elementwise(aten.eq, compares=True)(partial(op, "eq"))
elementwise(aten.ne, compares=True)(partial(op, "ne"))
elementwise(aten.lt, compares=True)(lambda a, b: a < b)
elementwise(aten.le, compares=True)(lambda a, b: a <= b)
elementwise(aten.gt, compares=True)(lambda a, b: a > b)
elementwise(aten.ge, compares=True)(lambda a, b: a >= b)


@elementwise(aten.sign, aten.sgn)
def sign(x: Value) -> Value:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@elementwise(aten.isnan, compares=True)
def is_nan(x: Value) -> Value:
    return op("ne", x, x) if x.dtype.is_floating_point else const(False, torch.bool)


@elementwise(aten.isinf, compares=True)
def is_infinite(x: Value) -> Value:
    return op("eq", op("abs", x), torch.inf) if x.dtype.is_floating_point else const(False, torch.bool)


@lowers(aten.nan_to_num)
def replace_non_finite(
    builder: Builder,
    x: Tensor,
    nan: Operand | None = None,
    high: Operand | None = None,
    low: Operand | None = None,
) -> Value:
    if not x.dtype.is_floating_point:
        return x.value
    result, limits = x.value, torch.finfo(x.dtype)
    for infinity, given, default in ((math.inf, high, limits.max), (-math.inf, low, limits.min)):
        if given != infinity:
            stand_in = builder.element(default if given is None else given, x.dtype)
            result = where(op("eq", widen(x.value), infinity), stand_in, result)
    return where(is_nan(widen(x.value)), builder.element(0 if nan is None else nan, x.dtype), result)


elementwise(aten.fmax)(lambda a, b: where(is_nan(a) | (a < b), b, a))
elementwise(aten.fmin)(lambda a, b: where(is_nan(a) | (a > b), b, a))
elementwise(aten.angle)(lambda x: where(is_nan(x), x, where(x < 0, const(math.pi, x.dtype), 0)))


@elementwise(aten.add)
def add(a: Value, b: Value, alpha: Value | int = 1) -> Value:
    if is_constant(alpha, 1):
        return a + b
    return op("muladd", b, alpha, a) if a.dtype.is_floating_point else a + b * alpha


@elementwise(aten.sub)
def subtract(a: Value, b: Value, alpha: Value | int = 1) -> Value:
    return a - b if is_constant(alpha, 1) else add(a, b, -alpha)


elementwise(aten.rsub)(lambda a, b, alpha=1: subtract(b, a, alpha))


def _rounded(name: str, x: Value) -> Value:
    return op(name, x) if x.dtype.is_floating_point else x


for _name in ("floor", "ceil", "trunc", "round"):
    elementwise(getattr(aten, _name).default)(partial(_rounded, _name))


@lowers(aten.round.decimals)
def round_to_decimals(builder: Builder, x: Tensor, *, decimals: int) -> Value:
    if not x.dtype.is_floating_point or not isinstance(decimals, int) or abs(decimals) > 300:
        raise CannotLower("it rounds integers, or to too many digits")
    value, scale = widen(x.value), 10.0 ** abs(decimals)
    return op("round", value / scale) * scale if decimals < 0 else op("round", value * scale) / scale


@elementwise(aten.fmod)
def truncated_remainder(a: Value, b: Value) -> Value:
    return op("fmod" if a.dtype.is_floating_point else "remainder", a, b)


def _signs_differ(rest: Value, divisor: Value) -> Value:
    return op("ne", rest, 0) & op("bit_xor", rest < 0, divisor < 0)


@elementwise(aten.remainder)
def floored_remainder(a: Value, b: Value) -> Value:
    rest = truncated_remainder(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def floored_quotient(a: Value, b: Value, rounded: Formula = lambda x: x) -> Value:
    rest = truncated_remainder(a, b)
    borrow = cast(_signs_differ(rest, b), a.dtype)
    if not a.dtype.is_floating_point:
        return op("quotient", a, b) - borrow
    # floor(a / b) is wrong where the division rounds up to a whole number.
    nearly_whole = rounded(rounded(rounded(a - rest) / b) - borrow)
    below = op("floor", nearly_whole)
    whole = where(nearly_whole - below > 0.5, below + 1, below)
    return where(op("eq", b, 0), a / b, where(op("eq", nearly_whole, 0), op("copysign", 0, a / b), whole))


@lowers(aten.div)
def divide(builder: Builder, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    """In half precision eager rounds each step, unless it divides by one number."""
    is_narrow = isinstance(b, Tensor) and bool(b.value.axes)

    def rounded(x: Value) -> Value:
        return widen(cast(x, builder.dtype)) if is_narrow else x

    def quotient(a: Value, b: Value) -> Value:
        if rounding_mode == "floor":
            return floored_quotient(a, b, rounded)
        if rounding_mode == "trunc":
            return op("trunc", rounded(a / b)) if a.dtype.is_floating_point else op("quotient", a, b)
        return a / b

    return apply_formula(quotient, "wide", False, builder, a, b)


lowers(aten.floor_divide)(partial(divide, rounding_mode="floor"))


@elementwise(aten.pow)
def power(x: Value, exponent: Value) -> Value:
    known = exponent.number if isinstance(exponent, Const) else None
    if known in (0, 1, 2, 3):
        return (const(1, x.dtype), x, x * x, x * x * x)[int(known)]
    if not x.dtype.is_floating_point:
        if known is not None and known < 0:
            raise CannotLower("an integer to a negative power")
        return op("power", x, exponent)
    if known in (0.5, -0.5):
        return op("sqrt", x) if known > 0 else 1 / op("sqrt", x)
    if known in (-1, -2):
        return 1 / (x if known == -1 else x * x)
    return op("pow", x, exponent)


@elementwise(aten.clamp, scalars="checked")
def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else op("maximum", x, min)
    return x if max is None else op("minimum", x, max)


elementwise(aten.hardtanh, scalars="checked")(lambda x, low=-1, high=1: clamp(x, low, high))


@elementwise(aten.lerp, scalars="wide")
def interpolate(start: Value, end: Value, weight: Value) -> Value:
    is_near_start = op("abs", weight) < 0.5
    return op(
        "muladd", where(is_near_start, weight, weight - 1), end - start, where(is_near_start, start, end)
    )


def _logic(name: str, dtype: torch.dtype | None, builder: Builder, *operands: Operand) -> Value:
    """The rule for a bitwise op in the result's type, or with `dtype` for a logical op."""
    if dtype is None and builder.dtype.is_floating_point:
        raise CannotLower("an operand is not an integer")
    values = [builder.element(operand, dtype or builder.dtype) for operand in operands]
    is_wide = values[0].dtype in NUMBERS or values[0].dtype == torch.bool
    return op(name, *(values if is_wide else (cast(value, torch.int32) for value in values)))


for _name in ("and", "or", "xor", "not"):
    lowers(getattr(aten, f"bitwise_{_name}"))(partial(_logic, f"bit_{_name}", None))
    lowers(getattr(aten, f"logical_{_name}"))(partial(_logic, f"bit_{_name}", torch.bool))


@lowers(aten.where.self, torch.ops.prims.where)
def select(builder: Builder, condition: Tensor, then: Operand, otherwise: Operand) -> Value:
    chosen = (builder.element(branch, builder.dtype) for branch in (then, otherwise))
    return where(builder.element(condition, torch.bool), *chosen)


@lowers(aten.masked_fill)
def masked_fill(builder: Builder, x: Tensor, mask: Tensor, value: Operand) -> Value:
    return select(builder, mask, filler(builder, value, x.dtype), x)


@lowers(aten.clone, aten._to_copy, aten.lift_fresh_copy, torch.ops.prims.convert_element_type)
def convert(builder: Builder, x: Tensor, *_: Any, pin_memory: bool = False, **__: Any) -> Value:
    if pin_memory:
        raise CannotLower("pinned memory")
    return builder.element(x, builder.dtype)


lowers(aten.copy)(lambda builder, _, source, non_blocking=False: builder.element(source, builder.dtype))

"""Ops on how floating-point numbers are encoded."""

import math

import torch

from fuseline.ir.scalar_ops import NUMBERS
from fuseline.ir.values import Value, cast, const, op, where
from fuseline.lowering.builder import Builder, CannotLower, Tensor, widen
from fuseline.lowering.rules.elementwise import is_nan
from fuseline.lowering.rules.promotion import elementwise
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten

elementwise(aten.signbit, compares=True)(lambda x: (op("bitcast", x) if x.dtype.is_floating_point else x) < 0)


@lowers(aten.view_copy.dtype)
def reinterpret(builder: Builder, x: Tensor, dtype: torch.dtype) -> Value:
    if x.dtype.itemsize == dtype.itemsize and torch.bool not in (x.dtype, dtype):
        if x.dtype == dtype or not (x.dtype.is_floating_point or dtype.is_floating_point):
            return x.value
        if x.dtype in NUMBERS:
            return op("bitcast", x.value)
    raise CannotLower(f"it reads {x.dtype} as {dtype}")


@lowers(aten.nextafter)
def next_after(builder: Builder, *operands: Tensor) -> Value:
    if builder.dtype not in NUMBERS:
        raise CannotLower("its steps are in half precision")
    return neighbour(*(builder.element(operand, builder.dtype) for operand in operands))


def neighbour(x: Value, goal: Value) -> Value:
    """The next number from `x` toward the goal."""
    bits = op("bitcast", op("abs", x))
    is_outward = where(x > 0, goal > x, goal < x) | op("eq", x, 0)
    size = op("bitcast", where(is_outward, bits + 1, bits - 1))
    stepped = op("copysign", size, where(op("eq", x, 0), goal, x))
    return where(is_nan(x) | is_nan(goal), math.nan, where(op("eq", x, goal), goal, stepped))


@lowers(aten.frexp.Tensor)
def fraction_and_exponent(builder: Builder, operand: Tensor) -> tuple[Value, Value]:
    x = widen(operand.value)
    limits = torch.finfo(x.dtype)
    digits, of_half = -int(math.log2(limits.eps)), -int(math.log2(limits.tiny))  # the field that 0.5 has
    is_subnormal = op("abs", x) < limits.tiny
    bits = op("bitcast", op("abs", where(is_subnormal, x / limits.eps, x)))
    fraction = op("copysign", op("bitcast", (bits & (2**digits - 1)) | (of_half << digits)), x)
    exponent = op("shift_right", bits, digits) - of_half - cast(is_subnormal, bits.dtype) * digits
    is_ordinary = op("ne", x, 0) & (op("abs", x) < math.inf)
    return where(is_ordinary, fraction, x), where(is_ordinary, exponent, 0)


@lowers(aten.ldexp.Tensor)
def times_power_of_two(builder: Builder, x: Tensor, exponent: Tensor) -> Value:
    """An integer's power is applied in two halves, as it may be out of range where the result is not."""
    if exponent.dtype.is_floating_point or not x.dtype.is_floating_point:
        base, power = (widen(builder.element(operand, builder.dtype)) for operand in (x, exponent))
        return base * widen(cast(op("pow", const(2, power.dtype), power), builder.dtype))
    whole = op("minimum", op("maximum", builder.element(exponent, torch.int64), -2044), 2046)
    half = op("shift_right", whole, 1)
    first, second = (op("bitcast", (part + 1023) * 2**52) for part in (half, whole - half))
    return builder.element(x, torch.float64) * first * second

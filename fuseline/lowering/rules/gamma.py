"""The derivatives of the logarithm of the gamma function, and Hurwitz's zeta function.

Each sums its first terms, and the rest by the Euler-Maclaurin formula, in float64.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import torch

from fuseline.ir.values import Value, cast, const, op, where
from fuseline.lowering.builder import Builder, CannotLower, Tensor
from fuseline.lowering.rules.promotion import elementwise
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4 and so on
_TERMS = 10
_HIGHEST_ORDER = 20


def _total(terms: list[Value]) -> Value:
    return reduce(operator.add, reversed(terms))


def _zeta(s: Value | int, q: Value, inverse_power: Callable[[Value], Value]) -> Value:
    """The sum of (q + k) ** -s over all k from 0, for a positive q."""
    end = q + _TERMS
    factor, corrections = s / end, [end / (s - 1), const(0.5, q.dtype)]
    for k, number in enumerate(_BERNOULLI, 1):
        corrections.append(factor * (number / math.factorial(2 * k)))
        factor = factor * ((s + (2 * k - 1)) * (s + 2 * k) / (end * end))
    last = inverse_power(end)
    rest = where(op("eq", last, 0), 0, last * _total(corrections))
    return _total([*(inverse_power(q + k) for k in range(_TERMS)), rest])


def _inverse_power(exponent: int, x: Value) -> Value:
    if exponent == 1:
        return 1 / x
    root = _inverse_power(exponent // 2, x)
    return root * root * (1 / x) if exponent % 2 else root * root


def _continued_zeta(
    s: Value | int, q: Value, inverse_power: Callable[[Value], Value], sign: Value | int
) -> Value:
    """Zeta for a whole s and any q. `sign` is (-1) ** s: the negative terms are a difference of two sums."""
    fraction = q - op("floor", q)
    positive = _zeta(s, where(q > 0, q, fraction), inverse_power)
    negative = _zeta(s, 1 - fraction, inverse_power) - _zeta(s, 1 - q, inverse_power)
    return where(q > 0, positive, where(op("eq", op("floor", q), q), math.inf, positive + negative * sign))


@elementwise(aten.special_zeta)
def zeta(exponent: Value, shift: Value) -> Value:
    s, q = cast(exponent, torch.float64), cast(shift, torch.float64)
    sign = where(op("eq", op("floor", s * 0.5), s * 0.5), const(1, s.dtype), -1)
    total = _continued_zeta(s, q, lambda x: op("exp", -s * op("log", x)), sign)
    is_undefined = (s < 1) | ((q < 0) & op("ne", op("floor", q), q) & op("ne", op("floor", s), s))
    return where(op("eq", s, 1), math.inf, where(is_undefined, math.nan, total))


def _angle(x: Value) -> Value:
    """Pi times x, reduced by whole periods of the tangent."""
    return (x - op("round", x)) * math.pi


@elementwise(aten.digamma)
def digamma(given: Value) -> Value:
    x = cast(given, torch.float64)
    mirrored = where(x < 0, 1 - x, x)
    end = mirrored + _TERMS
    inverse_square, series = 1 / (end * end), const(0, x.dtype)
    for k, number in reversed(list(enumerate(_BERNOULLI, 1))):
        series = (series + number / (2 * k)) * inverse_square
    steps = _total([1 / mirrored, *(1 / (mirrored + k) for k in range(1, _TERMS))])
    value = op("log", end) - 0.5 / end - series - steps
    angle = cast(_angle(x), given.dtype)
    reflected = value - math.pi * cast(op("cos", angle) / op("sin", angle), x.dtype)
    return where(x < 0, where(op("eq", op("floor", x), x), math.nan, reflected), value)


@lowers(aten.polygamma)
def polygamma(builder: Builder, order: int, operand: Tensor) -> Value:
    if not isinstance(order, int) or not 0 <= order <= _HIGHEST_ORDER:
        raise CannotLower(f"its order is not from 0 to {_HIGHEST_ORDER}")
    given = builder.element(operand, torch.float64 if builder.dtype == torch.float64 else torch.float32)
    if order == 0:
        return digamma(given)
    x, s = cast(given, torch.float64), order + 1
    inverse_power = partial(_inverse_power, s)
    if order > 1:
        return _continued_zeta(s, x, inverse_power, (-1) ** s) * ((-1.0) ** s * math.factorial(order))
    # Eager rounds pi * x before it takes the sine, so that it has no poles below zero.
    value, sine = _zeta(s, where(x < 0.5, 1 - x, x), inverse_power), cast(op("sin", given * math.pi), x.dtype)
    return where(x < 0.5, math.pi**2 / (sine * sine) - value, value)

"""Relatives of the error function, and Bessel functions.

Each is a smooth part, fitted to PyTorch's own function in float64, times what grows or decays.
"""

import math
from functools import cache, partial

import torch
from torch import Tensor, special

from fuseline.ir.values import Value, cast, const, op, where
from fuseline.lowering.rules.fitting import Function, on_half_line, on_interval
from fuseline.lowering.rules.promotion import elementwise

aten = torch.ops.aten

_ROOT_HALF = math.sqrt(0.5)


def _flat_erfcx(x: Tensor) -> Tensor:
    return special.erfcx(x) * (1 + x)


def _scaled_tail(size: Value) -> Value:
    """erfcx, for an argument that is not negative."""
    return on_half_line(_flat_erfcx, size, 3) / (1 + size)


@elementwise(aten.special_erfcx)
def scaled_complement(x: Value) -> Value:
    tail, wide = _scaled_tail(op("abs", x)), cast(x, torch.float64)
    return where(x < 0, cast(op("exp", wide * wide), x.dtype) * 2 - tail, tail)


@elementwise(aten.special_log_ndtr)
def log_normal_distribution(x: Value) -> Value:
    half_tail, decay = _scaled_tail(op("abs", x) * _ROOT_HALF) * 0.5, x * x * -0.5
    return where(x < 0, op("log", half_tail) + decay, op("log1p", -half_tail * op("exp", decay)))


def _central_quantile(w: Tensor) -> Tensor:
    y = (-(-w).expm1()).sqrt()
    return y.erfinv() / y


def _outer_quantile(log_w: Tensor) -> Tensor:
    gap = (-log_w.exp()).exp()
    return special.ndtri(gap / (2 + 2 * (1 - gap).sqrt())) * -_ROOT_HALF / (log_w / 2).exp()


def _inverse_error(y: Value, gap: Value) -> Value:
    """erfinv(y), given 1 - y * y without cancellation. It is smooth in w, the logarithm of that."""
    w, turn, end = -op("log", gap), 4, 700 if y.dtype == torch.float64 else 105
    outer = on_interval(_outer_quantile, op("log", w), math.log(turn), math.log(end)) * op("sqrt", w)
    outer = op("copysign", where(op("eq", gap, 0), math.inf, outer), y)
    return where(w < turn, on_interval(_central_quantile, w, 0, turn) * y, where(gap < 0, math.nan, outer))


elementwise(aten.erfinv)(lambda y: _inverse_error(y, (1 - y) * (1 + y)))
elementwise(aten.special_ndtri)(lambda p: _inverse_error(p * 2 - 1, p * (1 - p) * 4) * math.sqrt(2))


def _flat_i0(x: Tensor) -> Tensor:
    return special.i0e(x) * (1 + 4 * x).sqrt()


def _flat_i1(x: Tensor) -> Tensor:
    return special.i1e(x) * (1 + x) ** 1.5 / x


@elementwise(aten.special_i0e)
def scaled_i0(x: Value) -> Value:
    size = op("abs", x)
    return on_half_line(_flat_i0, size, 5) / op("sqrt", 0.25 + size) * 0.5


@elementwise(aten.special_i1e)
def scaled_i1(x: Value) -> Value:
    size = op("abs", x)
    share = where(size < math.inf, x / (1 + size), op("copysign", 1, x))
    return on_half_line(_flat_i1, size, 5) * share / op("sqrt", 1 + size)


def _modified_first(order: int, x: Value) -> Value:
    return (scaled_i1 if order else scaled_i0)(x) * op("exp", op("abs", x))


elementwise(aten.i0, aten.special_modified_bessel_i0)(partial(_modified_first, 0))
elementwise(aten.special_i1, aten.special_modified_bessel_i1)(partial(_modified_first, 1))


@cache
def _modified_parts(order: int) -> tuple[Function, Function]:
    """Two smooth parts of K: near zero, K less its logarithm and pole; beyond, its scaled tail in 1 / x."""
    first, second, scaled = (
        getattr(special, f"{name}{order}") for name in ("i", "modified_bessel_k", "scaled_modified_bessel_k")
    )
    return (
        lambda square: (second(x := square.sqrt()) + (-1) ** order * x.log() * first(x)) * x**order,
        lambda inverse: scaled(1 / inverse) / inverse.sqrt(),
    )


def _modified_second(order: int, is_scaled: bool, x: Value) -> Value:
    regular, tail = _modified_parts(order)
    rest, logarithmic = on_interval(regular, x * x, 0, 4), op("log", x) * _modified_first(order, x)
    near = where(op("eq", x, 0), math.inf, rest / x + logarithmic if order else rest - logarithmic)
    far = on_interval(tail, 1 / x, 0, 0.5) / op("sqrt", x)
    return where(x <= 2, near * op("exp", x), far) if is_scaled else where(x <= 2, near, far * op("exp", -x))


for _order in (0, 1):
    elementwise(f"aten.special_modified_bessel_k{_order}")(partial(_modified_second, _order, False))
    elementwise(f"aten.special_scaled_modified_bessel_k{_order}")(partial(_modified_second, _order, True))


@elementwise(aten.special_spherical_bessel_j0)
def spherical_j0(x: Value) -> Value:
    return where(
        op("eq", x, 0), const(1, x.dtype), where(op("eq", op("abs", x), math.inf), 0, op("sin", x) / x)
    )


_NEAR = 5  # up to here the Bessel functions are series around zero, and from here on they are waves


@cache
def _bessel_parts(order: int) -> tuple[Function, ...]:
    """Smooth parts of J and Y: near zero, in x * x; beyond, the amplitudes of two waves, in 1 / x."""
    first, second = (getattr(special, f"bessel_{kind}{order}") for kind in "jy")

    def amplitude(turn: int, inverse: Tensor) -> Tensor:
        x = 1 / inverse
        wave = torch.complex(first(x), second(x)) * torch.exp(-1j * (x - (2 * order + 1) * math.pi / 4))
        return torch.view_as_real(wave)[:, turn] * x.sqrt() + turn  # of about 1, as errors are relative to it

    return (
        lambda square: first(x := square.sqrt()) / x**order,
        lambda square: (second(x := square.sqrt()) - 2 / math.pi * x.log() * first(x)) * x**order,
        partial(amplitude, 0),
        partial(amplitude, 1),
    )


def _bessel(order: int, is_second: bool, x: Value) -> Value:
    first, second, *amplitudes = _bessel_parts(order)
    size = op("abs", x)
    even, odd = (on_interval(part, 1 / size, 0, 1 / _NEAR) - turn for turn, part in enumerate(amplitudes))
    cos, sin = (op(name, size - (2 * order + 1) * math.pi / 4) for name in ("cos", "sin"))
    far = (even * sin + odd * cos if is_second else even * cos - odd * sin) / op("sqrt", size)
    near = on_interval(first, x * x, 0, _NEAR**2) * (x if order else 1)
    if not is_second:
        return where(size <= _NEAR, near, where(x < 0, -far, far) if order else far)
    near = on_interval(second, x * x, 0, _NEAR**2) / (x if order else 1) + op("log", x) * near * (2 / math.pi)
    return where(op("eq", x, 0), -math.inf, where(x <= _NEAR, near, far))


for _order in (0, 1):
    elementwise(f"aten.special_bessel_j{_order}")(partial(_bessel, _order, False))
    elementwise(f"aten.special_bessel_y{_order}")(partial(_bessel, _order, True))

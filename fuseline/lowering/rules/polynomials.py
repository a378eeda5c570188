"""Orthogonal polynomials, by their recurrences. Their degrees may be data."""

from functools import partial

import torch

from fuseline.ir.values import Value, op, where
from fuseline.lowering.rules.promotion import elementwise

aten = torch.ops.aten


def _degree(n: Value) -> Value:
    """As eager converts it to an integer. What does not fit one is negative."""
    return where(op("abs", n) < 2.0**63, op("trunc", n), -1)


def _at_an_end(x: Value, n: Value, at_one: Value | int, at_minus_one: Value | int) -> Value:
    sign = 1 - 2 * (n - 2 * op("floor", n * 0.5))
    return where(x > 0, at_one * op("abs", sign), at_minus_one * sign)


def _chebyshev(kind: str, is_shifted: bool, x: Value, n: Value) -> Value:
    """Within [-1, 1], those of a high degree are sines and cosines."""
    x, n = x + x - 1 if is_shifted else x, _degree(n)
    angle = op("acos", x)
    first, wave, at_an_end = {
        "t": (x, op("cos", n * angle), _at_an_end(x, n, 1, 1)),
        "u": (x + x, op("sin", (n + 1) * angle) / op("sin", angle), _at_an_end(x, n, n + 1, n + 1)),
        "v": (
            x + x - 1,
            op("cos", (n + 0.5) * angle) / op("cos", angle * 0.5),
            _at_an_end(x, n, 1, 2 * n + 1),
        ),
        "w": (
            x + x + 1,
            op("sin", (n + 0.5) * angle) / op("sin", angle * 0.5),
            _at_an_end(x, n, 2 * n + 1, 1),
        ),
    }[kind]
    is_closed = (n > 8) & (op("abs", x) <= 1)
    stepped = op("recurrence", where(is_closed, 0, n), first, x + x, 0, 1, 0, 0)
    return where(is_closed, where(op("abs", x) < 1, wave, at_an_end), stepped)


for _kind in "tuvw":
    elementwise(f"aten.special_chebyshev_polynomial_{_kind}")(partial(_chebyshev, _kind, False))
    elementwise(f"aten.special_shifted_chebyshev_polynomial_{_kind}")(partial(_chebyshev, _kind, True))


def _hermite(scale: int, x: Value, n: Value) -> Value:
    n = _degree(n)
    overflows = n > (128 if x.dtype == torch.float32 else 512)  # as eager assumes
    return where(
        overflows, torch.nan, op("recurrence", where(overflows, 0, n), x * scale, x * scale, 0, 0, scale, 0)
    )


elementwise(aten.special_hermite_polynomial_h)(partial(_hermite, 2))
elementwise(aten.special_hermite_polynomial_he)(partial(_hermite, 1))


@elementwise(aten.special_laguerre_polynomial_l)
def laguerre(x: Value, n: Value) -> Value:
    n = _degree(n)
    return op("recurrence", where(op("eq", x, 0), op("minimum", n, 0), n), 1 - x, 1 - x, 2, 0, 1, 1)


@elementwise(aten.special_legendre_polynomial_p)
def legendre(x: Value, n: Value) -> Value:
    n = _degree(n)
    is_end = op("eq", op("abs", x), 1) & (n > 0)
    return where(is_end, _at_an_end(x, n, 1, 1), op("recurrence", where(is_end, 0, n), x, x, x + x, 0, 1, 1))

"""Chebyshev series that interpolate a smooth function, with as many terms as a type's precision needs."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from fuseline.ir.values import Value, const, op

Function = Callable[[torch.Tensor], torch.Tensor]

_NODES = 96
_NOISE = 4e-16  # in the coefficients, from rounding in the samples


def on_interval(function: Function, x: Value, low: float, high: float) -> Value:
    t = (x - (low + high) / 2) * (2 / (high - low))
    return _summed(_coefficients(function, low, high, None, x.dtype), t)


def on_half_line(function: Function, x: Value, middle: float) -> Value:
    """Fits a function on [0, inf], where it must have a limit. Half the nodes lie below `middle`."""
    return _summed(_coefficients(function, -1, 1, middle, x.dtype), 1 - 2 * middle / (x + middle))


@cache
def _coefficients(
    function: Function, low: float, high: float, middle: float | None, dtype: torch.dtype
) -> list[float]:
    odd = 2 * np.arange(_NODES) + 1
    cosines = np.cos(np.outer(np.arange(_NODES), odd) % (4 * _NODES) * (np.pi / (2 * _NODES)))
    nodes = (cosines[1] * (high - low) + low + high) / 2
    samples = function(
        torch.from_numpy(nodes if middle is None else middle * (1 + nodes) / (1 - nodes))
    ).numpy()
    series = (cosines * samples).sum(1) * np.where(np.arange(_NODES), 2, 1) / _NODES
    negligible = np.abs(samples).max() * max(torch.finfo(dtype).eps / 8, _NOISE)
    return series[: np.flatnonzero(np.abs(series) > negligible)[-1] + 1].tolist()


def _summed(coefficients: list[float], t: Value) -> Value:
    """Sums a Chebyshev series. Its even and odd terms are each a series in u, so two chains run at once."""
    u = op("muladd", t * 2, t, -1)
    even, after_even = _clenshaw(coefficients[::2], u)
    odd, after_odd = _clenshaw(coefficients[1::2], u)
    return op("muladd", t, odd - after_odd, op("muladd", -u, after_even, even))


def _clenshaw(coefficients: list[float], u: Value) -> tuple[Value, Value]:
    """The last two values of Clenshaw's recurrence, the last one first."""
    twice = u * 2
    current = previous = const(0, u.dtype)
    for coefficient in reversed(coefficients):
        current, previous = op("muladd", twice, current, coefficient - previous), current
    return current, previous

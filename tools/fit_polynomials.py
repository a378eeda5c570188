"""Fits the polynomials of the transcendental functions, and writes simd/coefficients.h.

    python tools/fit_polynomials.py

Each fit minimizes the largest error of the finished function, in ULPs. Coefficients are rounded
one at a time, lowest first, and the others refitted to make up for it.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

HEADER = Path(__file__).parents[1] / "fuseline/native/simd/coefficients.h"
OPENING = """// Coefficients, lowest first, and double words: written by tools/fit_polynomials.py.
#pragma once
#include "simd/vec.h"

namespace fl::detail {

template <class T> struct Coefficients;
"""
SAMPLES = 300
LAWSON_ROUNDS = 150
ERF_PIECES = {"f32": (32, 1 / 8, 4), "f64": (16, 13 / 32, 13)}  # their number, width and degree
ERF_SATURATION = 3.93
MANTISSA_BITS = {"f32": 23, "f64": 52}

mp.mp.dps = 50
Function = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Problem:
    """A polynomial that should equal `target`; an error of e in it moves `result` by e * `gain`."""

    low: float
    high: float
    degree: int
    target: Function
    gain: Function
    result: Function
    dtype: str = "f32"
    # Where the result is scaled or shifted afterwards, its own ULP says little: assume the worst.
    relative: bool = True

    def ulps_per_error(self, x: mp.mpf) -> float:
        size = abs(self.result(x))
        binade = size / 2 if self.relative else 2 ** mp.floor(mp.log(size, 2))
        return float(abs(self.gain(x)) / binade * 2 ** MANTISSA_BITS[self.dtype])


def minimax(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Lawson's algorithm: least squares, with the weight moving to the worst points."""
    scale = np.linalg.norm(basis, axis=0)
    basis, weights = basis / scale, np.ones(len(values))
    for _ in range(LAWSON_ROUNDS):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], values * root)[0]
        weights *= np.abs(basis @ solution - values) + 1e-30
        weights = weights / weights.max() + 1e-12
    return solution / scale


def orthogonalized(columns: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Orthonormal columns, of which the first few span as many of those given, and the mixture that each is.

    Powers are too nearly parallel for float64, so this is done in mpmath's numbers.
    """
    found: list[tuple[np.ndarray, np.ndarray]] = []
    for column, mixture in zip(columns, np.eye(len(columns), dtype=object), strict=True):
        for earlier, its_mixture in found:
            overlap = mp.fdot(earlier, column)
            column, mixture = column - earlier * overlap, mixture - its_mixture * overlap
        length = mp.sqrt(mp.fdot(column, column))
        found.append((column / length, mixture / length))
    return np.array([column for column, _ in found], dtype=float).T, [mixture for _, mixture in found]


def rounded(number: mp.mpf, dtype: str) -> mp.mpf:
    with mp.workprec(MANTISSA_BITS[dtype] + 1):
        return +number


def fit(problem: Problem) -> tuple[list[float], float]:
    """The coefficients, and their error in ULPs if they were evaluated without rounding."""
    nodes = (1 - np.cos(np.pi * (np.arange(SAMPLES) + 0.5) / SAMPLES)) / 2
    points = np.array([mp.mpf(x) for x in problem.low + (problem.high - problem.low) * nodes])
    targets = np.array([problem.target(x) for x in points])
    weights = np.array([problem.ulps_per_error(x) for x in points])
    basis, mixtures = orthogonalized([points**power * weights for power in range(problem.degree, -1, -1)])
    coefficients = np.array([mp.mpf(0)] * (problem.degree + 1))  # the highest first

    def errors() -> np.ndarray:
        return (targets - np.polyval(coefficients, points)).astype(float) * weights

    def refit(count: int) -> None:
        for mixture, correction in zip(mixtures, minimax(basis[:, :count], errors()), strict=False):
            coefficients[:] += mixture * float(correction)

    refit(len(coefficients))  # solving for corrections from here on reaches beyond float64's own precision
    for count in range(len(coefficients), 0, -1):
        refit(count)
        coefficients[count - 1] = rounded(coefficients[count - 1], problem.dtype)
    return [float(c) for c in coefficients[::-1]], float(np.abs(errors()).max())


def exp_problem(degree: int, dtype: str) -> Problem:
    """exp(r) = 1 + r P(r)"""
    return Problem(-0.3466, 0.3466, degree, lambda r: mp.expm1(r) / r, lambda r: r, mp.exp, dtype, False)


def expm1_problem(rate: int, degree: int, dtype: str) -> Problem:
    """expm1(rate r) / rate = r + r^2 P(r)"""

    def result(r: mp.mpf) -> mp.mpf:
        return mp.expm1(rate * r) / rate

    reach = 0.3466 / rate
    return Problem(-reach, reach, degree, lambda r: (result(r) - r) / r**2, lambda r: r**2, result, dtype)


def of_square(function: Function) -> Function:
    return lambda z: function(mp.sqrt(z))


def odd_problem(function: Function, reach: float, degree: int, dtype: str) -> Problem:
    """function(x) = x + x^3 P(x^2)"""
    target, gain = of_square(lambda x: (function(x) - x) / x**3), of_square(lambda x: x**3)
    return Problem(0, reach**2, degree, target, gain, of_square(function), dtype)


def cos_problem(reach: float, degree: int, dtype: str) -> Problem:
    """cos(r) = 1 + r^2 P(r^2)"""
    target = of_square(lambda r: (mp.cos(r) - 1) / r**2)
    return Problem(0, reach**2, degree, target, lambda z: z, of_square(mp.cos), dtype)


def log_problem(exact_terms: int, degree: int, dtype: str) -> Problem:
    """log((1 + s) / (1 - s)) = 2 s + 2/3 s^3 + ...: so many terms, and the next power of s times P(s^2)"""
    power = 2 * exact_terms + 1
    target = of_square(lambda s: 2 * (mp.atanh(s) - sum(s**k / k for k in range(1, power, 2))) / s**power)
    result = of_square(lambda s: 2 * mp.atanh(s))
    return Problem(0, 0.04, degree, target, of_square(lambda s: s**power), result, dtype)


def erfc_problem(reach: float, degree: int, dtype: str) -> Problem:
    """erfc(a) = exp(-a^2) (1 + P(t)) / (1 + 2 a), where t = (a - 3) / (a + 3)"""

    def result(t: mp.mpf) -> mp.mpf:
        a = 3 * (1 + t) / (1 - t)
        return mp.erfc(a) * mp.exp(a * a) * (1 + 2 * a)

    return Problem(-1, (reach - 3) / (reach + 3), degree, lambda t: result(t) - 1, lambda t: 1, result, dtype)


def lgamma_problem(degree: int, dtype: str) -> Problem:
    """lgamma(2 + t) = t (t + 1) P(t)"""

    def result(t: mp.mpf) -> mp.mpf:
        return mp.loggamma(2 + t) / (t * (t + 1))

    return Problem(-1, 1, degree, result, lambda t: 1, result, dtype)


def stirling_problem(degree: int, dtype: str) -> Problem:
    """lgamma(a) = (a - 1/2) log(a) - a + log(2 pi) / 2 + P(1 / a^2) / a, from 3 on"""

    def rest(a: mp.mpf) -> mp.mpf:
        return mp.loggamma(a) - (a - 0.5) * mp.log(a) + a - mp.log(2 * mp.pi) / 2

    target, result = of_square(lambda u: rest(1 / u) / u), of_square(lambda u: mp.loggamma(1 / u))
    return Problem(0, 1 / 9, degree, target, mp.sqrt, result, dtype)


def erf_problem() -> Problem:
    """erf(x) = y / sqrt(1 + y^2), where y = x + x P(x^2)

    Rounding errors are largest near zero, so the fit's own error counts up to four times there.
    """
    return Problem(
        0,
        ERF_SATURATION**2,
        8,
        of_square(lambda x: mp.erf(x) / mp.sqrt(1 - mp.erf(x) ** 2) / x - 1),
        of_square(lambda x: x * (1 - mp.erf(x) ** 2) ** 1.5 * (1 + 3 * mp.exp(-4 * x**2))),
        of_square(mp.erf),
    )


def fit_erf_piece(piece: int, dtype: str) -> tuple[list[float], float]:
    """erf(centre + r) = P(r); the first piece has no constant term, to stay accurate near zero."""
    _, width, degree = ERF_PIECES[dtype]
    centre, reach = piece * width, width / 2

    def erf(r: mp.mpf) -> mp.mpf:
        return mp.erf(centre + r)

    if piece > 0:
        return fit(Problem(-reach, reach, degree, erf, lambda r: 1, erf, dtype, relative=False))
    coefficients, error = fit(Problem(0, reach, degree - 1, lambda r: erf(r) / r, lambda r: r, erf, dtype))
    return [0.0, *coefficients], error


def problems(dtype: str) -> dict[str, Problem]:
    def by_type(single: Any, double: Any) -> Any:
        return single if dtype == "f32" else double

    octant = by_type(0.65**0.5, 0.786)  # a little past pi / 4, because the quadrant is found inexactly
    # log(1 + f) = f + f^2 P(f)
    direct_log = Problem(-0.25, 0.5, 7, lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2, mp.log1p)
    # erf(a) = 1 - exp(-a - a P(a))
    double_erf = Problem(
        0, 6, 21, lambda a: -mp.log(mp.erfc(a)) / a - 1, lambda a: a * mp.erfc(a), mp.erf, "f64"
    )
    return {
        "EXP": exp_problem(by_type(4, 10), dtype),
        "EXPM1": expm1_problem(1, by_type(4, 10), dtype),
        "HALF_EXPM1_OF_TWICE": expm1_problem(2, by_type(4, 10), dtype),
        "SINH": odd_problem(mp.sinh, 1, by_type(2, 6), dtype),
        "LOG": by_type(direct_log, log_problem(1, 7, dtype)),
        "LOG_TAIL": log_problem(2, by_type(2, 8), dtype),  # a power multiplies its error by up to 700
        "SIN": odd_problem(mp.sin, octant, by_type(2, 5), dtype),
        "COS": cos_problem(octant, by_type(3, 6), dtype),
        "ASIN": odd_problem(mp.asin, 0.5, by_type(4, 11), dtype),
        "ATAN": odd_problem(mp.atan, 1, by_type(7, 19), dtype),
        "ERF": by_type(erf_problem(), double_erf),
        "ERFC": erfc_problem(by_type(10.1, 27.3), by_type(9, 22), dtype),
        "LGAMMA": lgamma_problem(by_type(11, 26), dtype),
        "STIRLING": stirling_problem(by_type(2, 9), dtype),
    }


CONSTANTS = {"TWO_THIRDS": mp.mpf(2) / 3, "LOG10_OF_E": 1 / mp.log(10), "HALF_PI": mp.pi / 2}


def literals(values: list[float], dtype: str) -> str:
    return ", ".join(f"{np.float32(v)!s}f" if dtype == "f32" else repr(v) for v in values)


def wrap(line: str) -> str:
    return textwrap.fill(line, 110, subsequent_indent="    ", break_on_hyphens=False) + "\n"


def declarations() -> str:
    text = ""
    for dtype in MANTISSA_BITS:
        tables = {}
        for name, problem in problems(dtype).items():
            tables[name], error = fit(problem)
            print(f"{name} in {dtype}: {error:.4f} ULP")
        for name, number in CONSTANTS.items():
            tables[name] = [float(rounded(number, dtype)), float(number - rounded(number, dtype))]
        text += f"template <> struct Coefficients<{dtype}> {{\n"
        for name, values in tables.items():
            text += wrap(f"  static constexpr {dtype} {name}[] = {{{literals(values, dtype)}}};")
        count = ERF_PIECES[dtype][0]
        pieces, errors = zip(*(fit_erf_piece(piece, dtype) for piece in range(count)), strict=True)
        print(f"ERF_PIECES in {dtype}: {max(errors):.4f} ULP")
        text += f"  alignas(64) static constexpr {dtype} ERF_PIECES[][{count}] = {{\n"
        for same_power in zip(*pieces, strict=True):
            text += wrap(f"   {{{literals(list(same_power), dtype)}}},")
        text += "  };\n};\n\n"
    return text


def main() -> None:
    HEADER.write_text(f"{OPENING}{declarations()}}}  // namespace fl::detail\n")


if __name__ == "__main__":
    main()

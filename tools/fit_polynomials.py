"""Fits the polynomials of simd/transcendental.h and writes their coefficients into that header.

    python tools/fit_polynomials.py

Each fit minimizes the largest error of the finished function, in ULPs. Coefficients are rounded
one at a time, lowest first, and the others refitted to make up for it.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp
import numpy as np

HEADER = Path(__file__).parents[1] / "fuseline/native/simd/transcendental.h"
BEGIN = "// Coefficients, lowest first: written by tools/fit_polynomials.py.\n"
END = "// End of the written coefficients.\n"
SAMPLES = 300
LAWSON_ROUNDS = 150
ERF_PIECES, ERF_PIECE_WIDTH, ERF_PIECE_DEGREE, ERF_SATURATION = 32, 0.125, 4, 3.93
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


def fit(problem: Problem) -> tuple[list[float], float]:
    """The coefficients, and their error in ULPs if they were evaluated without rounding."""
    nodes = (1 - np.cos(np.pi * (np.arange(SAMPLES) + 0.5) / SAMPLES)) / 2
    points = problem.low + (problem.high - problem.low) * nodes
    targets = [problem.target(mp.mpf(x)) for x in points]
    weights = np.array([problem.ulps_per_error(mp.mpf(x)) for x in points])
    basis = np.vander(points, problem.degree + 1, increasing=True) * weights[:, None]
    coefficients = [mp.mpf(0)] * (problem.degree + 1)

    def errors() -> np.ndarray:
        exact = [y - mp.polyval(coefficients[::-1], x) for x, y in zip(points, targets, strict=True)]
        return np.array(exact, dtype=float) * weights

    def refit(first: int) -> None:
        for power, correction in enumerate(minimax(basis[:, first:], errors()), first):
            coefficients[power] += correction

    refit(0)  # solving for corrections from here on reaches beyond float64's own precision
    for power in range(problem.degree + 1):
        refit(power)
        with mp.workprec(MANTISSA_BITS[problem.dtype] + 1):
            coefficients[power] = +coefficients[power]
    return [float(c) for c in coefficients], float(np.abs(errors()).max())


def exp_problem(degree: int, dtype: str) -> Problem:
    """exp(r) = 1 + r P(r)"""
    return Problem(-0.3466, 0.3466, degree, lambda r: mp.expm1(r) / r, lambda r: r, mp.exp, dtype, False)


def expm1_problem(rate: int, degree: int) -> Problem:
    """expm1(rate r) / rate = r + r^2 P(r)"""

    def result(r: mp.mpf) -> mp.mpf:
        return mp.expm1(rate * r) / rate

    reach = 0.3466 / rate
    return Problem(-reach, reach, degree, lambda r: (result(r) - r) / r**2, lambda r: r**2, result)


def of_square(function: Function) -> Function:
    return lambda z: function(mp.sqrt(z))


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


def fit_erf_piece(piece: int) -> tuple[list[float], float]:
    """erf(centre + r) = P(r); the first piece has no constant term, to stay accurate near zero."""
    centre, reach = piece * ERF_PIECE_WIDTH, ERF_PIECE_WIDTH / 2

    def erf(r: mp.mpf) -> mp.mpf:
        return mp.erf(centre + r)

    if piece > 0:
        return fit(Problem(-reach, reach, ERF_PIECE_DEGREE, erf, lambda r: 1, erf, relative=False))
    coefficients, error = fit(Problem(0, reach, ERF_PIECE_DEGREE - 1, lambda r: erf(r) / r, lambda r: r, erf))
    return [0.0, *coefficients], error


PROBLEMS = {
    "EXP_F32": exp_problem(4, "f32"),
    "EXP_F64": exp_problem(10, "f64"),
    "EXPM1": expm1_problem(1, 4),
    "HALF_EXPM1_OF_TWICE": expm1_problem(2, 4),
    # log(1 + f) = f + f^2 P(f)
    "LOG_F32": Problem(-0.25, 0.5, 7, lambda f: (mp.log1p(f) - f) / f**2, lambda f: f**2, mp.log1p),
    # log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2)
    "LOG_F64": Problem(
        0,
        0.04,
        7,
        of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        of_square(lambda s: s**3),
        of_square(lambda s: 2 * mp.atanh(s)),
        "f64",
    ),
    # sin(r) = r + r^3 P(r^2), to a little past pi / 4, because the quadrant is found inexactly
    "SIN": Problem(
        0, 0.65, 2, of_square(lambda r: (mp.sin(r) - r) / r**3), of_square(lambda r: r**3), of_square(mp.sin)
    ),
    # cos(r) = 1 + r^2 P(r^2)
    "COS": Problem(0, 0.65, 3, of_square(lambda r: (mp.cos(r) - 1) / r**2), lambda z: z, of_square(mp.cos)),
    "ERF": erf_problem(),
}


def literals(values: list[float], dtype: str) -> str:
    return ", ".join(f"{np.float32(v)!s}f" if dtype == "f32" else repr(v) for v in values)


def wrap(line: str) -> str:
    return textwrap.fill(line, 110, subsequent_indent="    ", break_on_hyphens=False) + "\n"


def declarations() -> str:
    text = ""
    for name, problem in PROBLEMS.items():
        coefficients, error = fit(problem)
        print(f"{name}: {error:.2f} ULP")
        text += wrap(f"constexpr {problem.dtype} {name}[] = {{{literals(coefficients, problem.dtype)}}};")
    pieces, errors = zip(*map(fit_erf_piece, range(ERF_PIECES)), strict=True)
    print(f"ERF_PIECES: {max(errors):.2f} ULP")
    text += f"alignas(64) constexpr f32 ERF_PIECES[][{ERF_PIECES}] = {{\n"
    for same_power in zip(*pieces, strict=True):
        text += wrap(f"   {{{literals(list(same_power), 'f32')}}},")
    return text + "};\n"


def main() -> None:
    before, rest = HEADER.read_text().split(BEGIN)
    HEADER.write_text(before + BEGIN + declarations() + END + rest.split(END)[1])


if __name__ == "__main__":
    main()

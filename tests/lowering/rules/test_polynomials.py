"""Orthogonal polynomials and Bessel functions."""

import math

import pytest
import torch
from harness import assert_same, check_interpreted
from torch import special

import fuseline
from fuseline.compiler.torch_internals import RELEASE

POLYNOMIALS = [name for name in special.__all__ if "polynomial" in name]
NAN = math.nan if RELEASE >= (2, 14) else 1  # for a NaN, torch 2.11 gives a variable that it never set
DTYPES = [torch.float64, pytest.param(torch.float32, marks=pytest.mark.sweep)]


def points(dtype=torch.float64):
    return torch.tensor([-1.7, -1, -0.6, 0, 0.1, 0.5, 0.93, 1, 1.2, 3, NAN], dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_polynomials_of_degrees_that_are_data(check, dtype):
    degrees = torch.tensor([-2, -0.5, 0, 1, 2, 3.7, 8, 9, 10, math.nan], dtype=dtype)[:, None]
    check(lambda x, n: [getattr(special, name)(x, n) for name in POLYNOMIALS], points(dtype), degrees)


def test_polynomials_of_one_degree_or_at_one_point(check):
    def values(x, n):
        return (
            special.legendre_polynomial_p(x, 5),
            special.laguerre_polynomial_l(0.25, n),
            special.hermite_polynomial_h(x[2], 4),
        )

    check(values, points(), torch.arange(19))
    check_interpreted(values, points(), torch.arange(19))


def test_a_huge_degree_takes_no_steps(check):
    def values(x):
        return special.chebyshev_polynomial_u(x, 2**40 + 1), special.hermite_polynomial_he(x, 2**40)

    check(values, torch.tensor([-1, 1, 2, NAN], dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_bessel_functions(dtype):
    def values(x):
        return special.bessel_j0(x), special.bessel_j1(x), special.bessel_y0(x), special.bessel_y1(x)

    odd = torch.tensor([0, -0.0, 1e-20, 1e-4, 5, 1e3, math.inf, -math.inf, math.nan], dtype=dtype)
    x = torch.cat([torch.linspace(-12, 40, 1000, dtype=dtype), odd])
    assert_same(fuseline.compile(values, strict=True)(x), values(x))

"""Formulas that the C++ back end computes in a shorter way, with the same bits."""

import math

import torch
from harness import check, sample

import fuseline

EDGES = [
    0.0,
    -0.0,
    math.nan,
    math.inf,
    -math.inf,
    0.5,
    1.5,
    -2.5,
    126.5,
    127.5,
    -127.5,
    -128.0,
    1e-45,
    -1e-45,
]


def test_relu_keeps_nan_and_the_sign_of_zero(each_width):
    x = torch.tensor(EDGES * 3)
    expected = torch.where(x < 0, 0, x)
    assert torch.equal(
        fuseline.compile(torch.relu, strict=True)(x).view(torch.int32), expected.view(torch.int32)
    )


def test_the_nearest_code(each_width):
    def quantized(x):
        return x.clamp(-127, 127).round().nan_to_num(-128, math.inf, -math.inf).to(torch.int8)

    (kernel,) = check(quantized, torch.tensor(EDGES * 3), exact=True).kernels
    assert "nearest_code" in kernel.source


def test_a_long_series_is_skipped_only_where_no_lane_needs_it(each_width):
    x = sample(131, dtype=torch.float64).tanh() / 2
    x[[3, 40, 41, 77, 130]] = torch.tensor([0.9999, -1, math.nan, 2, -0.999], dtype=torch.float64)
    (kernel,) = check(lambda x: x.erfinv() + x.erfinv().sum(), x.nan_to_num().clamp(-0.9999, 0.9999)).kernels
    assert "where_lazily" in kernel.source
    check(torch.erfinv, x)

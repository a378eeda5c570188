"""A large matrix that lies along the depth and meets a few rows, which the driver reads in its own order."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, sample


def whole(*shape, dtype=torch.float32):
    """Small integers, whose sums are exact in any order."""
    return sample(*shape).round().to(dtype)


def with_rows(depth, dtype, *weights):
    return [(whole(rows, depth, dtype=dtype), *weights) for rows in (2, 3, 4, 5, 8, 9)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_weights_in_floating_point(dtype):
    def gated(x, gate, up):
        return F.linear(x, gate).relu(), F.linear(x, up)

    calls = []
    for outputs, depth in (1101, 70), (271, 304), (29, 6502):
        gate, up = whole(2, outputs, depth, dtype=dtype)
        gate[-1, -1], up[3, 0] = torch.nan, torch.inf
        calls += with_rows(depth, dtype, gate, up)
    check(gated, *calls[0], more=calls[1:], exact=True, dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("code_type", [torch.int8, torch.uint8])
def test_weights_of_bytes_in_groups(dtype, code_type):
    def linear(x, codes, zeros, steps):
        weight = (codes.to(dtype).unflatten(1, (-1, 32)) - zeros.to(dtype)) * steps
        return F.linear(x, weight.flatten(1))

    codes, zeros = (torch.randint(256, shape).to(code_type) for shape in ((67, 1120), (67, 35, 1)))
    first, *more = with_rows(1120, dtype, codes, zeros, whole(67, 35, 1, dtype=dtype))
    check(linear, *first, more=[*more, (first[0][:1], *first[1:])], exact=True)


def test_only_differences_that_fit_need_no_rounding():
    def differences(a, b):
        return (a.bfloat16() - b.bfloat16()).float() + (a.bfloat16() - a.flip(0).bfloat16()).float()

    every = torch.arange(256)
    check(differences, every.to(torch.uint8), (every * 7).to(torch.int8), exact=True)

"""Upsampling in every mode, forward and backward."""

from functools import partial

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, sample
from training import with_gradient

import fuseline

CASES = {
    "nearest, doubled": (4, {"scale_factor": 2}),
    "nearest, uneven": (4, {"size": (20, 7)}),
    "nearest, partly whole": (5, {"scale_factor": (3, 1.7, 1)}),
    "nearest-exact": (4, {"scale_factor": (0.6, 2.3), "mode": "nearest-exact"}),
    "linear": (3, {"scale_factor": 3.3, "mode": "linear"}),
    "linear, from one": (3, {"size": 1, "mode": "linear", "align_corners": True}),
    "bilinear": (4, {"scale_factor": 2, "mode": "bilinear"}),
    "bilinear, aligned": (4, {"size": (31, 4), "mode": "bilinear", "align_corners": True}),
    "bicubic": (4, {"size": (5, 43), "mode": "bicubic"}),
    "bicubic, aligned": (4, {"scale_factor": 1.5, "mode": "bicubic", "align_corners": True}),
    "trilinear": (5, {"size": (7, 9, 30), "mode": "trilinear"}),
}
QUICK = ("nearest, doubled", "bilinear, aligned")


def case(name):
    rank, settings = CASES[name]
    return with_gradient(partial(F.interpolate, **settings)), sample(2, 3, *(4, 9, 17)[5 - rank :])


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.sweep) for name in CASES]
)
def test_rule_and_gradient(check, name):
    report = check(*case(name))
    assert any("upsample" in op for kernel in report.kernels for op in kernel.ops)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_sizes_may_vary(check, name):
    fn, x = case(name)
    check(fn, x, more=[(sample(*(extent + 3 for extent in x.shape)),)])


def test_repeating_needs_no_lookups_and_keeps_the_layout(check):
    x = sample(2, 5, 4, 6, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    report = check(lambda x: F.interpolate(x, scale_factor=(2, 3)) + 1, x, kernels=1)
    assert "checked" not in report.kernels[0].source


def test_training_with_varying_sizes():
    def fn(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear").square().sum()

    fast = fuseline.compile(fn, strict=True, dynamic=True)
    for x in (sample(2, 3, 5, 7).requires_grad_(), sample(2, 3, 8, 4).requires_grad_()):
        assert_same(torch.autograd.grad(fast(x), x), torch.autograd.grad(fn(x), x))


def test_a_fractional_factor_that_eager_ignores_for_small_inputs():
    fn = with_gradient(partial(F.interpolate, scale_factor=1.1, mode="bilinear"))
    harness.check(fn, sample(2, 3, 20, 30), more=[(sample(2, 3, 21, 33),), (sample(2, 3, 8, 30),)])


def test_where_eagers_kernels_differ_it_is_left_to_them():
    fn = partial(F.interpolate, scale_factor=2.1)
    more = [(sample(2, 3, 8, 9),), (sample(2, 3, 8, 200),)]
    report = harness.check(fn, sample(2, 3, 8), more=more, strict=False)
    assert "scale factor" in report.fallbacks[0].reason

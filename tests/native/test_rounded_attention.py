"""Attention under precision="fast": TF32's accuracy at least, and float32's behaviour at the extremes."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import Weighted, assert_same, check_rounded, on_threads, sample
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from training import kernels_of, leaves

import fuseline
from fuseline.runtime import host

pytestmark = pytest.mark.skipif(not host.cpu().has_fast_int16, reason="this CPU gains nothing from 16 bits")

sdpa = F.scaled_dot_product_attention
causal = partial(sdpa, is_causal=True)


def formula(q, k, v):
    """Causal attention in float64."""
    scores = q.double() @ k.double().mT / math.sqrt(q.shape[-1])
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    return (scores.where(visible, -math.inf).softmax(-1) @ v.double()).float()


def assert_close_in_rows(actual, expected, tolerance=1e-3):
    is_finite = expected.isfinite()
    assert_same(actual.where(~is_finite, 0), expected.where(~is_finite, 0))
    errors, sizes = (x.where(is_finite, 0).double().norm(dim=-1) for x in (actual - expected, expected))
    assert (errors <= tolerance * sizes).all()


@pytest.fixture(scope="module")
def fast():
    return fuseline.compile(causal, strict=True, precision="fast")


def test_any_length_with_grouped_queries():
    calls = [(sample(2, 4, n, 40), *sample(2, 2, 2, n + 9, 40)) for n in (131, 300, 7, 97)]
    check_rounded(partial(sdpa, enable_gqa=True), [], *calls)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_window_that_starts_at_odd_keys():
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 70), None, None, 290, 290, device="cpu")
    check_rounded(partial(flex_attention, block_mask=mask), [], tuple(sample(3, 1, 2, 290, 128)))


def test_it_rounds_alike_on_any_number_of_threads(fast):
    operands = sample(3, 1, 2, 260, 64)
    first, *others = on_threads(lambda: fast(*operands))
    assert all(torch.equal(first, other) for other in others)
    assert 2e-5 < (first - formula(*operands)).norm() / first.norm() < 3e-4


@pytest.mark.parametrize(
    "scales", [(1, 1, 0), (0, 1, 1e-35), (1, 1, 1e30), (1e25, 1e-25, 1), (1e-15, 1e15, 1e15), (9, 9, 1)]
)
def test_operands_of_any_scale(fast, scales):
    operands = sample(3, 1, 2, 260, 64) * torch.tensor(scales).view(3, 1, 1, 1, 1)
    assert_close_in_rows(fast(*operands), formula(*operands))


def test_each_column_of_the_values_has_its_own_scale(fast):
    q, k, v = sample(3, 1, 2, 260, 64)
    v *= torch.logspace(-20, 0, 64)
    v[..., 5] = 0
    assert_close_in_rows(fast(q, k, v).mT, formula(q, k, v).mT)


@pytest.mark.parametrize("odd", [math.nan, math.inf, 1e30, 1e5])
@pytest.mark.parametrize("operand", range(3))
def test_one_odd_element_reaches_what_it_does_in_float32(fast, operand, odd):
    operands = sample(3, 1, 2, 260, 64)
    operands[operand, 0, 1, 200, 3] = odd
    assert_close_in_rows(fast(*operands), fuseline.compile(causal, strict=True)(*operands))


@pytest.mark.parametrize("scale", [1, 1e-30, 1e25])
def test_gradients(fast, scale):
    inputs, slope = leaves(*[(1, 2, 150, 48)] * 3), sample(1, 2, 150, 48) * scale
    gradients = (torch.autograd.grad(run(*inputs), inputs, slope) for run in (fast, formula))
    for actual, expected in zip(*gradients, strict=True):
        assert_close_in_rows(actual.flatten(2), expected.flatten(2), 4e-4)
    assert sum("rounded(" in kernel.ir for kernel in kernels_of(fast, *inputs)[1]) == 2


def test_verify_knows_the_tolerance():
    fast = fuseline.compile(causal, strict=True, precision="fast", verify=True)
    fast(*sample(3, 1, 2, 100, 32))
    fast(*leaves(*[(1, 2, 100, 32)] * 3)).square().sum().backward()


def test_a_saved_model(tmp_path):
    operands = tuple(x.clone() for x in sample(3, 1, 2, 130, 32))
    fuseline.export(Weighted(causal).eval(), tmp_path / "saved", operands, precision="fast")
    actual, expected = fuseline.load(tmp_path / "saved")(*operands), formula(*operands)
    assert 2e-5 < (actual - expected).norm() / expected.norm() < 3e-4

"""NaNs and infinities reach what they reach in eager, forward and backward."""

import math
from functools import partial

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import sample

import fuseline

NAN, INF = math.nan, math.inf


def assert_same_gradients(fn, *inputs, slope=torch.ones_like):
    def observed(run):
        leaves = [x.detach().requires_grad_() for x in inputs]
        results = run(*leaves)
        return results, torch.autograd.grad(results, leaves, [slope(y) for y in results])

    harness.assert_same(observed(fuseline.compile(fn, strict=True)), observed(fn))


def with_nan(x, step=7):
    x = x.contiguous().clone()
    x.view(-1)[1::step] = NAN
    return x


def test_activations():
    """The length is a multiple of every vector: the scalar loop that finishes a tensor in eager differs."""
    names = (
        "elu celu selu hardswish hardtanh relu6 hardsigmoid hardshrink softshrink softplus leaky_relu relu"
    )
    functions = [*(getattr(F, name) for name in names.split()), lambda x: F.elu_(x * 1, 0.5)]
    x = torch.tensor([NAN, INF, -INF, 0, -3, 3, 0.5, -1] * 16)
    assert_same_gradients(
        lambda *xs: [f(x) for f, x in zip(functions, xs, strict=True)], *[x] * len(functions)
    )


def test_losses():
    losses = (F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss, F.l1_loss, F.mse_loss)
    x, target = torch.tensor([NAN, INF, -INF, 0.5, -3, 1]), torch.ones(6)
    assert_same_gradients(lambda *xs: [f(x, target) for f, x in zip(losses, xs, strict=True)], *[x] * 5)


def test_a_class_weight_reaches_only_the_margins_that_are_missed():
    x, labels = torch.tensor([[3.0, 0, 2.5], [0, 5, 0]]), torch.tensor([0, 1])
    weight = torch.tensor([INF, NAN, 1])
    assert_same_gradients(lambda x: [F.multi_margin_loss(x, labels, weight=weight, reduction="none")], x)


def test_gradients_of_distances():
    x = torch.tensor([[NAN, 1, INF], [2, 1, 0], [0, 5, 1]])
    assert_same_gradients(lambda a, b: [F.pdist(a, 2), F.pdist(b, INF)], x, x)


def test_a_volume_is_sampled_at_its_edge():
    def sampled(x, grid):
        return [F.grid_sample(x, grid, "bilinear", padding, False) for padding in ("border", "reflection")]

    grid = torch.tensor([[NAN, 0.3, 0.3], [0.3, INF, 0.3], [0.3, 0.3, -INF]]).view(1, 1, 1, 3, 3)
    harness.check(sampled, sample(1, 1, 4, 4, 4), grid)


def test_the_gradient_of_a_maximum_reaches_only_the_chosen():
    x = torch.tensor([1.0, 4, 4, -2, 0])
    assert_same_gradients(
        lambda a, b: [a.max(), b.min()], x, x, slope=partial(torch.full_like, fill_value=NAN)
    )


@pytest.mark.parametrize(
    ("mode", "antialias", "size"),
    [("bilinear", False, (9, 13)), ("bilinear", True, (3, 13)), ("bicubic", True, (15, 3))],
)
def test_resizing(mode, antialias, size):
    def resized(x):
        return [F.interpolate(x, size, mode=mode, antialias=antialias, align_corners=not antialias)]

    x = with_nan(sample(1, 4, 5, 9), 47)
    assert_same_gradients(resized, x, slope=lambda y: with_nan(torch.ones_like(y), 61))


def test_the_largest_difference_passes_over_a_nan():
    harness.check(lambda a, b: torch.cdist(a, b, INF), with_nan(sample(5, 3)), sample(4, 3))


def test_non_finite_numbers_are_replaced(check):
    x = torch.tensor([NAN, INF, -INF, 2.5, -0.0])
    check(lambda x: (x.nan_to_num(), x.half().nan_to_num(1, INF, -7), x.isnan().nan_to_num()), x, exact=True)


def written_out(q, k, v, mask):
    return (q @ k.mT).masked_fill(~mask, -INF).softmax(-1) @ v


@pytest.mark.parametrize(
    ("attend", "rows"),
    [(F.scaled_dot_product_attention, 40), (F.scaled_dot_product_attention, 1), (written_out, 40)],
)
def test_masked_keys_and_values_are_not_hidden(attend, rows):
    fast, mask = fuseline.compile(attend, strict=True), (torch.arange(300) < 20).expand(rows, -1)
    for operand, value in ((1, NAN), (2, NAN), (2, INF), (2, 1.0)):
        operands = [sample(1, 2, length, 16) for length in (rows, 300, 300)]
        operands[operand][0, 1, 290, 3] = value
        harness.assert_same(fast(*operands, mask), attend(*operands, mask))

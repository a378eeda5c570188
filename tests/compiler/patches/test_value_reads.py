"""Layers and functions whose Python reads a tensor's value compile as one graph, with eager's answers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, sample
from torch import nn

import fuseline


def assert_same_gradients(fast, plain, *inputs):
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    actual, expected = fast(*inputs), plain(*inputs)
    slope = torch.randn_like(expected)
    assert_same(*((y, torch.autograd.grad(y, leaves, slope)) for y in (actual, expected)))


def test_batch_norm_averages_over_all_batches():
    plain = nn.BatchNorm1d(5, momentum=None)
    fast = fuseline.compile(ours := copy.deepcopy(plain), strict=True)
    for momentum in (None, None, 0.3, None):
        ours.momentum = plain.momentum = momentum
        assert_same_gradients(fast, plain, sample(7, 5) * 3 + 1)
        assert_same(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("shape", [(3, 7), (3,), (1, 7)])
def test_gaussian_loss(shape):
    def loss(x, target, variance):
        return F.gaussian_nll_loss(x, target, variance, full=True, eps=0.3)

    fast = fuseline.compile(loss, strict=True)
    assert_same_gradients(fast, loss, sample(3, 7), sample(3, 7), torch.rand(shape))
    with pytest.raises(ValueError, match="negative"):
        fast(*(x.requires_grad_() for x in (sample(3, 7), sample(3, 7), -torch.rand(shape))))


def test_covariance_and_correlation():
    def related(x):
        return torch.cov(x, correction=0) + torch.corrcoef(x) * torch.cov(x[0])

    assert_same_gradients(fuseline.compile(related, strict=True), related, sample(3, 19))


def test_a_value_that_fills_repeated_indices_has_a_gradient():
    def fill(x, rows, value):
        return x.index_fill(1, rows, value)

    assert_same_gradients(
        fuseline.compile(fill, strict=True), fill, sample(3, 9), torch.tensor([4, 8, 4]), sample()
    )


def test_a_transformer_takes_masks_without_a_hint():
    model = nn.Transformer(8, 2, 1, 1, 8, batch_first=True).eval()
    fast, causal = fuseline.compile(model, strict=True), model.generate_square_subsequent_mask(5)
    with torch.no_grad():
        for mask in (causal, causal.t().contiguous()):
            inputs = sample(2, 5, 8), sample(2, 5, 8), mask, mask
            assert_same(fast(*inputs), model(*inputs))

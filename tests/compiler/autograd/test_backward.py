"""A backward graph computes only what eager would for the outputs that have gradients."""

import pytest
import torch
from harness import assert_same
from torch import nn

import fuseline


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = nn.ParameterList(torch.randn(4) for _ in range(3))

    def forward(self, x):
        shared = (x * self.scales[0]).tanh()
        return shared * self.scales[1], (shared * self.scales[2]).sum(0), *shared.chunk(2, 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_only_an_unused_output_needs_gets_no_gradient(dynamic):
    model, x = TwoHeads(), torch.randn(5, 4)
    fast = fuseline.compile(model, strict=True, dynamic=dynamic)
    for used in ([0], [1], [3], [0, 1, 2, 3], [0]):
        gradients = []
        for run in (fast, model):
            results = run(x)
            loss = sum(results[at].square().sum() for at in used)
            gradients.append(torch.autograd.grad(loss, list(model.scales), allow_unused=True))
        assert [gradient is None for gradient in gradients[0]] == [
            gradient is None for gradient in gradients[1]
        ]
        assert_same(*gradients)


def test_a_nan_behind_an_unused_output_reaches_nothing():
    x = torch.zeros(5, requires_grad=True)
    fuseline.compile(lambda x: (x + 1, (x * x).sum().sqrt()), strict=True)(x)[0].sum().backward()
    assert x.grad.tolist() == [1] * 5


def test_a_custom_function_gets_zeros_for_its_unused_output():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return x * 2, y * 3

        @staticmethod
        def backward(ctx, first, second):
            return first + second.exp(), second + 5

    x, y = torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=True)
    fast = fuseline.compile(lambda x, y: [result.sin() for result in Pair.apply(x, y)], strict=True)
    ours, theirs = (torch.autograd.grad(z.sum(), (x, y)) for z in (fast(x, y)[0], Pair.apply(x, y)[0].sin()))
    assert_same(ours, theirs)

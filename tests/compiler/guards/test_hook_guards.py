"""A hook that is added after the first call runs, whichever guards were dropped."""

import pytest
import torch
from harness import assert_same
from torch import nn

import fuseline


@pytest.mark.parametrize("is_early", [True, False])
def test_a_late_hook_with_keywords(is_early):
    model, x = nn.Sequential(nn.Tanh(), nn.Tanh()), torch.randn(5)
    fast = fuseline.compile(model, strict=True)
    with torch.no_grad():
        fast(x)
        if is_early:
            model[1].register_forward_pre_hook(lambda _, args, kw: ((args[0] * 2,), kw), with_kwargs=True)
        else:
            model[1].register_forward_hook(lambda _, args, kw, result: result * 2, with_kwargs=True)
        assert_same(fast(x), model(x))


@pytest.mark.parametrize("outer_mode", [True, False])
def test_a_late_backward_hook_where_gradients_are_turned_on(outer_mode):
    layer, x = nn.Tanh(), torch.randn(5, requires_grad=True)

    def fn(x):
        with torch.enable_grad():
            return layer(x)

    fast = fuseline.compile(fn)
    with torch.set_grad_enabled(outer_mode):
        fast(x)
        layer.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,))
        ours, theirs = fast(x), fn(x)
    assert_same(*(torch.autograd.grad(result.sum(), x) for result in (ours, theirs)))

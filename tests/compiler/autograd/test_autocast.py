"""Gradients have the precision that eager gives them, wherever autocast is switched on or off."""

import pytest
import torch

import fuseline


def half(enabled=True):
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled)


def plain(x, w):
    return x @ w


def island(x, w):
    with half(False):
        return x.float() @ w


def only_inside(x, w):
    with half():
        return x @ w


def nested(x, w):
    with half():
        return island(x, w)


def checkpointed(x, w):
    return torch.utils.checkpoint.checkpoint(lambda x, w: island(x, w).square(), x, w, use_reentrant=False)


def custom(forward_decorator, backward_decorator):
    class Product(torch.autograd.Function):
        @staticmethod
        @forward_decorator
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        @backward_decorator
        def backward(ctx, gradient):
            x, w = ctx.saved_tensors
            return gradient.float() @ w.t(), x.t() @ gradient.float()

    return lambda x, w: Product.apply(x, w)


FOLLOWING = torch.amp.custom_bwd(device_type="cpu")
FUNCTIONS = {
    **{function.__name__: function for function in (plain, island, only_inside, nested, checkpointed)},
    "custom": custom(lambda forward: forward, lambda backward: backward),
    "custom_bwd": custom(torch.amp.custom_fwd(device_type="cpu"), FOLLOWING),
    "cast_inputs": custom(torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32), FOLLOWING),
}


def assert_same_precision(function, **options):
    """A product in bfloat16 is 2e-3 away from one in float32. Two in bfloat16 rarely round apart."""
    fast = fuseline.compile(function, **options)
    inputs = torch.randn(16, 32, requires_grad=True), torch.randn(32, 8, requires_grad=True)
    gradient = torch.randn(16, 8)
    for around_forward, around_backward in [(True, False), (True, True), (False, True), (False, False)]:
        results = []
        for run in (fast, function):
            with half(around_forward):
                out = run(*inputs)
            with half(around_backward):
                results.append((out, *torch.autograd.grad(out, inputs, gradient.to(out.dtype))))
        for got, wanted in zip(*results, strict=True):
            assert got.dtype == wanted.dtype
            assert (got - wanted).norm() < 4e-4 * wanted.norm(), (around_forward, around_backward)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_have_eagers_precision(name):
    assert_same_precision(FUNCTIONS[name], strict=True)


@pytest.mark.sweep
def test_with_symbolic_sizes():
    assert_same_precision(island, strict=True, dynamic=True)


def test_with_the_products_left_to_pytorch():
    assert_same_precision(lambda x, w: island(x + 1, w + 1), deny_ops=["mm"])

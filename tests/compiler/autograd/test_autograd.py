"""Autograd's features, around and inside compiled code."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from training import check_gradients

import fuseline


@pytest.fixture(scope="module")
def pair():
    """A small model and a compiled copy. Its tests share one compilation."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    return fuseline.compile(copy.deepcopy(model), strict=True), model


def gradients_after(use, model):
    model.zero_grad()
    torch.manual_seed(1)
    return use(model), [weight.grad for weight in model.parameters()]


def accumulate(model):
    for _ in range(3):
        model(torch.randn(5, 8)).square().sum().backward()


def overlap_two_passes(model):
    first, second = model(torch.randn(5, 8)), model(torch.randn(5, 8))
    first.square().sum().backward()
    second.square().sum().backward()


def retain_the_graph(model):
    loss = model(torch.randn(5, 8)).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def hook_tensors(model):
    seen, result = [], model(torch.randn(5, 8))
    result.register_hook(lambda grad: grad * 3)
    with (
        model[0].weight.register_hook(lambda grad: grad.clamp(-1, 1)),
        model[2].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone())),
    ):
        result.square().sum().backward()
    return seen


def pack_saved_tensors(model):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.double, torch.Tensor.float):
        result = model(torch.randn(5, 8))
    result.square().sum().backward()


def unpack_in_another_layout(model):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.t().contiguous(), torch.t):
        result = model(torch.randn(5, 8))
    result.square().sum().backward()


def give_a_strided_gradient(model):
    model(torch.randn(5, 8)).backward(torch.randn(4, 1).expand(4, 5).t())


@pytest.mark.parametrize(
    "use",
    [
        *(accumulate, overlap_two_passes, retain_the_graph, hook_tensors),
        *(pack_saved_tensors, unpack_in_another_layout, give_a_strided_gradient),
    ],
)
def test_uses_of_a_compiled_model(pair, use):
    assert_close(*(gradients_after(use, model) for model in pair))


def test_a_hook_inside_compiled_code():
    def function(x):
        y = x.sin()
        y.register_hook(lambda grad: grad * 2)
        return y.exp()

    check_gradients(function, torch.randn(30, requires_grad=True))


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() < 1)


def test_a_custom_function():
    check_gradients(lambda x: Quantize.apply(x * 2) * x, torch.randn(30, requires_grad=True))


def test_autocast():
    def function(x, weight, scale):
        with torch.autocast("cpu", torch.bfloat16):
            return F.layer_norm(F.gelu(F.linear(x, weight)), [24], scale).float().log_softmax(-1)

    check_gradients(function, *(torch.randn(shape, requires_grad=True) for shape in ((9, 16), (24, 16), 24)))


def test_autocast_around_a_compiled_model(pair):
    def use(model):
        with torch.autocast("cpu", torch.bfloat16):
            result = model(torch.randn(5, 8))
        result.sum().backward()
        return result

    assert_close(*(gradients_after(use, model) for model in pair), atol=0.02, rtol=0.02)


def test_strict_refuses_a_second_derivative_from_outside():
    x = torch.randn(6, requires_grad=True)
    loss = fuseline.compile(lambda x: (x * 2).sin().view(2, 3), strict=True)(x).sum()
    with pytest.raises(fuseline.Unsupported, match="second derivative"):
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        torch.autograd.grad(loss + slope.square().sum(), x)


def test_eager_code_after_compiled_code_has_a_second_derivative():
    def penalty_gradient(first):
        y = first(x)
        (slope,) = torch.autograd.grad(y.pow(3).sum(), y, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    x = torch.randn(6, requires_grad=True)
    assert_close(penalty_gradient(fuseline.compile(torch.sin, strict=True)), penalty_gradient(torch.sin))


@pytest.mark.filterwarnings("error:Fuseline failed")
def test_a_backward_that_writes_a_returned_tensor():
    class Meter(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total):
            ctx.save_for_backward(total)
            return x * 1.5

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].add_(grad.sum(0))
            return grad * 1.5, None

    def metered(x):
        total = torch.zeros(x.shape[1])
        return Meter.apply(x, total), total

    result, total = fuseline.compile(metered)(torch.randn(3, 4, requires_grad=True))
    result.sum().backward()
    assert total.tolist() == [3] * 4

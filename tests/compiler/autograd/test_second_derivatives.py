"""Second derivatives and batches of gradients, from outside compiled code and inside it."""

import pytest
import torch
import torch.nn.functional as F
from stories import agree
from torch import nn
from torch.autograd import grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuseline


def penalty(function, x):
    (slope,) = grad(function(x).sum(), x, create_graph=True)
    return slope.square().mean()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 * ctx.saved_tensors[0] ** 2  # not the true one, so that it shows


def attend(x):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True).tanh()


def written_in_place(x):
    return (x * 2).sigmoid_() * x.detach()


FUNCTIONS = [attend, written_in_place, lambda x: Cube.apply(x.sin()) * x]


def in_eager_with_plain_attention(function):
    """PyTorch's own fused attention has no second derivative."""

    def run(x):
        with sdpa_kernel(SDPBackend.MATH):
            return function(x)

    return run


@pytest.mark.parametrize("function", FUNCTIONS)
def test_from_outside(function):
    x = torch.randn(1, 2, 5, 4, requires_grad=True)
    runs = fuseline.compile(function), in_eager_with_plain_attention(function)
    assert_close(*(grad(penalty(run, x), x) for run in runs))


def test_a_model_with_running_statistics_updates_them_once():
    def story(compile):
        model = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
        fast, x = compile(model), torch.randn(8, 2, requires_grad=True)
        penalty(lambda x: fast(x) * fast(x * 2), x).backward()
        return [weight.grad for weight in model.parameters()], list(model.buffers())

    agree(story, strict=False)


@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[1:]], ids=["whole", "view"])
def test_through_a_written_input(part):
    def story(compile):
        def function(x):
            compile(lambda h: h.sin_().numel())(part(h := x * 1))
            return h

        return grad(penalty(function, x := torch.randn(5, requires_grad=True)), x)

    agree(story, strict=False)


def test_twice_for_an_output_that_feeds_another():
    def story(compile):
        x = torch.randn(5, requires_grad=True)
        inner, outer = compile(lambda x: (y := x.sin(), (y * x).exp()))(x)
        (slope,) = grad(outer.sum(), inner, create_graph=True)
        return slope.detach(), grad(slope.square().sum(), (inner, x))

    agree(story, strict=False)


def with_random_numbers(x):
    F.dropout(x)  # nothing reads it
    y = checkpoint(F.dropout, x.sin() + torch.randn_like(x), 0.3, use_reentrant=False)
    return F.scaled_dot_product_attention(y, y, x, dropout_p=0.4) * torch.poisson(x.detach().abs() + 3)


@pytest.mark.parametrize("deny_ops", [(), pytest.param("randn_like", marks=pytest.mark.sweep)])
def test_running_again_draws_the_same_numbers(deny_ops):
    x = torch.randn(1, 2, 5, 4, requires_grad=True)
    loss = fuseline.compile(with_random_numbers, deny_ops=deny_ops)(x).square().sum()
    state = torch.get_rng_state()
    assert_close(grad(loss, x, create_graph=True), grad(loss, x), rtol=1e-4, atol=1e-4)
    assert torch.equal(state, torch.get_rng_state())


def test_an_input_that_changed_since_the_call_is_refused():
    x, offset = torch.randn(5, requires_grad=True), torch.randn(5)
    loss = fuseline.compile(lambda x: (x + offset).exp().sum())(x)
    offset.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(loss, x, create_graph=True)


def test_batches_of_gradients():
    def story(compile):
        x, rows = torch.randn(3, requires_grad=True), torch.randn(4, 3)
        single, both = compile(lambda x: x.sin() * x.sum()), compile(lambda x: (y := x.sin(), y.exp()))
        y = single(x)
        return (
            torch.autograd.functional.jacobian(single, x, vectorize=True),
            torch.autograd.functional.jacobian(both, x, vectorize=True),
            torch.autograd.functional.hessian(lambda x: single(x).sum(), x, vectorize=True),
            torch.vmap(lambda row: grad(y, x, row, retain_graph=True))(rows),
        )

    agree(story, strict=False)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_from_inside(function):
    x = torch.randn(1, 2, 5, 4, requires_grad=True)
    ours = fuseline.compile(lambda x: penalty(function, x), strict=True)(x)
    assert_close(grad(ours, x), grad(penalty(in_eager_with_plain_attention(function), x), x))


def test_a_physics_informed_loss_is_one_graph():
    def story(compile):
        model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))

        def loss(x):
            u = model(x)
            (slope,) = grad(u, x, torch.ones_like(u), create_graph=True)
            (curve,) = grad(slope[:, 0].sum(), x, create_graph=True)
            return (slope[:, 1] + u[:, 0] * slope[:, 0] - 0.1 * curve[:, 0]).square().mean()

        compile(loss)(x := torch.randn(8, 2, requires_grad=True)).backward()
        return x.grad, [weight.grad for weight in model.parameters()]

    agree(story)


def test_a_gradient_inside_sees_the_hooks_and_the_history_of_inputs():
    def story(compile):
        slope = compile(lambda x, y: grad((x * y).sin().sum(), x, create_graph=True)[0])
        x, y = (torch.randn(4, requires_grad=True) for _ in range(2))
        slopes = [slope(x, y), slope(x, x * 2)]
        x.register_hook(lambda gradient: gradient * 3)
        return *slopes, slope(x, y)

    agree(story, strict=False)


def dual_call(function, x):
    with torch.autograd.forward_ad.dual_level():
        return function(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("vmap", lambda function, x: torch.vmap(function)(x)),
        ("grad", lambda function, x: torch.func.grad(function)(x)),
        ("forward-mode", dual_call),
    ],
)
def test_strict_and_explain_tell_of_a_transform(name, call):
    fast, x = fuseline.compile(lambda x: x.sin().sum(), strict=True), torch.randn(3)
    fast(x)
    with pytest.raises(fuseline.Unsupported, match=name):
        call(fast, x)
    (fallback,) = fuseline.explain(lambda x: call(fast, x), x).fallbacks
    assert name in fallback.reason


def test_passes_that_leave_the_graph_run_in_python():
    def story(compile):
        x, seen = torch.randn(4, requires_grad=True), []
        x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
        compile(lambda loss: loss.backward())(x.sin().sum())
        compile(lambda x: x.cos().sum().backward())(x)
        slope = compile(lambda y, x: grad(y.sum(), x, create_graph=True)[0])
        return seen, slope(x.exp(), x), compile(lambda y: grad(y, x, y, create_graph=True))(x.exp())

    agree(story, strict=False)

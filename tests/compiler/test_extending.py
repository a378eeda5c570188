"""`fuseline.register_lowering`."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from harness import assert_same, sample
from torch import Tensor

import fuseline

_numbers = itertools.count()


def define(body, **options):
    """An op of its own for each test. Dynamo cannot see into it."""
    op = torch.library.custom_op(f"extending::op{next(_numbers)}", body, **{"mutates_args": (), **options})
    op.register_fake(body)
    return op


def cube(x: Tensor, scale: float = 2.0, *, shift: int = 1) -> Tensor:
    return x * x * x * scale + shift


def test_it_fuses_with_its_neighbours_for_any_size(check):
    op = define(cube)
    fuseline.register_lowering(op, lambda x, scale, *, shift: x.pow(3).mul_(scale) + shift)
    more = [(sample(9, 7),)]
    report = check(
        lambda x: op(x.tanh()).sum(1) + op(x, 0.5, shift=3).amax(1), sample(4, 5), more=more, kernels=1
    )
    assert str(op._opoverload) in report.kernels[0].ops


def test_several_results_lists_and_the_strides_of_the_op(check):
    def body(parts: list[Tensor], bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return (parts[0] + parts[1]).t().contiguous().t(), parts[0].clone()

    op = define(body)
    fuseline.register_lowering(op)(lambda parts, bias: (sum(parts), parts[0]))
    check(lambda x, y: op([x, y], None), sample(4, 5), sample(4, 5))
    x = sample(4, 5)
    assert fuseline.compile(lambda x: op([x, x], None)[1], strict=True)(x).data_ptr() != x.data_ptr()


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_the_gradient_is_the_ops_own_and_its_ops_fuse_too(target):
    def rounded(x: Tensor) -> Tensor:
        return x.round()

    def passed(gradient: Tensor, x: Tensor) -> Tensor:
        return gradient * (x.abs() < 1)

    op, backward = define(rounded), define(passed)
    op.register_autograd(
        lambda context, gradient: backward(gradient, *context.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    fuseline.register_lowering(op, rounded), fuseline.register_lowering(backward, passed)

    def loss(x):
        return (op(x * 2) * x).sum()

    fast, x = fuseline.compile(loss, strict=True, target=target), sample(17).requires_grad_()
    assert_same(torch.autograd.grad(fast(x), x), torch.autograd.grad(loss(x), x))


@pytest.mark.parametrize("compile", [fuseline.compile, partial(torch.compile, backend="fuseline")])
def test_compiled_code_follows_a_new_lowering(compile):
    op, x = define(cube), sample(5)
    fast = compile(lambda x: op(x))
    assert [fallback.op for fallback in fuseline.explain(fast, x).fallbacks] == [str(op._opoverload)]
    fuseline.register_lowering(op, lambda x, scale, shift: x.sum())
    with pytest.raises(fuseline.Error, match=r"gives float32\[\] on cpu, but .* float32\[5\]"):
        fast(x)
    for factor in (2, 3):
        fuseline.register_lowering(op, lambda x, scale, shift, factor=factor: x * factor)
        assert_same(fast(x), x * factor)


def test_an_op_that_is_defined_again_loses_its_lowering():
    def negated(x: Tensor) -> Tensor:
        return -x

    for body in (cube, negated):
        op = torch.library.custom_op("extending::again", body, mutates_args=())
        op.register_fake(body)
        assert_same(fuseline.compile(lambda x, op=op: op(x))(x := sample(5)), body(x))
        fuseline.register_lowering(" Extending::again ", body)


def test_what_is_left_to_pytorch_is_named():
    op, inner, x = define(cube), define(cube), sample(5)

    def left(lowering, **options):
        fuseline.register_lowering(op, lowering)
        fast = fuseline.compile(lambda x: op(x), **options)
        assert_same(fast(x), cube(x))
        return [fallback.op for fallback in fuseline.explain(fast, x).fallbacks]

    name = str(op._opoverload)
    assert left(lambda *args, **kwargs: NotImplemented) == left(op) == [name]
    assert left(cube, deny_ops=name) == [name.removesuffix(".default")]
    assert left(inner) == [str(inner._opoverload)]
    fuseline.register_lowering(inner, cube)
    assert left(inner) == []


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (lambda x, *_, **__: x.double(), r"gives float64\[5\]"),
        (lambda x, *_, **__: (x,), r"gives \(float32\[5\] on cpu\)"),
        (lambda x, *_, **__: None, "gives None"),
        (lambda x, *_, **__: x.add_(1), "in place"),
        (lambda x, *_, **__: x * x.sum().item(), "value"),
        (lambda x, *_, **__: torch.from_numpy(x.detach().numpy() + 1), "value"),
        (lambda x, *_, **__: x + np.sin(x), "value"),
        (lambda x, *_, **__: torch.tensor(np.from_dlpack(x)), "value"),
        (lambda x, *_, **__: torch.tensor(x.tolist()), "value"),
        (lambda x: x, "failed: TypeError"),
    ],
)
def test_a_wrong_lowering_is_an_error(lowering, message):
    op = define(cube)
    fuseline.register_lowering(op, lowering)
    with pytest.raises(fuseline.Error, match=f"The lowering of extending.*{message}"):
        fuseline.compile(lambda x: op(x))(sample(5))


@pytest.mark.parametrize("function", [lambda x: torch.from_numpy(np.sin(x.numpy())), np.sin])
def test_a_pass_cannot_insert_numpy_either(function):
    def insert(module):
        (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
        node.target = function

    with pytest.raises(fuseline.Error, match="The pass insert failed"):
        fuseline.compile(lambda x: x.sin(), passes=[insert])(sample(5))


def test_a_lowering_that_declines_is_told_from_none():
    op, inner, x = define(cube), define(cube), sample(5)
    fuseline.register_lowering(op, inner)
    fast = fuseline.compile(lambda x: inner(op(x)))
    assert [fallback.reason for fallback in fuseline.explain(fast, x).fallbacks] == ["it has no lowering"] * 2
    fuseline.register_lowering(inner, lambda *args, **kwargs: NotImplemented)
    assert [fallback.reason for fallback in fuseline.explain(fast, x).fallbacks] == [
        "its lowering declined this call"
    ] * 2


def test_verify_compares_a_lowering_with_its_op():
    op = define(cube)
    fuseline.register_lowering(op, lambda x, scale, shift: x * 2)
    with pytest.raises(fuseline.Error, match=str(op._opoverload)):
        fuseline.compile(lambda x: op(x), verify=True)(sample(5))


def test_what_cannot_be_registered():
    def bump(x: Tensor) -> None:
        x.add_(1)

    for op, function, message in [
        (cube, cube, "is not an op"),
        ("extending::opp0", cube, "Unknown op"),
        (torch.ops.aten.relu.default, cube, "passes="),
        (torch.ops.aten.add, cube, "aten.add is not a custom op"),
        ("aten::add", cube, "aten.add is not a custom op"),
        (define(bump, mutates_args=["x"]), bump, "only functional ops"),
        (define(cube), 3, "must be a function"),
    ]:
        with pytest.raises(fuseline.Error, match=message):
            fuseline.register_lowering(op, function)

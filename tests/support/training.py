"""Compares a compiled function's gradients with eager's, by their distance from a float64 run."""

import torch
from harness import twin
from torch.utils._pytree import tree_leaves

import fuseline
from fuseline.diagnostics.explain.recorder import recording


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def _results(function, inputs, widen):
    """The outputs, the gradients, and the inputs afterwards."""
    inputs = [twin(each) for each in inputs]
    if widen:
        inputs = [
            each.detach().double().requires_grad_(each.requires_grad) if each.is_floating_point() else each
            for each in inputs
        ]
    outputs = tree_leaves(function(*inputs))
    generator = torch.Generator().manual_seed(0)
    slopes = [torch.randn(each.shape, generator=generator).bfloat16().to(each.dtype) for each in outputs]
    gradients = torch.autograd.grad(outputs, [each for each in inputs if each.requires_grad], slopes)
    return [each.detach() for each in (*outputs, *gradients, *inputs) if each.is_floating_point()]


def check_gradients(function, *inputs, **options):
    """Gives the compiled function."""
    fast = fuseline.compile(function, **{"strict": True, **options})
    runs = (
        _results(each, inputs, widen) for each, widen in ((fast, False), (function, False), (function, True))
    )
    for at, (ours, eagers, exact) in enumerate(zip(*runs, strict=True)):
        assert (ours.dtype, ours.shape) == (eagers.dtype, eagers.shape)
        # Eager is sometimes exact by luck.
        allowed = 4 * max((eagers - exact).norm(), torch.finfo(ours.dtype).eps / 2 * exact.norm())
        assert (ours - exact).norm() <= allowed, at
    return fast


def saved_elements(function, *inputs):
    """What a call keeps for the backward pass, besides its inputs."""
    given = {each.untyped_storage().data_ptr() for each in inputs}
    result = function(*inputs)
    saved = {each.untyped_storage().data_ptr(): each for each in result.grad_fn.saved_tensors}
    return sum(each.numel() for address, each in saved.items() if address not in given)


def kernels_of(compiled, *inputs):
    """The kernels of the forward pass and those of the backward pass."""
    with recording() as forward:
        result = compiled(*inputs)
    with recording() as backward:
        result.backward(torch.ones_like(result))
    return forward.kernels, backward.kernels


def with_gradient(fn):
    """A function of one tensor, and the gradient of its first result, as one forward graph."""

    def both(x):
        def first(x):
            result = fn(x)
            return result[0] if isinstance(result, tuple) else result

        result, pull = torch.func.vjp(first, x)
        return fn(x), pull(result.sin())

    return both

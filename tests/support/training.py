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
    inputs = [twin(x) for x in inputs]
    if widen:
        inputs = [
            x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
            for x in inputs
        ]
    outputs = tree_leaves(function(*inputs))
    generator = torch.Generator().manual_seed(0)
    slopes = [
        torch.randn(output.shape, generator=generator).bfloat16().to(output.dtype) for output in outputs
    ]
    gradients = torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], slopes)
    return [x.detach() for x in (*outputs, *gradients, *inputs) if x.is_floating_point()]


def check_gradients(function, *inputs, **options):
    """Gives the compiled function."""
    fast = fuseline.compile(function, **{"strict": True, **options})
    runs = (
        _results(run, inputs, widen) for run, widen in ((fast, False), (function, False), (function, True))
    )
    for at, (ours, eagers, exact) in enumerate(zip(*runs, strict=True)):
        assert (ours.dtype, ours.shape) == (eagers.dtype, eagers.shape)
        # Eager is sometimes exact by luck.
        allowed = 4 * max((eagers - exact).norm(), torch.finfo(ours.dtype).eps / 2 * exact.norm())
        assert (ours - exact).norm() <= allowed, at
    return fast


def saved_elements(function, *inputs):
    """What a call keeps for the backward pass, besides its inputs."""
    given = {x.untyped_storage().data_ptr() for x in inputs}
    result = function(*inputs)
    saved = {tensor.untyped_storage().data_ptr(): tensor for tensor in result.grad_fn.saved_tensors}
    return sum(tensor.numel() for address, tensor in saved.items() if address not in given)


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

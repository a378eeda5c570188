"""Programs that are called several times, and must match eager in results, writes, aliases and gradients."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same_strides
from torch.utils._pytree import tree_leaves

import fuseline

NAN, INF = float("nan"), float("inf")
EXACT, RELATIVE = {"rtol": 0, "atol": 0}, {"rtol": 1e-5, "atol": 1e-37}

# Functions of a matrix of four rows and three indices, with what eager raises for an index out of range.
BAD_INDEX = {
    "embedding": (lambda x, index: F.embedding(index, x), IndexError),
    "index": (lambda x, index: x.relu()[index], IndexError),
    "index_of_a_constant": (lambda x, index: torch.ones_like(x)[index], IndexError),
    "gather": (lambda x, index: x.gather(1, index.expand(4, -1) * 10_000), RuntimeError),
    "index_put": (lambda x, index: x.index_put_((index,), x[:1] * 2), IndexError),
    "cross_entropy": (lambda x, index: F.cross_entropy(x[:3], index * 10_000), IndexError),
}


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def ints(low, high, *shape, seed=0, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def tiled(values, times, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).repeat(times)


@dataclass(frozen=True)
class Case:
    function: Callable
    calls: tuple[Callable, ...]  # each makes the inputs of one call afresh, as their storages matter
    tolerance: dict | None = None
    raises: type | tuple[type, ...] | None = None  # in the last call
    dynamic: bool | None = None
    settings: tuple[Callable, ...] = (contextlib.nullcontext,)  # all calls are made under each
    strict: bool = True

    def check(self, target):
        fast = fuseline.compile(self.function, strict=self.strict, dynamic=self.dynamic, target=target)
        for setting in self.settings:
            for make in self.calls:
                with setting():
                    self._compare(fast, make)

    def _compare(self, fast, make):
        if self.raises and make is self.calls[-1]:
            for function in (self.function, fast):
                with pytest.raises(self.raises):
                    function(*make())
            return
        expected, actual = _outcome(self.function, make()), _outcome(fast, make())
        torch.testing.assert_close(actual, expected, equal_nan=True, **self.tolerance or {})
        assert_same_strides(actual[0], expected[0])
        assert _sharing(actual[:2]) == _sharing(expected[:2])


class Cases(dict):
    """By name. As a decorator it takes the fields of a `Case`."""

    def __call__(self, *calls, **fields):
        def register(function):
            self[function.__name__] = Case(function, calls, **fields)

        return register


def _outcome(function, inputs):
    results = tree_leaves(function(*inputs))
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    losses = [
        (result * normal(*result.shape)).sum()
        for result in results
        if result.requires_grad and torch.is_grad_enabled()
    ]
    gradients = (
        torch.autograd.grad(losses, [tensor for tensor in tensors if tensor.requires_grad]) if losses else ()
    )
    return [[tensor.detach() for tensor in part] for part in (results, tensors, gradients)]


def _sharing(parts):
    tensors = tree_leaves(parts)
    return [[torch._C._is_alias_of(a, b) for b in tensors] for a in tensors]

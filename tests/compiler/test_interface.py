"""Every way of asking for compilation."""

import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fuseline


def gelu_of_sum(x, y=1.0, *, scale=2.0):
    """A docstring."""
    return F.gelu(x + y) * scale


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5))

    def forward(self, x):
        return x * self.weight

    def twice(self, x):
        return self(self(x))


def assert_compiled(fast, eager, *args, **kwargs):
    assert_close(fast(*args, **kwargs), eager(*args, **kwargs))
    report = fuseline.explain(fast, *args, **kwargs)
    assert report.kernels
    assert not report.fallbacks


def test_function_keeps_its_name_signature_and_defaults():
    fast = fuseline.compile(gelu_of_sum, strict=True)
    assert (fast.__name__, fast.__doc__) == ("gelu_of_sum", "A docstring.")
    assert inspect.signature(fast) == inspect.signature(gelu_of_sum)
    assert_compiled(fast, gelu_of_sum, torch.randn(5))
    assert_compiled(fast, gelu_of_sum, torch.randn(5), y=torch.randn(5), scale=3.0)


@pytest.mark.parametrize("decorate", [fuseline.compile, fuseline.compile(), fuseline.compile(strict=True)])
def test_decorator(decorate):
    assert_compiled(decorate(gelu_of_sum), gelu_of_sum, torch.randn(5))


@pytest.mark.parametrize(
    "function", [torch.tanh, F.gelu, F.relu, torch.no_grad()(gelu_of_sum), Scale().twice]
)
def test_builtins_wrapped_functions_and_bound_methods(function):
    assert_compiled(fuseline.compile(function, strict=True), function, torch.randn(5))


def test_methods_in_a_class_body():
    class Shift:
        offset = 3

        @fuseline.compile(strict=True)
        def method(self, x):
            return x + self.offset

        @fuseline.compile(strict=True)
        @staticmethod
        def static(x):
            return x + 3

        @classmethod
        @fuseline.compile(strict=True)
        def of_class(cls, x):
            return x + cls.offset

    for method in (Shift().method, Shift().static, Shift.of_class):
        assert_compiled(method, lambda x: x + 3, torch.randn(5))


def test_decorated_module_class():
    @fuseline.compile(strict=True)
    class Decorated(Scale):
        def __init__(self):
            super(Decorated, self).__init__()  # noqa: UP008

    model = Decorated()
    assert_compiled(model, lambda x: x * model.weight, torch.randn(5))


def test_a_class_that_is_in_use_stays_eager():
    eager_forward = nn.Linear.forward
    layer = fuseline.compile(nn.Linear, strict=True)(5, 3)
    assert nn.Linear.forward is eager_forward
    assert_compiled(layer, lambda x: F.linear(x, layer.weight, layer.bias), torch.randn(2, 5))


def test_a_decorator_around_a_compiled_function_survives_inlining():
    inner = torch.no_grad()(fuseline.compile(gelu_of_sum))
    outer = fuseline.compile(lambda x: inner(x) + 1, strict=True)
    assert not outer(torch.randn(5, requires_grad=True)).requires_grad


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_torch_compile_backend(mode):
    assert_compiled(torch.compile(gelu_of_sum, backend="fuseline", mode=mode), gelu_of_sum, torch.randn(5))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"strict": True, "deny_ops": ["tanh"]}, fuseline.Unsupported, "tanh"),
        ({"strict": True}, fuseline.Unsupported, "graph break"),
        ({"strikt": True}, fuseline.Error, "Did you mean 'strict'"),
        ({"dynamic": True}, fuseline.Error, "torch.compile itself"),
    ],
)
def test_torch_compile_raises_our_errors_unwrapped(options, error, message):
    def breaks(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    function = torch.tanh if "deny_ops" in options else breaks
    with pytest.raises(error, match=message):
        torch.compile(function, backend="fuseline", options=options)(torch.randn(5))


@pytest.mark.parametrize("target", [3, "model", dict])
def test_what_cannot_be_compiled(target):
    with pytest.raises(fuseline.Error, match="Cannot compile"):
        fuseline.compile(target)


def test_import_is_light():
    script = """
import sys, fuseline
assert not {"torch", "sympy"} & set(sys.modules)
fuseline.compile, fuseline.Report, fuseline.register_lowering
assert not {"torch._dynamo", "sympy", "fuseline.lowering"} & set(sys.modules)
assert all(getattr(fuseline, name).__name__ == name for name in fuseline.__all__)
"""
    subprocess.run([sys.executable, "-c", script], check=True)

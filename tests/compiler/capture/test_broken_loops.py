"""A graph break inside a loop leaves the loop to Python, and the code around and inside it is compiled."""

import os
import tempfile
import types
import warnings

import pytest
import torch
from harness import assert_same, sample
from torch import nn

import fuseline
from fuseline.compiler.capture.outlining import Source

TURNS = 0


def compiled_ops(function, *inputs):
    """The names of the ops in kernels, after checking the results of a few calls."""
    fast = fuseline.compile(function)
    for _ in range(3):
        assert_same(fast(*inputs), function(*inputs))
    report = fuseline.explain(fast, *inputs)
    assert any("graph break" in fallback.reason for fallback in report.fallbacks)
    return {op.split(".")[1] for kernel in report.kernels for op in kernel.ops}


def test_before_inside_and_after():
    def function(x, *rest, limit=0.3, **options):
        y = x.exp() + 1
        while y.abs().max() > limit:
            hidden = y.sin()
            y = hidden / 2
        return y.cos() * x

    assert compiled_ops(function, sample(9)) >= {"exp", "abs", "sin", "cos"}


def test_a_temporary_is_not_stored():
    def function(x):
        for _ in range(3):
            hidden = x.sin()
            x = hidden * hidden
            if x.sum() > 99:
                break
        return x

    fast = fuseline.compile(function)
    fast(x := sample(9))
    assert all("out2" not in kernel.ir for kernel in fuseline.explain(fast, x).kernels)
    assert compiled_ops(function, x) >= {"sin", "sum"}


def test_control_flow_and_scopes():
    seen = 0

    def function(x):
        global TURNS
        nonlocal seen
        results, later = [], []
        with torch.no_grad():
            for step in range(12):
                y: torch.Tensor = x.sin() * step
                TURNS, seen = TURNS + 1, seen + 1
                if y.sum() > 9:
                    continue
                later.append(lambda: y)  # noqa: B023
                try:
                    results.append(y.cos()[step] + 1)
                except IndexError:
                    return results, [read() for read in later]
        return None

    assert "cos" in compiled_ops(function, torch.linspace(-1, 1, 9))
    assert TURNS == seen > 0


def test_a_loop_after_another_break_and_one_inside_a_piece():
    def function(x):
        x = x.exp() * x.sum().item()
        for _ in range(2):
            x = x.sin() * 2
            if x.sum() > 99:
                break
        while x.abs().max() > 0.5:
            x = x.tanh() / 2
        return x.cos() + 1

    assert compiled_ops(function, sample(9)) >= {"exp", "sin", "tanh", "cos"}


def test_a_method_with_gradients():
    class Base(nn.Module):
        def forward(self, x):
            return x + 1

    class Halting(Base):
        def __init__(self):
            super().__init__()
            self.__layers = nn.ModuleList(nn.Linear(9, 9) for _ in range(3))

        def forward(self, x):
            for layer in self.__layers:
                x = layer(x).tanh()
                if x.mean() > 0.9:
                    break
                x = super().forward(x)
            return x.square().sum()

    model, x = Halting(), sample(4, 9)
    runs = (fuseline.compile(model), model)
    assert_same(*(torch.autograd.grad(run(x), list(model.parameters())) for run in runs))
    assert compiled_ops(model, x) >= {"tanh", "pow"}


def test_a_piece_that_keeps_changing_gives_up_quietly():
    def function(x, table):
        for name in table:
            x = x.sin() * table[name]
            if x.sum() > 99:
                break
        return x

    with warnings.catch_warnings(), torch._dynamo.config.patch(recompile_limit=2):
        warnings.simplefilter("error")
        compiled_ops(function, sample(9), dict.fromkeys("abcd", 2))


def test_a_version_with_no_break_stays_in_use():
    def function(x, is_checked):
        for _ in range(3):
            x = x.sin() * 2
            if is_checked and x.sum() > 99:
                break
        return x

    fast, x = fuseline.compile(function), sample(9)
    for is_checked in (False, True, False):
        assert_same(fast(x, is_checked), function(x, is_checked))
    assert not fuseline.explain(fast, x, False).fallbacks


def test_a_variable_keeps_its_resource_until_the_function_returns():
    def function(x):
        file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        path = os.path.normpath(file.name)
        while x.sum() > 1:
            x = x.sin() / 2
        return x * os.path.exists(path)

    with warnings.catch_warnings(action="ignore"):  # Dynamo cannot trace the system's functions
        assert "sin" in compiled_ops(function, torch.ones(9))


def test_any_maker_of_a_resource_and_its_release():
    def function(x, make):
        files = [make() for _ in range(2)]
        first = os.path.normpath(files[0].name)
        for file in (make(), make()):
            last = file.name
        dropped = make()
        gone = dropped.name
        dropped = None
        while x.sum() > 1:
            x = x.sin() / 2
        return x, [os.path.exists(path) for path in (first, last, gone)]

    fast = fuseline.compile(function)
    with warnings.catch_warnings(action="ignore"):
        first, second = (fast(torch.ones(9), tempfile.NamedTemporaryFile)[1] for _ in range(2))
    assert first[:2] == [True, True]  # while it compiles, Dynamo holds on to what it has seen
    assert second == [True, True, False]


def test_an_assignment_expression_that_is_passed_over():
    def function(x, bias=None):
        while x.sum() > 1:
            x = x.sin() / 2 if bias is None else (shifted := x + bias) * shifted
        return x

    assert "sin" in compiled_ops(function, torch.ones(9))


def test_what_precedes_a_bad_index_takes_effect():
    def function(x):
        x, turns = x.clone(), 0
        for step in range(4):
            try:
                turns += 1
                x += 1
                x = x * x[step]
                if x.sum() > 999:
                    break
            except IndexError:
                pass
        return x, turns

    assert_same(fuseline.compile(function)(x := sample(2)), function(x))


def test_a_long_loop_does_not_recurse():
    def function(x):
        while x.sum() < 3000:
            x = x.floor() + 1
        return x

    assert fuseline.compile(function)(torch.zeros(1)) == 3000


def test_a_comprehension():
    def function(x):
        y = x.exp() + 1
        scales = [(y * step).sum().item() for step in range(3)]
        return y.cos() * sum(scales)

    assert compiled_ops(function, sample(9)) >= {"exp", "cos"}


def test_a_comprehension_that_reuses_a_name():
    def scales(x):
        step = 7
        return [(x * step).sum().item() for step in range(3)], step

    def function(x):
        y = x.exp() + 1
        sums = [(x * 2).sum().item() for x in y]
        return y.cos() * x + sum(sums), scales(x)

    assert "cos" in compiled_ops(function, sample(9))


def test_strict_still_refuses():
    def function(x):
        while x.sum() > 1:
            x = x.sin() / 2

    with pytest.raises(fuseline.Unsupported, match=r"graph break at test_broken_loops.py:\d+"):
        fuseline.compile(function, strict=True)(sample(9))


def test_code_that_differs_from_its_source_is_not_outlined():
    def function(x):
        while x.sum() > 1:
            x = x.abs() / 2.5
        return x

    code = function.__code__
    edited = code.replace(co_consts=tuple(4.5 if value == 2.5 else value for value in code.co_consts))
    assert Source.of(code, globals()) and not Source.of(edited, globals())
    changed, x = types.FunctionType(edited, globals()), torch.ones(9)
    assert_same(fuseline.compile(changed)(x), changed(x))


@torch.no_grad()
def test_a_loop_over_the_experts_that_were_chosen():
    def mixture(x, chosen, weights):
        out = torch.zeros_like(x)
        for expert in (chosen[:, None] == torch.arange(len(weights))).any(0).nonzero():
            expert = expert[0]
            if expert == len(weights):
                continue
            (rows,) = torch.where(chosen == expert)
            out.index_add_(0, rows, (x[rows] @ weights[expert]).relu())
        return out

    assert compiled_ops(mixture, sample(9, 16), torch.randint(3, (9,)), sample(5, 16, 16)) >= {
        "mm",
        "nonzero",
    }

"""`fuseline.explain` and its report."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline


def sort_between_kernels(x):
    return F.gelu(x).sort().values.tanh()


def ops_of(report):
    return " ".join(op for kernel in report.kernels for op in kernel.ops)


def test_kernels_and_fallbacks_as_data():
    report = fuseline.explain(sort_between_kernels, torch.randn(7))
    assert isinstance(report, fuseline.Report)
    assert ops_of(report).index("gelu") < ops_of(report).index("tanh")
    assert all(kernel.name and kernel.ir and kernel.source for kernel in report.kernels)
    (fallback,) = report.fallbacks
    assert "sort" in fallback.op and fallback.reason


def test_the_report_as_text():
    report = fuseline.explain(sort_between_kernels, torch.randn(7))
    text = str(report)
    assert text.splitlines()[0].endswith(", 1 fallback")
    assert all(kernel.name in text for kernel in report.kernels)
    assert report.fallbacks[0].op in text


def test_a_plain_module_and_keyword_arguments():
    assert "addmm" in ops_of(fuseline.explain(nn.Linear(4, 4), input=torch.randn(3, 4)))
    assert "tanh" in ops_of(fuseline.explain(lambda model: model.tanh(), model=torch.randn(3)))


def test_a_strict_callable_reports_and_stays_strict():
    fast, x = fuseline.compile(sort_between_kernels, strict=True), torch.randn(7)
    assert len(fuseline.explain(fast, x).fallbacks) == 1
    with pytest.raises(fuseline.Unsupported, match="sort"):
        fast(x)


def test_it_reports_what_runs_for_these_arguments_without_compiling_again():
    def function(x, breaks):
        if breaks:
            torch._dynamo.graph_break()
            return x.sin()
        return x.tanh()

    graphs, x = [], torch.randn(7)
    fast = fuseline.compile(function, passes=[graphs.append])
    fast(x, True), fast(x, False)
    whole, broken = fuseline.explain(fast, x, False), fuseline.explain(fast, x, True)
    assert len(graphs) == 2
    assert "tanh" in ops_of(whole) and "sin" not in ops_of(whole) and not whole.fallbacks
    assert "sin" in ops_of(broken) and "tanh" not in ops_of(broken)
    (fallback,) = broken.fallbacks
    assert "graph break at test_explain.py:" in fallback.reason


def test_a_nested_break_is_reported_once_and_kernels_come_in_launch_order():
    def inner(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.tanh()

    report = fuseline.explain(lambda x: inner(x.exp()).relu(), torch.randn(7))
    assert len(report.fallbacks) == 1
    positions = [ops_of(report).index(op) for op in ("exp", "sin", "tanh", "relu")]
    assert positions == sorted(positions)


def test_the_options_of_a_wrapped_compiled_function_count():
    fast = torch.no_grad()(fuseline.compile(lambda x: x.tanh() + 1, deny_ops=["tanh"]))
    assert [fallback.op for fallback in fuseline.explain(fast, torch.randn(7)).fallbacks] == ["tanh"]

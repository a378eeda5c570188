"""Whole graphs are reused exactly when nothing that matters has changed."""

import contextlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import default_dtype, spy
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fuseline
from fuseline.compiler import pipeline
from fuseline.compiler.capture import graph_cache
from fuseline.runtime.build import cache


@pytest.fixture
def lowered(monkeypatch, tmp_path):
    """The graphs that get as far as lowering, starting with no graph in the cache."""
    monkeypatch.setattr(graph_cache, "_in_memory", {})
    monkeypatch.setattr(graph_cache, "_KIND", cache.digest(str(tmp_path)))  # workers share names
    return spy(monkeypatch, pipeline, "compile_graph")


def check(function, *inputs, **options):
    assert_close(fuseline.compile(function, **options)(*inputs), function(*inputs))


def scale(x, factor=2):
    return x * factor + torch.ones(1)


@pytest.mark.parametrize("where", ["memory", "disk"])
def test_an_equal_graph_is_not_lowered_again(lowered, where, monkeypatch):
    first = fuseline.explain(scale, torch.randn(5))
    if where == "disk":
        graph_cache._in_memory.clear()
    else:
        monkeypatch.setattr(graph_cache.cache, "read", lambda kind, key: None)
    check(scale, torch.randn(5), strict=True)
    assert fuseline.explain(scale, torch.randn(5)) == first
    assert len(lowered) == 1


def test_inputs_literals_and_options_are_in_the_key(lowered):
    x = torch.ones(4, 4)
    cases = [(x,), (x.t(),), (x.double(),), (x[:2],), (x, 0.0), (x, -0.0), (x.bool(), 1), (x.bool(), True)]
    for inputs in cases:
        check(scale, *inputs)
    check(scale, x, deny_ops=["mul"])
    check(scale, x, disable_fusions=["pointwise"])
    assert len(lowered) == len(cases) + 2


def test_global_state_is_in_the_key(lowered):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x), x @ x, torch.ones(2) * 2

    x = torch.randn(1, 1, 4, 4)
    contexts = [
        contextlib.nullcontext(),
        torch.inference_mode(),
        torch.autocast("cpu", torch.bfloat16),
        torch.autocast("cpu", torch.float16),
        default_dtype(torch.float64),
        sdpa_kernel(SDPBackend.MATH),
    ]
    for context in contexts:
        with context:
            check(function, x)
    assert len(lowered) == len(contexts)


def test_a_cached_graph_is_still_refused_under_strict(lowered):
    check(scale, torch.randn(5), deny_ops=["mul"])
    with pytest.raises(fuseline.Unsupported):
        check(scale, torch.randn(5), deny_ops=["mul"], strict=True)
    assert len(lowered) == 1


@torch.compiler.allow_in_graph
def users_own(x):
    return x + 1


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: (x[1:], x + 1), {}),
        (lambda x: users_own(x), {}),
        (scale, {"passes": [lambda module: None]}),
    ],
    ids=["alias", "opaque function", "passes"],
)
def test_what_is_never_cached(lowered, function, options):
    for _ in range(2):
        check(function, torch.randn(5), **options)
    assert len(lowered) == 2


def test_a_cached_graph_still_changes_its_input(lowered):
    for _ in range(2):
        x = torch.ones(5)
        fuseline.compile(lambda x: x.unsqueeze_(0).mul_(2).sum())(x)
        assert_close(x, torch.full((1, 5), 2.0))
    assert len(lowered) == 1


def test_assumptions_about_symbolic_sizes_are_checked_again(lowered, monkeypatch):
    compile_graph = pipeline.compile_graph

    def assume_small_or_large(graph, *rest):
        size = next(
            node.meta["val"] for node in graph.nodes if isinstance(node.meta.get("val"), torch.SymInt)
        )
        bool(size < 10)
        return compile_graph(graph, *rest)

    monkeypatch.setattr(pipeline, "compile_graph", assume_small_or_large)
    check(scale, torch.randn(5), dynamic=True)
    fast = fuseline.compile(scale, dynamic=True, strict=True)
    for size, graphs in [(7, 1), (3, 1), (20, 2)]:
        x = torch.randn(size)
        assert_close(fast(x), scale(x))
        assert len(lowered) == graphs


def test_a_warm_process_skips_aot_autograd(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELINE_LOG", "timing")
    script = tmp_path / "script.py"
    script.write_text("""
import torch, fuseline
x = torch.randn(5)
torch.testing.assert_close(fuseline.compile(lambda x: x.tanh() + 44, strict=True)(x), x.tanh() + 44)
""")
    logs = [subprocess.check_output([sys.executable, script], stderr=subprocess.STDOUT) for _ in range(2)]
    assert [b"AOTAutograd" in log for log in logs] == [True, False]

"""Arguments of `compile` and environment variables."""

import logging
import os
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import spy
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline import compiler
from fuseline.compiler import pipeline
from fuseline.diagnostics.explain.recorder import recording

aten = torch.ops.aten
WEIGHT, BIAS = torch.randn(6, 6), torch.randn(6)


def block(x):
    return F.layer_norm(F.gelu(F.linear(x, WEIGHT, BIAS)), (6,)).softmax(-1) + 1


def fallback_ops(function=block, **options):
    fast, x = fuseline.compile(function, **options), torch.randn(2, 3, 6)
    assert_close(fast(x), function(x))
    return [fallback.op for fallback in fuseline.explain(fast, x).fallbacks]


@pytest.mark.parametrize(
    ("name", "reported"),
    [
        ("gelu", "gelu"),
        ("aten.gelu", "gelu"),
        ("aten.gelu.default", "gelu"),
        ("aten.add.Tensor", "add"),
        ("linear", "linear"),
        ("addmm", "addmm"),
        ("layer_norm", "layer_norm"),
        ("aten.native_layer_norm.default", "layer_norm"),
        ("softmax", "softmax"),
    ],
)
def test_a_denied_op_is_reported_once_under_its_name(name, reported):
    assert fallback_ops(deny_ops=[name]) == [reported]


@pytest.mark.parametrize("name", ["torch.linalg.norm", "Linalg.Norm", "linalg_norm"])
def test_an_op_of_a_submodule_goes_by_the_name_that_is_called(name):
    assert fallback_ops(lambda x: torch.linalg.norm(x) + 1, deny_ops=name) == ["linalg_norm"]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("rms_norm", lambda x: F.rms_norm(x, (6,)) * 2),
        ("conv2d", lambda x: F.conv2d(x, WEIGHT.view(2, 2, 3, 3)) * 2),
        ("div", lambda x: (x / 3).tanh()),
    ],
)
def test_calls_that_lose_their_name_in_aten(name, function):
    assert fallback_ops(function, deny_ops=name) == [name]


def test_another_overload_is_not_denied():
    assert fallback_ops(deny_ops=["aten.add.Scalar"]) == []


def test_the_gradient_of_a_denied_call_is_denied():
    x = torch.randn(5, requires_grad=True)
    loss = fuseline.compile(lambda x: F.gelu(x * 2).sum(), deny_ops=["gelu"])(x)
    with recording() as report:
        loss.backward()
    assert [fallback.op for fallback in report.fallbacks] == ["gelu"]
    assert_close(x.grad, torch.autograd.grad(F.gelu(x * 2).sum(), x)[0])


def test_only_allowed_ops_compile_and_deny_wins():
    assert fallback_ops(allow_ops=["gelu", "add", "softmax"], deny_ops=["softmax"]) == [
        "linear",
        "layer_norm",
        "softmax",
    ]


def test_variables_are_split_and_add_to_arguments(monkeypatch):
    monkeypatch.setenv("FUSELINE_DENY_OPS", " GELU ;; aten.Softmax, ")
    assert fallback_ops(deny_ops="linear;") == ["linear", "gelu", "softmax"]
    monkeypatch.setenv("FUSELINE_DENY_OPS", "")
    monkeypatch.setenv("FUSELINE_ALLOW_OPS", "linear,gelu,layer_norm")
    assert fallback_ops(allow_ops=["add"]) == ["softmax"]


def test_disabled_fusions_reach_the_pipeline(monkeypatch):
    seen = spy(monkeypatch, pipeline, "compile_graph", at=2)
    monkeypatch.setenv("FUSELINE_DISABLE_FUSIONS", "Epilogue")
    assert fallback_ops(strict=True, disable_fusions=["horizontal"]) == []
    assert seen == [{"epilogue", "horizontal"}]


def test_disable_runs_everything_in_pytorch(monkeypatch):
    monkeypatch.setenv("FUSELINE_DISABLE", "1")
    x = torch.randn(6)
    for fast in (fuseline.compile(block, strict=True), torch.compile(block, backend="fuseline")):
        assert torch.equal(fast(x), block(x))
        report = fuseline.explain(fast, x)
        assert not report.kernels
        assert "FUSELINE_DISABLE" in report.fallbacks[0].reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deny_ops": ["gleu"]}, "Unknown op 'gleu' in deny_ops.*'gelu'"),
        ({"allow_ops": "layernorm"}, "Did you mean 'layer_norm'"),
        ({"deny_ops": ["aten.gelu.defualt"]}, "Did you mean 'gelu.default'"),
        ({"disable_fusions": ["epilog"]}, "Did you mean 'epilogue'"),
        ({"full_graph": True}, "Did you mean 'fullgraph'"),
        ({"strict": "yes"}, "strict must be True or False"),
        ({"dynamic": 1}, "dynamic must be True, False or None"),
        ({"deny_ops": [F.gelu]}, "must be a string or a list of strings"),
        ({"passes": ["fold"]}, "must be a list of callables"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(fuseline.Error, match=message):
        fuseline.compile(block, **options)


@pytest.mark.parametrize("name", ["ALLOW_OPS", "DENY_OPS", "DISABLE_FUSIONS", "LOG", "DISABLE"])
def test_bad_variables(name, monkeypatch):
    monkeypatch.setenv(f"FUSELINE_{name}", "nonsense")
    with pytest.raises(fuseline.Error, match=f"FUSELINE_{name}"):
        fuseline.compile(block)


def test_logging_is_by_topic_and_off_by_default(monkeypatch, capsys, caplog):
    def topics():
        return {record.name for record in caplog.records if record.name.startswith("fuseline")}

    monkeypatch.setenv("FUSELINE_LOG", "Graph; timing")
    fuseline.compile(block)(torch.randn(6))
    assert topics() == {"fuseline.graph", "fuseline.timing"}
    assert "aten.gelu.default" in capsys.readouterr().err
    monkeypatch.delenv("FUSELINE_LOG")
    caplog.clear()
    with caplog.at_level(logging.INFO):
        fuseline.compile(block)(torch.randn(6))
    assert not topics()


def relu_to_sum(module):
    for node in module.graph.find_nodes(op="call_function", target=aten.relu.default):
        node.target = aten.sum.default


def copy_with_tanh_of_inputs(module):
    graph, copies = torch.fx.Graph(), {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "placeholder" and isinstance(node.meta["val"], torch.Tensor):
            copies[node] = graph.call_function(torch.tanh, (copies[node],))
    return torch.fx.GraphModule(module, graph)


@pytest.mark.parametrize("dynamic", [False, True])
def test_passes_edit_in_place_or_return_a_module(dynamic):
    passes = [relu_to_sum, copy_with_tanh_of_inputs]
    x = torch.randn(3, 5)
    fast = fuseline.compile(lambda x: x.relu() + x, passes=passes, strict=True, dynamic=dynamic)
    assert_close(fast(x), x.tanh().sum() + x.tanh())


def test_a_pass_sees_forward_and_backward_and_names_survive_it():
    graphs = []
    model, x = nn.Linear(6, 6), torch.randn(3, 6)
    fast = fuseline.compile(model, passes=[graphs.append], deny_ops=["linear"])
    fast(x).sum().backward()
    assert len(graphs) == 2
    assert [fallback.op for fallback in fuseline.explain(fast, x).fallbacks] == ["linear"]


@pytest.mark.parametrize("bad_pass", [lambda module: 1 / 0, lambda module: module.graph])
def test_a_failing_pass_is_an_error(bad_pass):
    with pytest.raises(fuseline.Error, match="The pass <lambda> failed"):
        fuseline.compile(block, passes=[bad_pass])(torch.randn(6))


@pytest.mark.parametrize(("dynamic", "expected"), [(None, 2), (True, 1), (False, 3)])
def test_dynamic(dynamic, expected):
    graphs = []
    fast = fuseline.compile(lambda x: x.tanh(), dynamic=dynamic, passes=[graphs.append], strict=True)
    for size in (3, 5, 7):
        x = torch.randn(size)
        assert_close(fast(x), x.tanh())
    assert len(graphs) == expected


def test_fullgraph():
    assert fallback_ops(fullgraph=True, deny_ops=["gelu"]) == ["gelu"]
    with pytest.raises(fuseline.Unsupported, match="as one graph") as caught:
        fuseline.compile(lambda x: x + 1 if x.sum() > 0 else x, fullgraph=True)(torch.randn(3))
    assert isinstance(caught.value, torch._dynamo.exc.Unsupported)


@pytest.mark.parametrize("compile", [fuseline.compile, partial(torch.compile, backend="fuseline")])
@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("FUSELINE_VERFY", "FUSELINE_VERIFY"),
        ("fuseline_disable", "FUSELINE_DISABLE"),
        ("Fuseline_CacheDir", "FUSELINE_CACHE_DIR"),
    ],
)
def test_an_unknown_variable_gets_one_warning(compile, name, nearest, monkeypatch):
    monkeypatch.setattr(compiler.options, "_warnings_given", set())
    monkeypatch.setenv(name, "1")
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            torch.compiler.reset()
            assert_close(compile(lambda x: x.neg())(BIAS), -BIAS)
    messages = [str(warning.message) for warning in caught if name in str(warning.message)]
    assert messages == [f"Unknown variable {name!r} in the environment. Did you mean {nearest!r}?"]


def test_every_variable_in_the_manual_is_known(monkeypatch):
    pages = Path(__file__).parents[2].glob("docs/*.md")
    for name in re.findall(r"FUSELINE_[A-Z_]+", " ".join(page.read_text() for page in pages)):
        monkeypatch.setenv(name, "")
    assert "FUSELINE_LOG" in os.environ and not compiler.options.unknown_variables()

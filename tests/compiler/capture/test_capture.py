"""The traps of Dynamo and AOTAutograd."""

import copy
import gc
import logging
import threading
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from harness import spy
from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fuseline
from fuseline.compiler import pipeline
from fuseline.compiler.capture import frames
from fuseline.compiler.guards import object_guards
from fuseline.compiler.rewrites import decompose

aten = torch.ops.aten


class Graphs(list):
    """A pass that collects the graphs that are compiled."""

    def __call__(self, module):
        self.append(module)

    def any_symbolic(self):
        nodes = (node for module in self for node in module.graph.nodes)
        return any(isinstance(node.meta.get("val"), torch.SymInt) for node in nodes)


class Repeat(nn.Module):
    """Each count needs a graph of its own."""

    def __init__(self, count, breaks=False):
        super().__init__()
        self.steps, self.breaks = "." * count, breaks

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        for _ in self.steps:
            x = x + 1
        return x


@pytest.mark.parametrize("kind", ["module", "nested graph break", "decorated class"])
def test_the_twentieth_model_is_as_compiled_as_the_first(kind):
    graphs = Graphs()

    @fuseline.compile(passes=[graphs], strict=True)
    class Decorated(Repeat):
        pass

    models = []
    for count in range(1, 21):
        if kind == "decorated class":
            models.append(Decorated(count))
        else:
            model = Repeat(count) if kind == "module" else nn.Sequential(Repeat(count, breaks=True))
            models.append(fuseline.compile(model, passes=[graphs]))
        # Shapes differ between models, but no model sees two.
        x = torch.zeros(2 + count % 2)
        assert_close(models[-1](x), x + count)
    assert len(graphs) == 20
    assert not graphs.any_symbolic()


def test_equal_instances_of_a_decorated_class_share_a_graph():
    graphs = Graphs()

    @fuseline.compile(passes=[graphs], strict=True)
    class Decorated(nn.Linear):
        pass

    x = torch.randn(3, 4)
    with torch.no_grad():
        for layer in (Decorated(4, 4), Decorated(4, 4)):
            assert_close(layer(x), F.linear(x, layer.weight, layer.bias))
    assert len(graphs) == 1


def add_length(x, text):
    return x + len(text)


def test_the_recompile_limit_warns_once_and_spares_the_compiled_versions():
    fast, x = fuseline.compile(add_length), torch.zeros(3)
    with torch._dynamo.config.patch(recompile_limit=2), pytest.warns(RuntimeWarning) as caught:
        for length in range(5):
            assert_close(fast(x, "." * length), x + length)
    assert sum("recompile limit" in str(warning.message) for warning in caught) == 1
    assert "recompile limit" in fuseline.explain(fast, x, "....").fallbacks[0].reason
    assert not fuseline.explain(fast, x, ".").fallbacks


def test_freeing_a_model_is_not_captured_by_the_call_that_the_collector_interrupts():
    fast, seen = fuseline.compile(lambda x: x + 1, allow_ops="erfinv"), []
    fast(torch.zeros(3))
    release = frames.backend_of(fast).release
    outer = set_eval_frame(lambda frame, *_: seen.append(frame.f_code.co_name) or frames._RUN_FRAME_EAGERLY)
    try:
        release()
    finally:
        set_eval_frame(outer)
    assert seen == []


@pytest.mark.parametrize("kind", [dict, UserDict])
@torch._dynamo.config.patch(recompile_limit=1)
def test_each_set_of_arguments_has_its_own_limit_and_all_have_one_together(kind):
    def function(features, **options):
        return features["x"] + len(features) + 10 * len(options)

    fast, x = fuseline.compile(function, fullgraph=True, allow_ops="erfinv"), torch.zeros(3)
    for extras, options in product(({}, {"prompt": 3}), ({}, {"task": "query"})):
        assert_close(fast(kind(x=x, **extras), **options), function(kind(x=x, **extras), **options))
        with pytest.raises(fuseline.Unsupported, match="recompile limit"):
            fast(kind(x=x.double(), **extras), **options)
    with pytest.raises(fuseline.Unsupported, match="recompile limit of 4"):
        fast(kind(x=x), task="query", language="en")


@pytest.mark.parametrize("option", ["strict", "fullgraph"])
def test_the_recompile_limit_raises(option):
    fast, x = fuseline.compile(add_length, **{option: True}), torch.zeros(3)
    with torch._dynamo.config.patch(recompile_limit=1):
        fast(x, ".")
        with pytest.raises(fuseline.Unsupported, match="recompile limit"):
            fast(x, "..")


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"fullgraph": True}])
def test_a_bad_shape_gives_one_error_and_no_log(options):
    fast, logged = fuseline.compile(torch.nn.Linear(8, 8), **options), []
    with (
        patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "handle", logged.append),
        pytest.raises(RuntimeError, match=r"3, 9|3x9") as caught,
    ):
        fast(torch.randn(3, 9))
    assert not logged and isinstance(caught.value, fuseline.Error) == bool(options)
    assert len(str(caught.value).splitlines()) <= 2
    assert fast(torch.randn(3, 8)).shape == (3, 8)


def test_arguments_that_only_tracing_refuses_run_in_pytorch():
    def convolve(x, weight):
        return torch.conv1d(x, weight, padding=1)

    x, weight = torch.ones(9, 0, 8), torch.ones(5, 0, 3, dtype=torch.float64)
    assert_close(fuseline.compile(convolve)(x, weight), convolve(x, weight))


def test_resetting_dynamo_resets_the_recompile_limit():
    fast, x = fuseline.compile(add_length, strict=True), torch.zeros(3)
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):
            assert_close(fast(x, "."), x + 1)
            torch.compiler.reset()


def test_threads_making_the_first_call_compile_once():
    graphs, barrier = Graphs(), threading.Barrier(8)
    fast = fuseline.compile(lambda x: x.tanh() + 1, passes=[graphs], strict=True)

    def call(x):
        barrier.wait()
        return fast(x)

    inputs = torch.randn(8, 5)
    with ThreadPoolExecutor(8) as pool:
        assert_close(torch.stack(list(pool.map(call, inputs))), inputs.tanh() + 1)
    assert len(graphs) == 1
    assert_close(fast(inputs), inputs.tanh() + 1)


def test_settings_apply_only_while_compiling():
    def settings():
        config = torch._dynamo.config
        fast_path = torch.backends.mha.get_fastpath_enabled()
        return config.recompile_limit, config.skip_nnmodule_hook_guards, fast_path, gc.isenabled()

    during = []
    look = torch.compiler.disable(lambda: during.append(settings()))
    before = settings()
    fuseline.compile(lambda x: (x + 1, look()), dynamic=True)(torch.ones(3))
    assert during == [before] == [settings()]


def test_a_fault_in_dynamo_leaves_the_code_to_pytorch(monkeypatch):
    monkeypatch.setattr(object_guards, "add_to_dynamos", lambda *_: {}["missing"])
    with pytest.warns(RuntimeWarning, match="failed to compile.*KeyError"):
        assert_close(fuseline.compile(lambda x: x + 1)(torch.ones(3)), torch.full((3,), 2.0))
    with pytest.raises(fuseline.Unsupported, match="KeyError"):
        fuseline.compile(lambda x: x + 1, strict=True)(torch.ones(3))


def branches(x):
    return x + 1 if x.sum() > 0 else x - 1


def breaks_in_a_loop(x):
    for _ in range(2):
        x = x + 1
        torch._dynamo.graph_break()
    return x


@pytest.mark.parametrize(
    ("model", "reason"),
    [(branches, "tensor's value"), (breaks_in_a_loop, "graph_break")],
)
def test_uncaptured_code_is_a_fallback(model, reason):
    x = torch.randn(3, 4)
    fast = fuseline.compile(model)
    assert_close(fast(x), model(x))
    assert reason in str(fuseline.explain(fast, x).fallbacks)
    strict = fuseline.compile(model, strict=True)
    for _ in range(2):  # also after explain has let it run
        with pytest.raises(fuseline.Unsupported, match=reason):
            strict(x)
        assert reason in str(fuseline.explain(strict, x).fallbacks)


def test_a_call_that_raises_leaves_later_calls_compiled():
    def check(x):
        if x.shape[0] != 3:
            raise ValueError("needs 3 rows")
        return x

    fast = fuseline.compile(lambda x: check(x).tanh() + check(x))
    with pytest.raises(ValueError, match="needs 3 rows"):
        fast(torch.ones(2))
    report = fuseline.explain(fast, torch.ones(3))
    assert report.kernels and not report.fallbacks


def test_a_first_call_without_ops_leaves_later_calls_compiled():
    fast, x = fuseline.compile(lambda x, work: x + 1 if work else x, strict=True), torch.ones(3)
    assert fast(x, False) is x
    assert fuseline.explain(fast, x, True).kernels


def test_the_attention_fast_path_is_off():
    graphs = Graphs()
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    fast = fuseline.compile(layer, passes=[graphs])
    with torch.no_grad():
        assert_close(fast(x), layer(x))
        report = fuseline.explain(fast, x)
    assert len(graphs) == 1
    assert all("scaled_dot_product" in fallback.op for fallback in report.fallbacks)


def test_other_tracers_see_pytorchs_ops():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    fast = fuseline.compile(model, strict=True)
    fast(x)
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 2 * 3 * 4 * 4
    assert_close(torch.vmap(fuseline.compile(model))(x), model(x))
    assert_close(torch.export.export(fast, (x,)).module()(x), model(x))
    assert fuseline.explain(fast, x).kernels


def test_a_changing_float_does_not_keep_recompiling():
    graphs = Graphs()
    fast, x = fuseline.compile(lambda x, rate: x * rate, passes=[graphs]), torch.randn(5)
    for step in range(12):
        assert_close(fast(x, 0.5 + step), x * (0.5 + step))
    assert len(graphs) == 2


@pytest.mark.parametrize("strict", [False, True])
def test_a_fault_in_compilation(strict, monkeypatch):
    monkeypatch.setattr(pipeline, "compile_graph", lambda *args: {}["missing"])
    fast, x = fuseline.compile(lambda x: x.sin() + 41, strict=strict), torch.randn(5)
    if strict:
        with pytest.raises(fuseline.Unsupported, match="KeyError") as caught:
            fast(x)
        assert isinstance(caught.value.__cause__, KeyError)
    else:
        with pytest.warns(RuntimeWarning, match="KeyError") as caught:
            for _ in range(2):
                assert_close(fast(x), x.sin() + 41)
        assert sum("KeyError" in str(warning.message) for warning in caught) == 1
    assert "KeyError" in fuseline.explain(fast, x).fallbacks[0].reason


def test_our_errors_are_not_wrapped(monkeypatch):
    def refuse(*args):
        raise fuseline.Error("no compiler")

    monkeypatch.setattr(pipeline, "compile_graph", refuse)
    with pytest.raises(fuseline.Error, match=r"^no compiler$"):
        fuseline.compile(lambda x: x.sin() + 42)(torch.randn(5))


def test_mutations_and_aliases():
    def function(x):
        x.add_(1)
        return x[1:], x * 2

    x = torch.zeros(3)
    view, doubled = fuseline.compile(function, strict=True)(x)
    assert_close((x, doubled), (torch.ones(3), torch.full((3,), 2.0)))
    assert view.data_ptr() == x[1:].data_ptr()
    assert x._version > 0


def test_ops_left_to_pytorch_see_neither_autograd_nor_autocast():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return x @ x

    x = torch.randn(4, 4, requires_grad=True)
    with torch.autocast("cpu"):
        result = fuseline.compile(function, deny_ops=["matmul"])(x)
    assert not result.requires_grad
    assert_close(result, function(x))


def assert_same_gradients(model, *inputs, **options):
    fast = fuseline.compile(copy.deepcopy(model), **options)
    for x in inputs:
        for version in (model, fast):
            version.zero_grad()
            loss = version(x).square().sum()
            loss.backward(retain_graph=True)
            loss.backward()
        assert_close(
            *([p.grad for p in version.parameters()] for version in (fast, model)), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients(dynamic):
    model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 3), nn.Softmax(-1))
    assert_same_gradients(model, torch.randn(5, 4), torch.randn(7, 4), dynamic=dynamic, strict=True)


def test_backward_outlives_the_compiled_function():
    x = torch.randn(5, requires_grad=True)
    fuseline.compile(lambda x: x.tanh().sum(), dynamic=True, strict=True)(x).backward()
    assert_close(x.grad, 1 - x.detach().tanh() ** 2)


def test_gradients_of_attention():
    assert_same_gradients(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), torch.randn(5, 2, 8))


def test_a_backward_graph_with_symbolic_sizes_is_compiled_while_guards_still_count():
    graphs = Graphs()
    fuseline.compile(torch.tanh, dynamic=True, passes=[graphs])(torch.randn(5, requires_grad=True))
    assert len(graphs) == 2


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.log = nn.Linear(4, 4), []

    def block(self, x):
        self.log.append("a side effect, as Hugging Face's layers have")
        return self.layer(x).tanh()

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


def test_checkpointed_layers_with_side_effects_are_captured():
    assert_same_gradients(Checkpointed(), torch.randn(3, 4), strict=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: aten.tanh_backward(x, x) + aten.tanh_backward(x, y),
        lambda x, y: F.smooth_l1_loss(x, y, reduction="none"),
        lambda x, y: aten.log_sigmoid_forward(y)[0],
        lambda x, y: aten._softmax_backward_data(x, y, 0, torch.float32),
        lambda x, y: torch.stack([x, y]),
    ],
)
def test_ops_without_a_rule_compile_through_their_decomposition(function, dynamic):
    x, y = torch.randn(5, 3).t(), torch.randn(3, 5)
    result, expected = fuseline.compile(function, strict=True, dynamic=dynamic)(x, y), function(x, y)
    assert_close(result, expected)
    assert result.stride() == expected.stride()


def test_an_op_stays_whole_unless_all_its_parts_compile(monkeypatch):
    refused = (aten.tanh_backward.default, aten.mul.Tensor)
    monkeypatch.setattr(decompose, "has_rule", lambda op: op not in refused)
    seen = spy(monkeypatch, pipeline, "compile_graph")
    fuseline.compile(lambda x: aten.tanh_backward(x, x))(torch.randn(43))
    assert [node.target for node in seen[0].nodes if node.op == "call_function"] == [refused[0]]


def test_denied_random_ops_give_eagers_numbers():
    def function(x):
        return F.dropout(x, 0.5) + torch.rand_like(x)

    results = []
    for run in (function, fuseline.compile(function, deny_ops="dropout, rand_like")):
        torch.manual_seed(0)
        results.append(run(torch.ones(64)))
    assert_close(*results)


def test_forward_mode_keeps_its_tangent():
    fast, x, tangent = fuseline.compile(lambda x: x.sin()), torch.randn(5), torch.randn(5)
    fast(x)
    with torch.autograd.forward_ad.dual_level():
        result = fast(torch.autograd.forward_ad.make_dual(x, tangent))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(result).tangent, x.cos() * tangent)


def test_gradient_without_storage_reaches_backward():
    x = torch.randn(19, requires_grad=True)
    fuseline.compile(lambda x: x.sin(), strict=True)(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros(19))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, p: x.clamp(max=p),
        lambda x, p: torch.add(x, x, alpha=p),
        lambda x, p: torch.nn.functional.layer_norm(x * (1 - p), [19], eps=0.1) * x,
    ],
    ids=["clamp", "alpha", "mul"],
)
@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_float_is_a_run_time_value(fn, dynamic):
    fast, x = fuseline.compile(fn, strict=True, dynamic=dynamic), torch.randn(19, requires_grad=True)
    for step in range(12):
        results = [run(x, step / 7 + 0.1) for run in (fast, fn)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in results))

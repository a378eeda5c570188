"""Compiled code follows a user's changes to PyTorch itself, and keeps them out of the graph cache."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from harness import spy
from torch.testing import assert_close

import fuseline
from fuseline.compiler import pipeline
from fuseline.compiler.capture import graph_cache
from fuseline.runtime.build import cache

ATTENTION, LAYER_NORM = F.scaled_dot_product_attention, torch.layer_norm
LAYER = torch.nn.MultiheadAttention(8, 2).eval().requires_grad_(False)


def attend(x):
    return LAYER(x, x, x, need_weights=False)[0]


def causal(q, k, v, *_, **__):
    return ATTENTION(q, k, v, is_causal=True)


def other_code(input, p=2.0, dim=1, eps=1e-12, out=None):
    return input * 3


@contextmanager
def patched(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


@contextmanager
def overridden(name, kernel, key):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, key)
        yield


class CosineForSine(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.cos if function is torch.sin else function)(*args, **(kwargs or {}))


CHANGES = {
    "callee": (attend, lambda: patched(F, "scaled_dot_product_attention", causal)),
    "callee in torch": (
        lambda x: F.layer_norm(x, [8]),
        lambda: patched(torch, "layer_norm", lambda *args: LAYER_NORM(*args) + 1),
    ),
    "one callee for another": (lambda x: F.relu(x), lambda: patched(torch, "relu", torch.tanh)),
    "named function": (lambda x: F.relu(x), lambda: patched(F, "relu", lambda x: x + 1)),
    "named builtin": (lambda x: torch.sin(x), lambda: patched(torch, "sin", torch.cos)),
    "method": (lambda x: x.sin(), lambda: patched(torch.Tensor, "sin", lambda x: x + 1)),
    "one method for another": (lambda x: x.sin(), lambda: patched(torch.Tensor, "sin", torch.Tensor.cos)),
    "callee's method": (
        lambda x: F.softmax(x, -1),
        lambda: patched(torch.Tensor, "softmax", torch.Tensor.cumsum),
    ),
    "operator": (lambda x: x * x, lambda: patched(torch.Tensor, "__mul__", lambda a, b: a + b)),
    "reflected operator": (lambda x: 2 - x, lambda: patched(torch.Tensor, "__rsub__", lambda a, b: a + b)),
    "callee's operator": (
        lambda x: F.softsign(x),
        lambda: patched(torch.Tensor, "__add__", torch.Tensor.mul),
    ),
    "code": (lambda x: F.normalize(x), lambda: patched(F.normalize, "__code__", other_code.__code__)),
    "defaults": (lambda x: F.leaky_relu(x), lambda: patched(F.leaky_relu, "__defaults__", (0.5, False))),
    "mode": (lambda x: torch.sin(x), CosineForSine),
    "kernel": (lambda x: x.sin() + 1, lambda: overridden("sin", torch.cos, "CPU")),
    "composite kernel": (
        lambda x: torch.fliplr(x) + 1,
        lambda: overridden("fliplr", lambda x: x.flip(0), "CompositeImplicitAutograd"),
    ),
}


@pytest.fixture
def lowered(monkeypatch, tmp_path):
    monkeypatch.setattr(graph_cache, "_in_memory", {})
    monkeypatch.setattr(graph_cache, "_KIND", cache.digest(str(tmp_path)))  # workers share names
    return spy(monkeypatch, pipeline, "compile_graph")


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed_both_ways(name, lowered):
    function, change = CHANGES[name]
    options = {"strict": name != "kernel"}
    x = torch.randn(5, 2, 8)
    plain = function(x)
    with change():
        changed, first_changed = function(x), fuseline.compile(function, **options)
        results = [first_changed(x)]
    assert not torch.allclose(changed, plain)
    first_plain = fuseline.compile(function, **options)
    assert_close([first_plain(x), first_changed(x)], [plain, plain])
    with change():
        results += [first_plain(x), fuseline.compile(function, **options)(x)]
    assert_close(results, [changed] * 3)
    count = len(lowered)
    assert_close([first_plain(x), fuseline.compile(function, **options)(x)], [plain, plain])
    assert len(lowered) == count


def test_a_patch_keeps_its_state_and_its_side_effects():
    seen, settings = [], {"is_causal": False}

    def recording(q, k, v, *_, **__):
        seen.append(q)
        return ATTENTION(q, k, v, **settings)

    fast, x = fuseline.compile(attend, strict=True), torch.randn(5, 2, 8)
    with patched(F, "scaled_dot_product_attention", recording):
        for settings["is_causal"] in (False, True):
            assert_close(fast(x), attend(x))
            assert_close(seen[-2], seen[-1])
    assert len(seen) == 4


def test_a_patched_method_follows_its_switch():
    settings = {"shift": 1.0}
    fast, x = fuseline.compile(lambda x: x.sin(), strict=True), torch.randn(5)
    with patched(torch.Tensor, "sin", lambda x: x + settings["shift"]):
        for settings["shift"] in (1.0, 2.0):
            assert_close(fast(x), x.sin())


def test_a_patch_that_only_decompositions_reach_is_not_stored(lowered):
    x = torch.randn(5)
    with patched(torch, "lgamma", lambda x: x):
        fuseline.compile(lambda x: torch.mvlgamma(x.abs() + 2, 2))(x)
    assert lowered and not graph_cache._in_memory


def test_another_library_registering_ops_compiles_nothing(lowered):
    fast, x = fuseline.compile(attend, strict=True), torch.randn(5, 2, 8)
    fast(x)
    with torch.library._scoped_library("bystander", "FRAGMENT") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", torch.clone, "CPU")
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(fast(x), attend(x))


SCRIPT = """
import sys, torch, fuseline
import torch.nn.functional as F
if sys.argv[1] == "patched":
    plain = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda q, k, v, *_, **__: plain(q, k, v, is_causal=True)
    F.softmax = lambda x, dim: x * 2
torch.manual_seed(0)
layer, x = torch.nn.MultiheadAttention(16, 2).eval(), torch.randn(8, 2, 16)
attend = lambda x: F.softmax(layer(x, x, x, need_weights=False)[0], -1)
with torch.no_grad():
    torch.testing.assert_close(fuseline.compile(attend, strict=True)(x), attend(x))
"""


@pytest.mark.sweep
def test_processes_that_share_a_cache(tmp_path):
    environment = {**os.environ, "FUSELINE_CACHE_DIR": str(tmp_path), "FUSELINE_LOG": "cache"}
    logs = [
        subprocess.check_output(
            [sys.executable, "-c", SCRIPT, role], env=environment, stderr=subprocess.STDOUT
        )
        for role in ("patched", "clean", "patched", "clean")
    ]
    assert re.search(rb"(graph|frame) \w+: hit", logs[-1])

"""A frame comes from the cache exactly when tracing would make the same of it."""

import builtins
import enum
import gc
import os
import re
import subprocess
import sys
import types
import weakref
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, default_dtype, spy
from torch import nn

import fuseline
from fuseline.compiler import torch_internals
from fuseline.compiler.capture import graphs
from fuseline.compiler.capture.frame_cache import records
from fuseline.runtime.build import cache

pytestmark = pytest.mark.skipif(torch_internals.RELEASE < (2, 14), reason="earlier releases always trace")

X = torch.linspace(-1, 1, 12).reshape(3, 4)
KNOWN = {0: None}
NAMES = {"first", "second", "third"}
SETTINGS = types.SimpleNamespace(scale=2.0, table=OrderedDict(a=1.0, b=3.0), mode=None)


@pytest.fixture(autouse=True)
def traced(monkeypatch, tmp_path):
    """The graphs that Dynamo captures, starting with no frame in the cache."""
    monkeypatch.setattr(records, "_KIND", cache.digest(str(tmp_path)))  # workers share names
    with torch.no_grad():
        yield spy(monkeypatch, graphs.Backend, "_compile", at=1)


def check(function, *inputs, **options):
    """The graph's ops run in PyTorch, since only tracing matters here."""
    fast = fuseline.compile(function, allow_ops="erfinv", **options)
    assert_same(fast(*inputs), function(*inputs))
    return fast


class Mode(enum.Enum):
    LOW, HIGH = 1.0, 5.0


@dataclass
class Result:
    value: torch.Tensor
    note: str = "done"


def shift(x, by=1.0):
    return x + by


class Net(nn.Module):
    factor = 3.0

    def __init__(self):
        super().__init__()
        self.first, self.second, self.act, self.power = nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU(), 2

    def finish(self, x):
        return x * self.factor

    def forward(self, x):
        y = shift(self.second(self.act(self.first(x)))) ** self.power * SETTINGS.scale
        for value in SETTINGS.table.values():
            y = y * 2 + value
        y = y + getattr(self, "extra", 0) + float(os.environ.get("FRAME_CACHE_TEST", 0)) + abs(-2)
        return self.finish(F.softsign(y) * (SETTINGS.mode or Mode.LOW).value)


def setting(owner, name, value):
    return lambda model, patch: patch.setattr(owner or model, name, value, raising=False)


CHANGES = {
    "attribute": setting(None, "power", 3),
    "new attribute": setting(None, "extra", 1),
    "submodule": setting(None, "act", nn.Tanh()),
    "own method": setting(None, "finish", torch.neg),
    "class attribute": setting(Net, "factor", 4.0),
    "method": setting(Net, "finish", lambda self, x: -x),
    "library's method": setting(nn.ReLU, "forward", lambda self, x: x.sin()),
    "global": setting(SETTINGS, "scale", -0.5),
    "enum": setting(SETTINGS, "mode", Mode.HIGH),
    "order": setting(SETTINGS, "table", OrderedDict(b=3.0, a=1.0)),
    "code": setting(shift, "__code__", (lambda x, by: x - by).__code__),
    "default": setting(shift, "__defaults__", (2.0,)),
    "function": setting(sys.modules[__name__], "shift", torch.cos),
    "builtin": setting(sys.modules[__name__], "abs", lambda x: x),
    "PyTorch's function": setting(F, "softsign", torch.tanh),
    "what that calls": setting(torch.Tensor, "abs", lambda x: x * x),
    "variable": lambda model, patch: patch.setenv("FRAME_CACHE_TEST", "5"),
    "hook": lambda model, patch: model.first.register_forward_hook(lambda *arguments: -arguments[2]),
    "tied weights": lambda model, patch: setattr(model.second, "weight", model.first.weight),
    "shared layer": lambda model, patch: setattr(model, "second", model.first),
    "no bias": lambda model, patch: setattr(model.first, "bias", None),
    "layout": lambda model, patch: setattr(model.first.weight, "data", model.first.weight.data.t()),
}


@pytest.mark.parametrize("freeze", [False, True])
def test_another_model_of_the_kind_is_not_traced(traced, freeze):
    for _ in range(2):
        fast = fuseline.compile(model := Net().eval(), freeze=freeze, strict=True)
        for _ in range(3):
            assert_same(fast(X), model(X))
            model.first.weight.data += 1
    assert len(traced) == 1 and fuseline.explain(fast, X).kernels


def test_pytorchs_encoder_is_not_traced_again(traced):
    for _ in range(2):
        check(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval(), X[None])
    assert len(traced) == 1


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_before_or_after_the_look_up_is_seen(traced, change, monkeypatch):
    check(Net(), X)
    restored = check(model := Net(), X)
    assert len(traced) == 1
    CHANGES[change](model, monkeypatch)
    check(model, X)
    assert len(traced) > 1
    assert_same(restored(X), model(X))


# Each is run with 1 and with 2 in the place of `N`. No plain guard leads to what the expression reads.
PROGRAMS = {
    "member by name": ("class Mode(enum.Enum): A = N", "Mode['A'].value"),
    "member by value": ("class Mode(enum.Enum): A, BB = N, 3 - N", "len(Mode(1).name)"),
    "member's attribute": ("class Mode(enum.Enum): A = 1\nMode.A.scale = N", "Mode(1).scale"),
    "metaclass": ("class Meta(type): table = [N]\nclass Kind(metaclass=Meta): pass", "Kind.table[0]"),
    "method's attribute": ("class Kind:\n def g(self): pass\n g.aN = 0\nit = Kind()", "hasattr(it.g, 'a1')"),
    "named tuple": ("class Pair(typing.NamedTuple): a: int = N", "Pair().a"),
    "mapping": ("table = collections.UserDict(aN=0)", "('a1' in table.keys())"),
    "annotation": ("def g(a: N): pass", "g.__annotations__['a']"),
    "signature": ("known = inspect.signature(lambda a=N: a)", "known.parameters['a'].default"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_an_edited_program_is_traced_again(name, traced, monkeypatch):
    source = "import collections, enum, inspect, typing\n{}\ndef function(x): return x * {}".format(
        *PROGRAMS[name]
    )
    for number in "112":
        monkeypatch.setitem(sys.modules, "edited", module := types.ModuleType("edited"))
        exec(re.sub(r"N\b", number, source), vars(module))
        check(module.function, X, fullgraph=True)
    assert len(traced) == 2


def test_a_new_builtin_is_found(monkeypatch):
    def function(x):
        try:
            return x + callable(get_ipython)
        except NameError:
            return -x

    check(function, X)
    monkeypatch.setattr(builtins, "get_ipython", abs, raising=False)
    check(function, X)


def test_a_named_tuple_has_the_class_of_this_call(traced):
    for _ in range(2):
        kind = namedtuple("Pair", "first second")
        result = fuseline.compile(lambda x, kind: kind(x + 1, 2), allow_ops="erfinv")(X, kind)
        assert type(result) is kind
        assert_same(tuple(result), (X + 1, 2))
    assert len(traced) == 1


def test_a_view_is_told_from_its_base():
    for x in (X.clone(), X):
        check(lambda x: x + (x._base is None), x)


def test_inputs_and_modes_are_compared(traced):
    def function(x, y, factor):
        return x @ y.t() * factor + torch.ones(1)

    other = X + 1
    calls = [(X, other, 1), (X, X, 1), (X, other, 1.0), (X[:2], other, 1), (X.double(), other.double(), 1)]
    for _ in range(2):
        for inputs in calls:
            check(function, *inputs)
        for mode in (
            torch.inference_mode,
            partial(torch.autocast, "cpu"),
            partial(default_dtype, torch.double),
        ):
            with mode():
                check(function, *calls[0])
        assert len(traced) == len(calls) + 3


def test_sizes_become_symbolic_as_if_it_had_been_traced(traced):
    def function(x):
        return x * 2 if len(x) < 10 else x * 3

    for sizes in ([2], [2, 3, 4, 5], [2, 6, 7, 20, 30], [2, 40, 50, 3]):
        fast = fuseline.compile(function, allow_ops="erfinv")
        for size in sizes:
            assert_same(fast(x := torch.ones(size)), function(x))
    assert len(traced) == 5


def test_side_effects_and_new_objects_are_kept(traced):
    def function(x, log, state):
        log.append(x + 1)
        state["total"] = state["total"] + x
        return Result(x * 2)

    for _ in range(2):
        log, state = [], {"total": torch.ones_like(X)}
        result = fuseline.compile(function, strict=True)(X, log, state)
        assert_same((result.value, result.note, log, state), (X * 2, "done", [X + 1], {"total": X + 1}))
    assert len(traced) == 1


def test_errors_and_overlapping_inputs_run_in_python(traced):
    def function(a, b, at):
        a += b[at]
        return a * b

    for _ in range(2):
        fast = fuseline.compile(function)
        fast(X.clone(), X, torch.tensor([0]))
    with pytest.raises(IndexError, match="out of bounds"):
        fast(X.clone(), X, torch.tensor([7]))
    results = [run(x := X.clone(), x.view_as(x), torch.tensor([0])) for run in (fast, function)]
    assert_same(*results)
    assert len(traced) == 1


@torch.compiler.assume_constant_result
def assumed():
    return SETTINGS.scale


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * assumed(),
        lambda x: x + hash("a") % 5,
        lambda x: x + id(Net),
        lambda x: (x + 1, id(SETTINGS)),
        lambda x: x + (id(Net) in KNOWN),
        lambda x: torch.stack([x * len(name) for name in NAMES]),
        lambda x: x * len([*NAMES][1]),
        lambda x: x * len(next(iter(dict.fromkeys(NAMES)))),
        lambda x: x * str(NAMES).index("first"),
        lambda x: x + sys.getrecursionlimit(),
    ],
)
def test_what_belongs_to_one_process_is_not_stored(function, traced):
    for _ in range(2):
        check(function, X)
    assert len(traced) == 2


def test_addresses_may_tell_objects_apart(traced):
    def function(x, *layers):
        for layer in {id(layer): layer for layer in layers}.values():
            x = layer(x)
        return x

    for _ in range(2):
        check(function, X, nn.Tanh(), nn.Tanh())
        check(function, X, *[nn.Tanh()] * 2)
    assert len(traced) == 2


def test_pytorchs_state_is_asked_again(traced, monkeypatch):
    def function(x):
        return x + torch.autograd._is_checkpoint_valid()

    for _ in range(2):
        check(function, X)
    assert len(traced) == 1
    monkeypatch.setattr(
        torch.autograd.Variable, "_execution_engine", types.SimpleNamespace(is_checkpoint_valid=bool)
    )
    check(function, X)


def test_a_restored_frame_keeps_no_model_alive():
    for _ in range(2):
        check(model := Net(), X)(X)
    weight = weakref.ref(model.first.weight)
    del model
    gc.collect()
    assert weight() is None


PROGRAM = """
import torch, fuseline, transformers
from fuseline.compiler.capture import graphs

traced, compile_graph = [], graphs.Backend._compile
graphs.Backend._compile = lambda *arguments: traced.append(1) or compile_graph(*arguments)
sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()
ids, options = torch.randint(3, 50, (1, {length})), dict(max_new_tokens=5, min_new_tokens=5, do_sample=False)
fast = fuseline.compile(model, freeze=True, strict=True)
assert fast.generate(ids, **options).equal(model.generate(ids, **options))
print(len(traced))
"""


@pytest.mark.sweep
def test_a_new_process_generates_without_tracing(tmp_path):
    def graphs_traced(length):
        (script := tmp_path / "program.py").write_text(PROGRAM.format(length=length))
        environment = os.environ | {"FUSELINE_CACHE_DIR": str(tmp_path / "cache")}
        return int(subprocess.check_output([sys.executable, script], env=environment))

    assert [graphs_traced(7), graphs_traced(11)] == [2, 0]

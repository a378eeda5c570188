"""The quick check that stands in for Dynamo's guards on a model misses no change to it."""

import gc
import signal
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, repeat
from unittest.mock import Mock

import pytest
import torch
from processes import wait_until
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import fuseline
from fuseline.compiler.capture import graphs
from fuseline.compiler.guards import model_guards, model_state, shortcuts


@dataclass
class Settings:
    power: int = 1
    shift = 0

    @property
    def twice(self):
        return 2 * self.shift


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.settings, self.terms = nn.Parameter(torch.rand(4)), Settings(), [1]
        self.steps, self.ordered, self.pair = {"a": 1, "b": 2}, OrderedDict(a=1, b=2), (1, (2, 3))
        self.register_buffer("table", torch.rand(4))
        self.note = "unread"

    def forward(self, x):
        x = x + (x is self.table) + self.pair[1][0] + self.settings.twice
        x = (x * self.weight + self.table) ** self.settings.power + sum(self.terms)
        for step in (*self.steps.values(), *self.ordered.values()):
            x = x / 2 + step
        return x + self.training + hasattr(self, "extra") + hasattr(self, "note")


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.fixture
def checks(monkeypatch):
    """Even for a small model. Its graphs are only captured, which is all that guards need."""
    monkeypatch.setattr(model_guards, "_LEAST_GUARDS", 1)
    monkeypatch.setattr(model_guards, "_PATIENCE", 0)
    monkeypatch.setattr(shortcuts, "alive", weakref.WeakSet())
    monkeypatch.setattr(graphs.Backend, "_compile", lambda self, captured, inputs: captured.forward)
    gc.disable()
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=100):
        yield shortcuts.alive
    gc.enable()


def settle(fast, x, checks):
    if not model_state.versions_follow_attributes():
        pytest.skip("this Python has no shortcut")
    for _ in range(2):
        fast(x)
    assert any(check.remembered for check in checks if isinstance(check, model_guards.ModelCheck))


def test_every_change_is_seen(checks):
    model = nn.Sequential(Block(), nn.Sequential(block := Block(), nn.LeakyReLU(0.5))).eval()
    changes = {
        "setting": lambda: setattr(model[1][1], "negative_slope", 0.25),
        "mode": block.train,
        "hook": lambda: block.register_forward_hook(lambda module, args, result: result + 1),
        "submodule": lambda: model[1].append(Doubled()),
        "class of a submodule": lambda: setattr(model[1][1], "__class__", Doubled),
        "forward of an instance": lambda: setattr(model[1][2], "forward", torch.sqrt),
        "all attributes": lambda: object.__setattr__(block, "__dict__", {**vars(block), "pair": (0, (5,))}),
        "new attribute": lambda: block.register_buffer("extra", torch.ones(1)),
        "lost attribute": lambda: delattr(block, "note"),
        "list": lambda: block.terms.append(3),
        "dictionary": lambda: block.steps.update(a=block.steps.pop("a") + 4),
        "field": lambda: setattr(block.settings, "power", 2),
        "property": lambda: setattr(block.settings, "shift", 1),
        "shape of a weight": lambda: setattr(block.weight, "data", torch.rand(1)),
        "type of a weight": lambda: setattr(block.weight, "data", block.weight.double()),
        "type of a buffer": lambda: setattr(block.table, "data", block.table.half()),
        "parametrization": lambda: parametrize.register_parametrization(block, "weight", Doubled()),
    }
    fast, x = fuseline.compile(model), torch.rand(4)
    for name, change in changes.items():
        settle(fast, x, checks)
        older = set(checks)
        change()
        assert_close(fast(x), model(x), msg=name)
        assert set(checks) - older, f"{name} was not traced again"


def test_attributes_are_seen_where_versions_miss_them(checks, monkeypatch):
    """As on Python 3.13.0."""
    monkeypatch.setattr(model_state, "dict_version", lambda dictionary: 0)
    monkeypatch.setattr(
        model_guards, "versions_follow_attributes", model_state.versions_follow_attributes.__wrapped__
    )
    fast, x = fuseline.compile(model := nn.Sequential(nn.LeakyReLU(0.5))), -torch.rand(4)
    for model[0].negative_slope in (0.5, 0.5, 0.5, 0.25):
        assert_close(fast(x), model(x))


def test_a_buffer_passed_as_an_argument_is_seen(checks):
    fast = fuseline.compile(model := Block())
    settle(fast, torch.rand(4), checks)
    assert_close(fast(model.table), model(model.table))


def test_layers_that_call_their_base_see_it_change(checks):
    class Base(nn.Module):
        def forward(self, x):
            return x + 1

    class Derived(Base):
        def forward(self, x):
            return super().forward(x) * 2

    model, x = nn.Sequential(Derived(), Derived()), torch.rand(4)
    fast = fuseline.compile(model)
    settle(fast, x, checks)
    Base.forward = lambda self, x: x + 5
    assert_close(fast(x), model(x))


def test_a_change_that_no_guard_minds_compiles_nothing(checks):
    fast, x = fuseline.compile(model := Block()), torch.rand(4)
    fast(x)
    first = set(checks)
    for count in range(6):
        model.calls, model.weight = count, nn.Parameter(torch.rand(4))
        assert_close(fast(x), model(x))
    assert set(checks) == first


def test_models_may_share_the_code(checks):
    fast, x = fuseline.compile(lambda model, x: model(x)), torch.rand(4)
    first, second = Block(), Block()
    second.settings.power = 2
    for model in (first, first, first, second, second, second, first):
        assert_close(fast(model, x), model(x))


def test_a_recompile_names_what_changed(checks):
    fast, x = fuseline.compile(model := nn.Sequential(nn.LeakyReLU(0.5))), torch.rand(4)
    settle(fast, x, checks)
    model[0].inplace = True
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="inplace"):
        fast(x)


@pytest.mark.parametrize("refers_to_itself", [False, True])
def test_the_model_is_freed(checks, refers_to_itself):
    model, fast = nn.Sequential(Block()), fuseline.compile(lambda model, x: model(x))
    vars(model[0])["owners"] = {"model": model} if refers_to_itself else {}
    settle(lambda x, model=model: fast(model, x), torch.rand(4), checks)
    alive = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert alive() is None


def test_a_full_collection_does_not_put_off_the_quick_check(checks, monkeypatch):
    monkeypatch.setattr(model_guards, "_PATIENCE", 1e9)
    fast = fuseline.compile(nn.Sequential(Block()))
    for _ in range(2):
        settle(fast, torch.rand(4), checks)
        gc.collect()
        assert not any(check.remembered for check in checks)


def test_threads_modes_and_sizes(checks):
    fast = fuseline.compile(model := nn.Sequential(Block(), Block()))

    def call(number):
        x = torch.rand(2 + number % 5, 4)
        with (torch.no_grad, torch.enable_grad, torch.inference_mode)[number % 3]():
            got, wanted = fast(x), model(x)
        assert_close(got, wanted)
        assert got.requires_grad == wanted.requires_grad

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(90)))


def test_ctrl_c_during_the_check_is_not_lost(checks, monkeypatch):
    fast, x = fuseline.compile(Block()), torch.rand(4)
    settle(fast, x, checks)
    answers = chain([KeyboardInterrupt], repeat(True))
    for check in checks:
        check.remembered = Mock(side_effect=answers)
    monkeypatch.setattr(shortcuts.threading, "Timer", timer := Mock())  # it fires when the test says
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        fast(x)
        with pytest.raises(KeyboardInterrupt):
            timer.call_args.args[1]()
            wait_until(lambda: False)
        timer.return_value.start.assert_called_once()
    finally:
        signal.signal(signal.SIGINT, before)

"""A snapshot that stands in for Dynamo's guards misses no change to a model or to what it calls."""

import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import fuseline
from fuseline.compiler import backend, footprints, guard_snapshots

pytestmark = pytest.mark.skipif(not footprints.dictionaries_have_versions(), reason="needs Python up to 3.13")


def helper(x, shift=1):
    return x + shift


def make_model():
    library = types.ModuleType("library")
    library.factor, library.helper = 2, types.FunctionType(helper.__code__, globals(), None, (1,))
    hidden = {"offset": 0}

    class Settings:
        power = 1

        @property
        def offset(self):
            return hidden["offset"]

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.settings, self.terms = nn.Parameter(torch.rand(4)), Settings(), [1]
            self.register_buffer("table", torch.rand(4))

        def forward(self, x):
            x = library.helper(x * self.weight + self.table) * library.factor + self.settings.offset
            return x**self.settings.power + sum(self.terms) + self.training + hasattr(self, "extra")

    model = nn.Sequential(Block(), nn.Sequential(Block(), nn.LeakyReLU(0.5))).eval()
    return model, model[1][0], library, hidden


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.fixture
def checks(monkeypatch):
    """Snapshots even for a small model. Its graphs are only captured, which is all that guards need."""
    monkeypatch.setattr(guard_snapshots, "_LEAST_GUARDS", 1)
    monkeypatch.setattr(guard_snapshots, "_checks", weakref.WeakSet())
    monkeypatch.setattr(backend.Backend, "_compile", lambda self, captured, inputs: captured.forward)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=100):
        yield guard_snapshots._checks


def test_every_change_is_seen(checks):
    model, block, library, hidden = make_model()
    changes = {
        "setting": lambda: setattr(model[1][1], "negative_slope", 0.25),
        "mode": block.train,
        "hook": lambda: block.register_forward_hook(lambda module, args, result: result + 1),
        "submodule": lambda: model[1].append(Doubled()),
        "class of a submodule": lambda: setattr(model[1][1], "__class__", Doubled),
        "forward of an instance": lambda: setattr(model[1][2], "forward", torch.sqrt),
        "new attribute": lambda: block.register_buffer("extra", torch.ones(1)),
        "list": lambda: block.terms.append(3),
        "attribute of a class": lambda: setattr(type(block.settings), "power", 2),
        "attribute of an object": lambda: setattr(block.settings, "power", 1),
        "property": lambda: hidden.update(offset=1),
        "global": lambda: setattr(library, "factor", 3),
        "default": lambda: setattr(library.helper, "__defaults__", (2,)),
        "code": lambda: setattr(library.helper, "__code__", (lambda x, shift: x * shift).__code__),
        "shape of a weight": lambda: setattr(block.weight, "data", torch.rand(1)),
        "type of a weight": lambda: setattr(block.weight, "data", block.weight.double()),
        "type of a buffer": lambda: setattr(block.table, "data", block.table.half()),
        "parametrization": lambda: parametrize.register_parametrization(block, "weight", Doubled()),
    }
    fast, x = fuseline.compile(model, freeze=True), torch.rand(4)
    fast(x)
    for name, change in changes.items():
        for _ in range(2):
            fast(x)
        assert any(check._hits for check in checks), f"no snapshot before {name}"
        older = set(checks)
        change()
        assert_close(fast(x), model(x), msg=name)
        assert set(checks) - older, f"{name} was not traced again"


def test_a_change_that_no_guard_minds_compiles_nothing(checks):
    model, block, *_ = make_model()
    fast, x = fuseline.compile(model), torch.rand(4)
    fast(x)
    first = set(checks)
    for count in range(6):
        block.calls, block.weight = count, nn.Parameter(torch.rand(4))
        assert_close(fast(x), model(x))
    assert set(checks) == first


def test_a_model_that_refers_to_itself_is_freed(checks):
    model, block, *_ = make_model()
    vars(block)["owners"] = {"model": model}
    fast = fuseline.compile(lambda model, x: model(x))
    for _ in range(3):
        fast(model, torch.rand(4))
    assert any(check._hits for check in checks)
    alive = weakref.ref(model)
    del model, block, _
    gc.collect()
    assert alive() is None

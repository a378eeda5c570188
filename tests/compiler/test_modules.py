"""A compiled module stands in for the original."""

import copy
import functools
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from harness import forget_inspected_classes
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline.compiler import modules
from fuseline.compiler.capture import graphs


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("offset", torch.randn(4))

    def forward(self, x, scale: float = 2.0):
        # The marker shows in the result whether this ran compiled.
        return self.layer(x).tanh() * scale + self.offset, torch.compiler.is_dynamo_compiling()

    def generate(self, x):
        return self(self(x)[0])


@pytest.fixture
def x():
    return torch.randn(3, 4)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assert_compiled_like(result, expected):
    assert_close(result[0], expected[0])
    assert (result[1], expected[1]) == (True, False)


def test_every_way_of_calling_reaches_the_compiled_forward(x):
    model = Net()
    fast = fuseline.compile(model, strict=True)
    assert_compiled_like(fast(x), model(x))
    assert_compiled_like(fast.forward(x, scale=3.0), model(x, 3.0))
    assert_compiled_like(fast.generate(x), model.generate(x))


def test_it_looks_like_the_original():
    model = Net()
    fast = fuseline.compile(model)
    assert isinstance(fast, Net)
    assert repr(fast) == repr(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert inspect.signature(type(fast).forward) == inspect.signature(Net.forward)


def test_state_is_shared_both_ways(x):
    model = Net()
    fast = fuseline.compile(model, strict=True)
    fast(x)
    fast.eval().note = "set on the compiled one"
    assert (model.training, model.note) == (False, "set on the compiled one")
    model.load_state_dict(Net().state_dict())
    assert_compiled_like(fast(x), model(x))
    model.layer = nn.Linear(4, 4, bias=False)
    assert_compiled_like(fast(x), model(x))


def test_hooks_added_after_the_first_call_run_once(x):
    model = Net()
    fast = fuseline.compile(model, strict=True)
    before = fast(x)[0]
    calls = []
    model.register_forward_hook(lambda *_: calls.append("root"))
    handle = model.layer.register_forward_hook(lambda module, inputs, output: output * 0)
    assert_close(fast(x)[0], model.offset.expand(3, 4))
    assert calls == ["root"]
    handle.remove()
    assert_close(fast(x)[0], before)


def test_sequential_can_be_indexed_and_sliced(x):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Net())
    fast = fuseline.compile(model, strict=True)
    assert len(fast) == 3 and fast[0] is model[0]
    tail = fast[1:]
    assert_compiled_like(tail(x), model[1:](x))
    del fast
    assert_compiled_like(tail(x), model[1:](x))


@pytest.mark.parametrize("set_first", [True, False])
def test_forward_set_on_the_instance(x, set_first):
    model = Net()
    fast = None if set_first else fuseline.compile(model, strict=True)
    model.forward = functools.partial(Net.forward, model, scale=5.0)
    fast = fast or fuseline.compile(model, strict=True)
    assert_compiled_like(fast(x), model(x))
    del fast.forward
    assert_compiled_like(fast(x), Net.forward(model, x))


def test_wrapping_the_compiled_forward(x):
    model = Net()
    expected = model(x + 1)
    fast = fuseline.compile(model, strict=True)
    inner = fast.forward
    fast.forward = lambda x: inner(x + 1)
    assert_compiled_like(fast(x), expected)


def test_compiling_twice_replaces_the_options(x):
    model = Net()
    fast = fuseline.compile(fuseline.compile(model, deny_ops=["tanh"]), strict=True)
    assert_compiled_like(fast(x), model(x))


def test_a_compiled_module_inside_another_joins_its_graph(x):
    first, model = nn.Linear(4, 4), Net()
    outer = nn.Sequential(fuseline.compile(first), fuseline.compile(model))
    assert_compiled_like(fuseline.compile(outer, strict=True)(x), model(first(x)))


def test_a_lazy_module_stays_compiled(x):
    fast = fuseline.compile(nn.LazyLinear(2), strict=True)
    assert_close(fast(x), x @ fast.weight.T + fast.bias)
    assert modules.runs_compiled(fast)


def test_subclass_hooks_do_not_see_the_compiled_class():
    registry = []

    class Registered(nn.Module):
        def __init_subclass__(cls):
            registry.append(cls)

    fuseline.compile(Registered())
    assert not registry


def save_and_load(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), save_and_load])
def test_copies_are_compiled_and_independent(x, duplicate):
    model = Net()
    fast = fuseline.compile(model, deny_ops=["tanh"])
    fast.cycle = [fast]
    fast(x)
    twin = duplicate(fast)
    expected = model(x)
    model.offset += 1
    assert twin.cycle[0] is twin
    assert_compiled_like(twin(x), expected)
    assert [fallback.op for fallback in fuseline.explain(twin, x).fallbacks] == ["tanh"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, save_and_load])
def test_a_class_that_copies_itself_in_its_own_way(x, duplicate):
    model = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    twin = duplicate(fuseline.compile(model, strict=True))
    assert modules.runs_compiled(twin)
    assert_close(twin(x), model(x))


def test_the_stored_form_is_stable():
    restore, (version, *stored), *_ = fuseline.compile(Net(), strict=True).__reduce_ex__(4)
    assert (restore.__module__, restore.__name__) == ("fuseline.compiler.modules", "restore_module")
    assert (version, stored[0]) == (1, {"strict": True})
    with pytest.raises(fuseline.Error, match="newer Fuseline"):
        restore(version + 1, *stored)


class Breaks(nn.Module):
    def forward(self, x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2


@pytest.mark.parametrize("make", [Net, lambda: nn.Sequential(nn.Linear(4, 4), Breaks())])
def test_deleting_it_frees_weights_and_arenas(x, make, monkeypatch):
    pools = weakref.WeakSet()

    class WatchedPool(graphs.ArenaPool):
        def __init__(self):
            super().__init__()
            pools.add(self)

    for _ in range(3):  # an earlier test's model would get a new pool when it dies
        gc.collect()
    monkeypatch.setattr(graphs, "ArenaPool", WatchedPool)
    fast = fuseline.compile(make())
    fast(x)
    weight = weakref.ref(next(fast.parameters()))
    used = weakref.WeakSet(pools)
    assert used
    del fast
    forget_inspected_classes()
    for _ in range(3):  # each collection lets go of what the next one frees
        gc.collect()
    assert weight() is None
    assert not used


def test_hugging_face_generate():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=8, vocab_size=32, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    fast = fuseline.compile(model)
    prompt, settings = (
        torch.tensor([[3, 4, 5]]),
        {"max_new_tokens": 2, "min_new_tokens": 2, "pad_token_id": 0},
    )
    assert torch.equal(fast.generate(prompt, **settings), model.generate(prompt, **settings))
    assert fuseline.explain(fast.generate, prompt, **settings).kernels


@pytest.mark.parametrize("is_decorated", [False, True])
@pytest.mark.parametrize(
    "forward",
    [staticmethod(lambda x: x.tanh()), classmethod(lambda cls, x: x.tanh()), torch.tanh],
    ids=["static", "class", "builtin"],
)
def test_a_forward_that_is_no_plain_method(forward, is_decorated):
    cls, x = type("Layer", (nn.Module,), {"forward": forward}), torch.randn(5)
    fast = fuseline.compile(cls, strict=True)() if is_decorated else fuseline.compile(cls(), strict=True)
    torch.testing.assert_close(fast(x), x.tanh())
    assert len(fuseline.explain(fast, x).kernels) == 1

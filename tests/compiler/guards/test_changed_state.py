"""Python state that changes between calls changes the compiled answer as it changes eager's.

A story defines a program, yields it, and then yields again after each change that it makes.
"""

import abc
import collections
import dataclasses
import enum
import functools
import gc
import itertools
import math
import os
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, forget_inspected_classes
from torch import nn

import fuseline
from fuseline.compiler.capture import graphs
from fuseline.compiler.guards import model_guards

STORIES = {}
SHARED = nn.Linear(4, 4)


def story(function):
    STORIES[function.__name__] = function
    return function


def block_class(base=nn.Module):
    """A new class for each story to patch."""

    class Block(base):
        gain = 2.0

        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def activate(self, x, shift=1.0, *, scale=1.0):
            return (x.relu() + shift) * scale

        @property
        def offset(self):
            return 1.0

        @staticmethod
        def first(x):
            return x + 1

        @classmethod
        def second(cls, x):
            return x * cls.gain

        def forward(self, x):
            return self.second(self.first(self.activate(self.linear(x)))) * self.gain + self.offset

    return Block


@story
def methods_of_a_layer_patched():
    block = block_class()
    yield nn.Sequential(block(), block())
    block.activate = lambda self, x: x.tanh()
    yield
    block.offset = property(lambda self: 5.0)
    yield
    block.first = staticmethod(lambda x: x - 1)
    yield
    block.second = classmethod(lambda cls, x: x / 2)
    yield
    block.gain = 3.0
    yield
    plain = block.forward
    block.forward = lambda self, x: plain(self, x) + x.mean()
    yield
    block.__call__ = lambda self, x: self.forward(x) * 2
    yield


@story
def methods_reloaded_in_place():
    block = block_class()
    yield nn.Sequential(block())
    block.activate.__defaults__ = (3.0,)
    yield
    block.activate.__kwdefaults__["scale"] = 2.0
    yield
    block.activate.__code__ = (lambda self, y, more: y.cos() * more).__code__
    yield
    block.offset.fget.__code__ = (lambda self: 7.0).__code__
    yield
    block.first.__code__ = (lambda x: x * 3).__code__
    yield
    block.forward.__code__ = (lambda self, x: x.sin()).__code__
    yield


@story
def own_class_patched():
    block = block_class()
    yield block()
    block.activate = lambda self, x: x.tanh()
    yield
    block.forward.__code__ = (lambda self, x: x.sin()).__code__
    yield
    plain = block.forward
    block.forward = lambda self, x: plain(self, x) * 3
    yield
    block.forward = staticmethod(lambda x: x + 4)
    yield


@story
def inheritance_changed():
    base = block_class()
    middle = type("Middle", (base,), {})
    derived = type("Derived", (middle,), {})
    yield nn.Sequential(derived())
    base.activate = lambda self, x: x.tanh()
    yield
    middle.activate = lambda self, x: x.cos()
    yield
    derived.gain = 5.0
    yield
    del middle.activate
    yield
    derived.__bases__ = (type("Other", (base,), {"offset": 9.0}),)
    yield


@story
def class_of_a_layer_assigned():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh()))
    yield model
    model[1][0].__class__ = nn.Sigmoid
    yield


@story
def layer_of_torch_patched():
    yield nn.Sequential(nn.Linear(4, 4), nn.GELU())
    with mock.patch.object(nn.GELU, "forward", lambda self, x: x.relu()):
        yield
    with mock.patch.object(nn.Sequential, "forward", lambda self, x: self[0](x)):
        yield
    call = nn.Module._call_impl
    with mock.patch.object(nn.Module, "_call_impl", lambda self, x: call(self, x) + 1):
        yield


@story
def functions_of_torch_patched():
    yield lambda x: F.relu(x) + torch.sin(x) + x.cos() + math.sqrt(2)
    with mock.patch.object(F, "relu", lambda x: x * 3):
        yield
    with mock.patch.object(torch, "sin", torch.tanh):
        yield
    with mock.patch.object(math, "sqrt", lambda x: 5.0):
        yield


@story
def instance_hides_its_class():
    model = nn.Sequential(block_class()())
    yield model
    model[0].activate = torch.tanh
    yield
    model[0].gain = 7.0
    yield
    model[0].first = torch.cos
    yield
    vars(model[0])["linear"] = nn.Linear(4, 4)
    yield
    vars(model[0].linear)["bias"] = torch.ones(4)
    yield
    del model[0].activate
    yield


@story
def class_hides_a_submodule():
    block = block_class()
    yield nn.Sequential(block())
    block.linear = nn.Identity()
    yield


@story
def method_found_by_a_computed_name():
    block = block_class()
    layer, parts = block(), ["acti", "vate"]
    yield lambda x: getattr(layer, parts[0] + parts[1])(x)
    block.activate = lambda self, x: x.tanh()
    yield


@story
def missing_attribute_appears():
    class Settings:
        pass

    settings = Settings()
    yield lambda x: x * getattr(settings, "gain", 1) + hasattr(settings, "shift")
    Settings.gain = 2
    yield
    settings.gain = 3
    yield
    Settings.__getattr__ = lambda self, name: 4
    yield


@story
def layers_gain_attributes_and_stop_sharing():
    @dataclasses.dataclass
    class Config:
        gain: int = 2

    class Block(nn.Module):
        def forward(self, x):
            extras = sum(hasattr(self, name) for name in ("first", "second", "third"))
            return self.act(x) * self.config.gain + extras + len(self.__class__.__name__)

    model, config = nn.Sequential(Block(), Block()), Config()
    for block in model:
        block.config, block.act = config, torch.relu
    yield model
    model[1].config = Config(3)
    yield
    model[1].act = torch.sin
    yield
    model[1].register_buffer("first", torch.ones(1))
    yield
    model[1].second = 1
    yield
    Block.third = 1
    yield
    model[1].__class__ = type("Renamed", (Block,), {})
    yield


@story
def operator_appears():
    class Settings:
        pass

    settings = Settings()
    yield lambda x: x + (1 if settings else 0)
    Settings.__len__ = lambda self: 0
    yield


@story
def field_becomes_a_property():
    @dataclasses.dataclass
    class Config:
        gain: float = 1.0

    class Block(nn.Module):
        def forward(self, x):
            return x * self.config.gain

    model, config = nn.Sequential(Block(), Block()), Config()
    model[0].config = model[1].config = config
    yield model
    Config.gain = property(lambda self: 2.0)
    yield


@story
def helper_made_inside():
    class Helper:
        gain = 2

        def __init__(self, x):
            self.x = x

        def __mul__(self, other):
            return self.x * other * self.gain

        def result(self):
            return self * 2

    yield lambda x: Helper(x).result()
    Helper.gain = 3
    yield
    Helper.__mul__ = lambda self, other: self.x + other
    yield
    Helper.result = lambda self: self * 5
    yield
    Helper.__init__ = lambda self, x: setattr(self, "x", -x)
    yield


@story
def callable_object_patched():
    class Scale:
        def __call__(self, x):
            return x * 2

        def __getitem__(self, at):
            return at + 1

    scale = Scale()
    yield lambda x: scale(x) + scale[1]
    Scale.__call__ = lambda self, x: x * 3
    yield
    Scale.__getitem__.__code__ = (lambda self, at: at + 5).__code__
    yield


@story
def method_of_a_record_patched():
    class Pair(collections.namedtuple("Pair", "low high")):
        def span(self):
            return self.high - self.low

    class Mode(enum.Enum):
        FAST = 1

        def gain(self):
            return 2

    pair, mode = Pair(1, 3), Mode.FAST
    yield lambda x: x * pair.span() + mode.gain()
    Pair.span = lambda self: 9
    yield
    Mode.gain = lambda self: 7
    yield


@story
def autograd_function_patched():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    yield lambda x: Twice.apply(x)
    Twice.forward = staticmethod(lambda ctx, x: x * 3)
    yield


@story
def own_function_edited():
    def soften(x, temperature=1.0, *, shift=0.0):
        return (x / temperature).softmax(0) + shift

    yield soften
    soften.__defaults__ = (0.2,)
    yield
    soften.__kwdefaults__ = {"shift": 1.0}
    yield
    soften.__code__ = (lambda x, gain: x * gain).__code__
    yield


@story
def callee_edited():
    def inner(x, gain=1.0):
        return x * gain

    inner.shift = 1
    space = types.SimpleNamespace(step=functools.partial(inner, gain=2.0), bound=block_class()().activate)
    yield lambda x: space.bound(space.step(inner(x))) + inner.shift
    inner.__defaults__ = (3.0,)
    yield
    inner.shift = 2
    yield
    space.step.keywords["gain"] = 5.0
    yield
    inner.__code__ = (lambda x, gain: x + gain).__code__
    yield
    space.bound = types.MethodType(lambda self, x: x - 1, space.bound.__self__)
    yield


@story
def bound_method_replaced():
    class Holder(nn.Module):
        def up(self, x):
            return x + 1

        def down(self, x):
            return x - 1

        def forward(self, x):
            return self.step(x)

    model = nn.Sequential(Holder())
    model[0].step = model[0].up
    yield model
    model[0].step = model[0].down
    yield


@story
def closure_replaced():
    def scaling(gain):
        return lambda self, x: x * gain

    block = block_class()
    block.activate = scaling(2)
    yield nn.Sequential(block())
    block.activate = scaling(3)
    yield
    block.activate.__closure__[0].cell_contents = 4
    yield


@story
def methods_replaced_by_others_with_the_same_code():
    def scaling(gain):
        return lambda self, x=1, shift=0: x * gain + shift

    block, helper = block_class(), type("Helper", (), {})
    block.activate, block.__getitem__ = torch.no_grad()(scaling(2)), scaling(2)
    helper.apply, helper.__mul__ = scaling(2), scaling(2)
    layer = block()
    yield lambda x: layer(x) + layer[x] + helper().apply(x) + helper() * 2
    for owner, name in [(block, "__getitem__"), (helper, "apply"), (helper, "__mul__")]:
        setattr(owner, name, scaling(3))
        yield
    block.activate = torch.no_grad()(scaling(3))
    yield


@story
def inherited_methods_replaced_by_others_with_the_same_code():
    def scaling(gain):
        return lambda self, x: x * gain

    base = block_class()

    class Derived(base):
        def activate(self, x):
            return super().activate(x) + base.first(self, x)

    places = [(base, "activate"), (base, "first"), (nn.GELU, "forward"), (nn.Tanh, "__call__")]
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in places:
            patch.setattr(owner, name, scaling(2))
        layer, rest = Derived(), nn.Sequential(nn.GELU(), nn.Tanh())
        yield lambda x: rest(layer.activate(x))
        for owner, name in places:
            patch.setattr(owner, name, scaling(3))
            yield


@story
def method_replaced_by_its_like_and_then_edited():
    def shifting():
        return lambda self, x, shift=1: x + shift

    block = block_class()
    block.activate = shifting()
    yield nn.Sequential(block())
    block.activate = shifting()
    yield
    block.activate.__defaults__ = (5,)
    yield


@story
def process_wide_hooks():
    hooks = nn.modules.module
    yield nn.Sequential(nn.Linear(4, 4), nn.GELU())
    with hooks.register_module_forward_hook(lambda layer, _, y: y * 2 if type(layer) is nn.GELU else y):
        yield
        with hooks.register_module_forward_pre_hook(lambda layer, x: x[0] + (type(layer) is nn.GELU)):
            yield
    with hooks.register_module_forward_hook(lambda layer, _, y: y * 3 if type(layer) is nn.GELU else y):
        yield


@story
def hooks_reordered():
    model = nn.Sequential(nn.Tanh())
    first = model[0].register_forward_hook(lambda layer, _, y: y * 2)
    model[0].register_forward_hook(lambda layer, _, y: y + 1)
    yield model
    model[0]._forward_hooks.move_to_end(first.id)
    yield


@story
def environment_variables():
    def program(x):
        x = x * int(os.getenv("STORY_A", "1")) + len(os.environ.get("STORY_B", ""))
        return x + ("STORY_C" in os.environ)

    with mock.patch.dict(os.environ):
        yield program
        for name, value in [("A", "2"), ("A", "3"), ("B", "x"), ("B", "xy"), ("C", "")]:
            os.environ[f"STORY_{name}"] = value
            yield
        del os.environ["STORY_A"]
        yield


def _reordered(steps, move, walk):
    def program(x):
        for step in walk(steps):
            x = step(x)
        return x

    yield program
    move(steps, "first")
    yield


def _reinsert(steps, key):
    steps[key] = steps.pop(key)


WALKS = {
    "values": lambda steps: steps.values(),
    "keys": lambda steps: [steps[key] for key in steps],
    "list": lambda steps: [steps[key] for key in list(steps)],
    "copy": lambda steps: dict(steps).values(),
    "unpacked": lambda steps: {**steps}.values(),
    "keywords": lambda steps: (lambda **given: given.values())(**steps),
    "first": lambda steps: [steps[next(iter(steps))]],
    "last": lambda steps: [{**steps}.popitem()[1]],
    "merged": lambda steps: (steps | {}).values(),
    "handed on": lambda steps: (lambda **outer: (lambda **inner: list(inner.values()))(**outer))(**steps),
}
for name, walk in WALKS.items():
    for kind, move in [(collections.OrderedDict, collections.OrderedDict.move_to_end), (dict, _reinsert)]:
        STORIES[f"{kind.__name__}_reordered_{name}"] = lambda kind=kind, move=move, walk=walk: _reordered(
            kind(first=torch.relu, second=torch.cos), move, walk
        )


@story
def weights_tied_and_untied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    yield lambda x: x * sum(weight.square().sum() for weight in model.parameters())
    model[1].weight = model[0].weight
    yield
    model[1].weight = nn.Parameter(torch.ones(4, 4))
    yield


@story
def layers_tied():
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    yield lambda x: x * len(list(model.modules()))
    model[1] = model[0]
    yield
    model[1] = nn.Tanh()
    yield


@story
def lists_become_one():
    space = types.SimpleNamespace(written=[0], read=[0])

    def program(x):
        space.written[0] = 5
        result = x + space.read[0]
        space.written[0] = 0
        return result

    yield program
    space.read = space.written
    yield
    space.read = [0]
    yield


@story
def object_made_anew_at_each_look_up():
    class Lazy:
        def __get__(self, instance, owner):
            return self if instance else Lazy()

    class Holder:
        first, second = Lazy(), Lazy()

    yield lambda x: x + isinstance(Holder.first, Lazy) + isinstance(Holder.second, Lazy)
    Holder.second = 1
    yield


@story
def builtin_hidden_by_a_global():
    exec("def program(x): return x * max(2, 3)", scope := {})
    yield scope["program"]
    scope["max"] = min
    yield


@story
def class_registered_with_an_abstract_one():
    abstract, token = abc.ABCMeta("Abstract", (), {}), type("Token", (), {})()
    yield lambda x: x + isinstance(token, abstract)
    abstract.register(type(token))
    yield


@story
def fast_path_switched():
    yield lambda x: x + torch.backends.mha.get_fastpath_enabled()
    with mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False):
        yield


@story
def globals_and_modules_rebound():
    library = types.ModuleType("library")
    exec("GAIN = 2\ndef scale(x, shift=1): return x * GAIN + shift", vars(library))
    exec("def program(x): return library.scale(x) * SIGN", scope := {"library": library, "SIGN": 1})
    model = nn.Sequential(nn.Tanh())
    model[0].forward = scope["program"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "library", library)  # torch 2.11 imports a function's module by name
        yield model
        scope["SIGN"] = -1
        yield
        library.GAIN = 3
        yield
        library.scale.__defaults__ = (5,)
        yield
        library.scale = torch.cos
        yield
        scope["library"] = types.SimpleNamespace(scale=torch.sin)
        yield


@story
def identity_of_objects():
    class Token:
        pass

    space = types.SimpleNamespace(a=Token(), b=Token())
    yield lambda x: x + (space.a is space.b)
    space.b = space.a
    yield


@story
def mutable_inside_a_tuple():
    class Block(nn.Module):
        def forward(self, x):
            return x * self.settings[1][0] + self.settings[2]["shift"] + self.settings[3].gain

    model = nn.Sequential(Block())
    model[0].settings = settings = (1.0, [2.0], {"shift": 1}, types.SimpleNamespace(gain=1))
    yield model
    settings[1][0] = 5.0
    yield
    settings[2]["shift"] = 2
    yield
    settings[3].gain = 3
    yield


@story
def equal_constants_that_differ():
    class Block(nn.Module):
        def forward(self, x):
            return 1 / (x * self.zero), x.long() * self.pair[0], 1 / (x * self.pair[1])

    model = nn.Sequential(Block())
    model[0].zero, model[0].pair = 0.0, (1, 0.0)
    yield model
    model[0].zero = -0.0
    yield
    model[0].pair = (1.0, 0.0)
    yield
    model[0].pair = (1.0, -0.0)
    yield


@story
def containers_edited():
    space = types.SimpleNamespace(
        names={"a"}, queue=collections.deque([1]), table=collections.defaultdict(int)
    )
    yield lambda x: x * len(space.names) + ("b" in space.names) + space.queue[0] + space.table.get("k", 0)
    space.names.add("b")
    yield
    space.queue[0] = 4
    yield
    space.table["k"] = 2
    yield


def _lookup(table):
    try:
        return table["key"]
    except KeyError:
        return 0


READS = {
    "caught": _lookup,
    "length": len,
    "truth": bool,
    "branch": lambda table: 1 if table else 0,
    "negated": lambda table: not table,
    "text": lambda table: len(str(table)) if type(table) is dict else 0,
    "get": lambda table: table.get("key", 0),
    "copied": lambda table: table.copy().get("key", 0),
    "merged": lambda table: (table | {"other": 1}).get("key", 0),
    "compared": lambda table: table == {},
    "keys": lambda table: "key" in table.keys(),  # noqa: SIM118
}


def _filled(table, read):
    yield lambda x: x + read(table)
    table["key"] = 2
    yield
    table.clear()
    yield


for name, read in READS.items():
    for kind in (dict, collections.OrderedDict):
        STORIES[f"{kind.__name__}_filled_{name}"] = lambda kind=kind, read=read: _filled(kind(), read)


@story
def text_of_an_indexed_dictionary():
    table = {"gain": 2}
    yield lambda x: x * table["gain"] + str(table).index("gain") + len(str(table))
    table["shift"] = 1
    yield
    _reinsert(table, "gain")
    yield


@story
def module_and_function_gain_attributes():
    settings, function = types.ModuleType("settings"), lambda: None
    yield lambda x: x + sum(getattr(one, "gain", 1) + hasattr(one, "shift") for one in (settings, function))
    for owner in (settings, function):
        owner.gain = 3
        yield
        owner.shift = 1
        yield
        del owner.shift
        yield


STORIES["UserDict_filled"] = lambda: _filled(collections.UserDict(), READS["get"])


@story
def default_replaced_by_an_entry():
    table = collections.defaultdict(int)

    def program(x):
        result = x + table["key"]
        del table["key"]
        return result

    yield lambda x: program(x) + table.pop("other", 0)
    table.default_factory = lambda: 3
    yield


@story
def attribute_of_a_dictionary():
    class Settings(dict):
        pass

    settings = Settings()
    settings.gain = 1
    yield lambda x: x * settings.gain + sum(settings.values())
    settings.gain = 2
    yield
    settings["shift"] = 1
    yield
    settings.gain = 3
    yield


@story
def argument_is_a_global_at_first():
    space = types.SimpleNamespace(layer=SHARED, table=SHARED.weight)
    yield lambda x: space.layer(x) - SHARED(x) + space.table.sum() - SHARED.weight.sum()
    space.layer = nn.Linear(4, 4)
    yield
    space.table = nn.Parameter(torch.ones(4, 4))
    yield


@story
def state_of_a_helper_made_inside():
    gains, shift = [2], 1

    class Helper:
        table = {"gain": 1}  # noqa: RUF012

        def __call__(self, x):
            return x * gains[0] * self.table["gain"] + shift

    yield lambda x: Helper()(x)
    gains[0] = 3
    yield
    shift = 2
    yield
    Helper.table["gain"] = 4
    yield


@story
def attributes_of_a_weight():
    model = nn.Linear(4, 4)
    model.weight.gain = 1
    yield lambda x: model(x) * model.weight.gain + model.bias.requires_grad + hasattr(model.bias, "mark")
    model.weight.gain = 2
    yield
    model.bias.requires_grad_(False)
    yield
    model.bias.mark = True
    yield
    model.weight.data = torch.randn(4, 4).t()
    model.bias.data = torch.ones(1)
    yield


def play(name, compile):
    steps, x = STORIES[name](), torch.randn(3, 4)
    program = next(steps)
    fast, answers = compile(program), []
    for at, _ in enumerate(_after_one(steps)):
        answers.append(program(x))
        for _ in range(3):  # guards take shortcuts once nothing has changed for a call
            try:
                assert_same(fast(x), answers[-1])
            except AssertionError as error:
                steps.close()
                raise AssertionError(f"after change {at}") from error


def _after_one(steps):
    yield
    yield from steps


@pytest.fixture
def captured_only(monkeypatch):
    """Guards need no kernels."""
    monkeypatch.setattr(graphs.Backend, "_compile", lambda self, captured, inputs: captured.forward)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=100):
        yield


@pytest.mark.parametrize("name", STORIES)
def test_a_change_is_seen(name, captured_only):
    play(name, fuseline.compile(strict=True))


@pytest.mark.sweep
@pytest.mark.parametrize("name", STORIES)
def test_a_change_is_seen_past_the_shortcut_of_large_models(name, captured_only, monkeypatch):
    monkeypatch.setattr(model_guards, "_LEAST_GUARDS", 1)
    monkeypatch.setattr(model_guards, "_PATIENCE", 0)
    play(name, fuseline.compile(strict=True))


@pytest.mark.parametrize(
    "name", ["methods_of_a_layer_patched", "weights_tied_and_untied", "equal_constants_that_differ"]
)
@pytest.mark.parametrize("entry", ["frozen", "torch.compile"])
def test_kernels_follow_through_both_entries(name, entry):
    torch.compiler.reset()
    through_torch = functools.partial(torch.compile, backend="fuseline", options={"strict": True})
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=100):
        play(name, fuseline.compile(freeze=True, strict=True) if entry == "frozen" else through_torch)


def test_a_large_model_sees_a_field_become_a_property(captured_only):
    @dataclasses.dataclass
    class Config:
        gain: float = 1.0

    class Block(block_class()):
        def forward(self, x):
            return x + self.linear(x).tanh() * self.config.gain

    model, config, x = nn.Sequential(*[Block() for _ in range(16)]), Config(), torch.randn(3, 4)
    for block in model:
        block.config = config
    fast = fuseline.compile(model, strict=True)
    for _ in range(3):
        fast(x)
    Config.gain = property(lambda self: 2.0)
    assert_same(fast(x), model(x))


def test_a_class_patched_before_the_first_call(captured_only):
    block, x = block_class(), torch.randn(3, 4)
    fast = fuseline.compile(block(), strict=True)
    block.forward = lambda self, x: x.sigmoid()
    assert_same(fast(x), x.sigmoid())


def test_changes_that_do_not_matter_compile_nothing(captured_only, monkeypatch):
    block, x, table = block_class(), torch.randn(3, 4), {"gain": 2}
    model = nn.Sequential(block())
    fast = fuseline.compile(lambda x: model(x) * table["gain"] * int(os.getenv("STORY_A", "1")))
    fast(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for block.calls in range(3):
            block.unused, table[block.calls] = (lambda self: None), 0
            monkeypatch.setenv(f"STORY_{block.calls}", "1")
            with mock.patch.object(block, "activate", None):
                pass
            gc.collect()
            assert_same(fast(x), model(x) * 2)


def test_the_order_of_keywords_that_nothing_walks_compiles_nothing(captured_only):
    def combine(a, b, c):
        return a + b * c

    fast = fuseline.compile(lambda **named: (lambda **inner: combine(**inner))(**named) * len(named))
    tensors = {name: torch.randn(4) for name in "abc"}
    want = fast(**tensors)
    with torch.compiler.set_stance("fail_on_recompile"):
        for order in itertools.permutations(tensors):
            assert_same(fast(**{name: tensors[name] for name in order}), want)


def test_a_dictionary_that_is_only_handed_on_may_grow(captured_only):
    fast, x = fuseline.compile(lambda x, log: (x + isinstance(log, dict), log is None, log)), torch.ones(4)
    fast(x, log := {})
    with torch.compiler.set_stance("fail_on_recompile"):
        for log[len(log)] in range(3):
            assert fast(x, log)[2] is log


def test_torch_compile_of_something_else_compiles_nothing(captured_only):
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor

    layer, x, initialize = nn.Linear(4, 4), torch.ones(4), nn.Module.__init__
    fast = fuseline.compile(lambda x: Result(layer(x)).value)
    fast(x)
    # The first torch.compile of a process does this.
    tagging = mock.patch.object(nn.Module, "__init__", lambda self: initialize(self))
    with tagging, torch.compiler.set_stance("fail_on_recompile"):
        assert_same(fast(x), layer(x))


def test_a_patch_that_is_made_anew_for_each_call_compiles_once(captured_only):
    block, x = block_class(), torch.randn(3, 4)
    model = nn.Sequential(block())
    fast = fuseline.compile(model, strict=True)

    def record(program):
        plain, outputs = block.forward, []
        with mock.patch.object(block, "forward", lambda self, x: outputs.append(plain(self, x)) or x):
            program(x)
        return outputs

    record(fast)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            assert_same(record(fast), record(model))


def test_what_a_method_holds_is_freed(captured_only):
    def run(fast):
        table = torch.randn(4)

        class Layer:
            def __call__(self, x):
                return x + table

        for layer in [Layer()] * 3:
            fast(layer, table * 2)
        return weakref.ref(table)

    alive = run(fast := fuseline.compile(lambda layer, x: layer(x)))
    forget_inspected_classes()
    gc.collect()
    gc.collect()  # the first may only have dropped the guards of the dead class
    assert fast is not None and alive() is None

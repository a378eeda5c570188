"""A program that is bound to its model's tensors follows every change to them, and does not walk them."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_same, sample
from torch import nn

import fuseline
from fuseline.compiler.guards import model_guards, model_state
from fuseline.runtime import runner
from fuseline.runtime.binding import Binding

pytestmark = pytest.mark.skipif(not model_state.versions_follow_attributes(), reason="it has no shortcut")


@pytest.fixture(autouse=True)
def bound_calls(monkeypatch):
    """A list that grows with each call that goes through a binding."""
    calls, launcher = [], Binding.launcher
    monkeypatch.setattr(Binding, "launcher", lambda binding: calls.append(1) or launcher(binding))
    monkeypatch.setattr(model_guards, "_PATIENCE", 0)
    gc.disable()  # a full collection drops all bindings
    with torch.no_grad():
        yield calls
    gc.enable()


def layers(count=2):
    return nn.Sequential(*(nn.Sequential(nn.Linear(24, 24), nn.LayerNorm(24)) for _ in range(count))).eval()


def settle(fast, bound_calls, *inputs):
    for _ in range(3):
        before = len(bound_calls)
        fast(*inputs)
    assert len(bound_calls) == before + 1


def moved(weight):
    storage, values = weight.untyped_storage(), weight.clone()
    storage.resize_(storage.nbytes() * 1000)
    weight.data.copy_(values + 1)


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through .data": lambda layer: layer.weight.data[3].add_(1),
    "new .data": lambda layer: setattr(layer.weight, "data", torch.rand_like(layer.weight)),
    "storage moved": lambda layer: moved(layer.weight),
    "set_": lambda layer: layer.weight.set_(torch.rand(2, *layer.weight.shape)[0]),
    "other offset": lambda layer: layer.weight.as_strided_(layer.weight.shape, layer.weight.stride(), 5),
    "replaced": lambda layer: setattr(layer, "weight", nn.Parameter(torch.rand_like(layer.weight))),
    # PyTorch swaps only a tensor that Dynamo has not traced.
    "swapped": lambda layer: torch.utils.swap_tensors(
        layer.weight, nn.Parameter(torch.rand_like(layer.weight))
    ),
    "through NumPy": lambda layer: layer.weight.detach().numpy().fill(0.5),
}


@pytest.mark.parametrize("freeze", [False, True])
def test_every_change_to_a_weight_is_seen(freeze, bound_calls):
    model, x = layers(), sample(5, 24)
    fast = fuseline.compile(model, freeze=freeze, strict=True)
    for name, change in CHANGES.items():
        for layer in model[0]:  # one is packed when it is frozen, and kernels read the other as it lies
            settle(fast, bound_calls, x)
            change(layer)
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4, msg=name)


@pytest.mark.parametrize("freeze", [False, True])
def test_the_python_of_a_call_does_not_grow_with_the_model(freeze, bound_calls):
    def instructions(count):
        fast, x, seen = fuseline.compile(layers(count), freeze=freeze, strict=True), sample(5, 24), []
        settle(fast, bound_calls, x)

        def trace(frame, event, _):
            frame.f_trace_opcodes = True
            seen.append(event)
            return trace

        outer = sys.gettrace()
        for _ in range(2):  # Python 3.12 reports instructions only from the second time
            seen.clear()
            sys.settrace(trace)
            fast(x)
            sys.settrace(outer)
        return seen.count("opcode")

    assert 0 < instructions(2) == instructions(12)


def test_a_global_model_is_bound_too(bound_calls, monkeypatch):
    monkeypatch.setitem(globals(), "GLOBAL_MODEL", None)
    fast, x = fuseline.compile(lambda x: GLOBAL_MODEL(x) + 1, freeze=True, strict=True), sample(5, 24)  # noqa: F821
    for model in (layers(), layers()):
        globals()["GLOBAL_MODEL"] = model
        assert_same(fast(x), model(x) + 1)
        settle(fast, bound_calls, x)
        assert_same(fast(x), model(x) + 1)


def test_threads_with_different_models_share_the_code():
    fast, x = fuseline.compile(lambda model, x: model(x), freeze=True, strict=True), sample(5, 24)

    @torch.no_grad()
    def serve(model):
        expected = model(x)
        for _ in range(100):
            assert_same(fast(model, x), expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, [layers() for _ in range(3)]))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.arange(24.0))
        self.register_buffer("total", torch.zeros(24))

    def forward(self, x):
        x.add_(1)
        return self.total.add_(self.step * x) + 0


def test_inputs_that_come_to_overlap_at_the_same_addresses():
    def shift(target, source):
        target.add_(1)
        return source * 2

    fast, ours, theirs = fuseline.compile(shift, dynamic=True), torch.zeros(12), torch.zeros(12)
    for length in (4, 6, 9):
        assert torch.equal(fast(ours[:length], ours[6:9]), shift(theirs[:length], theirs[6:9]))


def test_a_written_input_may_come_to_overlap_a_bound_tensor(bound_calls):
    ours, theirs = Accumulator(), Accumulator()
    fast = fuseline.compile(ours)
    for _ in range(3):
        assert_same(fast(torch.ones(24)), theirs(torch.ones(24)))
    assert bound_calls
    assert_same(fast(ours.step[:]), theirs(theirs.step[:]))
    assert_same(ours.state_dict(), theirs.state_dict())


def test_guards_that_a_stance_skips_do_not_leave_old_weights(bound_calls):
    model, x = layers(), sample(5, 24)
    fast = fuseline.compile(model, freeze=True, strict=True)
    settle(fast, bound_calls, x)
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        model[0][0].weight = nn.Parameter(torch.rand(24, 24))
        assert_same(fast(x), model(x))


def test_without_the_native_runner_python_checks_the_model(bound_calls, monkeypatch):
    monkeypatch.setattr(runner, "is_available", lambda: False)
    model, x = layers(), sample(5, 24)
    fast = fuseline.compile(model, freeze=True, strict=True)
    for change in list(CHANGES.values())[:3]:
        settle(fast, bound_calls, x)
        change(model[0][0])
        assert_same(fast(x), model(x))

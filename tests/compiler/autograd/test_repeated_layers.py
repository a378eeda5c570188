"""Each kind of layer is traced into ATen ops once, unless the layers affect each other."""

import pytest
import torch
from harness import assert_same, assert_same_strides, sample, spy, twin
from torch import nn

import fuseline
from fuseline.compiler import pipeline
from fuseline.compiler.autograd import aot, repeated_layers
from fuseline.compiler.capture import graph_cache
from fuseline.compiler.capture.frame_cache import records

LAYERS = 6
IN_PYTORCH = {"allow_ops": "erfinv"}  # only tracing matters, so no kernel is built


class Layer(nn.Module):
    def __init__(self, first, scale=2):
        super().__init__()
        self.linear, self.first, self.scale = nn.Linear(8, 8), first, scale
        self.register_buffer("state", torch.zeros(3, 8))

    def forward(self, x):
        x = self.linear(self.first(self, x)) * self.scale
        for _ in range(5):
            x = x.sin() + 1
        return x


def stack(first=lambda layer, x: x, scales=(2,) * LAYERS):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(first, scale) for scale in scales)).eval()


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    monkeypatch.setattr(graph_cache, "find", lambda key: None)
    monkeypatch.setattr(records, "read", lambda key: [])


@pytest.fixture
def traces(monkeypatch):
    """Compares what `make()` gives with eager, and counts the traces of pieces and of whole graphs."""
    pieces, wholes, whole = spy(monkeypatch, repeated_layers, "_to_aten"), [], aot.aot_module_simplified
    monkeypatch.setattr(aot, "aot_module_simplified", lambda *a, **k: wholes.append(1) or whole(*a, **k))

    def count(make, *inputs, **options):
        ours, theirs = make(), make()
        fast = fuseline.compile(ours, fullgraph=True, **options)
        for x in inputs or [sample(3, 8)] * 2:
            given = twin(x), twin(x)
            actual, expected = fast(given[0]), theirs(given[1])
            assert_same((actual, given[0], [*ours.buffers()]), (expected, given[1], [*theirs.buffers()]))
            assert_same_strides(actual, expected)
        return len(pieces), len(wholes)

    with torch.no_grad():
        yield count


def test_equal_layers_are_traced_once(traces):
    assert traces(stack, strict=True, freeze=True) == (1, 0)


def test_sizes_may_be_symbolic(traces):
    def make():
        return stack(lambda layer, x: x.reshape(x.shape[0] * 2, 4).reshape(-1, 8) / x.shape[0])

    pieces, wholes = traces(make, sample(3, 8), sample(5, 8), dynamic=True, **IN_PYTORCH)
    assert 0 < pieces <= 2 and wholes == 0


def test_layers_that_differ_in_a_number_or_a_layout_are_traced_apart(traces):
    def make():
        return stack(lambda layer, x: x.reshape(-1).view(3, 8), scales=(2, 2, 3, 2, 3, 2.0))

    assert traces(make, sample(8, 3).T, **IN_PYTORCH) == (4, 0)


def test_a_layer_may_write_its_own_state_and_make_constants(traces):
    def make():
        return stack(lambda layer, x: layer.state.add_(x) + torch.tensor([1.0, 2.0] * 4))

    assert traces(make, strict=True) == (1, 0)


def test_a_layer_that_writes_its_operand_is_traced_whole(traces):
    assert traces(lambda: stack(lambda layer, x: x.relu_()), **IN_PYTORCH)[1] == 1


def test_layers_that_write_one_state_are_traced_whole(traces):
    def make():
        model = stack(lambda layer, x: layer.state.add_(x) / 4)
        for layer in model:
            layer.state = model[0].state
        return model

    assert traces(make, **IN_PYTORCH)[1] == 1


class Around(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.layers, self.call = stack(scales=(2,) * 2 * LAYERS), call

    def forward(self, x):
        return self.call(self.layers, x)


def under_autocast(layers, x):
    with torch.autocast("cpu", torch.bfloat16):
        return layers(x)


def with_gradients(layers, x):
    with torch.enable_grad():
        return layers(x)


@pytest.mark.parametrize("call", [under_autocast, with_gradients, lambda layers, x: (layers(x), x[1:])])
def test_settings_and_aliases_that_span_layers_are_traced_whole(traces, call):
    assert traces(lambda: Around(call), **IN_PYTORCH)[1] == 1


def test_each_layer_may_give_a_result(traces):
    def every_state(layers, x):
        states = [x * 2]
        for layer in layers:
            states.append(layer(states[-1]))
        return torch.stack(states), states[3], states[3]

    assert traces(lambda: Around(every_state), **IN_PYTORCH) == (3, 0)


def test_a_fault_in_lowering_leaves_the_graph_to_pytorch(traces, monkeypatch):
    monkeypatch.setattr(pipeline, "compile_graph", None)
    with pytest.warns(RuntimeWarning, match="failed to compile"):
        assert traces(lambda: stack(lambda layer, x: layer.state.add_(x))) == (1, 0)


@pytest.mark.sweep
@pytest.mark.parametrize("cache", [None, "static"])
def test_a_language_model_gets_the_kernels_of_a_whole_trace(monkeypatch, cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=5, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 50, (1, 7))
    request = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "cache_implementation": cache}
    stored, pieces = (
        spy(monkeypatch, graph_cache, "store", at=1),
        spy(monkeypatch, repeated_layers, "_to_aten"),
    )

    def kernels():
        stored.clear()
        fast = fuseline.compile(model, freeze=True, strict=True)
        assert torch.equal(fast.generate(prompt, **request), model.generate(prompt, **request))
        return [[kernel.source for kernel in bare.program.kernels] for bare in stored]

    by_layers = kernels()
    assert by_layers and 3 <= len(pieces) <= 4 * len(by_layers)
    assert cache or len(pieces) == 2 * 3  # for each of two graphs: the start, one layer and the end
    monkeypatch.setattr(repeated_layers, "trace", lambda *_: None)
    assert by_layers == kernels()

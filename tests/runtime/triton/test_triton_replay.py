"""`cuda_graphs=True`, with a recorder that like CUDA's keeps to the addresses that it first saw."""

from contextlib import contextmanager
from unittest import mock

import harness
import pytest
import torch
from harness import sample

import fuseline
from fuseline.compiler import pipeline
from fuseline.compiler.capture.graphs import Backend
from fuseline.runtime import cuda_graphs, launch
from fuseline.runtime.cuda_graphs import Replayer


def at_same_address(tensor):
    """The same elements, without keeping their memory alive."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


class FixedAddresses:
    def __init__(self):
        self.current, self.recordings, self.replays = 0, 0, 0

    def stream(self):
        return self.current

    def record(self, run, inputs):
        self.recordings += 1
        before = [tensor.untyped_storage().clone() for tensor in inputs]
        results = run(*inputs)
        for tensor, memory in zip(inputs, before, strict=True):
            tensor.untyped_storage().copy_(memory)
        inputs = list(map(at_same_address, inputs))

        def replay():
            self.replays += 1
            for kept, new in zip(results, run(*inputs), strict=True):
                if kept is not None:
                    kept.untyped_storage().copy_(new.untyped_storage())

        return replay, results


@pytest.fixture
def recorder(monkeypatch):
    recorder, load = FixedAddresses(), launch.load

    def load_replaying(program, arenas, cuda_graphs=False, around=None):
        run = load(program, arenas, around=around)
        return run if around else Replayer(run, program.replay, recorder)

    monkeypatch.setattr(launch, "load", load_replaying)
    return recorder


def replayed(fn):
    return fuseline.compile(fn, target="triton", strict=True, cuda_graphs=True)


def layer(x, weight):
    return (x @ weight).softmax(1)


def test_results_stay_valid_after_later_calls(recorder):
    fast, weight, inputs = replayed(layer), sample(6, 7), [sample(5, 6) for _ in range(4)]
    results = [fast(x, weight) for x in inputs]
    harness.assert_same(results, [layer(x, weight) for x in inputs])
    assert (recorder.recordings, recorder.replays) == (1, 3)


def test_weights_are_used_in_place_until_they_move(recorder):
    fast, x, weights = replayed(layer), sample(5, 6), [sample(6, 7) for _ in range(3)]
    for at, recordings in ((0, 0), (0, 1), (0, 1), (1, 2), (2, 2), (0, 2)):
        weights[at].mul_(1.5)
        harness.assert_same(fast(x, weights[at]), layer(x, weights[at]))
        assert recorder.recordings == recordings


def test_mutated_inputs_change_once_in_each_call(recorder):
    fast = replayed(lambda count, x: (count.add_(1) * 2, x.mul_(2) + 1))
    count, inputs = torch.zeros(3), [torch.ones(8)[::2] for _ in range(4)]
    for x in inputs:
        fast(count, x)
    assert count.tolist() == [4] * 3 and all(x.tolist() == [2] * 4 for x in inputs)


def test_overlapping_inputs_and_shared_results(recorder):
    def views(x):
        doubled = x * 2
        return doubled, doubled[1:].t(), x[1]

    fast, inputs = replayed(views), [sample(9)[2:].expand(3, 7) for _ in range(3)]
    for x in inputs:
        doubled, part, row = fast(x)
        harness.assert_same((doubled, part, row), views(x))
        assert (part.data_ptr(), row.data_ptr()) == (doubled[1].data_ptr(), x.data_ptr())


def test_gradients_of_calls_that_are_in_flight_together(recorder):
    fast, weight, inputs = replayed(layer), sample(6, 7).requires_grad_(), [sample(5, 6) for _ in range(3)]
    gradients = [
        torch.autograd.grad(sum(fn(x, weight)[0, 0] for x in inputs), weight) for fn in (fast, layer)
    ]
    harness.assert_same(*gradients)


def deep(x, weight):
    return ((x @ weight).tanh() @ weight).tanh() @ weight


def test_saved_activations_are_never_copied(recorder, monkeypatch):
    fast, weight = replayed(deep), sample(6, 6).requires_grad_()
    copied_in = harness.spy(monkeypatch, cuda_graphs, "_like")
    saved, gradient = [], sample(5, 6)
    for x in [sample(5, 6)] * 4:
        result = fast(x.normal_(), weight)
        saved.append([tensor.data_ptr() for tensor in result.grad_fn.saved_tensors])
        gradients = [torch.autograd.grad(y, weight, gradient) for y in (result, deep(x, weight))]
        harness.assert_same(*gradients)
    assert saved[1] == saved[2] == saved[3] and not copied_in
    assert (recorder.recordings, recorder.replays) == (2, 6)


@pytest.mark.parametrize("in_flight", [2, cuda_graphs.MOST_RECORDINGS + 2])
def test_a_replay_leaves_alone_what_an_earlier_call_has_saved(recorder, in_flight):
    fast, weight = replayed(deep), sample(6, 6).requires_grad_()
    recordings = []
    for _ in range(4):
        inputs = [sample(5, 6) for _ in range(in_flight)]
        losses = [sum(fn(x, weight).square().sum() for x in inputs) for fn in (fast, deep)]
        for retain_graph in (True, False):
            harness.assert_same(*(torch.autograd.grad(y, weight, retain_graph=retain_graph) for y in losses))
            fast(sample(5, 6), weight)
        recordings.append(recorder.recordings)
    assert recordings[2] == recordings[3] <= 2 * cuda_graphs.MOST_RECORDINGS + 2


def test_hooks_get_saved_tensors_of_their_own(recorder):
    fast, inputs, packed = replayed(deep), (sample(5, 6), sample(6, 6).requires_grad_()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(tensor), lambda _: None):
        for _ in range(3):
            fast(*inputs)
    assert not any(tensor.untyped_storage().data_ptr() in cuda_graphs._lenders for tensor in packed)
    assert (recorder.recordings, recorder.replays) == (1, 2)


class UnfinishedCaptures:
    """As in torch 2.11, only a capture that ends well releases the generator and the allocator."""

    def __init__(self):
        self.generator_is_capturing, self.pools = False, set()

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        self.generator_is_capturing = True
        self.pools.add(pool)
        yield
        self.generator_is_capturing = False
        self.pools.remove(pool)


def test_a_failed_capture_releases_the_generator_and_the_allocator(monkeypatch):
    cuda, fake = UnfinishedCaptures(), mock.MagicMock()
    fake.cuda.graph = cuda.graph
    fake._C._cuda_endAllocateToPool = lambda device, pool: cuda.pools.remove(pool)
    monkeypatch.setattr(cuda_graphs, "torch", fake)
    with pytest.raises(RuntimeError, match="not permitted"):
        cuda_graphs.Recorder(torch.device("cuda", 0)).record(
            mock.Mock(side_effect=RuntimeError("not permitted")), []
        )
    assert not cuda.generator_is_capturing and not cuda.pools


def test_each_stream_has_its_own_recording(recorder):
    fast, inputs = replayed(layer), (sample(5, 6), sample(6, 7))
    for recorder.current in (0, 0, 1, None, 0, 1):
        harness.assert_same(fast(*inputs), layer(*inputs))
    assert (recorder.recordings, recorder.replays) == (2, 4)


def test_failure_to_record_only_warns(recorder, monkeypatch):
    def refuse(run, inputs):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(recorder, "record", refuse)
    fast, inputs = replayed(layer), (sample(5, 6), sample(6, 7))
    with pytest.warns(RuntimeWarning, match="could not record") as warned:
        harness.assert_same([fast(*inputs) for _ in range(3)], [layer(*inputs)] * 3)
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("fn", "symbolic", "is_replayed"),
    [
        (lambda x: x.sort().values * 2, False, True),
        (lambda x: torch.fft.hfft(x) * 2, False, True),
        (lambda x: torch.fft.rfft(x).real * 2, False, False),
        (lambda x: x * 2, True, False),
        (lambda x: x.nonzero() * 2, False, False),
    ],
)
def test_only_static_graphs_are_replayed(monkeypatch, fn, symbolic, is_replayed):
    programs, to_program = [], pipeline.to_program
    monkeypatch.setattr(
        pipeline, "to_program", lambda *args: programs.append(to_program(*args)) or programs[-1]
    )
    harness.check(
        fn,
        sample(7),
        strict=False,
        fullgraph=True,
        dynamic=symbolic,
        target="triton",
        passes=[lambda _: None],
    )
    assert (programs[0].replay is not None) == is_replayed


@pytest.mark.sweep
def test_generating_from_one_static_cache_replays_one_recording(recorder, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).eval()
    fast = fuseline.compile(model, target="triton", cuda_graphs=True, dynamic=False)
    cache = transformers.StaticCache(config, max_cache_len=16)
    as_on_a_gpu = transformers.CompileConfig(backend=mock.Mock(side_effect=AssertionError))
    as_on_a_gpu._compile_all_devices = True
    monkeypatch.setattr(cuda_graphs, "_like", torch.zeros_like)  # unlike CUDA's, this recorder reads its ids
    replayed = harness.spy(monkeypatch, cuda_graphs._Recording, "replay")
    for length in (5, 7):
        prompt, options = torch.randint(50, (1, length)), {"max_new_tokens": 6, "do_sample": False}
        cache.reset()
        text = fast.generate(prompt, past_key_values=cache, compile_config=as_on_a_gpu, **options)
        assert torch.equal(text, model.generate(prompt, **options))
    assert len(replayed) == 9 and len(set(replayed[-5:])) == 1
    assert all(copy.numel() <= 16 for copy in replayed[-1].copies.values())  # never the keys or the values


@pytest.mark.parametrize(("mode", "expected"), [("reduce-overhead", True), ("max-autotune", False)])
def test_reduce_overhead_asks_for_cuda_graphs(monkeypatch, mode, expected):
    backends = harness.spy(monkeypatch, Backend, "__call__")
    x = sample(3)
    harness.assert_same(torch.compile(lambda x: x.cos(), backend="fuseline", mode=mode)(x), x.cos())
    assert [backend.options.cuda_graphs for backend in backends] == [expected]

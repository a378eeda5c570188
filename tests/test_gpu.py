"""What needs real CUDA tensors. With `-m gpu`, the op and fusion tests run their kernels on the GPU too."""

import subprocess
import sys
from functools import partial

import harness
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline
from benchmarks import workloads
from benchmarks.gpu import models
from fuseline.runtime import cuda_graphs
from fuseline.runtime.triton import tuning
from fuseline.runtime.triton.gpu import Gpu

pytestmark = pytest.mark.gpu

compiled = partial(fuseline.compile, strict=True)


def sample(*shape, dtype=torch.float32, device="cuda"):
    return harness.sample(*shape, dtype=dtype).to(device)


def layer(x, weight):
    return F.gelu(x @ weight).softmax(1)


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@pytest.fixture
def replays(monkeypatch):
    return harness.spy(monkeypatch, cuda_graphs._Recording, "replay")


@pytest.mark.parametrize("name", [*workloads.FUSIONS, *workloads.BLOCKS])
def test_workloads(name):
    model, inputs = workloads.build(name)
    in_float32, in_bfloat16 = (model.cuda(), [x.cuda() for x in inputs]), models.build(name, fusion_bytes=1)
    for (model, inputs), tolerance in ((in_float32, 1e-5), (in_bfloat16, 2e-2)):
        with torch.no_grad():
            assert relative_error(compiled(model)(*inputs), model(*inputs)) < tolerance


def test_convolution_stays_on_cudnn_between_kernels():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).cuda().eval()
    with torch.no_grad():
        report = harness.check(model, sample(2, 3, 9, 9), strict=False, kernels=1)
    assert [fallback.op for fallback in report.fallbacks] == ["aten.convolution.default"]


def test_dynamic_sizes_and_alignments():
    weight, memory = sample(24, 40) / 5, sample(5000)
    more = [(memory[start : start + rows * 24].view(rows, 24), weight) for start, rows in ((0, 32), (1, 131))]
    harness.check(layer, sample(5, 24), weight, more=more, dynamic=True)


def test_tensors_of_more_than_two_billion_elements():
    x = torch.zeros(2**31 + 99, dtype=torch.uint8, device="cuda")
    x[-1] = 7
    result, largest = compiled(lambda x: (x + 1, x.amax()))(x)
    assert (result[0].item(), result[-1].item(), largest.item()) == (1, 8, 7)


def test_mixed_devices():
    def mixed(x, y, scale):
        return (x * scale + y.sin().cuda()).sum(0).cpu() * 2

    harness.check(mixed, sample(5, 9), sample(9, device="cpu"), torch.tensor(1.5))


def test_current_stream():
    fast, stream, x = compiled(lambda x: x * 2), torch.cuda.Stream(), torch.zeros(1 << 20, device="cuda")
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # on any other stream, the kernel would overtake the fill
        result = fast(x.fill_(3))
    torch.cuda.synchronize()
    assert result.unique().tolist() == [6]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current():
    harness.check(layer, sample(5, 24, device="cuda:1"), sample(24, 40, device="cuda:1") / 5)
    assert torch.cuda.current_device() == 0


def test_tuning_happens_once_and_leaves_inputs_alone(monkeypatch):
    def accumulate(total, x, weight):
        return total.add_(x @ weight)

    inputs = sample(640, 512), sample(640, 96), sample(96, 512) / 10
    harness.check(accumulate, *inputs)
    tuning._winners.clear()
    monkeypatch.delattr(Gpu, "time")
    harness.check(accumulate, *inputs)


def test_gradients():
    inputs = sample(5, 24).requires_grad_(), (sample(24, 40) / 5).requires_grad_()
    fast = fuseline.compile(layer)
    harness.assert_same(*(torch.autograd.grad(fn(*inputs)[:, 0].sum(), inputs) for fn in (fast, layer)))


def test_cuda_graph_results_stay_valid(replays):
    fast, weight = compiled(layer, cuda_graphs=True), sample(24, 40) / 5
    inputs = [sample(5, 24) for _ in range(4)]
    harness.assert_same([fast(x, weight) for x in inputs], [layer(x, weight) for x in inputs])
    assert len(replays) == 3


def test_cuda_graph_mutates_inputs_and_draws_new_numbers(replays):
    fast = fuseline.compile(lambda count: count.add_(1) + torch.rand_like(count), cuda_graphs=True)
    count = torch.zeros(9, device="cuda")
    noises = {tuple((fast(count) - count).tolist()) for _ in range(4)}
    assert (count.unique().tolist(), len(noises), len(replays)) == ([4], 4, 3)


def test_a_failed_capture_leaves_the_generator_usable():
    x = sample(9)
    with pytest.raises(RuntimeError):
        cuda_graphs.Recorder(x.device).record(lambda x: (torch.rand_like(x).sum().item(),), [x])
    assert not torch.equal(torch.rand_like(x), torch.rand_like(x))


def test_cuda_graphs_lend_saved_activations(replays):
    fast, weight = compiled(layer, cuda_graphs=True), (sample(24, 40) / 5).requires_grad_()
    for x in [sample(5, 24)] * 4:
        result = fast(x.normal_(), weight)
        harness.assert_same(*(torch.autograd.grad(y[:, 0].sum(), weight) for y in (result, layer(x, weight))))
    assert len(set(replays)) == 2 and replays[0].lent and not replays[0].copies


def test_inside_the_callers_own_cuda_graph():
    fast, x, weight = compiled(layer, cuda_graphs=True), sample(5, 24), sample(24, 40) / 5
    fast(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fast(x, weight)
    x.copy_(sample(5, 24))
    graph.replay()
    harness.assert_same(result, layer(x, weight))


BAD_INDEX = """
import torch, fuseline
fast = fuseline.compile(torch.nn.functional.embedding, strict=True)
fast(torch.tensor([0, 9], device="cuda"), torch.ones(3, 8, device="cuda"))
torch.cuda.synchronize()
"""


def test_bad_index_is_a_device_side_assertion():
    result = subprocess.run([sys.executable, "-c", BAD_INDEX], capture_output=True, text=True, check=False)
    assert "index out of range" in result.stdout + result.stderr and "device-side assert" in result.stderr

"""Faults that other compilers have shipped, and others of the same kinds."""

import pytest
import related_faults
import shipped_faults
import torch
from harness import assert_same, sample
from torch import nn

import fuseline

SLOW_IN_TRITONS_INTERPRETER = ("long_average", "total_under_thread_change", *related_faults.CASES)
CASES = {**shipped_faults.CASES, **related_faults.CASES}


@pytest.mark.parametrize("name", CASES)
def test_cpp(name):
    CASES[name].check("cpp")


@pytest.mark.parametrize(
    "name",
    [pytest.param(case, marks=[pytest.mark.sweep] * (case in SLOW_IN_TRITONS_INTERPRETER)) for case in CASES],
)
def test_triton(name):
    pytest.importorskip("triton")
    CASES[name].check("triton")


def test_only_the_call_whose_inputs_overlap_runs_in_pytorch():
    fast, x = fuseline.compile(lambda a, b: a.add_(b * 2), strict=True), sample(20)
    with pytest.raises(fuseline.Unsupported, match="shares elements"):
        fast(x[:10], x[5:15])
    assert not fuseline.explain(fast, x[:10], x[10:]).fallbacks


def test_a_written_input_may_overlap_a_bound_weight():
    class Adder(nn.Module):
        def __init__(self, memory):
            super().__init__()
            for name, part in {
                "wide": memory[10:50:4],
                "inner": memory[20:30],
                "last": memory[60:70],
            }.items():
                self.register_buffer(name, part)

        def forward(self, x):
            return x.add_(self.wide + self.inner + self.last)

    memory = sample(80)
    fast = fuseline.compile(model := Adder(memory), strict=True)
    with torch.no_grad():
        for start in (0, 0, 50, 70):
            wanted = model(memory[start : start + 10].clone())
            assert_same(fast(memory[start : start + 10]), wanted)
        for start in (1, 35, 51, 69):
            with pytest.raises(fuseline.Unsupported, match="shares elements"):
                fast(memory[start : start + 10])


def test_original_is_parametrized_after_compiling():
    model, x = nn.Linear(4, 3).requires_grad_(False), sample(2, 4)
    fast = fuseline.compile(model, strict=True)
    fast(x)
    nn.utils.parametrizations.weight_norm(model)
    model.parametrizations.weight.original0.mul_(2)
    assert_same((fast(x), fast.weight), (model(x), model.weight))
    nn.utils.parametrize.remove_parametrizations(model, "weight")
    assert_same(fast(x), model(x))


def test_sequential_inside_distributed_data_parallel_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model, x = nn.Sequential(nn.Linear(4, 3), nn.GELU()), sample(2, 4)
        fast = fuseline.compile(nn.parallel.DistributedDataParallel(model))
        assert_same(fast(x), model(x))
        assert [kernel.name for kernel in fuseline.explain(fast, x).kernels] == ["linear_gelu"]
    finally:
        torch.distributed.destroy_process_group()

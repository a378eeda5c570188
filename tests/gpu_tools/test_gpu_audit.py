"""The audit passes on a sample, and each of its checks can fail."""

import inspect
from collections import Counter
from dataclasses import replace

import pytest
import targets
import torch
from torch import nn

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.audit import binaries, checks, kernels
from benchmarks.gpu.audit.binaries import Instruction
from benchmarks.gpu.audit.cases import Case
from benchmarks.gpu.models import ResidualBlock
from benchmarks.workloads import Call
from fuseline.codegen.triton import chunks
from fuseline.runtime.triton import build
from fuseline.target import GPUS

GPU = GPUS["sm_80"]
QUICK = ["--audit", "--jobs", "1", "--precision", "bfloat16", "--direction", "inference"]


def kernel_of(fn, *shapes, dtype=torch.bfloat16):
    case = Case(lambda _: (Call(fn), tuple(torch.empty(shape, dtype=dtype) for shape in shapes)))
    (kernel,) = kernels.compile_case(case, "bfloat16", "inference", GPU.name)
    return kernel


def first_built(kernel):
    generated = next(candidate for candidate in kernel.candidates if not candidate.calls_library)
    return {launch.variant: binaries.examine(launch.variant, GPU.name) for launch in generated.launches}


def failed(kernel, built, gpu=GPU):
    return {check for check, _ in checks.faults(kernel, built, gpu)}


@pytest.fixture(scope="module")
def matmul():
    kernel = kernel_of(torch.mm, (64, 512), (512, 96))
    return kernel, first_built(kernel)


def test_a_sample_passes(capsys):
    assert main(["rms_norm", "vocabulary_softmax", "--gpu", "sm_89", *QUICK]) == 0
    assert "0 faults in 2 kernels" in capsys.readouterr().out


def test_what_is_read_from_a_matmul(matmul):
    kernel, built = matmul
    binary = next(iter(built.values()))
    assert kernel.work == (2 * (64 * 512 + 512 * 96 + 64 * 96), 2 * 64 * 512 * 96)
    assert binary.tensor_core and binary.asynchronous_loads and binary.shared_bytes and not binary.spills
    assert 16 < binary.registers <= 255 and not failed(kernel, built)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_counts_are_those_of_the_machine_code(matmul, architecture):
    variant = next(iter(matmul[1]))
    binary = binaries.examine(variant, architecture)
    cubin = build.build_anew(variant, targets.ARCHITECTURES[architecture]).asm["cubin"]
    ops = Counter(instruction.op for instruction in binaries._disassembled(cubin).values())
    assert binary.tensor_core == ops["HMMA"] + ops["HGMMA"] > 0
    assert binary.asynchronous_loads == ops["LDGSTS"] > 0


def test_cached_results_depend_on_all_that_builds_and_reads_them():
    for function in (build._compile, build._source, build.resources, binaries._read, binaries.main_loops):
        assert inspect.getsource(function) in binaries._recipe()


def test_it_fails_off_the_tensor_cores():
    kernel = kernel_of(torch.mm, (16, 32), (32, 16), dtype=torch.float32)
    reasons = " ".join(checks.tensor_cores(kernel, first_built(kernel), GPU))
    assert "off the tensor cores" in reasons and "before it calls the library" in reasons


def test_it_fails_on_a_spill_in_a_loop():
    kernel = kernel_of(lambda x: x.sum(1), (9999, 1 << 16))
    assert not failed(kernel, first_built(kernel))
    (candidate,) = kernel.candidates
    (launch,) = candidate.launches
    crowded = replace(launch.variant, blocks=(("ROWS", 1), ("COLUMNS", 8192)), warps=1)  # 256 sums a thread
    kernel = replace(kernel, candidates=(replace(candidate, launches=(replace(launch, variant=crowded),)),))
    assert failed(kernel, first_built(kernel)) == {"spills"}


def test_it_fails_on_a_candidate_that_does_not_fit(matmul):
    assert failed(*matmul, replace(GPU, shared_memory_bytes=1024)) == {"shared memory"}


def test_it_fails_on_too_few_programs(monkeypatch, capsys):
    monkeypatch.setattr(chunks, "_gain", lambda *_: -1)
    assert main(["long_sum", "--gpu", "sm_90", "--build", "none", *QUICK]) == 1
    assert "a large launch has 8 programs for 132 multiprocessors" in capsys.readouterr().out


def test_it_fails_without_a_library_candidate(matmul):
    kernel, built = matmul
    generated = tuple(candidate for candidate in kernel.candidates if not candidate.calls_library)
    assert failed(replace(kernel, candidates=generated), built) == {"library"}


def test_a_fault_of_the_compiler_is_not_passed_over(monkeypatch):
    monkeypatch.setattr(chunks, "_gain", lambda *_: 1 / 0)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        kernel_of(torch.sin, (9,))


def test_only_a_cycle_that_reads_memory_is_a_main_loop():
    listing = [
        *[("LDG", "", False), ("BRA", "0x7", True)],  # to a rare path, which comes back
        *[("LDG", "", False), ("BRA", "0x2", True)],
        *[("IADD", "", False), ("BRA", "0x4", True)],
        *[("EXIT", "", False), ("STL", "", False), ("BRA", "0x2", False)],
    ]
    assert binaries.main_loops(dict(enumerate(map(Instruction._make, listing)))) == {2, 3}


def test_its_kernels_are_those_of_cuda_tensors(monkeypatch):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.residual, self.norm = ResidualBlock(16, 8, 16), nn.LayerNorm(64)

        def forward(self, x):
            return self.norm(self.residual(x).flatten(2)).float().cumsum(-1)

    def kernels_on(device):
        def build(dtype):
            with torch.device(device):
                return Block(), (torch.empty(4, 16, 8, 8, dtype=dtype),)

        return kernels.compile_case(Case(build), "bfloat16", "inference", GPU.name)

    audited = kernels_on("cpu")
    monkeypatch.setattr(kernels, "LEFT_TO_CUDNN", ())
    assert kernels_on("cuda") == audited and "matmul" not in {kernel.kind for kernel in audited}


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["brt", "--audit"])
    assert "unknown: brt" in capsys.readouterr().err

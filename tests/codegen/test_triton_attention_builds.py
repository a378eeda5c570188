"""What attention's kernels need of a GPU, read from binaries that are built without one."""

import pytest
import torch
import torch.nn.functional as F
from harness import spy

from benchmarks.gpu.audit import checks
from benchmarks.gpu.audit import kernels as audited
from benchmarks.gpu.audit.binaries import examine
from benchmarks.gpu.audit.cases import CASES, Case
from benchmarks.gpu.audit.kernels import compile_case
from benchmarks.workloads import Call
from fuseline.codegen.triton.attention.composite import TILE_BYTES
from fuseline.target import GPUS, Gpu


def attention_case(width, rows=1024, keys=1024, mask=None, dtype=torch.bfloat16, **options):
    def attention(qkv, bias):
        q, k, v = qkv[:, :32, :rows], qkv[:, 32:40], qkv[:, 40:]
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True, **options)

    def build(_):
        bias = mask and torch.empty(1, 1, rows, keys, dtype=mask)
        return Call(attention), (torch.empty(1, 48, keys, width, dtype=dtype), bias)

    return Case(build)


def attention_kernels(case, direction, architecture):
    kernels = compile_case(case, "bfloat16", direction, architecture)
    return [kernel for kernel in kernels if kernel.kind == "attention"]


def key_loops(candidates):
    launches = (launch for candidate in candidates for launch in candidate.launches)
    return [launch for launch in launches if "KEYS" in dict(launch.variant.blocks)]


def assert_sound(kernels, architecture, candidates=None):
    """The first so many candidates of each kernel pass the audit, and their loops are pipelined."""
    assert kernels
    for kernel in kernels:
        variants = (launch.variant for launch in key_loops(kernel.candidates[:candidates]))
        binaries = {variant: examine(variant, architecture) for variant in variants}
        assert not checks.faults(kernel, binaries, GPUS[architecture])
        assert all(binary.asynchronous_loads for binary in binaries.values())


@pytest.mark.parametrize(("width", "architecture"), [(128, "sm_90"), (256, "sm_89")])
def test_masked_loops_are_pipelined_and_fit(width, architecture):
    kernels = attention_kernels(attention_case(width, mask=torch.bool), "training", architecture)
    assert [kernel.candidates[-1].name for kernel in kernels] == ["library", "library"]
    assert_sound(kernels, architecture, candidates=1)


MASKS = ({"mask": torch.bfloat16}, {"is_causal": True}, {"mask": torch.bool, "dropout_p": 0.1})
WIDTHS, ARCHITECTURES = (64, 80, 96, 128, 256), ("sm_80", "sm_89", "sm_90")


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("width", WIDTHS)
def test_every_tile_fits(width, architecture):
    """Each width meets each kind of mask on one of the GPUs."""
    options = MASKS[(WIDTHS.index(width) + ARCHITECTURES.index(architecture)) % len(MASKS)]
    assert_sound(attention_kernels(attention_case(width, **options), "training", architecture), architecture)


@pytest.mark.sweep
@pytest.mark.parametrize("model", ["bert", "llama_prompt"])
def test_hugging_faces_masked_loops_are_pipelined(model):
    kernels = attention_kernels(CASES[model], "training", "sm_80")
    assert_sound(kernels, "sm_80")
    assert {kernel.candidates[-1].name for kernel in kernels} == {
        "composite" if model == "bert" else "library"
    }


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_decoding_fills_the_gpu(architecture):
    case = attention_case(128, rows=1, keys=32768, mask=torch.bool)
    (kernel,) = attention_kernels(case, "inference", architecture)
    multiprocessors = GPUS[architecture].multiprocessors
    programs = {launch.programs for launch in key_loops(kernel.candidates)}
    assert programs and all(multiprocessors <= count <= 2 * multiprocessors + 8 for count in programs)


@pytest.mark.parametrize(
    ("gpu", "dtype"), [(GPUS["sm_89"], torch.float32), (Gpu("sm_75", 40, 64 << 10), torch.float16)]
)
def test_products_without_tensor_cores_are_short(monkeypatch, gpu, dtype):
    """Triton unrolls them, so their number in one step decides the time to build and the registers."""
    monkeypatch.setitem(GPUS, "sm_89", gpu)
    (kernel,) = attention_kernels(attention_case(128, dtype=dtype, is_causal=True), "inference", "sm_89")
    binary = examine(key_loops(kernel.candidates)[0].variant, gpu.name)
    assert binary.spills == 0 and binary.registers < 255 and binary.shared_bytes <= gpu.shared_memory_bytes


@pytest.mark.sweep
def test_gradients_under_autocast_stay_in_half_precision():
    kernels = compile_case(CASES["llama_prompt"], "autocast", "training", "sm_90")
    backward = [kernel for kernel in kernels if kernel.kind == "attention"][-1]
    assert backward.candidates[-1].library_types == (torch.bfloat16,)
    assert_sound([backward], "sm_90", candidates=1)


@pytest.mark.parametrize(
    "attention", [F.scaled_dot_product_attention, lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v]
)
def test_attention_that_a_norm_reads_stays_in_half_precision(attention):
    def build(dtype):
        return Call(lambda x: F.layer_norm(attention(*x), [64])), (
            torch.empty(3, 4, 8, 512, 64, dtype=dtype),
        )

    (kernel,) = attention_kernels(Case(build), "inference", "sm_80")
    assert kernel.candidates[-1].library_types == (torch.bfloat16,)
    assert all(launch.variant.precision is None for launch in key_loops(kernel.candidates))


def test_large_attention_with_dropout_has_the_library_in_bounded_memory(monkeypatch):
    choices = spy(monkeypatch, audited, "_candidate")
    for kernel in attention_kernels(attention_case(64, 4096, 4096, dropout_p=0.1), "training", "sm_80"):
        assert set(kernel.candidates[-1].library_types) == {torch.bfloat16}
    composites = [choice.candidate for choice in choices if choice.candidate.name == "composite"]
    assert len(composites) == 2
    for candidate in composites:
        scores = (table for table in candidate.temporaries if table.name.startswith(("scores", "weights")))
        assert 0.9 < sum(table.elements * table.dtype.itemsize for table in scores) / TILE_BYTES < 1.01


def test_keys_are_rotated_before_their_loop():
    def attention(qkv, cos, sin):
        q, k = (x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin for x in qkv[:2])
        return F.scaled_dot_product_attention(q, k, qkv[2], is_causal=True)

    def build(dtype):
        shapes = ((3, 1, 8, 1024, 128), (1024, 128), (1024, 128))
        return Call(attention), tuple(torch.empty(shape, dtype=dtype) for shape in shapes)

    (kernel,) = attention_kernels(Case(build), "inference", "sm_90")
    loop = key_loops(kernel.candidates)[0].variant.source.partition("for step in")[2]
    assert loop.count("tl.load(") == 2  # the keys and the values

"""A GPU's candidates for matrix products: all give eager's answer, and suit the GPU at real sizes."""

import re
from functools import partial
from unittest import mock

import harness
import pytest
import targets
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from harness import sample
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.backends.compiler import GPUTarget

import fuseline
from fuseline.codegen import triton as emitter
from fuseline.compiler.autograd import aot
from fuseline.compiler.options import Options
from fuseline.plan.triton import LibraryCall
from fuseline.runtime import host
from fuseline.runtime.triton import build
from fuseline.runtime.triton.variants import Site
from fuseline.target import GPUS


def check_candidates(fn, *inputs, **options):
    return targets.every_candidate(partial(harness.check, fn, *inputs, target="triton", **options))


def under_autocast(x, w, b):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x.float(), w.float() * 1.001, b.float() / 3)


PRODUCTS = {
    "casts": under_autocast,
    "head_transpose": lambda x, w, b: x.view(3, 21, 8).transpose(0, 1).reshape(21, 24) @ w.t(),
    "cat": lambda x, w, b: F.linear(torch.cat([x[:, 9:], x[:, :9]], 1), torch.cat([w[8:], w[:4]])),
    "gather": lambda x, w, b: x[b.argsort(stable=True) % 21] @ w.t() + w[b.argmax(), 0],
    "flip": lambda x, w, b: x.flip(1).relu() @ w.t(),
    "constant": lambda x, w, b: x.new_full((5, 21), 0.5) @ x,
    "shared_prologue": lambda x, w, b: (lambda y: (y @ w[:20].t(), (y @ w[20:].t()).tanh()))(x.flip(0)),
    "kept_and_activated": lambda x, w, b: (lambda y: (y, F.gelu(y)))(F.linear(x, w, b)),
    "transposed_result": lambda x, w, b: F.linear(x, w, b).t().contiguous(),
    "broadcast_batch": lambda x, w, b: x.view(3, 1, 7, 24).abs() @ w.view(2, 20, 24).mT,
    "in_place": lambda x, w, b: x[:, :8].addmm_(w[:21], w[:8].t()),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_library_is_a_candidate_whatever_surrounds_the_product(name):
    inputs = sample(21, 24) / 5, sample(40, 24) / 2, sample(40)
    assert "library" in check_candidates(PRODUCTS[name], *(tensor.bfloat16() for tensor in inputs))


def test_every_product_of_a_backward_pass_has_the_library():
    def heads(x, w):
        return F.linear(x, w).view(2, 9, 3, 8).transpose(1, 2).contiguous().tanh()

    def compare():
        results = (fn(*inputs) for fn in (fuseline.compile(heads, target="triton", strict=True), heads))
        harness.assert_same(*(torch.autograd.grad(result, inputs, gradient) for result in results))

    inputs, gradient = (
        (sample(2, 9, 16).requires_grad_(), sample(24, 16).requires_grad_()),
        sample(2, 3, 9, 8),
    )
    with mock.patch.object(emitter, "emit", wraps=emitter.emit) as emit:
        targets.every_candidate(compare)
    modules = {emitter.emit(*call.args) for call in emit.call_args_list if call.args[0].phases[0].contracts}
    assert len(modules) == 3 and all(module.phases[0].candidates[-1].name == "library" for module in modules)


def test_integer_products_have_the_library():
    def linear(x, w):
        dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor
        return torch.mm(*(dequantize(codes, 0.5, 0, -128, 127, torch.int8) for codes in (x, w)))

    inputs = sample(19, 40, dtype=torch.int8), sample(40, 24, dtype=torch.int8)
    assert "library" in check_candidates(linear, *inputs, exact=True)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, False), (torch.float32, True)])
def test_a_split_depth_gives_eagers_answer(dtype, dynamic):
    def gated(x, gate, up, total):
        return total.add_(F.silu(F.linear(x, gate)) * F.linear(x, up))

    inputs = sample(3, 1100) / 33, sample(37, 1100), sample(37, 1100), sample(3, 37)
    names = check_candidates(gated, *(tensor.to(dtype) for tensor in inputs), dynamic=dynamic)
    assert any(name.startswith("SPLITS") for name in names)


def sites(fn, *shapes, dtype=torch.bfloat16, target="sm_90"):
    """The phases of a function of fake CUDA tensors. Nothing is built."""
    with FakeTensorMode(shape_env=ShapeEnv()):
        inputs = [torch.empty(shape, device="cuda:0", dtype=dtype) for shape in shapes]
        graph = make_fx(torch.func.functionalize(fn))(*inputs)
    with mock.patch.object(emitter, "emit", wraps=emitter.emit) as emit:
        aot.program_of(graph, Options(target=target), host.target(target), aot.Role())
    modules = (emitter.emit(*call.args) for call in emit.call_args_list)
    return [
        Site(module, phase, (True,) * len(module.parameters), (), "ieee")
        for module in modules
        for phase in module.phases
    ]


def built(variant, architecture):
    return targets.build(variant, GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32))


@pytest.mark.parametrize("tokens", [1, 4096])
def test_grouped_query_projections_stay_in_half_precision(tokens):
    def attention(x, *weights):
        q, k, v = (F.linear(x, w).view(tokens, -1, 128).transpose(0, 1) for w in weights)
        k, v = (heads.repeat_interleave(4, 0) for heads in (k, v))
        return [(q @ k.mT).softmax(-1) @ v]

    found = sites(attention, (tokens, 4096), (4096, 4096), (1024, 4096), (1024, 4096))
    assert not any(site.module.has_precision for site in found)  # which only a float32 `tl.dot` has
    steps = [step for site in found[:2] for step in site.choices["library"].candidate.steps]
    assert [type(step) for step in steps] == [LibraryCall] * 3  # so no weight is copied


def test_large_operands_are_cast_before_the_loop():
    def linear(*args):
        return [F.gelu(F.linear(*(tensor.bfloat16() for tensor in args)))]

    *_, product = sites(linear, (4096, 768), (3072, 768), (3072,), dtype=torch.float32)
    (loop,) = re.findall(r"for step in.*?tl\.dot", product.module.source, re.DOTALL)
    loaded = re.findall(r"tl\.load\((\w+)", loop)
    assert [dict(product.module.parameters)[name] for name in loaded] == [torch.bfloat16] * 2


@pytest.mark.parametrize("architecture", GPUS)
@pytest.mark.parametrize("shape", [(1, 4096, 1024), (8, 14336, 4096), (768, 16384, 768)])
def test_a_small_result_splits_its_depth_to_fill_the_gpu(architecture, shape):
    rows, depth, columns = shape
    (site,) = sites(lambda x, w: [x @ w.t()], (rows, depth), (columns, depth), target=architecture)
    name, choice = next(iter(site.choices.items()))
    assert name.startswith("SPLITS") and choice.programs[0] >= GPUS[architecture].multiprocessors
    assert "atomic" not in site.module.source


FITS = {
    "plain": (lambda x, w: [x @ w.t()], (4096, 768), (3072, 768), torch.bfloat16),
    "casts": (lambda x, w: [x.bfloat16() @ w.bfloat16().t()], (64, 768), (32768, 768), torch.float32),
    "gated": (lambda x, w: [(x @ w[0].t()).relu() * (x @ w[1].t())], (4096, 768), (2, 3072, 768), torch.half),
}
SLOW = partial(pytest.param, marks=pytest.mark.sweep)


@pytest.mark.parametrize("architecture", ["sm_89", SLOW("sm_80"), SLOW("sm_90")])
@pytest.mark.parametrize("name", [SLOW("plain"), "casts", SLOW("gated")])
def test_tiles_fit_the_shared_memory_of_their_gpu(name, architecture):
    fn, *shapes, dtype = FITS[name]
    (site,) = sites(fn, *shapes, dtype=dtype, target=architecture)
    binaries = [built(choice.variants[0], architecture) for choice in list(site.choices.values())[:-1]]
    assert max(binary.metadata.shared for binary in binaries) <= GPUS[architecture].shared_memory_bytes
    assert all("cp.async" in binary.asm["ptx"] and "mma" in binary.asm["ptx"] for binary in binaries)


def test_a_loop_does_not_spill_while_registers_are_free():
    (site,) = sites(lambda x, y: [(x.t() @ y).float()], (4096, 4096), (4096, 4096), target="sm_80")
    (variant,) = site.choices["ROWS=128 COLUMNS=128 DEPTH=64"].variants
    registers, stack_bytes = build.resources(built(variant, "sm_80"))
    assert registers > 0 and stack_bytes == 0

"""What is particular to Triton kernels. The op and fusion tests run on them too, through `check`."""

import pickle
import re
import subprocess
import sys
from functools import partial

import harness
import pytest
import targets
import torch
import torch.nn.functional as F
from fault_cases import BAD_INDEX
from harness import sample
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import fuseline
from benchmarks import workloads
from fuseline.compiler.autograd import aot
from fuseline.compiler.options import Options
from fuseline.runtime import host
from fuseline.runtime.triton.launch import Runner

INF, NAN = float("inf"), float("nan")

interpreted = partial(fuseline.compile, target="triton", strict=True)


def variants_of(fn, *inputs, **options):
    with targets.bound_variants() as variants, targets.bounds_checked():
        harness.check(fn, *inputs, target="triton", **options)
    return variants


def ptx_of(fn, *inputs, **options):
    (variant,) = variants_of(fn, *inputs, **options)
    return targets.assembly(variant)


def accesses(ptx):
    """The bytes in each load from and store to global memory."""
    found = re.findall(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return {int(count or 1) * int(bits) // 8 for count, bits in found}


def fusions(report):
    return [kernel.ir for kernel in report.kernels]


def check_like_cpp(model, inputs):
    with torch.no_grad(), targets.bound_variants() as variants:
        report = harness.check(model, *inputs, target="triton")
        assert fusions(report) == fusions(fuseline.explain(fuseline.compile(model, target="cpp"), *inputs))
    assert all("@triton.jit" in kernel.source for kernel in report.kernels)
    assert all(variant.name in targets.assembly(variant) for variant in variants)


def few_rows(x):
    """The interpreter is slow."""
    if x.dim() == 1:
        return x if x.is_floating_point() else x[:16]
    return (x[:1] if x.dim() > 2 else x)[..., :16, :].contiguous()


@pytest.mark.parametrize("name", [*workloads.FUSIONS, "feed_forward"])
def test_workloads_fuse_as_in_cpp(name):
    model, inputs = workloads.build(name)
    check_like_cpp(model, list(map(few_rows, inputs)))


def test_small_bert_fuses_as_in_cpp():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=99,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        attn_implementation="eager",
    )
    bert = workloads.Call(lambda m, ids, mask: m(ids, mask).last_hidden_state, transformers.BertModel(config))
    mask = torch.arange(9) < torch.tensor([[9], [5]])
    check_like_cpp(bert.eval(), (torch.randint(99, (2, 9)), mask.long()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_aligned_pointwise_kernels_move_16_bytes(dtype, dynamic):
    inputs = sample(48, 80, dtype=dtype), sample(80, dtype=dtype)
    assert accesses(ptx_of(lambda x, bias: F.gelu(x + bias), *inputs, dynamic=dynamic)) == {16}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.t().contiguous(),
        lambda x: x.softmax(1),
        lambda x: x.softmax(0),
        lambda x: torch.cat([-x[:, 384:], x[:, :384]], 1),
    ],
    ids=["transposition", "rows", "columns", "concatenation"],
)
def test_tiles_move_16_bytes(fn):
    assert accesses(ptx_of(fn, sample(128, 768, dtype=torch.bfloat16))) == {16}


def test_rows_that_share_a_value_get_snug_tiles():
    (variant,) = variants_of(lambda x, scale: x * scale, sample(9, 56, 56), sample(9, 1, 1))
    assert dict(variant.blocks) == {"ROWS": 4, "COLUMNS": 256}


def test_misaligned_inputs_get_their_own_variant():
    memory = sample(2049)
    aligned, misaligned = variants_of(lambda x: x * 2, memory[:-1], more=[(memory[1:],)])
    assert (aligned.multiples_of_16, misaligned.multiples_of_16) == ((True, True), (False, True))
    assert not re.search(r"ld\.global\.v", targets.assembly(misaligned))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_matmuls_use_tensor_cores(dtype):
    inputs = sample(1024, 64, dtype=dtype), sample(512, 64, dtype=dtype) / 8, sample(512, dtype=dtype)
    (variant,) = variants_of(lambda *args: F.linear(*args).relu(), *inputs)
    assert re.search(r"wgmma\.mma_async\S+f32\.b?f16", targets.assembly(variant, "sm_90"))
    assert "mma.sync" in targets.assembly(variant, "sm_80")
    assert "v_mfma" in targets.assembly(variant, "gfx942")


def test_float32_matmuls_follow_the_precision_setting():
    inputs = sample(64, 32), sample(32, 64)
    assert "mma" not in ptx_of(torch.mm, *inputs)
    with harness.matmul_precision("high"):
        assert re.search(r"mma\S+tf32", ptx_of(torch.mm, *inputs))


def test_fast_precision_is_tf32(monkeypatch):
    monkeypatch.setenv("FUSELINE_PRECISION", "fast")
    assert re.search(r"mma\S+tf32", ptx_of(torch.mm, sample(64, 32), sample(32, 64)))


def test_arithmetic_is_not_approximated():
    ptx = ptx_of(lambda a, b: (a * b + a).abs().sqrt() / b, sample(512), sample(512))
    assert all(exact in ptx for exact in ("mul.rn.f32", "add.rn.f32", "sqrt.rn.f32", "div.rn.f32"))
    assert not re.search(r"fma\.|\.approx|\.ftz", ptx)


def test_long_rows_are_looped(check_triton):
    x = sample(9, 20_000)
    (variant,) = variants_of(lambda x: x.softmax(1) * 1e4, x)
    assert variant.name.endswith("_looped")
    x = x.mul(4).round()  # a GPU scans in float32, as eager does there, and these sums are exact in it
    x[3, 17_000] = NAN
    check_triton(lambda x: (x.cumsum(1), *x.cummax(1), x.argmin(1), x[0].cumsum(0)), x)
    check_triton(lambda x: (x.mul(4).round().cumsum(0), x.log_softmax(0)), sample(1100, 19))


def test_rows_of_any_length_share_one_kernel():
    more = [(sample(9, length),) for length in (16, 1000, 20_000)]
    variants = variants_of(lambda x: x.log_softmax(1), sample(9, 17), more=more, dynamic=True, kernels=1)
    assert [dict(variant.blocks)["COLUMNS"] for variant in variants] == [32, 16, 1024, 4096]
    assert all(variant.name in targets.assembly(variant) for variant in variants)


def test_distant_elements_get_64_bit_indices():
    far = torch.empty(2**31 + 2**10, dtype=torch.uint8).as_strided((3, 5), (2**30, 1))  # never all touched
    far.copy_(sample(3, 5, dtype=torch.uint8))
    for dynamic in (False, True):
        fast = interpreted(lambda x, rows: (x + 1, x.sum(0), x[rows]), dynamic=dynamic)
        for x in (far.contiguous(), far):
            with targets.bound_variants() as variants:
                rows = torch.tensor([2, 0])
                harness.assert_same(fast(x, rows), (x + 1, x.sum(0), x[rows]))
            assert {variant.is_wide for variant in variants} == {x is far}
        assert all(variant.name in targets.assembly(variant) for variant in variants)


def test_every_kind_of_kernel_works_with_64_bit_indices(monkeypatch):
    def kinds(x, rows):
        return (x @ x.t()).relu(), x.cumsum(1), x.t().contiguous(), x.index_add(0, rows, x[rows] * 2)

    monkeypatch.setattr("fuseline.runtime.triton.variants.LARGEST_NARROW_INDEX", 0)
    variants = variants_of(kinds, sample(19, 37), torch.tensor([3, 3, 0]), dynamic=True)
    assert all(variant.is_wide and variant.name in targets.assembly(variant) for variant in variants)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int8])
def test_scatters_of_each_type(check_triton, dtype):
    def scatters(x, index, source):
        return [x.scatter_reduce(0, index, source, kind) for kind in ("sum", "amax", "amin")]

    x, source = sample(5, 6, dtype=torch.int8).to(dtype) // 8, sample(9, 6, dtype=torch.int8).to(dtype) // 8
    if dtype.is_floating_point:
        x[0, :2] = source[4, 2:4] = torch.tensor([NAN, -NAN])
    check_triton(scatters, x, torch.randint(2, (9, 6)), source, exact=True)


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_a_scatter_of_one_element_needs_no_mask(check_triton, shape):
    def scatters(x, index, source):
        return [x.scatter_reduce(0, index, source, kind) for kind in ("sum", "amax", "amin")]

    inputs = sample(3, *shape[1:]), torch.ones(shape, dtype=torch.int64), sample(*shape)
    check_triton(scatters, *inputs)
    assert all(map(targets.assembly, variants_of(scatters, *inputs)))


def test_a_negative_literal_is_divided_by_a_size(check_triton):
    def rolled(x):
        return x.roll(3, 0)[0] + 1, x.roll(2)[0, 0] + 1

    check_triton(rolled, sample(5, 4), more=[(sample(7, 9),)], dynamic=True)
    assert all(map(targets.assembly, variants_of(rolled, sample(5, 4), dynamic=True)))


def test_deterministic_scatters_use_no_atomics():
    inputs = sample(5, 19), torch.randint(5, (40,)), sample(40, 19)

    def assemblies():
        variants = variants_of(lambda x, rows, source: x.index_add(0, rows, source), *inputs, exact=True)
        return "".join(map(targets.assembly, variants))

    assert re.search(r"\b(atom|red)\.", assemblies())
    with harness.deterministic(True):
        assert not re.search(r"\b(atom|red)\.", assemblies())


@pytest.mark.parametrize("name", BAD_INDEX)
def test_bad_index_raises_and_leaves_what_eager_leaves(name):
    fn, error = BAD_INDEX[name]
    x = sample(4, 40)
    fast, eagers = interpreted(fn), x.clone()
    for bad in (4, -5, 2**40):
        with pytest.raises(error, match="index out of range"):
            fast(x, torch.tensor([0, bad, 2]))
        with pytest.raises(error):
            fn(eagers, torch.tensor([0, bad, 2]))
    assert torch.equal(x, eagers)


def test_a_gpu_asserts_on_indices_alone_as_eager_does():
    assert "__assertfail" in ptx_of(F.embedding, torch.tensor([0, 2]), sample(3, 8))
    assert "__assertfail" not in ptx_of(torch.floor_divide, torch.arange(9), torch.arange(9) + 1)
    assert "__assertfail" not in ptx_of(lambda x: x // 7, torch.arange(9))


def test_integer_division_edges():
    smallest = torch.full((19,), -(2**31), dtype=torch.int32)
    assert torch.equal(interpreted(torch.floor_divide)(smallest, torch.full_like(smallest, -1)), smallest)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        interpreted(torch.remainder)(smallest, torch.arange(19, dtype=torch.int32))


def test_gradients():
    def loss(x, weight):
        return F.layer_norm(F.gelu(x @ weight), [7]).square().sum(1).softmax(0)[0]

    inputs = sample(5, 9).requires_grad_(), sample(9, 7).requires_grad_()
    fast = interpreted(loss, strict=False)
    harness.assert_same(*(torch.autograd.grad(fn(*inputs), inputs) for fn in (fast, loss)))


def test_the_interpreter_leaves_triton_as_it_was():
    import triton.language as tl

    before = dict(vars(tl)), dict(vars(tl.tensor))
    with pytest.raises(IndexError):
        interpreted(F.embedding)(torch.tensor([9]), sample(3, 8))
    assert (dict(vars(tl)), dict(vars(tl.tensor))) == before


def test_targets_are_cached_apart():
    def fn(x):
        return x.sin() * 3

    reports = [
        fuseline.explain(fuseline.compile(fn, target=back_end), sample(9)) for back_end in ("triton", "cpp")
    ]
    assert ["@triton.jit" in report.kernels[0].source for report in reports] == [True, False]
    with pytest.raises(fuseline.Error, match="triton"):
        fuseline.compile(fn, target="tritn")


def cuda_program(fn, *shapes_and_devices, target=None, dtype=torch.bfloat16):
    with FakeTensorMode(shape_env=ShapeEnv()):
        inputs = [torch.empty(shape, device=device, dtype=dtype) for shape, device in shapes_and_devices]
        module = make_fx(torch.func.functionalize(fn))(*inputs)
    return aot.program_of(module, Options(target=target), host.target(target), aot.Role())


def test_cuda_graph_needs_no_cpp_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    program = cuda_program(lambda x, w: [(x @ w).softmax(-1)], ((8, 16), "cuda:0"), ((16, 32), "cuda:0"))
    assert (len(program.kernels), program.fallbacks, program.libraries) == (2, (), ())
    assert program.replay.device == torch.device("cuda:0")
    assert program.portable and pickle.loads(pickle.dumps(program)) == program
    harness.check(torch.sin, sample(3), target="triton")


def test_ops_that_only_cuda_graphs_hold_are_compiled():
    def normalized(x, weight):
        return [F.rms_norm(x, [16], weight).softmax(-1, dtype=torch.float32)]

    program = cuda_program(normalized, ((8, 16), "cuda:0"), ((16,), "cuda:0"), dtype=torch.float16)
    assert (len(program.kernels), program.fallbacks) == (1, ())


def test_each_device_gets_its_own_kernels():
    def mixed(x, y, z, scale):
        return [(x * scale).softmax(0).softmax(1), y.sin().sum(), z.softmax(0).softmax(1)]

    program = cuda_program(mixed, ((8, 8), "cuda:0"), ((9,), "cpu"), ((8, 8), "cuda:1"), ((), "cpu"))
    assert {run.device: run.is_native for run in program.plan.runs} == {
        "cuda:0": False,
        "cpu": True,
        "cuda:1": False,
    }
    assert (program.fallbacks, program.replay) == ((), None)
    with pytest.raises(fuseline.Error, match="cuda:0"):
        cuda_program(lambda x: [x.sin()], ((8,), "cuda:0"), target="cpp")


def test_later_calls_decide_nothing(monkeypatch):
    fast, x = interpreted(lambda x: x.softmax(0).softmax(1)), sample(5, 7)
    expected = fast(x)
    monkeypatch.delattr(Runner, "_first_launch")
    assert torch.equal(fast(x), expected)


def test_relocated_kernels_give_the_same_results():
    with targets.relocated_to(torch.device("cpu")):
        harness.check(
            lambda x, y: x.add_(y.softmax(0).softmax(1)), sample(5, 7), sample(9, 7)[4:], target="triton"
        )


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import pytest, torch, fuseline
x = torch.randn(5)
torch.testing.assert_close(fuseline.compile(lambda x: x.sin() + 1, strict=True)(x), x.sin() + 1)
with pytest.raises(fuseline.Error, match="needs Triton for CUDA tensors"):
    fuseline.compile(lambda x: x.cos(), target="triton")(x)
"""


def test_cpu_works_without_triton():
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TRITON], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr

"""Long reductions and scans are cut into chunks, so that they fill a GPU."""

import harness
import pytest
import targets
import torch
import torch.nn.functional as F
from harness import channels_last, sample

import fuseline
from benchmarks.gpu.audit import checks
from benchmarks.gpu.audit.cases import CASES, GROUPS, Case
from benchmarks.gpu.audit.kernels import compile_case
from benchmarks.workloads import Call
from fuseline.target import GPUS

INF, NAN = float("inf"), float("nan")
LONG = 29_001  # eight tiles, of which the last overhangs


def launches(report):
    return sum(kernel.source.count("_step") for kernel in report.kernels)


def kernels_of(fn, *shape, architecture="sm_90", precision="bfloat16"):
    case = Case(lambda dtype: (Call(fn), (torch.empty(shape, dtype=dtype),)))
    return compile_case(case, precision, "inference", architecture)


def only_candidate(kernels):
    ((candidate,),) = (kernel.candidates for kernel in kernels)
    return candidate


def test_sums_and_extremes(check_triton):
    x = sample(3, LONG).mul(4).round()
    x[1, 28_900] = NAN
    report = check_triton(lambda x: (x.sum(1), x.amin(1), x.argmax(1), x * 2), x, exact=True, kernels=1)
    assert launches(report) == 4


def test_a_whole_tensor_and_narrow_columns(check_triton):
    x = sample(LONG // 3, 3, dtype=torch.int64)
    assert launches(check_triton(lambda x: (x.sum(), x.sum(0), x.any(0)), x)) == 4


def test_softmax_reads_its_row_twice(check_triton):
    x = sample(6, LONG) * 3
    x[1, :9000], x[2], x[3, 20_000], x[4, 5], x[5, 28_999] = -INF, -INF, INF, NAN, 90
    assert launches(check_triton(lambda x: x.softmax(1) * 1e3, x)) == 3
    assert launches(check_triton(lambda x: x.logsumexp(1), x)) == 2


def test_an_index_is_checked_in_a_long_row(check_triton):
    check_triton(F.cross_entropy, sample(3, LONG), torch.tensor([0, LONG - 1, -100]))
    check_triton(lambda x, index: x[index].amax(), sample(9), torch.randint(9, (LONG,)), exact=True)


def test_group_norm_reads_its_group_twice(check_triton):
    def norm(x, weight):
        return F.silu(F.group_norm(x, 2, weight))

    assert launches(check_triton(norm, sample(1, 6, 99, 101), sample(6), kernels=1)) == 3


@pytest.mark.parametrize("make", [sample, channels_last])
def test_batch_norm_updates_its_statistics(check_triton, make):
    def norm(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=0.3).relu()

    report = check_triton(norm, make(5, 3, 77, 79), sample(3), sample(3).abs(), kernels=1)
    assert launches(report) == 3 and "float64" not in report.kernels[0].source


def test_a_result_may_replace_what_the_elements_still_read(check_triton):
    def centre(x, mean):
        return x.sub_(mean[:, None] + (new := x.mean(1))[:, None]), mean.copy_(new)

    check_triton(centre, sample(2, LONG), sample(2))


@pytest.mark.parametrize("length", [999, LONG])
def test_statistics_in_float32_survive_cancellation(length):
    """Far from zero, constant, drifting from chunk to chunk, and with an outlier first."""
    x = torch.stack([sample(length) + 3e5, torch.full([length], 0.3), *sample(2, length)])
    x[2] += torch.arange(length)
    x[3, 0] = 1e6

    def statistics(x):
        mean, variance = x.new_zeros(4), x.new_zeros(4)
        F.batch_norm(x[None], mean, variance, training=True, momentum=1.0)
        return mean, variance, *torch.var_mean(x, 1)

    results = fuseline.compile(statistics, target="triton", strict=True)(x)
    for actual, exact in zip(results, statistics(x.double()), strict=True):
        torch.testing.assert_close(actual, exact.float(), rtol=2e-6, atol=1e-12)


def test_scans(check_triton):
    x = sample(2, LONG).mul(4).round()
    x[1, 20_000] = NAN
    assert launches(check_triton(lambda x: x.cumsum(1) + x, x, exact=True, kernels=1)) == 3
    check_triton(lambda x: (*x.cummax(1), x.cumsum(1).amax(1)), x, exact=True)
    check_triton(lambda x: (x.cumsum(0), x.sign().cumprod(0)), sample(2001, 19, dtype=torch.int64))


def test_logcumsumexp(check_triton):
    x = sample(2, LONG, dtype=torch.float64)
    x[1, :9000] = -INF
    check_triton(lambda x: x.logcumsumexp(1), x)


def test_a_float32_scan_is_as_accurate_as_its_type():
    x = torch.rand(LONG)
    report = fuseline.explain(fast := fuseline.compile(torch.cumsum, target="triton", strict=True), x, 0)
    assert "float64" not in report.kernels[0].source
    torch.testing.assert_close(fast(x, 0), x.cumsum(0), rtol=5e-6, atol=0)


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.log_softmax(1), lambda x: F.layer_norm(x, x.shape[1:]), lambda x: x.round().cumsum(1)],
    ids=["softmax", "norm", "scan"],
)
def test_each_call_is_split_by_its_own_sizes(fn):
    fast = fuseline.compile(fn, target="triton", strict=True, dynamic=True)
    for shape, is_split in (((3, 50), False), ((2, LONG), True), ((2, 9000), False)):
        with targets.bound_variants() as variants, targets.bounds_checked():
            harness.assert_same(fast(x := sample(*shape)), fn(x))
        assert {"_step" in variant.name for variant in variants} == {is_split}
    assert all(variant.name in targets.assembly(variant) for variant in variants)


def test_chunks_follow_the_number_of_multiprocessors():
    for name in ("sm_86", "sm_90"):
        first, _ = only_candidate(kernels_of(lambda x: x.sum(1), 8, 1 << 24, architecture=name)).launches
        assert 15 <= first.programs / GPUS[name].multiprocessors <= 16
    few, plenty = (
        kernels_of(lambda x: x.sum(1), 400, 1 << 20, architecture=name) for name in ("sm_90", "sm_86")
    )
    assert (only_candidate(few).name, only_candidate(plenty).name) == ("chunks", "loops")


@pytest.mark.parametrize("name", GROUPS["reductions"])
def test_few_long_rows_fill_the_gpu(name):
    for kernel in compile_case(CASES[name], "bfloat16", "training", "sm_90"):
        assert not list(checks.programs(kernel, {}, GPUS["sm_90"])), kernel.name
        assert not any("float64" in launch.variant.source for launch in only_candidate([kernel]).launches)


def test_a_gpu_saves_images_in_eagers_layout():
    """A channels-last copy of a convolution's result would be a second, transposed store."""
    kernels = compile_case(CASES["resnet_block"], "bfloat16", "training", "sm_90")
    first = next(kernel for kernel in kernels if kernel.kind == "reduction")
    images = 128 * 64 * 56 * 56 * torch.bfloat16.itemsize
    assert 2 * images < first.work.bytes < 2.01 * images

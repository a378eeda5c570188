"""Reductions, scans, norms and losses."""

import pytest
import torch
import torch.nn.functional as F
from harness import AWKWARD_SIZES, layouts, sample
from torch import nn

import fuseline

INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize("offset", [0, 1000])
def test_channels_last_group_norm_takes_one_pass(offset):
    x = (sample(2, 9, 11, 24) + offset).permute(0, 3, 1, 2)
    x[0, :6], x[1, 7, 0, 0], x[1, 13, 3, 3] = 12345.678, torch.inf, torch.nan
    found = fuseline.compile(lambda x: F.group_norm(x, 4), strict=True)(x)
    torch.testing.assert_close(found, F.group_norm(x.double(), 4).float(), rtol=0, atol=1e-4, equal_nan=True)


def test_awkward_sizes(check):
    for size in AWKWARD_SIZES:
        check(lambda x: (x.sum(0), x.mean(1), x.softmax(1)), sample(3, size))


@pytest.mark.parametrize("dims", [0, 1, 2, (0, 1), (0, 2), (1, 2), (0, 1, 2)])
def test_any_axes(check, dims):
    def reduce(x):
        return x.sum(dims), x.amax(dims, keepdim=True), x.mean(dims)

    check(reduce, sample(5, 7, 19), kernels=1)


def test_strided_inputs(check):
    for x in layouts(sample(21, 35)):
        check(lambda x: (x.sum(0), x.amin(1), x.sum(), x.softmax(0), x.log_softmax(1)), x)


def test_operands_that_lie_two_ways(check):
    def normalize(x, y):
        return F.layer_norm(x + y.transpose(1, 2), [35, 21])

    check(normalize, sample(3, 35, 21), sample(3, 21, 35), kernels=1)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.int64, torch.int8, torch.uint8, torch.bool]
)
def test_types(check, dtype):
    def reduce(x):
        return x.sum(1), x[:, :3].prod(1), x.amax(1), x.min(), x.any(0), x.all(1), x.cumsum(1)

    check(reduce, sample(3, 21, dtype=dtype))


def test_extremes_with_nan_and_ties(check):
    x = sample(6, 37).round()
    x[0, 0] = x[1, 17] = x[2, 36] = x[3, 5] = x[3, 30] = NAN
    x[4] = -INF
    check(lambda x: (x.argmax(1), x.argmin(0), x.argmax(), x.amax(1), *x.min(1), *x.cummax(1)), x, exact=True)


def test_variance(check):
    check(
        lambda x: (x.var(1), x.std(0, correction=0), *torch.var_mean(x), x.norm(dim=1), x.logsumexp(1)),
        sample(9, 37),
    )


def test_deviation_at_extreme_scales(check):
    x = torch.stack([sample(999) + 3e5, sample(999) * 1e-27, sample(999) * 1e27])
    check(lambda x, scale: x.std(1) / scale, x, torch.tensor([1, 1e-27, 1e27]))


def test_long_sums_stay_accurate(check):
    check(lambda x: x.mean() * 100, torch.full((2**21 + 5,), 0.3), kernels=1)
    check(lambda x: x.mean(1) * 100, torch.full((8, 2**18), 0.3), kernels=1)


def test_split_reductions_are_one_kernel(check):
    check(lambda x: (x * x).sum(0) / 3001, sample(3001, 19), kernels=1)
    check(lambda x: x.softmax(-1) * 1e4, sample(2, 70_001), kernels=1)
    check(lambda x: ((x * 3).sum(), x.argmax()), sample(200_003, dtype=torch.int64))


def test_split_reduction_keeps_its_producer(check):
    check(lambda x, y: (x + y).softmax(0), sample(37), sample(37), dynamic=True, kernels=1)
    check(
        lambda x, y: F.batch_norm(x + y, None, None, training=True),
        sample(4099, 16),
        sample(4099, 16),
        kernels=1,
    )
    check(F.cross_entropy, sample(19, 101), torch.randint(101, (19,)), dynamic=True, kernels=2)


def test_dynamic_shapes(check):
    more = [(sample(2, 3),), (sample(70, 300),)]
    check(
        lambda x: (x.softmax(1), x.mean(0), x.mean(), x.cumsum(1), x.argmax(1)),
        sample(5, 17),
        more=more,
        dynamic=True,
    )


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_scans(check, dim):
    check(lambda x: (x * 2).cumsum(dim) + x, sample(5, 7, 19), kernels=1)
    check(lambda x: x.cumprod(dim) / x.cumsum(dim).amax(dim, keepdim=True), sample(5, 7, 19).abs())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
@pytest.mark.parametrize("dim", [1, -1])
def test_softmax(check, dtype, dim):
    x = sample(3, 21, 37, dtype=dtype) * 5
    x[0, 0], x[1, :, 1], x[2, 2] = -INF, -INF, torch.finfo(dtype).min
    check(lambda x: (x.softmax(dim), x[:, 3:, 2:].log_softmax(dim)), x)


NORMS = {
    "layer": lambda: nn.LayerNorm([7, 9]),
    "layer_without_weights": lambda: nn.LayerNorm(9, elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(9),
    "group": lambda: nn.GroupNorm(3, 12),
    "instance": lambda: nn.InstanceNorm2d(12, affine=True),
    "batch": lambda: nn.BatchNorm2d(12).eval(),
}


def trained(module):
    for tensor in module.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return module.requires_grad_(False)


@pytest.mark.parametrize("name", NORMS)
def test_norm_is_one_kernel_with_its_neighbours(check, name):
    norm = trained(NORMS[name]())
    check(lambda x, y: F.silu(norm(x + y)), sample(2, 12, 7, 9), sample(2, 12, 7, 9), kernels=1)


@pytest.mark.parametrize("name", ["layer", "group", "batch"])
def test_norms_of_other_layouts_and_types(check, name):
    norm = trained(NORMS[name]())
    # PyTorch's own tracing predicts a contiguous result for group norm.
    check(norm, sample(2, 12, 7, 9).to(memory_format=torch.channels_last), kernels=1, strides=name != "group")
    check(
        norm.bfloat16(), sample(2, 12, 7, 9).bfloat16(), more=[(sample(5, 12, 7, 9).bfloat16(),)], kernels=1
    )


def test_batch_norm_in_training_updates_its_statistics(check):
    def norm(x, mean, variance, weight):
        return F.batch_norm(x, mean, variance, weight, None, training=True, momentum=0.3).relu()

    check(norm, sample(4, 12, 7, 9), sample(12), sample(12).abs(), sample(12), kernels=1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(check, reduction):
    def losses(x, target, weight):
        return F.cross_entropy(x, target, reduction=reduction), F.cross_entropy(
            x, target, weight, ignore_index=target.shape[0], reduction=reduction
        )

    target = torch.randint(37, (9,))
    target[3] = 9
    check(losses, sample(9, 37), target, sample(37).abs())


def test_cross_entropy_is_two_kernels(check):
    target = torch.randint(101, (19,))
    target[3] = -100
    check(F.cross_entropy, sample(19, 101), target, kernels=2)


def test_cross_entropy_of_other_ranks(check):
    check(F.cross_entropy, sample(7), torch.tensor(3))
    check(
        lambda x, t: F.cross_entropy(x, t, label_smoothing=0.1),
        sample(2, 7, 5, 9),
        torch.randint(7, (2, 5, 9)),
    )


def test_a_variance_in_one_pass_does_not_cancel(check):
    x = sample(6, 131) / 8 + 1e6
    x[1], x[2, 0], x[3, 0], x[4, 70], x[5, 0] = 0.1, torch.inf, torch.nan, torch.inf, -3e7
    check(lambda x: x.var(-1), x)

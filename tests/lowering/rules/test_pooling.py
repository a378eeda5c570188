"""Pooling and padding with edges, forward and backward."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import check_interpreted, sample
from training import with_gradient

POOLS = {
    "max": partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, return_indices=True),
    "max dilated": partial(
        F.max_pool2d, kernel_size=(2, 3), stride=(3, 1), dilation=2, ceil_mode=True, return_indices=True
    ),
    "max 1d": lambda x: F.max_pool1d(x[0], 4, 3, 2, return_indices=True),
    "max 3d": partial(F.max_pool3d, kernel_size=2, padding=1, ceil_mode=True, return_indices=True),
    "max of one": partial(F.max_pool2d, kernel_size=1, stride=2, return_indices=True),
    "adaptive max": partial(F.adaptive_max_pool2d, output_size=(4, 3), return_indices=True),
    "adaptive max 3d": partial(F.adaptive_max_pool3d, output_size=(2, 11, 5), return_indices=True),
    "average": partial(F.avg_pool2d, kernel_size=2),
    "average past the end": partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "average of the inside": partial(
        F.avg_pool2d, kernel_size=(4, 3), stride=(3, 1), padding=1, ceil_mode=True, count_include_pad=False
    ),
    "average with gaps": partial(F.avg_pool2d, kernel_size=2, stride=3, divisor_override=3),
    "average 1d": lambda x: F.avg_pool1d(x[0], 5, 2, 2, count_include_pad=False),
    "average 3d": partial(F.avg_pool3d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "adaptive average": partial(F.adaptive_avg_pool2d, output_size=(3, 4)),
    "adaptive average 3d": partial(F.adaptive_avg_pool3d, output_size=(5, 2, 7)),
    "reflect": partial(F.pad, pad=(3, 1, 2, 4), mode="reflect"),
    "reflect and crop": partial(F.pad, pad=(-2, 3, 1, -1, 2, 0), mode="reflect"),
    "replicate": partial(F.pad, pad=(12, 1, 2, 3), mode="replicate"),
    "replicate and crop": lambda x: F.pad(x[0], (-2, 3), mode="replicate"),
}


def awkward(*shape):
    """Many ties, and some NaNs and infinities."""
    x = sample(*shape).round()
    x[torch.rand(shape) < 0.3] = -torch.inf
    return x.masked_fill(torch.rand(shape) < 0.08, torch.nan)


@pytest.mark.parametrize("name", POOLS)
def test_rule_and_gradient(name):
    check_interpreted(with_gradient(POOLS[name]), sample(2, 3, 9, 10))


@pytest.mark.parametrize("name", [name for name in POOLS if "max" in name])
def test_ties_and_nans_are_eagers(name):
    check_interpreted(POOLS[name], awkward(2, 3, 9, 10))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_max_pooling_is_one_kernel(check, layout):
    x = awkward(2, 19, 9, 37).contiguous(memory_format=layout)
    check(lambda x: POOLS["max"](x + 1), x, kernels=1, exact=True)


def test_unused_indices_cost_nothing(check):
    report = check(lambda x: F.max_pool2d(x.relu(), 3, 2, 1), sample(1, 4, 9, 9), kernels=1)
    assert report.kernels[0].ir.count("sweep") == 1


def test_sizes_may_vary(check):
    def fn(x):
        return [POOLS[name](x) for name in ("max", "average of the inside", "adaptive average", "reflect")]

    check(fn, sample(2, 3, 9, 10), more=[(sample(3, 3, 12, 37),)], dynamic=True)


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", POOLS)
def test_every_pool_compiles(check, name, layout, dynamic):
    if (name, layout) == ("max 3d", torch.channels_last):
        pytest.skip("eager refuses one volume in this layout")
    x = sample(2, 19, 9, 37).contiguous(memory_format=layout)
    check(with_gradient(POOLS[name]), x, dynamic=dynamic)

"""Narrow convolutions of channels-first tensors, with lanes along the rows of the image."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, channels_last, check, cpu_that_runs_here, lowered, sample
from torch import nn

import fuseline
from fuseline.ir.kernels import Kernel

LAYERS = {
    "one source": (lambda: nn.Conv2d(1, 12, 3, padding=1), (2, 1, 11, 37)),
    "one channel": (lambda: nn.Conv2d(1, 1, (5, 4), padding=(2, 3), dilation=(1, 2)), (1, 1, 19, 21)),
    "strided": (lambda: nn.Conv2d(3, 6, 5, 2, 2), (1, 3, 13, 41)),
    "few targets": (lambda: nn.Conv2d(40, 3, 3, padding=1), (1, 40, 7, 18)),
    "narrow groups": (lambda: nn.Conv2d(6, 9, 3, padding=1, groups=3), (2, 6, 6, 17)),
    "1d": (lambda: nn.Conv1d(2, 7, 11, padding=5), (3, 2, 150)),
    "unfolded": (lambda: nn.Conv1d(1, 20, 10, 5, 2), (2, 1, 203)),
    "3d": (lambda: nn.Conv3d(1, 4, 3, padding=1), (1, 1, 3, 5, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(9, 3, 4, 2, 1), (1, 9, 5, 19)),
}


def sums(fn, *inputs):
    """The nests that have a reduction or a contraction."""
    _, schedule = lowered(fn, *inputs)
    nests = (nest for step in schedule.steps if isinstance(step, Kernel) for nest in step.body.phases)
    return [nest for nest in nests if nest.inner]


@pytest.mark.parametrize("name", LAYERS)
def test_each_narrow_kind(name):
    make, shape = LAYERS[name]
    x = sample(*shape)
    x.view(-1)[[0, 20]] = torch.tensor([torch.inf, torch.nan])
    report = check(nn.Sequential(make(), nn.ReLU()).requires_grad_(False), x)
    assert "sum(" in report.kernels[0].ir  # a driver's product would be a `contract`


@pytest.mark.parametrize("cpu", ["x86-64-v2", "x86-64-v3"])
def test_narrower_vectors_take_no_masks_between_the_edges(cpu):
    def convolutions(x, dense, depthwise):
        return F.conv2d(x, dense, padding=(1, 9), dilation=(1, 3)), F.conv2d(x, depthwise, None, 2, 2, 1, 3)

    inputs = sample(2, 3, 7, 77), sample(4, 3, 3, 5), sample(3, 1, 5, 5)
    check(convolutions, *inputs, target=cpu_that_runs_here(cpu).name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types(dtype):
    make, shape = LAYERS["strided"]
    check(make().to(dtype).requires_grad_(False), sample(*shape, dtype=dtype), kernels=1)


@pytest.mark.parametrize("settings", [{"padding": 2}, {"dilation": 3}])
def test_a_wide_convolution_of_one_long_row_needs_no_copy(settings):
    layer = nn.Conv1d(38, 42, 5, **settings).requires_grad_(False)
    check(layer, sample(2, 38, 301), more=[(sample(3, 38, 20),)])
    report = check(nn.Sequential(layer, nn.ReLU()), sample(2, 38, 301), kernels=1)
    assert report.kernels[0].ir.count(" for i0 ") == 1 and "contract(" in report.kernels[0].ir


def test_symbolic_sizes():
    more = [(sample(3, 2, 2, 3),), (sample(2, 2, 9, 150),)]
    layer = nn.Conv2d(2, 8, 3, padding=1).requires_grad_(False)
    check(layer, sample(2, 2, 7, 21), more=more, dynamic=True, kernels=1)


def test_lanes_follow_the_neighbours():
    def innermost(nest):
        return nest.outer[-1].extent

    x, narrow, wide = sample(1, 3, 12, 20), sample(16, 3, 3, 3), sample(24, 16, 5, 5)
    assert list(map(innermost, sums(F.conv2d, x, narrow))) == [18]
    assert list(map(innermost, sums(F.conv2d, channels_last(*x.shape), narrow))) == [16]
    assert list(map(innermost, sums(lambda x, a, b: F.conv2d(F.conv2d(x, a), b), x, narrow, wide))) == [
        16,
        24,
    ]


def test_patches_that_become_tokens_have_their_channels_innermost():
    def tokens(x, filters):
        return F.layer_norm(F.conv2d(x, filters, stride=2).relu().flatten(2).mT, [24])

    assert sums(tokens, sample(1, 3, 20, 20), sample(24, 3, 2, 2))[0].outer[-1].extent == 24


def test_the_padding_of_a_depthwise_convolution_meets_no_filter():
    x, filters = sample(2, 3, 9, 21), sample(3, 1, 3, 3)
    filters[0, 0, 0, 0], filters[1, 0, 1, 2] = torch.nan, torch.inf
    taps = F.unfold(x.flatten(0, 1)[:, None], 3, padding=1).view(2, 3, 9, -1) * filters.view(3, 9, 1)
    is_inside = F.unfold(torch.ones(1, 1, 9, 21), 3, padding=1).bool()
    got = fuseline.compile(F.conv2d, strict=True)(x, filters, padding=1, groups=3)
    assert_same(got, taps.where(is_inside, 0).sum(2).view_as(x))

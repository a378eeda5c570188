"""Layouts around convolutions, and the loops for windows, columns and thin tiles."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, lowered, sample

from fuseline.ir.kernels import Kernel


def image(*shape, last=True):
    x = sample(*shape)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def depthwise(x, weight, stride=1, dilation=1):
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    padding = [extent // 2 * dilation for extent in weight.shape[2:]]
    return F.relu6(convolve(x.relu(), weight, None, stride, padding, dilation, x.shape[1]))


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("shape", "taps", "stride", "dilation", "last"),
    [
        ((2, 19, 7, 11), (3, 3), 1, 1, True),
        ((1, 3, 9, 37), (3, 3), 2, 1, False),
        ((1, 32, 9, 14), (5, 5), 2, 1, True),
        sweep((1, 300, 3, 2), (7, 7), 1, 1, True),
        sweep((2, 5, 11, 41), (5, 3), 1, 2, False),
        sweep((2, 17, 50), (31,), 1, 1, True),
        sweep((2, 5, 70), (4,), 3, 1, False),
        sweep((1, 20, 4, 5, 9), (3, 3, 3), 1, 1, True),
    ],
)
def test_depthwise_convolution_of_an_activation_is_one_kernel(shape, taps, stride, dilation, last):
    x, weight = image(*shape, last=last), sample(shape[1], 1, *taps)
    check(
        lambda x, weight: depthwise(x, weight, stride, dilation),
        x,
        weight,
        kernels=1,
        strides=len(shape) == 4,
    )


def test_windows_over_varying_sizes():
    weight = sample(20, 1, 3, 3)
    more = [(image(2, 20, *size), weight) for size in ((3, 2), (5, 8), (4, 13))]
    check(depthwise, image(2, 20, 6, 7), weight, more=more)


def block(x, stem, filters, mix, scale):
    wide = F.conv2d(x, stem, stride=2, padding=1).relu()
    pooled = F.max_pool2d(depthwise(wide, filters) * scale.rsqrt(), 3, 1, 1)
    return pooled, F.conv2d(torch.cat([pooled, wide], 1), mix, padding=1) + wide


def block_inputs():
    shapes = ((2, 3, 12, 10), (16, 3, 3, 3), (16, 1, 3, 3), (16, 32, 3, 3))
    return (*(sample(*shape) / 4 for shape in shapes), torch.rand(16, 1, 1) + 1)


def test_outputs_keep_eagers_strides():
    check(block, *block_inputs())


def test_images_between_kernels_have_their_channels_innermost():
    _, schedule = lowered(block, *block_inputs())
    nests = [nest for step in schedule.steps if isinstance(step, Kernel) for nest in step.body.phases]
    windows = [nest for nest in nests if len(nest.inner) == 2]
    assert len(windows) == 2
    for nest in windows:
        channel = nest.outer[-1]
        assert channel.extent == 16
        assert {load.address.coefficient(channel) for load in nest.loads} == {1}


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_ahead_of_a_convolution(mode):
    def fn(x, first, second):
        return F.conv2d(F.pad(F.conv2d(x, first), (1, 2, 2, 1), mode=mode), second, stride=(1, 2))

    check(fn, sample(2, 3, 5, 6), sample(4, 3, 1, 1), sample(2, 4, 3, 3))


def test_statistics_of_channels_last_images():
    def fn(x):
        return F.group_norm(x, 8), x.mean((2, 3)), F.batch_norm(x, None, None, training=True).relu()

    check(fn, image(2, 48, 24, 25), strides=False)


@pytest.mark.parametrize("dtype", [torch.float32, sweep(torch.bfloat16), sweep(torch.float64)])
def test_thin_tiles_both_ways(dtype):
    def fn(planes, pixels):
        return (planes + 1).movedim(0, -1).contiguous(), (pixels + 1).movedim(-1, 0).contiguous()

    check(fn, sample(3, 1061, dtype=dtype), sample(53, 4, dtype=dtype), exact=True)


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "stride"),
    [(3, (24, 3, 3, 3), 1, 2), (24, (24, 8, 3, 3), 3, 1), sweep(8, (40, 8, 1, 1), 1, 2)],
)
def test_direct_convolutions_need_no_driver(channels, filters, groups, stride):
    def fn(x, weight, bias):
        return F.conv2d(x, weight, bias, stride, filters[-1] // 2, 1, groups).relu()

    report = check(fn, image(2, channels, 9, 21), sample(*filters), sample(filters[0]), kernels=1)
    assert "sum(" in report.kernels[0].ir  # a driver's product would be a `contract`


def test_doubles_interleave_by_any_factor():
    def fn(*planes):
        pixels = [(plane + 1).t().contiguous() for plane in planes]
        return pixels, [(plane.view(-1, len(plane)) + 1).t().contiguous() for plane in planes]

    check(fn, *(sample(count, 29, dtype=torch.float64) for count in range(2, 9)), exact=True)


def test_a_window_over_channels_last_stores_channels_first_through_a_tile():
    report = check(lambda x: F.max_pool2d(x, 3, 1, 1).contiguous(), image(2, 21, 5, 19), kernels=1)
    assert "Tile<" in report.kernels[0].source


def test_the_phases_of_a_transposed_convolution_interleave_in_a_tile():
    report = check(
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1), sample(1, 9, 4, 17), sample(9, 32, 4, 4)
    )
    assert "Tile<" in report.kernels[-1].source

"""Convolutions that are computed by Winograd's algorithm."""

import pytest
import torch
import torch.nn.functional as F
from harness import channels_last, check, on_threads, sample
from torch import nn

import fuseline


def count(report):
    return sum("winograd(" in kernel.ir for kernel in report.kernels)


def filters(targets, sources, dtype=torch.float32):
    return sample(targets, sources, 3, 3, dtype=dtype) / (3 * sources**0.5)


def convolve(x, weight):
    return F.conv2d(x, weight, padding=1)


@pytest.mark.parametrize(
    ("shape", "targets", "settings"),
    [
        ((2, 70, 17, 22), 80, {"padding": 1}),  # ragged tiles, steps and panels, in several blocks
        ((1, 64, 9, 9), 64, {}),  # so few tiles that no transformed filter is stored
        ((1, 80, 14, 17), 88, {"padding": (2, 0), "groups": 2}),  # no whole blocks of targets
    ],
)
def test_awkward_shapes(shape, targets, settings):
    weight = filters(targets, shape[1] // settings.get("groups", 1))
    assert count(check(lambda x, w: F.conv2d(x, w, **settings), sample(*shape), weight)) == 1


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_filters_are_read_as_they_lie_in_both_directions(memory_format):
    def there_and_back(x, weight):
        return F.conv_transpose2d(convolve(x, weight), weight, padding=1)

    weight = filters(32, 48).contiguous(memory_format=memory_format)
    assert count(check(there_and_back, channels_last(1, 48, 12, 12), weight, kernels=2)) == 2


@pytest.mark.parametrize("freeze", [False, True])
def test_a_residual_unit_is_one_kernel(freeze):
    class Unit(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32)

        def forward(self, x):
            return F.relu(self.norm(self.conv(x)) + x)

    unit = Unit()
    with torch.no_grad():
        unit(channels_last(2, 32, 5, 5))
        assert count(check(unit.eval(), channels_last(1, 32, 14, 14), kernels=1, freeze=freeze)) == 1


def gradients(gradient, x, weight, groups=1):
    settings = [1, 1], [1, 1], [1, 1], False, [0, 0], groups
    return torch.ops.aten.convolution_backward(gradient, x, weight, None, *settings, [True, True, False])[:2]


@pytest.mark.parametrize(("sources", "targets", "groups"), [(70, 88, 1), (48, 48, 2)])
def test_gradients(sources, targets, groups):
    layout = sample if groups == 1 else channels_last
    x, gradient = layout(2, sources * groups, 15, 18), layout(2, targets * groups, 15, 18) / 20
    assert count(check(gradients, gradient, x, filters(targets * groups, sources), groups)) == 2


def test_gradients_that_are_not_finite():
    x, gradient = channels_last(2, 32, 12, 11), channels_last(2, 32, 12, 11) / 20
    x[0, 3, 0, 10], x[1, 7, 11, 4], gradient[1, 20, 5, 5] = torch.inf, torch.nan, -torch.inf
    assert count(check(gradients, gradient, x, filters(32, 32))) == 2


def test_siblings_stay_apart():
    def gated(x, a, b):
        return convolve(x, a) * convolve(x, b).sigmoid()

    assert count(check(gated, channels_last(1, 32, 12, 12), filters(32, 32), filters(32, 32), kernels=2)) == 2


def test_half_precision():
    x, weight = channels_last(1, 32, 12, 12, dtype=torch.bfloat16), filters(32, 32, torch.bfloat16)
    assert count(check(convolve, x, weight)) == 1


def test_symbolic_sizes():
    layer = nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect").requires_grad_(False)
    more = [(channels_last(3, 32, 2, 2),), (channels_last(2, 32, 21, 6),)]
    assert count(check(layer, channels_last(2, 32, 9, 13), more=more, dynamic=True)) == 1


def test_what_is_not_finite_reaches_only_its_own_windows():
    x, weight = channels_last(1, 72, 12, 12), filters(32, 72)
    x[0, 3, 5, 5], x[0, 70, 10, 1], x[0, 0, 0, 11] = torch.inf, torch.nan, 3e38
    assert count(check(convolve, x, weight)) == 1


def test_the_error_is_small_and_the_same_for_any_number_of_threads():
    x, weight = channels_last(2, 72, 17, 22).relu(), filters(144, 72)
    fast = fuseline.compile(convolve, strict=True)
    results = on_threads(lambda: fast(x, weight))
    exact = convolve(x.double(), weight.double())
    assert (results[0] - exact).norm() < 1.5e-6 * exact.norm()
    assert all(torch.equal(results[0], each) for each in results)


@pytest.mark.parametrize(("shape", "stride"), [((1, 3, 32, 32), 1), ((1, 64, 3, 3), 1), ((1, 32, 16, 16), 2)])
def test_it_is_not_used_where_it_does_not_pay_or_apply(shape, stride):
    report = check(lambda x, w: F.conv2d(x, w, None, stride, 1), channels_last(*shape), filters(32, shape[1]))
    assert count(report) == 0

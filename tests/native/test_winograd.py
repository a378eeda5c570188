"""Convolutions that are computed by Winograd's algorithm."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, channels_last, check, on_threads, sample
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


@pytest.mark.parametrize(
    ("layout", "size", "dilation"),
    [
        (sample, (25, 37), (3, 2)),  # the lattices differ in size, and some end with empty tiles
        (channels_last, (21, 23), (1, 3)),
    ],
)
def test_dilation(layout, size, dilation):
    def there_and_back(x, weight):
        y = F.conv2d(x, weight, padding=(2, 3), dilation=dilation).relu()
        return y, F.conv_transpose2d(y, weight, padding=(2, 3), dilation=dilation)

    x = layout(2, 64, *size)
    x[0, 3, 7, 20] = torch.nan
    assert count(check(there_and_back, x, filters(80, 64))) == 2


def upsample(x, weight):
    return F.conv_transpose2d(x, weight, stride=2, padding=1)


def test_each_phase_of_a_transposed_convolution_has_two_taps():
    x, weight = sample(2, 72, 15, 18), sample(72, 40, 4, 4) / 17
    x[0, 3, 7, 9], x[1, 70, 14, 0] = torch.nan, torch.inf
    assert count(check(upsample, x, weight)) == 4


def test_large_values_stay_in_their_windows_of_two_taps():
    fast, weight = fuseline.compile(upsample, strict=True), sample(72, 40, 4, 4)
    for place, factor in itertools.product(PLACES.values(), (20, 1e2, 1e4, 1e6, 1e30, 1e-4, 0)):
        x = channels_last(2, 72, 18, 15).relu()
        x[place] = (x[place] + 0.5) * factor
        sizes = upsample(x.double().abs(), weight.double().abs())
        assert_accurate(fast(x, weight), upsample(x.double(), weight.double()), sizes, 3e-5)
    assert count(fuseline.explain(fast, x, weight)) == 4


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_filters_of_two_taps_are_read_as_they_lie(memory_format):
    def there_and_back(x, weight):
        return F.conv_transpose2d(F.conv2d(x, weight, padding=1), weight, padding=1)

    weight = (sample(64, 64, 2, 2) / 16).contiguous(memory_format=memory_format)
    assert count(check(there_and_back, channels_last(1, 64, 23, 24), weight, kernels=2)) == 2


def test_dilation_beyond_a_symbolic_size():
    layer = nn.Conv2d(32, 32, 3, padding=4, dilation=4).requires_grad_(False)
    more = [(sample(3, 32, 2, 3),), (sample(2, 32, 17, 6),)]
    assert count(check(layer, sample(2, 32, 9, 13), more=more, dynamic=True)) == 1


@pytest.mark.parametrize(("depth", "stride", "groups"), [(3, 1, 1), (1, 1, 1), (2, 2, 2)])
def test_three_dimensions(depth, stride, groups):
    x, weight = sample(2, 48 * groups, 5, 11, 12), sample(32 * groups, 48, depth, 3, 3) / 30
    report = check(lambda x, w: F.conv3d(x, w, None, (stride, 1, 1), 1, 1, groups).relu(), x, weight)
    assert count(report) == 1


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
    assert all(torch.equal(results[0], result) for result in results)


@pytest.mark.parametrize(("shape", "stride"), [((1, 3, 32, 32), 1), ((1, 64, 3, 3), 1), ((1, 32, 16, 16), 2)])
def test_it_is_not_used_where_it_does_not_pay_or_apply(shape, stride):
    report = check(lambda x, w: F.conv2d(x, w, None, stride, 1), channels_last(*shape), filters(32, shape[1]))
    assert count(report) == 0


def assert_accurate(got, exact, sizes, tolerance):
    """Each error is small against the sum of the magnitudes of that result's terms, which may be zero."""
    error = (got - exact).abs()
    assert (error <= tolerance * sizes).all(), (
        f"off by {(error / sizes).nan_to_num(0).max():.1e} of its terms"
    )


def passes(x, weight, gradient):
    return convolve(x, weight), *gradients(gradient, x, weight)


def check_passes(fast, *operands, tolerance=3e-5):
    exact = passes(*(operand.double() for operand in operands))
    sizes = passes(*(operand.double().abs() for operand in operands))
    for results in zip(fast(*operands), exact, sizes, strict=True):
        assert_accurate(*results, tolerance)


def operands():
    """With ragged tiles, steps and vectors."""
    return channels_last(2, 72, 18, 15), filters(88, 72), channels_last(2, 88, 18, 15)


@pytest.fixture(scope="module")
def fast_passes():
    assert count(fuseline.explain(passes, *operands())) == 3
    return fuseline.compile(passes, strict=True)


PLACES = {
    "value": (0, 3, 6, 6),
    "value_on_a_rim": (1, 70, 8, 3),
    "value_in_a_corner": (1, 40, 17, 14),
    "pixel": (0, ..., 13, 5),
    "region": (..., slice(3, 10), slice(6, None)),
    "region_of_a_channel": (0, 9, slice(None, 9)),
    "stripes": (..., slice(None, None, 4)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("which", [0, 2], ids=["image", "gradient"])
def test_large_values_stay_in_their_windows(fast_passes, which, place):
    for factor in (20, 1e2, 1e3, 1e4, 1e5, 1e6, 1e12, 1e30, 1e-4, 1e-25, 0):
        x, weight, gradient = operands()
        given = [x.relu(), weight, gradient.relu()]
        given[which][PLACES[place]] = (given[which][PLACES[place]] + 0.5) * factor
        check_passes(fast_passes, *given)


@pytest.mark.parametrize("columns", [1, 5, 8, 11])
def test_a_large_region_that_the_gradient_does_not_reach(fast_passes, columns):
    for factor in (1e2, 1e3, 1e4, 1e6, 1e30):
        x, weight, gradient = operands()
        x[..., :columns] *= factor
        gradient[..., : columns + 1] = 0
        check_passes(fast_passes, x, weight, gradient, tolerance=1e-4)


def test_a_small_hole_in_a_large_region(fast_passes):
    for factor in (1e6, 1e30):
        x, weight, gradient = operands()
        scale, mask = torch.full([18, 15], factor), torch.zeros(18, 15)
        scale[5:10, 6:11], mask[6:9, 7:10] = 1, 1
        check_passes(fast_passes, x * scale, weight, gradient * mask)


def test_products_of_other_windows_that_cancel_leave_nothing(fast_passes):
    x, weight, gradient = operands()
    x.zero_(), gradient.zero_()
    x[0, :, 6, 6], x[1, :, 6, 6], gradient[:, :, 4, 5] = 0.7, -0.7, sample(88)
    assert not fast_passes(x, weight, gradient)[2].any()


def test_sums_of_zeros_between_rare_and_common_channels(fast_passes):
    x, weight, gradient = operands()
    for operand in (x, gradient):
        operand *= operand > 3.5 * torch.rand(operand.shape[1], 1, 1)
    got, want = fast_passes(x, weight, gradient)[2], passes(x, weight, gradient)[2]
    assert 0.1 < (want == 0).float().mean() < 0.9
    assert torch.equal(got == 0, want == 0)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("freeze", [False, True])
def test_one_large_pixel_in_a_layer(freeze):
    layer, x = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False), sample(1, 32, 32, 32)
    x[0, 0, 13, 13] = 1e6
    outside = torch.ones(32, 32, dtype=torch.bool)
    outside[12:15, 12:15] = False
    with torch.no_grad():
        got = fuseline.compile(layer, strict=True, freeze=freeze)(x)
    torch.testing.assert_close(got[..., outside], layer(x)[..., outside], rtol=1e-5, atol=1e-5)


def test_a_dilated_mask_marks_the_same_pixels():
    mask = torch.zeros(1, 32, 32, 32)
    mask[..., 9:14, 10:15] = sample(32, 5, 5) > 0
    assert count(check(lambda x, w: convolve(x, w) > 0, mask, torch.ones(32, 32, 3, 3))) == 1


def one_tap():
    return torch.tensor([[0, 0, 1], [0, 0, 0], [0, 0, 0]])


ZEROS_IN_FILTERS = {
    "none": lambda: torch.ones(1),
    "one_tap": one_tap,
    "causal": lambda: torch.tensor([[1, 1, 1], [1, 0, 0], [0, 0, 0]]),
    "diagonal": lambda: torch.eye(88, 72)[..., None, None],
    "blocks": lambda: torch.block_diag(*[torch.ones(11, 9)] * 8)[..., None, None],
    "pruned": lambda: sample(88, 72, 3, 3) > 1.2,
    "dead": lambda: sample(88, 1, 1, 1) > 0,
}


@pytest.mark.parametrize("zeros", ZEROS_IN_FILTERS)
@pytest.mark.parametrize("threshold", [0, 1, 2, 3, 4])
def test_a_sum_of_zeros_is_zero(fast_passes, zeros, threshold):
    x, weight, gradient = operands()
    given = (
        F.threshold(x, threshold, 0),
        weight * ZEROS_IN_FILTERS[zeros](),
        F.threshold(gradient, threshold, 0),
    )
    terms = passes(*(operand.abs() for operand in given))
    for got, want, sizes in zip(fast_passes(*given), passes(*given), terms, strict=True):
        assert not got[sizes == 0].any()
        torch.testing.assert_close(got, want, rtol=0, atol=1e-5 * want.abs().max().item())


def test_an_identity_and_a_shift_are_exact(fast_passes):
    x, weight, gradient = operands()
    for chosen in (nn.init.dirac_(weight), torch.eye(88, 72)[..., None, None] * one_tap()):
        got, want = fast_passes(x, chosen, gradient), passes(x, chosen, gradient)
        assert torch.equal(got[0], want[0])
        assert torch.equal(got[1], want[1])


def test_a_large_weight_spoils_no_result_that_it_does_not_reach(fast_passes):
    for factor in (1e6, 1e30):
        x, weight, gradient = operands()
        weight[5, 40, 0, 1] = factor
        check_passes(fast_passes, x.relu(), weight, gradient.relu())


def test_what_is_computed_again_is_the_same_for_any_number_of_threads(fast_passes):
    x, weight, gradient = operands()
    x[0, 3, 6, 6], gradient[1, 80, 9, 2] = 1e5, 1e4
    results = on_threads(lambda: fast_passes(F.threshold(x, 2, 0), weight, F.threshold(gradient, 1, 0)))
    assert_same(results[1:], results[:-1], exact=True)

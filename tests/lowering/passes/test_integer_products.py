"""Products and convolutions of dequantized operands, which are summed exactly as integers."""

import shlex
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check_interpreted, cpu_that_runs_here
from torch import nn

import fuseline
from fuseline.runtime import host
from fuseline.runtime.build.toolchain import Toolchain

I8, U8 = torch.int8, torch.uint8


class Layer(nn.Module):
    """`fn(*inputs, *weights)`, with the weights as buffers."""

    def __init__(self, fn, *weights):
        super().__init__()
        self.fn = fn
        for at, weight in enumerate(weights):
            self.register_buffer(f"weight{at}", weight)

    def forward(self, *inputs):
        return self.fn(*inputs, *self.buffers())


def codes(*shape, dtype=I8):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape).to(dtype)


def check_exact(fn, weights, *calls, **options):
    """`fn` takes the type to dequantize to first. Its scales are powers of two, so float64 is exact."""
    layer = Layer(partial(fn, torch.float32), *weights).eval()
    fast = fuseline.compile(layer, freeze=True, strict=True, **options)
    with torch.no_grad():
        for inputs in calls:
            assert_same(fast(*inputs), fn(torch.float64, *inputs, *weights).float(), exact=True)
        return fuseline.explain(fast, *calls[0]).kernels


def is_integer(kernels):
    return any("Gemm<i32, i8>" in kernel.source for kernel in kernels)


def activations(rows, depth):
    """Each takes another way through the driver: long runs, outliers, a center, and none of these."""
    bell = torch.randn(rows, depth)
    spiked = torch.where(torch.rand(rows, depth) < 0.02, bell.sign() * 128, bell * 6)
    for spread in (bell * 2, spiked, bell * 14, bell * 30, spiked.relu() * 2 - 128, spiked + 100):
        yield spread.round().clamp(-128, 127).to(I8)
    yield codes(rows, depth)
    yield from (torch.full((rows, depth), code, dtype=I8) for code in (-128, 127))


def test_sums_are_exact_for_any_values_and_rows():
    check_sums(13, 2, 7, 300)


@pytest.mark.parametrize(
    ("cpu", "heights"),
    [
        (None, [13]),
        pytest.param("x86-64-v3", [13, 2, 7, 300], marks=pytest.mark.sweep),
        pytest.param("x86-64-v4", [13, 2, 7, 300], marks=pytest.mark.sweep),
    ],
)
def test_sums_are_exact_without_a_dot_instruction(monkeypatch, cpu, heights):
    cpu = cpu_that_runs_here(cpu) if cpu else host.cpu()
    monkeypatch.setattr(host, "cpu", lambda: cpu)
    monkeypatch.setenv("CXX", shlex.join([Toolchain.of(cpu).command[0], "-DFL_NO_DOT"]))
    check_sums(*heights)


def check_sums(*heights):
    def linear(dtype, x, w):
        return F.linear(x.to(dtype) * 0.5, w.to(dtype) * 0.25)

    weight = codes(117, 1203)
    weight[0], weight[1], weight[2, ::2] = 127, -128, -128
    calls = [(x,) for rows in heights for x in activations(rows, 1203)]
    assert is_integer(check_exact(linear, [weight], *calls, dynamic=True))


@pytest.mark.parametrize("types", [(I8, I8), (U8, I8), (U8, U8)])
def test_zero_points_of_each_token_and_each_channel(types):
    def linear(dtype, x, x_zero, x_scale, w, w_zero):
        return F.linear((x.to(dtype) - x_zero) * x_scale, (w.int() - w_zero).to(dtype) * 0.5)

    x, w = codes(2, 9, 70, dtype=types[0]), codes(33, 70, dtype=types[1])
    x_zero, w_zero = codes(2, 9, 1, dtype=types[0]).long(), codes(33, 1, dtype=types[1]).int()
    inputs = (x, x_zero, 2.0 ** torch.randint(-3, 3, (2, 9, 1)))
    ends = [(torch.full_like(x, torch.iinfo(x.dtype).max), *inputs[1:])]
    assert is_integer(check_exact(linear, [w, w_zero], inputs, *ends))
    check_interpreted(partial(linear, torch.float32), *inputs, w, w_zero)


@pytest.mark.parametrize("dtype", [I8, pytest.param(U8, marks=pytest.mark.sweep)])
def test_zero_points_far_outside_the_codes(dtype):
    def linear(dtype, x, x_zero, w, w_zero):
        return F.linear(x.to(dtype) - x_zero, w.to(dtype) - w_zero)

    x, w = (torch.full((3, 512), 127, dtype=dtype) for _ in range(2))
    x_zero, w_zero = torch.tensor([[-255000], [2**32 + 127], [3]]), torch.tensor([[0], [-70000], [9]]).int()
    assert is_integer(check_exact(linear, [w, w_zero], (x, x_zero)))


def test_a_depthwise_zero_point_far_outside_the_codes():
    def layer(dtype, x, zero, w):
        return F.conv1d(x.to(dtype) - zero, w.to(dtype), groups=4)

    x, w = torch.zeros(1, 4, 610, dtype=I8), torch.full((4, 1, 600), 64, dtype=I8)
    check_exact(layer, [w], (x, torch.full((4, 1), -(2**20))))


CONVOLUTIONS = {
    "stem": (F.conv2d, (2, 3, 23, 19), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
    "deep": (F.conv2d, (1, 128, 7, 9), (70, 128, 3, 3), {"padding": 1}),
    "dilated": (F.conv2d, (2, 67, 6, 5), (33, 67, 3, 2), {"padding": (2, 1), "dilation": (2, 1)}),
    "strided_points": (F.conv2d, (2, 24, 21, 21), (16, 24, 1, 1), {"stride": 2}),
    "grouped": (F.conv1d, (2, 40, 19), (36, 20, 5), {"padding": 2, "groups": 2}),
    "transposed": (F.conv_transpose2d, (2, 12, 5, 6), (12, 18, 4, 3), {"stride": 2, "padding": 1}),
    "depthwise": (F.conv2d, (2, 24, 9, 9), (24, 1, 3, 3), {"padding": 1, "groups": 24}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("has_zeros", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_convolutions_pad_with_the_zero_point(name, has_zeros):
    convolve, shape, filters, settings = CONVOLUTIONS[name]

    def layer(dtype, x, w):
        x, w = (x.to(dtype) - 37, w.to(dtype) - 3) if has_zeros else (x.to(dtype), w.to(dtype))
        return convolve(x * 0.5, w * 0.25, **settings)

    x = codes(*shape, dtype=U8 if has_zeros else I8)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if name != "stem" else x
    kernels = check_exact(layer, [codes(*filters)], (x,), (torch.full_like(x, torch.iinfo(x.dtype).max),))
    assert is_integer(kernels) == (name != "depthwise")


def test_operands_need_not_be_frozen_or_lie_along_the_depth(check):
    def product(a, b):
        return ((a.float() - 3) * 0.5) @ (b.float() * 0.25)

    check(product, codes(3, 21, 5).mT, codes(3, 21, 37), exact=True)


def test_a_weight_on_the_left_is_prepared():
    (kernel,) = check_exact(lambda dtype, x, w: w.to(dtype) @ x.to(dtype), [codes(70, 40)], (codes(40, 21),))
    assert kernel.source.count("FL_EXPORT") == 1


def test_projections_of_one_input_are_one_kernel():
    def projections(dtype, x, *weights):
        return sum(F.linear(x.to(dtype) * 0.5, weight.to(dtype) * 2) for weight in weights)

    (kernel,) = check_exact(projections, [codes(100, 50) for _ in range(3)], (codes(9, 50),))
    assert kernel.source.count("Access::PANELS") == 3


@pytest.mark.parametrize(("depth", "fits"), [(131071, True), (131072, False)])
def test_a_sum_that_could_overflow_stays_in_floating_point(depth, fits):
    x, w = (torch.full((rows, depth), -128, dtype=I8) for rows in (3, 2))
    kernels = check_exact(lambda dtype, x, w: F.linear(x.to(dtype), w.to(dtype)), [w], (x,))
    assert is_integer(kernels) == fits


def test_a_scale_that_varies_along_the_depth_stays_in_the_sum():
    def linear(dtype, x, w, scale):
        return F.linear(x.to(dtype), w.to(dtype) * scale)

    assert not is_integer(
        check_exact(linear, [codes(20, 30), 2.0 ** (torch.arange(30) % 3)], (codes(5, 30),))
    )


@pytest.mark.parametrize("mode", ["reflect", "circular"])
def test_padding_with_elements_keeps_the_sum_exact(mode):
    def layer(dtype, x, w):
        return F.conv2d(F.pad((x.to(dtype) - 5) * 0.5, (1, 2, 2, 1), mode), w.to(dtype))

    assert is_integer(check_exact(layer, [codes(9, 6, 3, 3)], (codes(2, 6, 7, 8),)))

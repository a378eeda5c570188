"""What quantized models compile to: few kernels in training, and only bytes between integer kernels."""

import copy
import re

import harness
import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from training import kernels_of

import fuseline
from fuseline.quantization import FakeQuantize, calibrate, convert, prepare

ops = torch.ops.quantized_decomposed


def requantized(x, scale=1 / 32, zero_point=100):
    """The scales are powers of two, so that eager's sums are exact as well."""
    settings = (scale, zero_point, 0, 255, torch.uint8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *settings), *settings)


class Convolution(nn.Module):
    def __init__(self, inputs, outputs, size=1):
        super().__init__()
        self.register_buffer(
            "codes", torch.randint(-128, 128, (outputs, inputs, size, size), dtype=torch.int8)
        )
        self.register_buffer("scales", 2.0 ** -torch.randint(9, 11, (outputs,)))
        self.register_buffer("zero_points", torch.zeros(outputs, dtype=torch.int64))

    def forward(self, x):
        weight = ops.dequantize_per_channel(
            self.codes, self.scales, self.zero_points, 0, -128, 127, torch.int8
        )
        return F.conv2d(x, weight, padding="same")


def stores(report, at_least):
    """The type of each large tensor that a kernel writes, and whether the kernel's last axis is innermost."""
    found = []
    for kernel in report.kernels:
        for name, dtype, count in re.findall(r"(out\d+): (\w+)\[(\d+)\]", kernel.ir):
            if int(count) >= at_least:
                store = re.search(rf"(.*)\n( +)  {name}\[([^\]]*)\] =", kernel.ir, re.DOTALL)
                before, indent, address = store.groups()
                last = re.findall(rf"\n{indent}\w.*?(\w+) < \d+:", before)[-1]
                found.append((dtype, last in address.split(" + ")))
    return found


def test_tensors_stay_bytes_between_integer_kernels():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Convolution(16, 16, size) for size in (1, 3, 1, 1, 1))

        def forward(self, x):
            first, second, third, fourth, last = self.layers
            x = requantized(first(requantized(x)))
            x = requantized(F.max_pool2d(x, 3, 2, 1))
            x = requantized(requantized(second(x)) + requantized(third(x), 1 / 16), 1 / 8)
            x = requantized(torch.cat([requantized(x.relu()), requantized(x.sigmoid(), 1 / 256, 0)], 1))
            x = requantized(F.interpolate(x, scale_factor=2.0))
            x = requantized(F.avg_pool2d(x, 2))
            x = requantized(fourth(x[:, 8:24]))
            return last(x.reshape(2, 16, 4, 16))

    report = harness.check(Network().eval(), torch.randn(2, 16, 16, 16), freeze=True)
    *between, _ = stores(report, 2 * 16 * 64)
    assert len(between) >= 5 and set(between) <= {("uint8", True), ("int8", True)}


def test_a_converted_model_quantizes_before_it_moves_elements():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Conv2d(width, 16, 1) for width in (16, 16, 16, 32, 8))

        def forward(self, x):
            first, second, third, fourth, last = self.layers
            x = second(F.max_pool2d(first(x).relu(), 3, 2, 1))
            x = F.interpolate(torch.cat([third(x).relu(), x], 1), scale_factor=2.0)
            return last(fourth(x)[:, 4:12])

    prepared, x = prepare(Network()), torch.randn(2, 16, 8, 8)
    calibrate(prepared, [x])
    converted = convert(prepared)
    fast = fuseline.compile(converted, freeze=True, strict=True)
    assert_close(fast(x), converted(x), rtol=0, atol=2e-3)
    report = fuseline.explain(fast, x)
    *between, result = (store for store in stores(report, 1) if store[0] != "int32")
    assert len(between) >= 6 and set(between) == {("int8", True)} and result[0] == "float32"
    # The int32 tables say where NaNs are, with one number for each pixel.
    assert all(dtype != "int32" for dtype, _ in stores(report, 2 * 8 * 8 + 1))


def test_codes_are_only_chosen_where_that_changes_nothing(check):
    def pooled(x):
        def peaks(shift):
            return F.max_pool2d(x * 40 + shift, 3, 2, 1)

        return (
            ops.quantize_per_tensor(peaks(0), 0.7, 9, 0, 255, torch.uint8),
            (peaks(1) * -1).clamp(-127, 127).to(torch.int8),  # falls
            (peaks(2).clamp(-900, 900).round().to(torch.int32)).to(torch.int8),  # wraps
            ops.quantize_per_tensor(F.pad(x * 3, (1, 2), value=1.5), 0.1, 9, 0, 255, torch.uint8),
        )

    check(pooled, torch.randn(1, 3, 7, 7) * 3, exact=True)


@pytest.mark.parametrize("activations", ["moving_average_abs_max", "token_wise_abs_max"])
def test_training_matches_eager_in_few_kernels(activations):
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32), FakeQuantize("token_wise_abs_max")
    )
    eager = prepare(model, activations=activations)
    fast = fuseline.compile(copy.deepcopy(eager), strict=True, fullgraph=True)
    for _ in range(2):
        x, slope = torch.randn(24, 64, requires_grad=True), torch.randn(24, 32)
        got, wanted = (
            torch.autograd.grad(runner(x), [x, *runner.parameters()], slope) for runner in (fast, eager)
        )
        assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        assert_close(fast.state_dict(), eager.state_dict())
    forward, backward = kernels_of(fast, x)
    # One for each of five rounded tensors and two products; backward, three gradients of each layer.
    assert (len(forward), len(backward)) == (7, 6)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(128, 256, 128), (5, 7, 3)])
def test_triton_multiplies_int8_exactly(rows, depth, columns):
    targets = pytest.importorskip("targets")

    def linear(x, weight):
        x = ops.dequantize_per_tensor(x, 0.5, 3, 0, 255, torch.uint8)
        return F.linear(x, ops.dequantize_per_tensor(weight, 0.25, 0, -128, 127, torch.int8)).relu()

    x, weight = torch.randint(256, (rows, depth)).byte(), torch.randint(-128, 128, (columns, depth)).char()
    x[0], weight[0], weight[1] = 255, 127, -128
    with targets.bound_variants() as variants, targets.bounds_checked():
        harness.check(linear, x, weight, target="triton", exact=True)
    assert re.search(r"mma\S+s32\.s8\.s8", targets.assembly(variants[-1], "sm_90"))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        return self.layer(x, x, x, need_weights=False)[0]


IMAGE = (2, 8, 12, 12)
WITH_NANS = {
    "linear": ((4, 64), lambda: [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4), FakeQuantize()]),
    "pooled": (IMAGE, lambda: [nn.Conv2d(8, 8, 3, padding=1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 4, 1)]),
    "grouped": (IMAGE, lambda: [nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.Conv2d(8, 8, 3, groups=2)]),
    "transposed": (IMAGE, lambda: [nn.ConvTranspose2d(8, 4, 3, 2, 1)]),
    "mirrored": (IMAGE, lambda: [nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect")]),
    "attention": ((2, 5, 8), lambda: [Attention()]),
}


@pytest.mark.parametrize(
    "name",
    [
        *("linear", "pooled", "grouped"),
        *(pytest.param(name, marks=pytest.mark.sweep) for name in ("transposed", "mirrored", "attention")),
    ],
)
def test_a_nan_reaches_what_it_does_in_floating_point(name):
    shape, layers = WITH_NANS[name]
    model, x = nn.Sequential(*layers()).eval(), torch.randn(shape)
    prepared = prepare(model)
    calibrate(prepared, [x])
    converted = convert(prepared)
    fast = fuseline.compile(converted, freeze=True, strict=True)
    x[1, 3].view(-1)[0] = torch.nan
    assert torch.equal(converted(x).isnan(), model(x).isnan())
    assert_close(fast(x), converted(x), rtol=0, atol=0.02, equal_nan=True)
    assert any("vnni" in kernel.ir for kernel in fuseline.explain(fast, x).kernels)


def test_batch_norm_and_the_scales_are_one_multiply_add():
    prepared, x = prepare(nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))), torch.randn(IMAGE)
    calibrate(prepared, [x])
    report = harness.check(convert(prepared), x, freeze=True)
    assert "muladd(float32(" in report.kernels[-1].ir

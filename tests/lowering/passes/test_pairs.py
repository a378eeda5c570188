"""Products of bfloat16 operands, two terms in each lane. A CPU without the instruction emulates it here."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness import channels_last, check, layouts, sample
from torch import nn

from fuseline.runtime import host


@pytest.fixture(autouse=True)
def with_the_instruction(monkeypatch):
    cpu = host.cpu()
    if not cpu.has_bfloat16_dot and cpu.vector_bytes == 64:
        pytest.skip("the code for AVX-512 uses the instruction")
    monkeypatch.setattr(host, "cpu", lambda: replace(cpu, has_bfloat16_dot=True))


def whole(*shape, make=sample):
    """Small integers, whose sums are exact in any order."""
    return make(*shape).round().bfloat16()


def count(report):
    return sum(kernel.ir.count("pairs(") for kernel in report.kernels)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 34, 17), (19, 70, 3), (70, 1030, 131)])
def test_each_layout(rows, depth, columns):
    a, b = whole(rows, depth), whole(depth, columns)
    a[0, 3], b[4, 1], b[7, 2] = torch.inf, torch.nan, -torch.inf
    for left, right in zip(layouts(a), layouts(b), strict=True):
        assert count(check(lambda a, b, c, d: (a @ b, (c @ d).relu()), a, b, left, right, exact=True)) == 2


def test_words_at_odd_addresses():
    assert (
        count(check(lambda x, w: F.linear(x[:, 1:], w[:, :-1]), whole(9, 41), whole(21, 41), exact=True)) == 1
    )


def test_an_odd_depth_or_another_type_is_widened():
    def products(x, w):
        return x[:, 1:] @ w[1:], x.float() @ w.float().cos().round(), x @ w

    assert count(check(products, whole(9, 40), whole(40, 21), exact=True)) == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_layers(freeze):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(20, 50, bias=False), nn.Linear(20, 50, bias=False)
            self.strided, self.pointwise = nn.Conv2d(18, 20, 3, 2, 1, bias=False), nn.Conv2d(18, 35, 1)
            self.transposed = nn.ConvTranspose2d(18, 16, 4, 2, 1, bias=False)

        def forward(self, x):
            return self.gate(x).relu() * self.up(x), self.strided(x), self.pointwise(x), self.transposed(x)

    model = Layers().requires_grad_(False).bfloat16()
    for weight in model.parameters():
        weight.copy_(whole(*weight.shape))
    x = whole(2, 18, 9, 20)
    more = [(whole(*x.shape, make=channels_last),)]
    assert count(check(model, x, more=more, exact=True, freeze=freeze, dynamic=False)) == 5


def test_large_products_are_left_to_amx_unless_that_is_forbidden(monkeypatch):
    def products(x, w, image, filters):
        return x @ w, x[:8] @ w, F.conv2d(image, filters, stride=2)

    cpu = replace(host.cpu(), has_bfloat16_tiles=True)
    monkeypatch.setattr(host, "cpu", lambda: cpu)
    inputs = whole(128, 256), whole(256, 128), whole(1, 64, 32, 32), whole(64, 64, 1, 1)
    assert count(check(products, *inputs, exact=True)) == 3
    report = check(products, *inputs, exact=True, strict=False)
    assert count(report) == 1
    assert ["AMX" in fallback.reason for fallback in report.fallbacks] == [True, True]

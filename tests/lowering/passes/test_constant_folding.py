"""What the compiler moves out of a call when weights are frozen."""

import re

import pytest
import torch.nn.functional as F
from harness import assert_same, check, sample
from torch import nn

import fuseline


def functions_in(report):
    """The names that the kernels' IR calls, without a width such as that of `panels16`."""
    bodies = (kernel.ir.partition("\n")[2] for kernel in report.kernels)
    return {name for body in bodies for name in re.findall(r"([a-z_]+)\w*\(", body)}


def with_statistics(module):
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in (layer.weight, layer.bias, layer.running_mean):
                nn.init.normal_(tensor)
            nn.init.uniform_(layer.running_var, 0.5, 2)
    return module.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(9, 12), (5, 9)),
        (lambda: nn.Conv1d(8, 12, 3, groups=2), (2, 8, 7)),
        (lambda: nn.Conv1d(12, 12, 3, padding=1, groups=12, bias=False), (2, 12, 7)),
        (lambda: nn.ConvTranspose1d(8, 12, 4, stride=2), (2, 8, 7)),
    ],
)
def test_batch_norm_becomes_part_of_the_weights(layer, shape):
    model = with_statistics(nn.Sequential(layer(), nn.BatchNorm1d(12), nn.ReLU()))
    report = check(model, sample(*shape), freeze=True)
    assert {"where"} < functions_in(report) <= {"where", "contract", "sum", "panels"}
    assert sum(kernel.ir.count(" * ") for kernel in report.kernels) <= 1  # a depthwise sum's own product


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(9, 12), nn.BatchNorm1d(12)
        self.rows = nn.Parameter(sample(5, 1))

    def forward(self, x):
        shared, by_row = self.linear(x), self.linear(x + 1) * self.rows
        return self.norm(shared) + shared, by_row, self.norm.bias - self.linear(x + 2) * self.norm.weight


def test_only_a_scale_of_the_whole_channel_is_folded():
    check(with_statistics(Branching()), sample(5, 9), freeze=True)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits, self.offset = nn.Parameter(sample(6, 10)), nn.Parameter(sample(10))

    def forward(self, x):
        return x * F.softmax(self.logits, 0) + self.offset.exp(), self.offset * 2


def test_work_on_weights_alone_leaves_the_call(check):
    report = check(with_statistics(Tables()), sample(3, 6, 10), freeze=True)
    assert sum(kernel.ir.count(" * ") for kernel in report.kernels) == 2 and functions_in(report) == set()


def test_a_result_of_weights_alone_is_new_in_each_call():
    model = with_statistics(Tables())
    fast, x = fuseline.compile(model, freeze=True, strict=True), sample(3, 6, 10)
    fast(x)[1].zero_()
    assert_same(fast(x), model(x))


def test_a_scale_of_some_channels_is_not_read_beyond_its_end():
    model = nn.Linear(2, 1 << 22, bias=False)
    model.scale = nn.Parameter(sample(4))
    with_statistics(model)
    check(lambda x: model(x)[:, :4] * model.scale, sample(3, 2), freeze=True)

"""Each row of docs/fusions.md: its gradients are eager's, in the kernels that the table says."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from training import check_gradients, kernels_of

import fuseline

TABLE = (Path(__file__).parents[3] / "docs" / "fusions.md").read_text()
IMAGE, TOKENS, HEADS = (4, 16, 8, 8), (2, 24, 32), (2, 2, 24, 16)


def documented(row):
    (cells,) = re.findall(rf"^\| {re.escape(row)} \|[^|]*\| (\d+) \|(?: (\d+))? \|", TABLE, re.MULTILINE)
    return [int(cell) for cell in cells if cell]


def norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


def feed_forward(x, up, up_bias, down, down_bias, scale, shift):
    return F.layer_norm(x + F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias), [32], scale, shift)


def attention_block(x, q, k, v, out, scale, shift):
    heads = (F.linear(x, weight).unflatten(-1, (2, 16)).transpose(1, 2) for weight in (q, k, v))
    mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
    return F.layer_norm(x + F.linear(mixed, out), [32], scale, shift)


def residual_unit(x, first, second, *norms):
    y = F.relu(norm(F.conv2d(x, first, padding=1), *norms[:2]))
    return F.relu(norm(F.conv2d(y, second, padding=1), *norms[2:]) + x)


ROWS = {
    "Add + activation": (lambda x, y: F.gelu(x + y), TOKENS, TOKENS),
    "Batch norm + activation": (lambda *args: F.relu(norm(*args)), IMAGE, 16, 16),
    "Batch norm + add + activation": (lambda z, *args: F.relu(norm(*args) + z), IMAGE, IMAGE, 16, 16),
    "ReLU + depthwise convolution": (
        lambda x, weight: F.conv2d(F.relu(x), weight, padding=1, groups=16),
        *(IMAGE, (16, 1, 3, 3)),
    ),
    "Matmul epilogue": (lambda *args: F.gelu(F.linear(*args)), TOKENS, (48, 32), 48),
    "Feed-forward block": (feed_forward, TOKENS, (48, 32), 48, (32, 48), 32, 32, 32),
    "Dot-product attention": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS),
    "Whole attention block": (attention_block, TOKENS, *[(32, 32)] * 4, 32, 32),
    "Residual unit": (residual_unit, IMAGE, *[(16, 16, 3, 3)] * 2, *[16] * 4),
}


@pytest.mark.parametrize("row", ROWS)
def test_row(row):
    function, *shapes = ROWS[row]
    inputs = [(torch.randn(shape) / 3).requires_grad_() for shape in shapes]
    kernels = kernels_of(check_gradients(function, *inputs), *inputs)
    assert [len(of_graph) for of_graph in kernels] == documented(row), [
        [k.name for k in of_graph] for of_graph in kernels
    ]


def test_a_large_activation_is_computed_again_beside_its_gradient():
    """As the prologue of the weight's gradient, it would be computed once for each tile."""
    shapes = (300, 264), (256, 264), (264, 256)
    inputs = [(torch.randn(shape) / 16).requires_grad_() for shape in shapes]
    fast = check_gradients(lambda x, up, down: F.linear(F.gelu(F.linear(x, up)), down), *inputs)
    _, backward = kernels_of(fast, *inputs)
    assert sorted(kernel.ir.count("erf(") for kernel in backward) == [0, 0, 0, 1]


def test_the_gradients_of_heads_are_plain_matrices():
    shapes = TOKENS, *[(32, 32)] * 4, 32, 32
    inputs = [(torch.randn(shape) / 3).requires_grad_() for shape in shapes]
    _, backward = kernels_of(fuseline.compile(attention_block, strict=True), *inputs)
    assert not [kernel.name for kernel in backward if "Access::COMPUTED" in kernel.source]


@pytest.mark.parametrize(
    ("row", "kind", "settings"),
    [
        ("AdamW", torch.optim.AdamW, {}),
        ("Adam, SGD and momentum", torch.optim.Adam, {}),
        ("Adam, SGD and momentum", torch.optim.SGD, {}),
        ("Adam, SGD and momentum", torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_optimizer_row(row, kind, settings):
    parameters = [torch.zeros(length, requires_grad=True) for length in range(1, 120)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    step = fuseline.compile(kind(parameters, lr=1, **settings).step, strict=True)
    assert [len(fuseline.explain(step).kernels)] == documented(row)
    step()
    torch.testing.assert_close(torch.cat(parameters), -torch.ones(119 * 60))

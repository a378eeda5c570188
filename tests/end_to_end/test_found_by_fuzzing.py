"""Faults that the random programs found, each cut down to its cause."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, channels_last, sample
from torch import nn

import fuseline
from fuseline.codegen.cpp.writer import Writer


@pytest.mark.parametrize("make_image", [sample, channels_last])
@torch.no_grad()
def test_cat_of_an_input_and_its_convolution(check, make_image):
    layer = nn.Conv2d(32, 32, 3, padding=1)
    check(lambda x: torch.cat([x, layer(x).relu()], 1), make_image(1, 32, 16, 16))


def test_loads_in_different_loops_share_a_guard(check):
    def joined(x, y, bias):
        return torch.cat([x, y + bias]), F.pad(y * bias, (0, 0, 2, 1))

    check(joined, sample(3, 37), sample(5, 37), sample(5, 1))


@pytest.mark.parametrize(
    "windows",
    [lambda x: (x * 2).unfold(0, 3, 2), lambda x: (x * 2).as_strided((4, 5), (2, 1))],
    ids=["unfold", "as_strided"],
)
def test_gradient_of_an_output_whose_elements_overlap(windows):
    x = sample(9, 5).requires_grad_()
    actual, expected = fuseline.compile(windows, strict=True)(x), windows(x)
    weights = sample(*expected.shape)
    assert_same(torch.autograd.grad(actual, x, weights), torch.autograd.grad(expected, x, weights))


def test_a_choice_that_all_lanes_share_between_a_product_and_its_operand(check):
    """GCC 12 chose the product for the first lane only."""
    check(lambda x: x.slice_scatter(x[..., ::2] * 2, 2, 0, 3, 2), sample(17, 3, 3), exact=True)


@pytest.mark.parametrize("shape", [(17, 8), (2, 3, 8, 17)])
@pytest.mark.parametrize("is_written_inside", [True, False])
def test_the_result_of_attention_is_written_where_eager_allows_it(shape, is_written_inside):
    """For these operands eager has no fused kernel, and so it does not save the result."""

    def attention(x):
        result = F.scaled_dot_product_attention(x.mT, x.mT, x.mT)
        return result.neg_() if is_written_inside else result

    x = sample(*shape).requires_grad_()
    actual, expected = (run(x).mul_(2) for run in (fuseline.compile(attention, strict=True), attention))
    assert_same(torch.autograd.grad(actual.mean(), x), torch.autograd.grad(expected.mean(), x))


def test_a_value_that_only_an_else_needs_is_declared_before_its_if():
    code = Writer({})
    with code.block("if (a)"):
        code.line("first;", depth=0)
    with code.block("else"):
        code.line("second;", depth=0)
    assert code.blocks[0].lines == ["first;", "second;", "if (a) {", "}", "else {", "}"]

"""Faults that the random programs found, each cut down to its cause."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, channels_last, layouts, sample, spy
from torch import nn

import fuseline
from fuseline.codegen.cpp.writer import Writer
from fuseline.compiler import pipeline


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


@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (lambda x: torch.sub(*x.chunk(2, 0)), (3, 2, 4, 6)),
        (lambda x: x[len(x) // 2 * 2 :] * x, (5, 7, 9)),
        (lambda x: x[len(x) // 2 * (len(x) // 3) - 1 :] * x, (6,)),
        (lambda x: torch.cat([x[len(x) // 2 * 2 :], x.flip(0)]).cumsum(0), (4, 6, 7)),
    ],
    ids=["last chunk", "odd row", "product", "no row"],
)
def test_a_difference_of_sizes_that_is_one_or_zero(check, function, lengths):
    first, *others = (sample(length, 1, 1) for length in lengths)
    check(function, first, more=[(x,) for x in others], dynamic=True)


def test_a_remainder_of_one_row_needs_no_graph_for_each_length(monkeypatch):
    graphs = spy(monkeypatch, pipeline, "compile_graph")
    fast = fuseline.compile(lambda x: x[len(x) // 2 * 2 :] - x, dynamic=True, strict=True)
    for x in (sample(5, 3), sample(7, 3), sample(11, 3)):
        assert_same(fast(x), x[-1:] - x)
    assert len(graphs) == 1


@torch.no_grad()
def test_a_cached_graph_keeps_the_guards_before_one_with_an_or(check):
    def shuffled(x):
        x = x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return F.pixel_unshuffle(x.transpose(3, 0).reshape(x.shape), 2), layer(x)

    layer = nn.Conv2d(4, 8, 1, 2)
    check(shuffled, sample(1, 4, 16, 12), more=[(sample(1, 4, 22, 18),)], dynamic=True)


def test_a_cached_graph_keeps_the_guards_on_a_size_that_equals_another(check):
    def last_pieces(x, y):
        return x.split(4)[-1].sum() + y.split(4)[-1].sum(), x + y

    with torch.fx.experimental._config.patch(use_duck_shape=False):
        check(last_pieces, sample(7), sample(7), more=[(sample(11), sample(11))], dynamic=True)


def test_an_input_is_overwritten_by_a_kernel_after_pytorch_has_viewed_it():
    def doubled(x):
        return x.transpose(0, 1)[::2].mul_(2) + x.transpose(0, 1)[-1]

    x = sample(5, 7)
    fast, ours, theirs = fuseline.compile(doubled, deny_ops="transpose"), x.clone(), x.clone()
    assert_same((fast(ours), ours), (doubled(theirs), theirs))
    assert {fallback.op for fallback in fuseline.explain(fast, x).fallbacks} == {"transpose"}


def test_gradient_of_pooling_along_a_symbolic_diagonal():
    def pooled(x):
        return F.max_pool1d(x.diagonal(2, 2, 0), 3, 2, 1)

    fast = fuseline.compile(pooled, dynamic=True, strict=True)
    for x in (sample(5, 8, 9).requires_grad_(), sample(11, 14, 15).requires_grad_()):
        assert_same(*(torch.autograd.grad(run(x).square().sum(), x) for run in (fast, pooled)))


def test_an_input_with_symbolic_gaps_is_written_by_a_kernel(check):
    first, *others = (list(layouts(sample(*shape)))[1] for shape in ((5, 7), (8, 3)))
    more = [(x,) for x in (*others, sample(6, 20)[:, 1:9:2], sample(4, 6)[:, ::2])]
    check(lambda x: x[1:].add_(x[:1].clone()).sum(0), first, more=more, dynamic=True)


@pytest.mark.parametrize("lengths", [(25, 7), (7, 25)])
def test_a_step_or_a_start_that_is_at_least_one(check, lengths):
    def thinned(x):
        return x[:: max(1, len(x) // 10)] * 2, x[max(1, len(x) - 9) :] + 1

    check(thinned, sample(lengths[0], 3), more=[(sample(lengths[1], 3),)], dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_select_scatter_refuses_a_row_that_is_not_there(dynamic):
    fast = fuseline.compile(lambda x, row: x.copy_(x.select_scatter(x[0] * 2, 0, row)), dynamic=dynamic)
    for good, bad in ((4, 6), (-6, -7)):
        assert_same(fast(torch.ones(6, 3), good)[good], torch.full([3], 2.0))
        with pytest.raises(IndexError):
            fast(torch.ones(6, 3), bad)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[:n].max(0)[0],
        lambda x, n: F.interpolate(x[None, None], (n, 4), mode="bicubic"),
        lambda x, n: F.conv1d(x.T[None], x[:2].T[None], dilation=n),
    ],
    ids=["maximum", "size", "dilation"],
)
def test_a_symbolic_zero_that_eager_refuses(function):
    fast, x = fuseline.compile(function, dynamic=True), sample(7, 3)
    assert_same(fast(x, 4), function(x, 4))
    with pytest.raises((RuntimeError, IndexError)):
        fast(x, 0)
    assert not fuseline.explain(fast, x, 4).fallbacks


def test_a_result_whose_traced_strides_are_no_products_of_its_sizes(check):
    x, y = sample(3, 2, 4, 4), next(layouts(sample(2, 4, 4)))
    check(lambda x, y: ((y @ x.mT).softmax(-1) @ x, y.roll(1)), x, y, dynamic=True)


def test_inputs_with_gaps_share_the_symbols_of_their_strides(check):
    x, y = (list(layouts(sample(*shape)))[1] for shape in ((5, 8, 3, 2), (8, 3, 2)))
    check(lambda x, y: (x[4:].neg_() * 2, y.add_(1) + x[0]), x, y, dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_reshape_of_one_sample_keeps_eagers_strides(dynamic):
    layer = torch.nn.Conv2d(17, 6, 3, padding=1)

    def program(x):
        y = layer(x.unflatten(1, (1, -1)).transpose(1, 2).flatten(1, 2))
        return y.contiguous(memory_format=torch.channels_last), y.relu_()

    x = torch.empty_strided((1, 17, 24, 1), (408, 1, 17, 17)).normal_()
    assert_same(fuseline.compile(program, strict=True, dynamic=dynamic)(x), program(x))


def test_a_write_to_an_empty_input_with_gaps(check):
    first, second = (torch.empty_strided((0, width), (4 * width + 2, 2)) for width in (8, 14))
    check(lambda x: x.sub_(x.flip(1)).flip(0), first, more=[(second,)])

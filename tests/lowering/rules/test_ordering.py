"""Sorts and selections, whose equal elements must end where eager puts them, and histograms."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check_interpreted, sample

import fuseline
from fuseline.errors import InvalidValueError


def rows(length, dtype=torch.float32):
    """Rows with no ties, with few and with many, in order, reversed, and with values that are not finite."""
    noise = sample(8, length) * torch.tensor([1e6, 1e3, 30, 3, 0.3, 0, 9, 9])[:, None]
    x = noise.round()
    x[6], x[7] = x[6].sort().values, x[7].sort(descending=True).values
    if not dtype.is_floating_point:
        return x.long().to(dtype)
    odd = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, 1])
    return torch.cat([x, odd[torch.randint(8, (1, length))]]).to(dtype)


def orders(x):
    few, many = 2, x.shape[-1] // 3
    return (
        (x.sort(), x.sort(descending=True, stable=True), x.sort().values.signbit()),
        (
            x.topk(few),
            x.topk(many, largest=False),
            x.topk(many, sorted=False),
            x.kthvalue(many),
            x.median(-1),
        ),
    )


def test_ties_end_as_in_eager_at_any_length(check):
    more = [(rows(length),) for length in (7, 16, 17, 33, 64, 127, 128, 129, 700, 5000)]
    check(orders, rows(131), more=more, exact=True, dynamic=True)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.int64,
        *(
            pytest.param(dtype, marks=pytest.mark.sweep)
            for dtype in (torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.uint8)
        ),
    ],
)
def test_keys_of_other_types(check, dtype):
    check(orders, rows(300, dtype), exact=True)


def adversary(length):
    """A row that takes quicksort to its depth limit, as the median of three is always nearly least."""
    half = length // 2
    first = [at + 1 if at % 2 == 0 else half + at for at in range(half)]
    return torch.tensor(first + [2 * at + 2 for at in range(half)])


def test_a_row_that_defeats_quicksort(check):
    x = torch.stack([adversary(4000), adversary(4000) // 3, torch.arange(4000).sub(2000).abs()])
    check(lambda x: (x.sort(), x.topk(1500, largest=False)), x, exact=True)


def test_a_long_row_of_integers_is_sorted_stably_where_eager_does(check):
    check(torch.argsort, sample(32767, dtype=torch.int32), more=[(sample(32768, dtype=torch.int32),)])


def test_rows_along_any_dimension(check):
    def across(x):
        wide = x[:, :1].expand(-1, 40, -1)
        return (x * 2).sort(1), x.topk(2, 0), x.permute(2, 0, 1).flatten().topk(5), wide.sort(1), x.median()

    check(across, sample(5, 70, 3).round(), exact=True)


def test_sorts_among_convolutions_and_attention(check):
    def sparse(image, filters, keys):
        features = F.conv2d(image, filters, padding=1)
        ranked = F.conv2d(features.sort(1).values, filters) + features.topk(3, -1).values.sum()
        scores = keys @ keys.mT
        kept = scores.masked_fill(scores < scores.topk(4).values[..., -1:], -math.inf)
        return ranked, features.argsort(2), kept.softmax(-1) @ keys, scores.sort().values.softmax(-1) @ keys

    inputs = sample(2, 20, 19, 5), sample(20, 20, 1, 1), sample(2, 33, 8)
    check(sparse, *(x.round() for x in inputs))


def test_nothing_to_choose(check):
    check(
        lambda x: (
            x.topk(0),
            x.topk(1),
            x[:0].sort(),
            x[:, :1].topk(1),
            x[0, 0].topk(1),
            x[0, 0].kthvalue(1),
        ),
        sample(3, 20),
    )


def test_the_commonest_label(check):
    def votes(x):
        return x.cpu().mode(), x.cpu().mode(0, keepdim=True), (x.cpu() > 0).mode()

    check(votes, rows(45, torch.int64))


def test_the_interpreter_sorts():
    check_interpreted(lambda x: (x.sort(), x.topk(3, 0), x.kthvalue(5)), rows(40))


def test_nucleus_of_a_vocabulary(check):
    def nucleus(logits):
        shares, _ = logits.softmax(-1).sort(descending=True, stable=True)
        likeliest = F.one_hot(logits.topk(5).indices, 3000).sum(1)
        return shares.masked_fill(shares.cumsum(-1) - shares > 0.9, 0), likeliest

    check(nucleus, sample(3, 3000) * 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_histograms(check, dtype):
    def counts(x):
        spoiled = torch.where(x > 3, math.nan, x)
        return spoiled.histc(37, -1.3, 2.4), x.histc(10), x.histc(64, 0, 63), (x * 0).histc(5), x[:0].histc(3)

    x = torch.arange(-40, 660, dtype=dtype).view(7, 100) / 10  # many lie on the edges of bins
    check(counts, x, exact=True)


def test_a_histogram_of_one_large_number(check):
    more = [(torch.full((5,), number),) for number in (2.0**24, 2.0**25, -(2.0**25), 7.0)]
    check(lambda x: x.histc(12), torch.full((5,), 1e10), more=more, exact=True)


def test_a_histogram_whose_range_overflows(check):
    x = torch.tensor([-3e38, 0, 1e38, 3e38])
    check(lambda x: (x.histc(4), x.histc(4, -3e38, 3e38), x.abs().histc(4)), x, exact=True)


def test_a_histogram_needs_a_finite_range():
    fast = fuseline.compile(lambda x: x.histc(4), strict=True)
    assert_same(fast(torch.arange(4.0)), torch.ones(4))
    with pytest.raises(InvalidValueError, match="not finite"):
        fast(torch.tensor([0, 1, 2, math.inf]))

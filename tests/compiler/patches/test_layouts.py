"""Results have eager's strides, also where PyTorch's tracing predicts others."""

import harness
import torch
import torch.nn.functional as F
from harness import channels_last, sample

import fuseline


def reversed_layout(*shape):
    return next(harness.layouts(sample(*shape)))


def test_group_norm_keeps_channels_last():
    layer = torch.nn.GroupNorm(4, 16)

    def tokens(x):
        y = layer(x)
        return y, y.permute(0, 2, 3, 1).view(len(x), -1) * 2

    harness.check(tokens, channels_last(2, 16, 8, 8), more=[(channels_last(3, 16, 5, 7),)])


def test_images():
    def results(x):
        return (
            *(F.pad(x, (1, 1, 2, 0, 1, 1), mode) for mode in ("reflect", "replicate")),
            F.pad(x, (1, 2, 2, 1), "reflect"),
            F.channel_shuffle(x, 2),
            x.roll(1, 2),
        )

    harness.check(results, channels_last(2, 4, 5, 3))


def test_permuted_operands():
    def results(x, y, column):
        return (
            *(x.copysign(y), x // y, torch.logaddexp(column, x), torch.logical_and(column, x)),
            F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), reduction="none"),
            F.batch_norm(x, None, None, training=True),
            F.max_pool1d(x.mT.contiguous().mT, 2),
        )

    harness.check(results, reversed_layout(3, 4, 5), sample(3, 4, 5), sample(3, 1, 5))


def test_results_that_are_always_contiguous():
    def results(x, classes):
        return F.logsigmoid(x), 2**x, torch.isin(classes, classes[0, :1]), F.one_hot(classes, 3)

    more = [(reversed_layout(2, 6, 3), torch.tensor([[2, 0, 1], [1, 1, 0]]).t())]
    harness.check(results, reversed_layout(3, 4, 5), torch.tensor([[0, 2], [1, 1]]).t(), more=more)
    harness.check(lambda x: F.rrelu(x), reversed_layout(3, 4), strict=False)


def test_an_op_in_place_keeps_the_layout():
    def results(x, index):
        return (
            (x * 2).masked_fill_(x > 0, 1).t().view(-1),
            (x * 3).cumsum_(0),
            (x * 4).tril_(),
            (x * 5).index_add_(0, index, x[:2]),
        )

    more = [(reversed_layout(7, 3), torch.tensor([6, 6]))]
    harness.check(results, reversed_layout(4, 5), torch.tensor([3, 0]), more=more)


def test_asking_pytorch_draws_no_random_numbers():
    fast, mean, deviation = fuseline.compile(torch.normal), sample(4, 5), reversed_layout(4, 5).abs()
    first, second = (torch.manual_seed(0) and fast(mean, deviation) for _ in range(2))
    assert torch.equal(first, second) and first.stride() == torch.normal(mean, deviation).stride()


def test_a_gradient():
    def fn(x):
        return F.glu(x, 1)

    x = channels_last(2, 4, 5, 3).requires_grad_()
    slope = torch.randn_like(fn(x))
    got, wanted = (torch.autograd.grad(run(x), x, slope) for run in (fuseline.compile(fn, strict=True), fn))
    harness.assert_same(got, wanted)
    harness.assert_same_strides(got, wanted)

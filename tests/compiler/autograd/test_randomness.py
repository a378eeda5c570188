"""Random ops: their distributions, their seeds, and their masks in the backward pass."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuseline
from fuseline.lowering.rules.random import RANDOM_BITS, SEEDS

COUNT = 1 << 18
SIGMAS = 5  # the seed is fixed, so these bounds cannot fail by chance on another day


def seeded(function, *args, seed=0):
    torch.manual_seed(seed)
    return function(*args)


def test_kernels_compute_the_reference_bits(check):
    check(lambda seed: RANDOM_BITS(seed, [5, 37]), *SEEDS(1, torch.device("cpu")), kernels=1)


def test_bits_look_independent_across_positions_and_seeds():
    (seed,) = SEEDS(1, torch.device("cpu"))
    draw = fuseline.compile(lambda seed: RANDOM_BITS(seed, [COUNT]), strict=True)
    words, position = draw(seed), torch.arange(COUNT)

    def assert_bytes_are_uniform(*parts):
        for part in parts:
            counts = torch.bincount(part & 255, minlength=256).double()
            chi_square = (counts - counts.mean()).square().sum() / counts.mean()
            assert abs(chi_square - 255) < SIGMAS * math.sqrt(2 * 255)

    def assert_unrelated(a, b):
        assert_bytes_are_uniform(*((a ^ b) >> shift for shift in (0, 8, 16, 24)))
        assert_bytes_are_uniform((a >> 24 & 240) | (b >> 28 & 15), (a - b) >> 24)

    assert_bytes_are_uniform(*(words >> shift for shift in range(0, 25, 4)))
    for bit in range(COUNT.bit_length() - 1):
        lower = position[position & 1 << bit == 0]
        assert_unrelated(words[lower], words[lower | 1 << bit])
    for lag in (1, 3, 384):
        assert_unrelated(words[lag:], words[:-lag])
    assert_unrelated(words, draw(*SEEDS(1, seed.device)))
    assert_unrelated(words, draw(seed + torch.tensor([0, 1, 0, 0]).int()))  # the positions past 2 ** 32
    repeats = COUNT - len(words.unique())
    assert 1 <= repeats <= 24  # 8 are expected


def test_distributions():
    def draw(x):
        return {
            "rand": torch.rand_like(x),
            "rand64": torch.rand(COUNT, dtype=torch.float64),
            "uniform": (x.clone().uniform_(-3, 5) + 3) / 8,
            "randn": torch.special.ndtr(torch.randn(COUNT)),
            "normal": torch.special.ndtr((torch.normal(x, 3.0) - 1) / 3),
            "normal_": torch.special.ndtr((x.clone().normal_(2, 0.5) - 2) * 2),
            "exponential": torch.exp(-2 * x.clone().exponential_(2)),
            "log_normal": torch.special.ndtr((x.clone().log_normal_(2, 0.5).log() - 2) * 2),
            "cauchy": ((x.clone().cauchy_(2, 3) - 2) / 3).atan() / math.pi + 0.5,
            "geometric": (1 - 1e-4) ** x.clone().geometric_(1e-4).double(),
            "rrelu": -F.rrelu(-x, 1, 2, training=True) - 1,
            "randint": (torch.randint(-500, 9500, (COUNT,)) + 500.5) / 10000,
        }

    samples = fuseline.compile(draw, strict=True)(torch.ones(COUNT))
    even = (torch.arange(COUNT, dtype=torch.float64) + 0.5) / COUNT
    for name, sample in samples.items():
        assert (sample.sort().values - even).abs().max() < 2.2 / math.sqrt(COUNT), name  # Kolmogorov's test
    correlations = torch.stack(list(samples.values())).corrcoef() - torch.eye(len(samples))
    assert correlations.abs().max() < SIGMAS / math.sqrt(COUNT)
    assert (samples["rand64"] * 2**32).frac().any()


@pytest.mark.parametrize(("target", "rows"), [("cpp", 1 << 15), ("triton", 1 << 9)])
def test_categories_are_drawn_by_their_weights(target, rows):
    def draw(weights):
        return (
            weights.multinomial(2),
            weights.multinomial(2, True),
            weights[0].multinomial(len(weights), True),
        )

    shares = torch.tensor([0.5, 0, 0.125, 0.375, 0])
    fast = fuseline.compile(draw, strict=True, target=target)
    distinct, repeating, lone = fast(shares.repeat(rows, 1) * 7)
    second = (shares / (1 - shares)) @ (shares * (1 - torch.eye(5)))
    for drawn, expected in (
        (distinct[:, 0], shares),
        (distinct[:, 1], second),
        (repeating[:, 1], shares),
        (lone, shares),
    ):
        found = drawn.bincount(minlength=5) / rows
        assert ((found - expected).abs() <= SIGMAS * (expected / rows).sqrt()).all()
    assert (distinct[:, 0] != distinct[:, 1]).all()
    assert (repeating[:, 0] == repeating[:, 1]).any()


@pytest.mark.parametrize("weights", [[1, -1.0], [1, math.nan], [1, math.inf], [0, 0.0]])
def test_weights_that_are_no_distribution_are_refused(weights):
    for count, replacement in ((1, False), (3, True)):
        with pytest.raises(RuntimeError, match="multinomial: probabilities"):
            fuseline.compile(torch.multinomial, strict=True)(
                torch.tensor([[1, 2], weights]), count, replacement
            )


def test_a_random_slope_is_its_own_gradient():
    x = torch.randn(5, 37).t().requires_grad_()
    for create_graph in (False, True):
        y = fuseline.compile(lambda x: F.rrelu(x, training=True) + F.rrelu(x), strict=not create_graph)(x)
        assert_close(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0] * x, y)


def test_ranges_rates_and_layouts():
    def draw(x):
        return (
            torch.rand_like(x, dtype=torch.bfloat16),
            torch.randint_like(x, 3),
            torch.bernoulli(x * 0.25),
            x.clone().bernoulli_(0.9),
            x.clone().bernoulli_(1.0),
            F.dropout(x, 0.25),
            F.dropout(x, 1.0),
        )

    x = torch.ones(256, 256).t()
    results = fuseline.compile(draw, strict=True)(x)
    assert results[0].max() < 1
    assert results[0].stride() == results[5].stride() == x.stride()
    for ours, eagers in zip(results, draw(x), strict=True):
        assert ours.dtype == eagers.dtype
        assert_close(ours.aminmax(), eagers.aminmax(), atol=1e-2, rtol=0)
        assert abs(ours.double().mean() - eagers.double().mean()) < 0.02


@pytest.mark.parametrize("target", ["cpp", "triton"])
def test_dropout_follows_the_seed_and_its_gradient_has_its_mask(target):
    fast = fuseline.compile(lambda x: (F.dropout(x, 0.5), F.dropout(x, 0.5)), strict=True, target=target)
    x = torch.ones(7, 45, requires_grad=True)
    first, second = seeded(fast, x)
    assert not first.equal(second)
    assert not first.equal(fast(x)[0])
    assert not first.equal(seeded(fast, x, seed=1)[0])
    with torch.no_grad():
        assert_close(seeded(fast, x), (first, second))
    assert max(saved.numel() for saved in first.grad_fn.saved_tensors) <= 4
    (first + 3 * second).sum().backward()
    assert_close(x.grad, first + 3 * second)


def test_numbers_do_not_depend_on_symbolic_sizes():
    def function(x):
        return F.dropout(x, 0.3) * torch.randint(len(x), x.shape)

    x = torch.ones(9, 5, requires_grad=True)
    static, symbolic = (fuseline.compile(function, strict=True, dynamic=dynamic) for dynamic in (False, True))
    result = seeded(symbolic, x)
    assert_close(result, seeded(static, x))
    assert_close(torch.autograd.grad(result.sum(), x)[0], result)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpointing_keeps_the_masks(reentrant, is_inside):
    def block(x):
        return F.dropout(F.dropout(x, 0.5).square(), 0.5).square()

    def twice(block, x):
        return checkpoint(block, checkpoint(block, x, use_reentrant=reentrant), use_reentrant=reentrant)

    x = torch.ones(4096, requires_grad=True)
    if is_inside:
        y = fuseline.compile(lambda x: twice(block, x), strict=True)(x)
    else:
        y = twice(fuseline.compile(block, strict=True), x)
    y.sum().backward()
    assert y.any()
    assert_close(x.grad, 16 * y)


def test_a_checkpoint_keeps_what_pytorch_drew():
    def function(x):
        return checkpoint(lambda x: F.dropout(x, 0.5).square(), x, use_reentrant=False)

    x = torch.ones(50, requires_grad=True)
    y = fuseline.compile(function, deny_ops="dropout")(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


def test_equal_layers_share_their_kernel():
    def layers(x):
        return [F.dropout(part, 0.1) for part in x]

    report = fuseline.explain(layers, [torch.ones(64), torch.ones(64)])
    assert not report.fallbacks
    assert len({kernel.ir for kernel in report.kernels}) == 1


def test_what_pytorch_must_refuse_is_left_to_it():
    with pytest.raises(RuntimeError):
        fuseline.compile(lambda x: x.clone().uniform_(2, 1))(torch.ones(3))


def test_denying_random_ops_gives_eagers_numbers():
    def function(x):
        torch.rand(3)  # nothing reads it, but it moves the generator
        y = F.dropout(x.transpose(1, 2), 0.2) + torch.randn(4)
        y = F.scaled_dot_product_attention(y, y, y, dropout_p=0.3)
        return F.dropout2d(F.scaled_dot_product_attention(y, y, y), 0.5) * torch.empty(4).uniform_()

    x, results = torch.randn(2, 3, 5, 4, requires_grad=True), []
    for run in (fuseline.compile(function, deny_ops="random"), function):
        torch.manual_seed(0)
        results.append((y := run(x), torch.autograd.grad(y.sum(), x), torch.rand(1)))
    assert_close(*results)

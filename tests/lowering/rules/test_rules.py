"""Ops beyond the common ones, with their gradients, and with what the catalogues' samples lack: ties, NaNs,
long rows, bad indices and sizes that vary."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check_interpreted, lowered, sample

import fuseline
from fuseline.ir.interpreter import interpret

NAN, INF = math.nan, math.inf


def with_gradients(fn):
    """The function, and the gradients of its floating-point arguments, as one forward graph."""

    def both(*inputs):
        places = [at for at, tensor in enumerate(inputs) if tensor.is_floating_point()]

        def of_floats(*floats):
            return fn(*(floats[places.index(at)] if at in places else x for at, x in enumerate(inputs)))

        result, pull_back = torch.func.vjp(of_floats, *(inputs[at] for at in places))
        return result, pull_back(torch.arange(result.numel()).view(result.shape).to(result.dtype).cos())

    return both


def labels(high, *shape):
    return torch.randint(high, shape)


def bags(mode, table, ids, **options):
    return F.embedding_bag(ids, table, torch.arange(4) ** 2 // 2 * 2, mode=mode, padding_idx=2, **options)


def grid(mode, padding, x, points):
    return F.grid_sample(x, points, mode, padding, align_corners=padding == "border")


def resize(mode, size, x):
    return F.interpolate(x, size, mode=mode, antialias=True)


# Each function, and what makes its inputs from a length that may vary.
DIFFERENTIABLE = {
    "scatter_mean": (
        lambda x, i, y: x.scatter_reduce(1, i, y, "mean", include_self=False),
        lambda n: (sample(3, n), labels(n, 3, 6), sample(3, 6)),
    ),
    "index_max": (
        lambda x, i, y: x.index_reduce(0, i, y, "amax", include_self=False),
        lambda n: (sample(5, n), labels(5, 4), sample(4, n)),
    ),
    "masked_scatter": (torch.masked_scatter, lambda n: (sample(3, n), sample(n) > 0, sample(n, 4))),
    "take": (torch.take, lambda n: (sample(n, 3).t(), labels(n, 2, 4) - 3)),
    "diagonal": (lambda x: x.diagonal(-1, 2, 0) * 2, lambda n: (sample(4, 2, n),)),
    "unfold": (lambda x: F.unfold(x, (2, 3), (2, 1), 1, (1, 2)), lambda n: (sample(2, 2, 5, n),)),
    "windows": (lambda x: x.unfold(1, 3, 2) * 2, lambda n: (sample(2, n),)),
    "sort": (lambda x: x.sort(descending=True, stable=True).values, lambda n: (sample(3, n).round(),)),
    "topk": (lambda x: x.topk(3, 0).values, lambda n: (sample(n, 3).round(),)),
    "kthvalue": (lambda x: x.kthvalue(4).values, lambda n: (sample(3, n).round(),)),
    "median": (lambda x: x.median(0).values, lambda n: (sample(n, 3).round(),)),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), lambda n: (sample(3, n) * 3,)),
    "bag_mean": (partial(bags, "mean"), lambda n: (sample(6, n), labels(6, 11))),
    "bag_max": (partial(bags, "max"), lambda n: (sample(6, n), labels(6, 11))),
    "bag_weighted": (
        lambda table, ids, weights: bags("sum", table, ids, per_sample_weights=weights),
        lambda n: (sample(6, 5), labels(6, n), sample(n)),
    ),
    "cdist": (lambda a, b: torch.cdist(a, b, 1.5), lambda n: (sample(2, 3, n), sample(2, 4, n))),
    "pdist": (F.pdist, lambda n: (sample(n, 3),)),
    "multi_margin": (partial(F.multi_margin_loss, p=2), lambda n: (sample(4, n), labels(n, 4))),
    "multilabel_margin": (F.multilabel_margin_loss, lambda n: (sample(4, n), labels(5, 4, n) - 1)),
    "grid_cubic": (
        partial(grid, "bicubic", "reflection"),
        lambda n: (sample(2, 2, 4, n), sample(2, 3, n, 2)),
    ),
    "grid_volume": (
        partial(grid, "bilinear", "border"),
        lambda n: (sample(1, 2, 3, 4, n), sample(1, 2, 2, n, 3)),
    ),
    "antialias_linear": (partial(resize, "bilinear", (3, 4)), lambda n: (sample(1, 2, 10, n),)),
    "antialias_cubic": (partial(resize, "bicubic", (13, 4)), lambda n: (sample(1, 2, 5, n),)),
    "fractional_pool": (
        lambda x, phases: F.fractional_max_pool2d(x, 2, (3, 4), _random_samples=phases / 8),
        lambda n: (sample(1, 2, 7, n), labels(8, 1, 2, 2)),
    ),
    "bilinear": (F.bilinear, lambda n: (sample(n, 3), sample(n, 4), sample(5, 3, 4), sample(5))),
    "addbmm": (partial(torch.addbmm, alpha=2), lambda n: (sample(4), sample(3, n, 5), sample(3, 5, 4))),
    "lgamma": (torch.lgamma, lambda n: (sample(n) * 3,)),
}
QUICK = ("scatter_mean", "sort", "topk", "bag_mean", "logcumsumexp")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep) for name in DIFFERENTIABLE]
)
def test_values_and_gradients(check, name):
    fn, inputs = DIFFERENTIABLE[name]
    check(with_gradients(fn), *inputs(19), strides=False)


@pytest.mark.sweep
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_sizes_that_vary(name):
    fn, inputs = DIFFERENTIABLE[name]
    fast = fuseline.compile(fn, dynamic=True, strict=True)
    for length in (19, 9, 33):
        given = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in inputs(length)]
        floats = [tensor for tensor in given if tensor.requires_grad]
        actual, expected = fast(*given), fn(*given)
        slope = torch.randn_like(expected)
        assert_same(*((y, torch.autograd.grad(y, floats, slope)) for y in (actual, expected)))


def awkward(dtype=torch.float32):
    return torch.tensor([1, NAN, -0.0, 0, INF, 1, -INF, NAN, -3, 1e-40, 0, -2.5e30, 1], dtype=dtype)


def test_ties_and_nans_are_ordered_as_in_eager(check):
    def ordered(x):
        return x.sort(), x.argsort(descending=True), x.median(0), x.nanmedian(0)

    check(ordered, awkward(), exact=True)


def test_searching(check):
    def searches(row, x):
        return torch.searchsorted(row, x), torch.bucketize(x, row, right=True, out_int32=True)

    check(searches, sample(300).round().sort().values, awkward(), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_encodings(check, dtype):
    whole = torch.int32 if dtype == torch.float32 else torch.int64

    def encoded(x, y):
        return x.signbit(), x.frexp(), x.nextafter(y), (x.view(whole) & -256).view(dtype) * 2, x.fmax(y)

    check(encoded, awkward(dtype), awkward(dtype).flip(0), exact=True)


def test_a_view_of_another_type_that_is_returned_shares_its_memory():
    x, bits = fuseline.compile(lambda x: (y := x + 1, y.view(torch.int32)))(sample(4))
    bits.zero_()
    assert not x.any()


@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_a_rounded_quotient_in_half_precision(check, mode):
    x = (torch.arange(1, 200) / 2).bfloat16()
    check(
        lambda a, b: (a.div(b, rounding_mode=mode), a.div(0.3, rounding_mode=mode)),
        x,
        x.flip(0) / 37,
        exact=True,
    )


def test_a_margin_that_is_just_met_has_no_gradient():
    x, target = torch.tensor([2.0, 1.0, 1.5], requires_grad=True), torch.tensor([0, -1, -1])

    def losses(x):
        return F.multilabel_margin_loss(x, target, reduction="none") + F.multi_margin_loss(x, target[0])

    assert_same(
        *((y := f(x), torch.autograd.grad(y, x)) for f in (fuseline.compile(losses, strict=True), losses))
    )


def test_a_row_under_a_mask(check):
    def assign(x, mask, row):
        y = x * 2
        y[mask] = row
        return y

    check(assign, sample(4, 3, 5), sample(4, 3) > 0, sample(5), exact=True)


def test_truth_values_accumulate():
    def accumulate(x, i, y):
        return x.scatter_add(0, i, y), x.scatter_reduce(0, i, y, "prod", include_self=False)

    check_interpreted(accumulate, sample(9) > 1, labels(9, 9), sample(9) > 0)


def test_lists_of_tensors(check):
    def step(a, b):
        scaled = torch._foreach_mul([a, b], [2.0, 3.0])
        torch._foreach_addcmul_(scaled, [a, b], [a, b], value=0.5)
        return scaled, torch._foreach_norm(torch._foreach_maximum(scaled, 0.0))

    check(step, sample(3, 5), sample(7))


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda i: F.embedding_bag(i, torch.ones(4, 2), torch.arange(2)), [0, 3, 1], [0, 4, 1]),
        (lambda i: F.multi_margin_loss(torch.ones(3, 4), i), [0, 3, 1], [0, 4, 1]),
        (lambda i: torch.ones(3).masked_scatter(i > 0, torch.zeros(2)), [0, 3, 1], [1, 4, 1]),
    ],
)
def test_a_bad_index_raises(fn, good, bad):
    fast = fuseline.compile(fn, strict=True)
    assert_same(fast(torch.tensor(good)), fn(torch.tensor(good)))
    with pytest.raises(IndexError):
        fast(torch.tensor(bad))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name",
    [
        *("erfcx", "log_ndtr", "erfinv", "ndtri", "i0", "i0e", "i1", "i1e", "digamma", "spherical_bessel_j0"),
        *("modified_bessel_k0", "modified_bessel_k1"),
        *("scaled_modified_bessel_k0", "scaled_modified_bessel_k1"),
    ],
)
def test_special_functions_over_their_whole_range(name, dtype):
    sizes = torch.cat([torch.logspace(-30, 30, 121), torch.linspace(0, 1, 99), torch.linspace(1, 80, 400)])
    x = torch.cat([sizes, -sizes, 1 - sizes, torch.tensor([INF, -INF, NAN])]).to(dtype)
    function = getattr(torch.special, name)
    (actual,), expected = interpret(lowered(function, x)[0], x), function(x.double()).to(dtype)
    is_judged = ~(function(x).isnan() ^ expected.isnan())
    tolerance, near_zeros = (5e-6, 1e-6) if dtype == torch.float32 else (1e-12, 1e-13)
    floor = near_zeros if name in ("digamma", "spherical_bessel_j0") else torch.finfo(dtype).tiny
    torch.testing.assert_close(
        actual[is_judged], expected[is_judged], rtol=tolerance, atol=floor, equal_nan=True
    )

"""The CPU's matmul driver: packed weights, operands that are filled, and the sharing of tasks."""

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import Weighted, assert_same, channels_last, on_threads, sample

import fuseline
from fuseline.runtime import host


def scaled(*shape, dtype=torch.float32):
    return (sample(*shape) / sample(*shape)[0].numel() ** 0.5).to(dtype)


def check_frozen(fn, weights, *calls, **options):
    """Gives the source of each kernel."""
    model = Weighted(fn, *weights).eval()
    fast = fuseline.compile(model, freeze=True, strict=True, **options)
    with torch.no_grad():
        for inputs in calls:
            assert_same(fast(*inputs), model(*inputs))
        return [kernel.source for kernel in fuseline.explain(fast, *calls[0]).kernels]


@pytest.mark.parametrize(
    ("dtype", "columns", "access"),
    [
        (torch.float32, 144, "PANELS"),
        (torch.float32, 203, "PANELS"),
        (torch.float64, 70, "PANELS"),
        (torch.bfloat16, 96, "BF16_PANELS"),
        (torch.bfloat16, 203, "BF16_PANELS"),
        (torch.float16, 24, "F16_PANELS"),
    ],
)
def test_packed_weights_serve_any_number_of_rows(dtype, columns, access):
    calls = [(sample(rows, 333, dtype=dtype),) for rows in (13, 2, 3, 4, 5, 7, 49, 300)]
    (source,) = check_frozen(F.linear, [scaled(columns, 333, dtype=dtype)], *calls, dynamic=True)
    assert f"Access::{access}" in source


def test_a_weight_is_packed_on_either_side_and_in_batches():
    weights = scaled(70, 40), scaled(3, 40, 50) * 7
    sources = check_frozen(lambda x, y, a, b: (a @ x, y @ b), weights, (sample(40, 21), sample(3, 1, 40)))
    assert ["Access::PANELS" in source for source in sources] == [True, True]


def test_packed_siblings_are_one_kernel():
    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    (source,) = check_frozen(gated, [scaled(100, 150), scaled(100, 150)], (sample(9, 150),))
    assert source.count("Access::PANELS") == 2


def test_a_matrix_that_is_one_panel_as_it_lies_is_not_copied():
    columns = host.cpu().vector_bytes // 2
    (kernel,) = harness.check(torch.matmul, sample(3, 21, 50), sample(3, 50, columns), kernels=1).kernels
    assert f"panels{columns}(" in kernel.ir and "Access::PANELS" in kernel.source


def test_a_sibling_that_moves_to_other_axes_forgets_its_format():
    def siblings(x, grouped, plain):
        return x[None] @ grouped, x @ plain

    check_frozen(siblings, [scaled(2, 40, 48), scaled(40, 96)], (sample(21, 40),))


@pytest.mark.parametrize("transposed", [False, True])
def test_joined_weights_are_read_where_they_lie(check, transposed):
    def product(x, *pieces):
        return x @ (torch.cat(pieces, 1) if transposed else torch.cat(pieces).t())

    pieces = [scaled(rows, 90) for rows in ((100, 100, 100) if transposed else (150, 5, 70))]
    pieces = [piece.t().contiguous() if transposed else piece for piece in pieces]
    report = check(product, sample(7, 90), *pieces, more=[(sample(290, 90), *pieces)], kernels=1)
    assert "Access::COMPUTED" not in report.kernels[0].source


CONVOLUTIONS = {
    "few_channels": ((2, 5, 23, 19), (20, 5, 7, 7), {"stride": 2, "padding": 3}),
    "deep": ((1, 160, 7, 9), (70, 160, 3, 3), {"stride": 2, "padding": 1}),
    "prime_channels": ((2, 67, 6, 5), (33, 67, 3, 2), {"padding": (2, 1), "dilation": (2, 1)}),
    "strided_points": ((2, 24, 21, 21), (16, 24, 1, 1), {"stride": 2}),
    "grouped": ((2, 40, 9, 9), (36, 20, 5, 5), {"padding": 2, "groups": 2}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_windows_are_filled(check, name):
    shape, filters, settings = CONVOLUTIONS[name]
    x, weight = channels_last(*shape), scaled(*filters)
    check(lambda x, w: F.conv2d(x, w, **settings), x, weight)
    sources = check_frozen(lambda x, w: F.conv2d(x, w, **settings), [weight], (x,))
    assert any("Access::PANELS" in source for source in sources)


def test_results_do_not_depend_on_who_takes_a_task():
    fast = fuseline.compile(lambda x, w: (x @ w.t(), w @ x[:5].t()), strict=True)
    inputs = sample(300, 700), sample(200, 700)
    results = on_threads(lambda: fast(*inputs), (1, 2, 7))
    assert_same(results[1:], results[:1] * 2, exact=True)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("is_computed", [False, True])
def test_random_shapes(dtype, flips, is_computed):
    def products(a, b, c):
        a, b, c = (matrix.relu() if is_computed else matrix for matrix in (a, b, c))
        return a @ b, a @ c

    def operand(rows, columns, is_flipped):
        return sample(columns, rows, dtype=dtype).t() if is_flipped else sample(rows, columns, dtype=dtype)

    fast = fuseline.compile(products, strict=True, dynamic=True)
    for at in range(60):
        rows, depth, columns = (2 ** (1 + torch.rand(3) * torch.tensor([9, 11, 9]))).int().tolist()
        rows, depth, columns = (rows, depth, columns) if at else (5, 7, 11)
        inputs = [operand(rows, depth, flips[0]) / depth**0.5]
        inputs += [operand(depth, columns, flips[1]) for _ in range(2)]
        assert_same(fast(*inputs), products(*inputs))


def test_the_gradient_of_a_filter_fills_windows_across_the_depth(check):
    def gradient(dy, x, w):
        settings = [2, 2], [1, 1], [1, 1], False, [0, 0], 1
        return torch.ops.aten.convolution_backward(dy, x, w, None, *settings, [False, True, False])[1]

    weight = channels_last(20, 32, 3, 3)
    check(gradient, channels_last(3, 20, 10, 9) / 16, channels_last(3, 32, 20, 18), weight, kernels=1)


@pytest.mark.parametrize("rows", [1, 2])
def test_few_rows_stream_through_a_wide_matrix(rows):
    def products(x, a, b):
        return (x.relu() @ a).tanh() * (x.relu() @ b), a.t() @ x.t()

    x, a, b = sample(rows, 1043) / 32, sample(1043, 1001), sample(1043, 1001)
    a[5, -1], x[0, 1042] = torch.inf, 0
    harness.check(products, x, a, b)
    fast = fuseline.compile(torch.mm, strict=True)
    first, *others = on_threads(lambda: fast(x, b))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_row_reads_halves_as_they_lie(dtype):
    x, w = sample(1, 270, dtype=dtype) / 16, sample(270, 270, dtype=dtype)
    assert "sum(" in harness.check(lambda x, w: (x @ w, x @ w.t()), x, w).kernels[0].ir


@pytest.mark.parametrize(
    ("depth", "dtype"), [(8193, torch.float32), (16384, torch.float64), (9000, torch.bfloat16)]
)
def test_a_long_depth_is_split_among_threads(depth, dtype):
    x, y = (sample(depth, 5).round().to(dtype) for _ in range(2))
    report = harness.check(lambda x, y: (x.t() @ y).relu(), x, y, exact=True)
    assert any(f"sweep j0 < {depth // 8192 * 4}:" in kernel.ir for kernel in report.kernels)


def test_threads_share_the_rows_of_a_wide_matrix_that_meets_a_vector():
    report = harness.check(
        lambda x, w: (x @ w).relu(), sample(300).round(), sample(300, 1030).round(), exact=True
    )
    assert any("sweep j0 < 4:" in kernel.ir for kernel in report.kernels)


def test_a_small_filters_gradient_is_split_by_samples():
    def gradient(y, x, weight):
        settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [False, True, False]
        return torch.ops.aten.convolution_backward(y, x, weight, None, *settings)[1]

    inputs = sample(5, 6, 41, 43).round(), sample(5, 2, 41, 43).round(), sample(6, 2, 3, 3)
    report = harness.check(gradient, *inputs, exact=True)
    assert any("sweep j0 < 4:" in kernel.ir for kernel in report.kernels)

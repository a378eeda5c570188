"""precision="fast" on the CPU: products whose operands are rounded to blocks of 16 bits."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from harness import (
    Weighted,
    assert_close_enough,
    assert_same,
    channels_last,
    check_rounded,
    layouts,
    on_threads,
    sample,
)
from torch import nn
from torch.export import Dim
from training import kernels_of, leaves

import fuseline
from fuseline.diagnostics.verify import reference
from fuseline.runtime import host

pytestmark = pytest.mark.skipif(not host.cpu().has_fast_int16, reason="this CPU gains nothing by rounding")
FROZEN_OR_NOT = pytest.mark.parametrize("freeze", [True, False], ids=["frozen", "unfrozen"])
INF, NAN = torch.inf, torch.nan


@FROZEN_OR_NOT
@pytest.mark.parametrize(("columns", "depth"), [(144, 256), (203, 333)])
def test_any_number_of_rows(freeze, columns, depth):
    calls = [(sample(rows, depth),) for rows in (67, 2, 3, 5, 7, 13, 300, 0)]
    weights = sample(columns, depth), sample(columns)
    (kernel,) = check_rounded(
        lambda *args: F.linear(*args).relu(), weights, *calls, freeze=freeze, dynamic=True
    )
    assert ("ROUNDED_PANELS" in kernel.source) == freeze


def test_frozen_weights_serve_one_row():
    check_rounded(F.linear, [sample(70, 130)], (sample(1, 130),))


def test_operands_in_any_layout():
    a, b = sample(2, 67, 131), sample(2, 131, 70)
    for pair in [
        (a.mT.contiguous().mT, b),
        (a, b.mT.contiguous().mT),
        *zip(layouts(a), layouts(b), strict=True),
    ]:
        check_rounded(torch.bmm, [], pair, dynamic=False)


def test_computed_operands_and_a_transposed_result():
    def product(a, b, c):
        return (torch.cat([a, c]).relu() @ (b * 2)).t().contiguous()

    check_rounded(product, [], (sample(41, 300), sample(300, 77), sample(30, 300)))


def test_a_symbolic_depth():
    calls = [(sample(depth, 70), sample(depth, 66)) for depth in (200, 2, 129, 9001)]
    check_rounded(lambda a, b: a.t() @ b, [], *calls, dynamic=True)


@FROZEN_OR_NOT
def test_a_depth_that_is_staged_in_parts(freeze):
    check_rounded(F.linear, [sample(130, 9001)], (sample(150, 9001),), freeze=freeze)


@FROZEN_OR_NOT
def test_siblings_share_a_kernel(freeze):
    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    weights = sample(100, 130) / 11, sample(100, 130)
    assert len(check_rounded(gated, weights, (sample(70, 130),), freeze=freeze)) == 1


@FROZEN_OR_NOT
@pytest.mark.parametrize(
    ("convolve", "image", "filters"),
    [
        (F.conv2d, sample(2, 70, 9, 11), (80, 70, 1, 1)),
        (lambda x, w: F.conv2d(x, w, stride=2, padding=1), channels_last(2, 48, 17, 19), (72, 48, 3, 3)),
        (lambda x, w: F.conv1d(x, w, padding=2, groups=2), sample(3, 100, 37), (130, 50, 5)),
        (lambda x, w: F.conv_transpose2d(x, w, stride=2), sample(1, 70, 9, 11), (70, 65, 2, 2)),
    ],
    ids=["pointwise", "strided", "grouped", "transposed"],
)
def test_convolution(freeze, convolve, image, filters):
    check_rounded(convolve, [sample(*filters)], (image,), freeze=freeze)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (F.linear, [(150, 70), (130, 70)]),
        (lambda x, w: F.conv2d(x, w, stride=2, padding=1), [(2, 64, 17, 19), (72, 64, 3, 3)]),
    ],
    ids=["linear", "convolution"],
)
def test_gradients(fn, shapes):
    inputs, fast = leaves(*shapes), fuseline.compile(fn, strict=True, precision="fast")
    slope = sample(*fn(*inputs).shape)
    assert_close_enough(*(torch.autograd.grad(run(*inputs), inputs, slope) for run in (fast, fn)))
    assert sum("rounded(" in kernel.ir for kernel in kernels_of(fast, *inputs)[1]) >= 2


@FROZEN_OR_NOT
def test_no_sum_overflows(freeze):
    """Parallel blocks reach the bound of Cauchy-Schwarz."""
    x = torch.cat([torch.ones(1, 256), torch.eye(256)[:2], sample(67, 256)])
    check_rounded(F.linear, [torch.cat([x, -x])], (x,), freeze=freeze)


def test_frozen_weights_make_up_for_badly_scaled_channels():
    scales = torch.logspace(-5, 5, 300)[torch.randperm(300)]
    x, weight = sample(70, 300) * scales, sample(80, 300) / scales
    x[:, 7], weight[:, 7] = 1e30, 0
    check_rounded(F.linear, [weight], (x,))


def test_layers_share_a_weight_with_other_siblings():
    def layers(x, first, second):
        y = F.linear(F.linear(x, first).tanh(), first)
        return F.linear(y, second * 2) + F.linear(y, first)

    check_rounded(layers, [sample(130, 130) / 22, sample(130, 130)], (sample(9, 130),))


def results_of(x, weight, freeze):
    model = Weighted(F.linear, weight).eval()
    with torch.no_grad():
        actual = fuseline.compile(model, freeze=freeze, strict=True, precision="fast")(x)
    return actual, F.linear(x.double(), weight.double())


@FROZEN_OR_NOT
def test_zeros_stay_zeros(freeze):
    x, weight = sample(70, 300), sample(80, 300)
    x[3], weight[5], x[7, ::2], weight[9, 1::2] = 0, 0, 0, 0
    actual, expected = results_of(x, weight, freeze)
    assert torch.equal(actual == 0, expected == 0)
    assert not actual[expected == 0].signbit().any()


@FROZEN_OR_NOT
def test_nan_and_infinity_reach_what_they_reach_in_float32(freeze):
    x, weight = sample(70, 300), sample(200, 300)
    x[1, 5], x[2, 140], x[3, 299], x[4, 7], x[4, 8], x[5, 200], x[6, 200] = NAN, INF, -INF, INF, INF, 0, 1e-20
    weight[1, 9], weight[2, 200], weight[3, 140], weight[4, 140] = NAN, -INF, 0, 1e-20
    weight[190, 130], weight[190, 131] = INF, INF
    actual, expected = results_of(x, weight, freeze)
    assert_same(*(y.float().masked_fill(y.isfinite(), 0) for y in (actual, expected)), exact=True)
    assert_close_enough(*(y.nan_to_num(0, 0, 0) for y in (actual, expected)))


@FROZEN_OR_NOT
@pytest.mark.parametrize("is_swapped", [False, True])
def test_very_large_and_very_small_values(freeze, is_swapped):
    """Each row and each column has a scale of its own."""
    wide, narrow = torch.logspace(-37, 37, 70)[:, None], torch.logspace(-1, -0.5, 70)[:, None]
    scales = (narrow, wide) if is_swapped else (wide, narrow)
    for rows, columns in (scales, (wide, 1 / wide)):
        x, weight = sample(70, 300) * rows, sample(70, 300) * columns
        actual, expected = results_of(x, weight, freeze)
        size = rows.double() * columns.double().t() * 300**0.5
        is_normal = (size > 1e-36) & (size < 5e37)
        assert ((actual - expected) / size)[is_normal].abs().max() < 1e-3
        assert not actual[expected.abs() > 1e39].isfinite().any()


@FROZEN_OR_NOT
def test_threads_do_not_change_the_result(freeze):
    x, model = sample(301, 700), Weighted(F.linear, sample(200, 700)).eval()
    x[17, 300] = 1e30
    fast = fuseline.compile(model, freeze=freeze, strict=True, precision="fast")
    with torch.no_grad():
        first, *others = on_threads(lambda: fast(x))
    assert all(torch.equal(first, other) for other in others)


def test_small_products_and_float64_stay_exact():
    def products(a, b):
        return a[:, :9] @ b[:9], a @ b[:, :9], a.double() @ b.double()

    inputs = sample(70, 130), sample(130, 80)
    fast, full = (fuseline.compile(products, precision=precision)(*inputs) for precision in ("fast", "full"))
    assert_same(fast, full, exact=True)


def is_rounded(fast, x):
    with torch.no_grad():
        return "rounded(" in fuseline.explain(fast, x).kernels[0].ir


def test_the_argument_decides_and_then_the_environment(monkeypatch):
    model, x = nn.Linear(130, 80), sample(70, 130)
    assert not is_rounded(fuseline.compile(model), x)
    assert is_rounded(pickle.loads(pickle.dumps(fuseline.compile(model, precision=" Fast"))), x)
    monkeypatch.setenv("FUSELINE_PRECISION", "fast")
    assert is_rounded(fuseline.compile(model), x)
    assert not is_rounded(fuseline.compile(model, precision="full"), x)
    monkeypatch.setenv("FUSELINE_PRECISION", "half")
    with pytest.raises(fuseline.Error, match='FUSELINE_PRECISION must be "full" or "fast"'):
        fuseline.compile(model)(x)
    with pytest.raises(fuseline.Error, match='precision must be "full" or "fast"'):
        fuseline.compile(model, precision=16)


@FROZEN_OR_NOT
def test_verify_allows_the_rounding(freeze, monkeypatch):
    model, x = nn.Sequential(nn.Linear(130, 80), nn.GELU()).eval(), sample(70, 130)
    x[:, 3] *= 1000
    fast = fuseline.compile(model, freeze=freeze, precision="fast", verify=True)
    with torch.no_grad():
        fast(x)
        monkeypatch.setitem(reference._STAND_INS, torch.ops.aten.gelu.default, lambda x: F.gelu(x) * 1.05)
        with pytest.raises(fuseline.Error, match="disagrees with PyTorch"):
            fast(x)


@torch.no_grad()
def test_a_saved_model_has_half_the_weights(tmp_path):
    model, x = nn.Linear(512, 384).eval(), sample(9, 512)
    fuseline.export(model, tmp_path / "model", (x,), dynamic_shapes=({0: Dim("rows")},), precision="fast")
    saved = fuseline.load(tmp_path / "model")
    for rows in (x[:1], sample(70, 512)):
        assert_close_enough(saved(rows), model(rows))
    (weights,) = (tmp_path / "model").glob("weights*")
    assert weights.stat().st_size < 0.55 * model.weight.nbytes

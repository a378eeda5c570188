"""Complex arithmetic as pairs of reals: values, views, gradients, and what stays in PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, sample
from torch.utils._pytree import tree_leaves

import fuseline
from fuseline.plan.plan import Call
from fuseline.runtime import launch


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def test_rotary_in_complex_numbers(check):
    def rotate(x, turns):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)

    def inputs(length):
        return sample(3, length, 16), torch.polar(torch.ones(length, 8), sample(length, 8))

    check(rotate, *inputs(19), more=[inputs(7)], kernels=1)


def arithmetic(z, w, x):
    return (
        (z + w, z - 2j, 1 - z, torch.add(z, x, alpha=1 + 1j), z * w, z * x, z / w, x / w, z / 3, -z),
        (
            z.abs(),
            z.angle(),
            z.sgn(),
            z**2,
            z**-1,
            z == w,
            z.isnan(),
            torch.polar(x, x),
            torch.complex(x, x[0]),
        ),
    )


def functions(z, w, x):
    names = ("exp", "expm1", "log", "sqrt", "rsqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "sigmoid")
    names += ("log1p", "log2", "log10", "var", "std")
    return (
        [getattr(z, name)() for name in names],
        torch.lerp(z, w, 0.3),
        z**w,
        z**1.5,
        2**w,
        torch.exp(1j * x),
    )


def movement(z, w, x):
    rows = torch.tensor([2, 0, 2], device=z.device)
    written = torch.zeros_like(z)
    written[1:, ::2] = z[:-1, ::2] * 2
    return (
        (z.sum(0), z.mean(), z.cumsum(1), torch.cat([z, x]), z.flip(0), z[rows], z.t().contiguous(), written),
        (
            torch.where(x > 0, z, 1j),
            F.pad(z, (1, 2)),
            z.to(torch.complex128),
            torch.ones_like(z),
            z.norm(dim=1),
        ),
    )


def views(z, w, x):
    halves = (z * w).chunk(2, 1)
    return (
        (z.real * z.imag, z.conj() * w, z.conj().imag + 1, z.mH[1:] * 2, halves[0][:, :2] + halves[1][:, :2]),
        (z.conj().resolve_conj(), (z + 1).conj(), (z * 2)[1].imag, torch.view_as_real(z.t())[2] * 2),
    )


def products(z, w, x):
    rows = torch.tensor([2, 0, 2], device=z.device)
    added = torch.baddbmm(z[:, :3], z[None], z.mT[None], beta=2j), z.index_add(0, rows, z, alpha=1j)
    return (
        added,
        torch.vdot(w, z[0]),
        z @ z.mH,
        z @ w,
        torch.einsum("ij,kj->ijk", z, z),
        F.linear(z, z, z[:, 0]),
    )


KINDS = [arithmetic, functions, movement, views, products]


def operands(length, dtype=torch.complex64):
    return (
        numbers(3, length, dtype=dtype),
        numbers(length, dtype=dtype),
        sample(3, length, dtype=dtype.to_real()),
    )


@pytest.mark.parametrize("fn", KINDS)
def test_values(check, fn):
    check(fn, *operands(19))


@pytest.mark.parametrize(
    "fn", [pytest.param(fn, marks=() if fn is views else pytest.mark.sweep) for fn in KINDS]
)
def test_gradients_at_any_length(fn):
    fast = fuseline.compile(fn, strict=True, dynamic=True)
    for length in (19, 6):
        given = [x.requires_grad_() for x in operands(length, torch.complex128)]
        actual, expected = ([y for y in tree_leaves(run(*given)) if y.requires_grad] for run in (fast, fn))
        slopes = [torch.randn_like(y).conj() for y in expected]
        found = (torch.autograd.grad(ys, given, slopes, materialize_grads=True) for ys in (actual, expected))
        assert_same(actual, expected)
        assert_same(*found)


def test_operands_in_any_layout(check):
    z = numbers(5, 9)
    check(lambda z: z * z.abs(), z.t(), more=[(z[1:, 2::3],), (z[0].expand(4, 9),), (z[0, 0],), (z[:0],)])


def test_a_sum_reads_both_parts_at_once(check):
    check(lambda z: z[1:].sum(-2), numbers(2, 5, 19), more=[(numbers(3, 0, 7),)], kernels=1)
    check(lambda z: (z.mean(1, True), z.mT.sum(()), z.conj().sum(0), z[0, 0].sum(0)), numbers(5, 19))


def test_a_conjugated_input():
    fast, z = fuseline.compile(lambda z: (z * 1j, z[1].real), strict=True), numbers(3, 5)
    for given in (z, z.conj()):
        turned, real = fast(given)
        assert_same((turned, real), (given * 1j, given[1].real))
        assert real.data_ptr() == z[1].data_ptr()


def test_zeros_and_extremes(check):
    parts = torch.tensor([0.0, -0.0, 1, -2, 1e-30, -1e30, 89, math.inf, -math.inf])
    z = torch.complex(*torch.meshgrid(parts, parts[:4], indexing="ij"))

    def parts_of_results(z):
        results = z.exp(), z.sqrt(), z.log(), z[:7].sgn(), (1 + 2j) / z[:7]
        return z.abs(), z.angle(), [torch.view_as_real(result) for result in results]

    check(parts_of_results, z)


def test_results_that_are_finite_beside_an_overflow(check):
    z = torch.tensor([3e38 + 3e38j, 1e-44 + 1e-44j, -1e-44j, -3e38 + 1j])
    w = torch.tensor([89.9 + 1j, -95 + 1.57j, 41 - 2j, 200, -400])

    def parts_of_results(z, w):
        results = z.log(), z.sqrt(), z.rsqrt(), w.sinh(), w.cosh(), (z[:1] * 0) ** -3
        return [torch.view_as_real(result) for result in results]

    check(parts_of_results, z, w)


def test_a_transform_stays_in_pytorch_between_kernels(check):
    def convolve(x, taps):
        return torch.fft.irfft(torch.fft.rfft(x.tanh()) * torch.fft.rfft(taps).conj()) + 1

    report = check(convolve, sample(3, 20), sample(20), strict=False, kernels=3)
    assert {fallback.op for fallback in report.fallbacks} == {
        "aten._fft_r2c.default",
        "aten._fft_c2r.default",
    }


def test_a_result_can_be_written_in_place():
    fast, z = fuseline.compile(lambda z: z * z, strict=True), numbers(5).requires_grad_()
    assert_same(*(torch.autograd.grad(y.mul_(2j).real.sum(), z) for y in (fast(z), z * z)))


def test_a_mask_selects_numbers():
    def select(z, x):
        return (z * 2)[x > 0].exp(), torch.polar(x[x > 0], x[x > 0]).sum()

    fast = fuseline.compile(select)
    for _ in range(2):
        z, x = numbers(19), sample(19)
        assert_same(fast(z, x), select(z, x))


def test_a_written_input():
    def turn(z):
        before = z.real * 1
        z.mul_(1j)
        return before, z.real * 1

    ours = numbers(7)
    theirs = ours.clone()
    assert_same((fuseline.compile(turn)(ours), ours), (turn(theirs), theirs))


def test_kernels_take_and_give_complex_tensors_without_a_view(monkeypatch):
    def load(program, *args, load=launch.load, **kwargs):
        calls.extend(step for step in program.plan.steps if isinstance(step, Call))
        return load(program, *args, **kwargs)

    calls = []
    monkeypatch.setattr(launch, "load", load)
    fast = fuseline.compile(lambda z, w: (z * w, z - w), strict=True, dynamic=True)
    for length in (9, 5):
        z, w = numbers(length, 3).t(), numbers(2 * length)[1::2]
        assert_same(fast(z, w), (z * w, z - w))
    assert not calls


def test_a_saved_model_holds_complex_weights(tmp_path):
    class Turns(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", numbers(9, 4))
            self.register_buffer("conjugated", numbers(7, 4)[2].conj())

        def forward(self, x):
            return torch.view_as_real(torch.view_as_complex(x) * self.turns[1:6].conj() + self.conjugated)

    model, x = Turns(), sample(5, 4, 2)
    fuseline.export(model, tmp_path, (x,))
    assert_same(fuseline.load(tmp_path)(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_saved_model_takes_and_gives_only_real_tensors(tmp_path, dtype):
    with pytest.raises(fuseline.Error, match=r"complex tensor.*view_as_real"):
        fuseline.export(lambda x: x * 1j, tmp_path, (torch.ones(3, dtype=dtype),))

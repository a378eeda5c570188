"""A fixed sample of PyTorch's own catalogues. `make conformance` runs them all."""

import hashlib

import numpy as np
import pytest
import torch

import fuseline

NUMBER_OF_CASES = 8  # from each catalogue
# Each has shown a fault.
KNOWN = (
    "common_nn/interpolate_nearest_1d_zero_dim/float32",
    "common_nn/MultiLabelMarginLoss_0d_no_reduce/float32",
    "common_nn/multimarginloss_1d_input_0d_target_no_reduce/float64",
    "module_db/nn.TransformerDecoderLayer/train",
    "op_db/linalg.eigvals/float32",
)


@pytest.mark.parametrize("catalogue", ["common_nn", "module_db", "op_db"])
def test_a_sample_agrees_with_eager(catalogue):
    from conformance.catalogues import cases  # here, as the import takes seconds
    from conformance.judge import judge

    own = [case for case in cases() if case.catalogue == catalogue]
    # A draw by position would give each version of PyTorch, with its own catalogue, quite other cases.
    own.sort(key=lambda case: hashlib.sha256(str(case).encode()).digest())
    chosen = own[:NUMBER_OF_CASES] + [case for case in own if str(case) in KNOWN]
    verdicts = {str(case): judge(case, case.samples(seed=0)[0]) for case in chosen}
    assert not {name: verdict.detail for name, verdict in verdicts.items() if verdict.is_failure}
    compiled = [
        verdict for verdict in verdicts.values() if verdict.outcome != "invalid" and not verdict.fallbacks
    ]
    assert len(compiled) >= 0.7 * NUMBER_OF_CASES


def test_the_judge_sees_a_wrong_gradient():
    from conformance.catalogues import Case, Sample
    from conformance.judge import judge

    def two_faced(x):
        return x * 2 - x.detach() if torch.compiler.is_compiling() else x * 1

    sample = Sample(two_faced, (torch.randn(3, requires_grad=True),))
    verdict = judge(Case("op_db", "two_faced", "float32", list), lambda: sample)
    assert verdict.outcome == "wrong" and verdict.detail.startswith("gradient 0")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (torch.complex(x, x + 1) * 1j).acos().real * 2,
        lambda x: torch.fft.irfft(torch.fft.rfft(x.sin()) * 2) + 1,
        lambda x: x[x > 0].exp().sum() + x.detach().unique(dim=0).sum(),
    ],
    ids=["complex", "fft", "data-dependent"],
)
def test_what_is_left_to_pytorch_stays_right(fn):
    fast, given = fuseline.compile(fn), torch.randn(6)
    for x in (given.clone().requires_grad_(), given.neg().requires_grad_()):
        torch.testing.assert_close(*((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (fast, fn)))
    assert fuseline.explain(fast, x).fallbacks


def test_a_numpy_function_compiles():
    def nearest(points, centres):
        distances = np.sqrt(((points[:, None] - centres[None]) ** 2).sum(axis=-1))
        return np.argmin(distances, axis=1), np.exp(-distances).mean(axis=0) @ centres

    points, centres = np.random.default_rng(0).normal(size=(2, 20, 3))
    for got, wanted in zip(
        fuseline.compile(nearest, strict=True)(points, centres), nearest(points, centres), strict=True
    ):
        assert isinstance(got, np.ndarray) and got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, rtol=1e-12)


def test_numpy_makes_float64_of_integers():
    def ratios(counts):
        return counts / 3, np.divide(counts, counts.sum()), np.where(counts > 2, 0.1, 0.7), counts // 2

    counts = np.arange(1, 6)
    for got, wanted in zip(fuseline.compile(ratios, strict=True)(counts), ratios(counts), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)

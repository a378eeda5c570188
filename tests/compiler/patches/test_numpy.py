"""NumPy inside compiled code gives NumPy's values, types and kinds."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuseline


def operands(step=0):
    return {
        "b": np.array([90, 120, 100, 7], np.int8),
        "f": np.array([[0.5, np.nan, -1.5], [2.5, 0, -3]], np.float32),
        "s": np.float64(1.7 + step),
        "k": np.int64(2 + 2 * step),
        "z": np.array(2.5),
        "t": torch.arange(8.0),
    }


def assert_alike(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_alike(*pair)
    elif isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(got, wanted, equal_nan=True)
    else:
        np.testing.assert_allclose(got, wanted, rtol=1e-6, strict=True)


def swapped(a):
    first = a[0]
    a[0] = a[1]
    a[1] = first
    return a


def bumped(number):
    other = number
    other += 1
    return other, number


def written_through(view, base):
    view[0] = 1
    return view, base


def assert_as_in_numpy(expression, **options):
    function = eval(f"lambda b, f, s, k, z, t: {expression}")
    fast = fuseline.compile(function, **options)
    for step in (0, 1):
        assert_alike(fast(**operands(step)), function(**operands(step)))


@pytest.mark.parametrize(
    "expression",
    [
        "(np.cumsum(b), b.sum(), np.sqrt(b), b.astype(float), np.sign(f), b[::-1] * 2, np.flip(f + 1))",
        "(f[0, 0], list(b), z * 2, np.asarray(s), np.split(f, 3, axis=1))",
        "(isinstance(s, float), isinstance(k, np.ndarray), isinstance(z, np.ndarray), t + 1)",
        "(swapped(b), bumped(s), written_through(f.flatten(), f))",
        "(t * s, s * t, t / np.sqrt(4), t.long() * s, t.sum() * s)",
        "(t.long() * f[1].max(), t[b.argmax()] * 2, t.sum() / np.sqrt(len(t)), np.meshgrid(b, b))",
        "(t.view(k, -1) + 1, F.pad(t, (k, 0)), torch.full((2,), s), torch.tensor(s))",
    ],
)
def test_it_compiles_whole(expression):
    assert_as_in_numpy(expression, strict=True)


@pytest.mark.parametrize(
    "expression",
    [
        "np.median(f[1]) * t",
        "F.leaky_relu(-t, f[1].max())",
        "np.sin(t)",
        "(np.flip(b), written_through(b, b))",
        "s < t",
        "written_through(b[::-1], b)",
    ],
)
def test_what_tracing_gets_wrong_runs_in_numpy(expression):
    assert_as_in_numpy(expression)


def test_scalars_from_symbolic_sizes():
    assert_as_in_numpy(
        "(t.view(-1, np.prod(t.shape)) + 1, t.sum() / np.sqrt(len(t)))", strict=True, dynamic=True
    )


def test_a_scalar_an_array_and_a_tensor_are_told_apart():
    fast = fuseline.compile(lambda x: (x * 2, x[...]), strict=True)
    for x in (np.float64(3), np.array(3.0), torch.tensor(3.0, dtype=torch.float64)):
        assert_alike(fast(x), (x * 2, x[...]))


def test_running_total_of_bytes():
    offsets = fuseline.compile(
        lambda lengths: torch.from_numpy(np.cumsum(lengths).astype(np.int64)), strict=True
    )
    assert offsets(np.array([90, 120, 100, 7], dtype=np.int8)).tolist() == [90, 210, 310, 317]


def test_a_scalar_as_a_scale_factor():
    class Frames(nn.Module):
        def forward(self, wave):
            return F.interpolate(wave.sin(), scale_factor=1 / self.hop, mode="linear")

    model, wave = Frames(), torch.randn(1, 2, 32)
    fast = fuseline.compile(model, strict=True)
    for model.hop in (np.prod([2, 2]), np.prod([2, 1])):
        torch.testing.assert_close(fast(wave), model(wave))

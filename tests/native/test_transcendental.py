"""simd/transcendental.h against wider arithmetic, built for each instruction set that this machine runs."""

import ctypes
import functools
import math
import os
import platform
import subprocess
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch

INCLUDE = Path(__file__).parents[2] / "fuseline/native"
FLAGS = "-std=c++17 -O2 -fPIC -shared -fwrapv -ffp-contract=off -fno-math-errno -fno-strict-aliasing"
AVX2 = ["avx2", "fma", "f16c"]
FEATURES = {"baseline": [], "avx2": AVX2, "avx512": [*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]}
VECTOR_BYTES = {"baseline": 16, "avx2": 32, "avx512": 64}
DTYPES = {"f32": np.float32, "f64": np.float64}

MAX_ULPS = {"exp": 2, "expm1": 2, "log": 2, "log1p": 2, "sin": 2, "cos": 2, "tanh": 3, "erf": 3}
EXTRA_ULPS_WITHOUT_FMA = 1
INLINE = [*((name, "f32") for name in MAX_ULPS), ("exp", "f64"), ("log", "f64")]
BINARY = ["atan2", "pow", "fmod", "hypot"]
UNARY = ["exp2", "log2", "log10", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
EVERY_NAME = [*MAX_ULPS, *UNARY, "erfc", "lgamma", *BINARY]
LIBM = [(name, dtype) for name in EVERY_NAME for dtype in DTYPES if (name, dtype) not in INLINE]


def widths(isa, name, dtype):
    full = VECTOR_BYTES[isa] // np.dtype(DTYPES[dtype]).itemsize
    return [n for n in (1, 2, 4, 8, 16) if n <= full] if (name, dtype) in INLINE else [1, full]


def loop_source(name, dtype, lanes):
    arguments = ", ".join(f"fl::read<{lanes}>({p} + i)" for p in ("xy" if name in BINARY else "x"))
    return (
        f'extern "C" void {name}_{dtype}_{lanes}(long n, fl::{dtype}* out, fl::{dtype}* x, fl::{dtype}* y) {{'
        f" for (long i = 0; i < n; i += {lanes}) fl::write(out + i, fl::{name}({arguments})); }}\n"
    )


class Library:
    def __init__(self, isa, folder):
        self.isa = isa
        self.has_fma = isa != "baseline" or platform.machine() != "x86_64"
        loops = [loop_source(*case, lanes) for case in INLINE + LIBM for lanes in widths(isa, *case)]
        source, binary = folder / "loops.cpp", folder / "loops.so"
        source.write_text('#include "simd/transcendental.h"\n' + "".join(loops))
        flags = [*FLAGS.split(), *(f"-m{feature}" for feature in FEATURES[isa]), f"-I{INCLUDE}"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", binary, "-lm"], check=True)
        self.loops = ctypes.CDLL(str(binary))

    def apply(self, name, dtype, *inputs, lanes=None):
        count = len(inputs[0])
        padded = [np.resize(np.asarray(x, DTYPES[dtype]), count + -count % 16) for x in inputs]
        out = np.empty_like(padded[0])
        loop = self.loops[f"{name}_{dtype}_{lanes or widths(self.isa, name, dtype)[-1]}"]
        loop(ctypes.c_long(len(out)), out.ctypes, padded[0].ctypes, padded[-1].ctypes)
        return out[:count]


@pytest.fixture(scope="module", params=FEATURES)
def library(request, tmp_path_factory):
    cpuinfo = Path("/proc/cpuinfo")
    if not set(FEATURES[request.param]) <= set(cpuinfo.read_text().split() if cpuinfo.exists() else ()):
        pytest.skip(f"this machine has no {request.param}")
    return Library(request.param, tmp_path_factory.mktemp(request.param))


def special_values(dtype):
    info = np.finfo(DTYPES[dtype])
    limits = [float(info.smallest_subnormal), float(info.smallest_normal), float(info.max)]
    edges = [*limits[:2], *map(math.log, limits), 0.75, 1, 1.5, 2**12, 2**18, 1e9]
    edges = np.array(edges, info.dtype)
    values = [np.nextafter(edges, -np.inf), edges, np.nextafter(edges, np.inf), [info.max, np.inf, np.nan]]
    values = np.concatenate(values).astype(info.dtype)
    return np.concatenate([values, -values])


@functools.cache
def sample(dtype):
    random, kind = np.random.default_rng(0), DTYPES[dtype]
    count = 200_000 if dtype == "f32" else 2_000  # float64's reference is slow
    any_bits = np.frombuffer(random.bytes(count * np.dtype(kind).itemsize), kind)
    reaches = [0.3, 2, 10, 110 if dtype == "f32" else 750]
    parts = [special_values(dtype), any_bits[np.isfinite(any_bits)], np.arange(count) * (np.pi / 2)]
    return np.concatenate([*parts, *(random.uniform(-r, r, count) for r in reaches)]).astype(kind)


@functools.cache
def reference(name, dtype):
    """The exact results on the sample, each as a float64 and what that leaves over."""
    x = sample(dtype)
    nearest = getattr(torch, name)(torch.tensor(x, dtype=torch.float64)).numpy()
    rest = np.zeros_like(nearest)
    if dtype == "f64":
        with mpmath.workprec(100):
            for at in np.flatnonzero(np.isfinite(nearest) & (nearest != 0)):
                rest[at] = getattr(mpmath, name)(float(x[at])) - float(nearest[at])
    return nearest, rest


@pytest.mark.parametrize(("name", "dtype"), INLINE)
def test_polynomials_are_accurate(library, name, dtype):
    x, (nearest, rest) = sample(dtype), reference(name, dtype)
    actual = library.apply(name, dtype, x)
    with np.errstate(over="ignore"):
        rounded = nearest.astype(x.dtype)
    finite, number = np.isfinite(rounded), ~np.isnan(rounded)
    assert (actual[nearest == 0] == 0).all()
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[number]), np.signbit(rounded[number]))
    info, exponents = np.finfo(x.dtype), np.frexp(nearest[finite])[1]
    ulp = np.maximum(np.ldexp(1.0, exponents - 1 - info.nmant), info.smallest_subnormal)
    ulps = np.abs(actual[finite] - nearest[finite] - rest[finite]) / ulp
    allowed = MAX_ULPS[name] + (0 if library.has_fma else EXTRA_ULPS_WITHOUT_FMA)
    assert ulps.max() <= allowed, f"at {x[finite][ulps.argmax()]!r}"


@pytest.mark.parametrize(("name", "dtype"), INLINE)
def test_every_width_gives_the_same_bits(library, name, dtype):
    x = np.concatenate([special_values(dtype), np.random.default_rng(0).choice(sample(dtype), 10_000)])
    scalar, *vectors = (library.apply(name, dtype, x, lanes=n) for n in widths(library.isa, name, dtype))
    for vector in vectors:
        np.testing.assert_array_equal(vector, scalar)


@pytest.mark.parametrize("dtype", DTYPES)
def test_masked_scores_vanish_without_underflow(library, dtype):
    x = np.array([-1e3, -1e4, -1e9, -1e30, np.finfo(DTYPES[dtype]).min, -np.inf], DTYPES[dtype])
    libm, underflow = ctypes.CDLL("libm.so.6"), 0x10 if platform.machine() == "x86_64" else 0x08
    libm.feclearexcept(underflow)
    result = library.apply("exp", dtype, x)
    assert not libm.fetestexcept(underflow)
    assert result.tobytes() == bytes(result.nbytes)


def test_landmarks_are_exact(library):
    for name, at, value in [("exp", 0, 1), ("log", 1, 0), ("cos", 0, 1), ("expm1", -np.inf, -1)]:
        assert library.apply(name, "f32", [at])[0] == value, name


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_sigmoids_level_off_at_exactly_one(library, name):
    """Otherwise GELU of a large negative number is not zero."""
    x = sample("f32")[~np.isnan(sample("f32"))]
    result = np.abs(library.apply(name, "f32", x))
    assert result.max() == 1
    assert (result[np.abs(x) >= 10] == 1).all()


def test_libm_functions_match_pytorch(library):
    for name, dtype in LIBM:
        x = np.concatenate([np.linspace(-3, 3, 97), [-0.0, np.inf, -np.inf, np.nan]]).astype(DTYPES[dtype])
        inputs = [x, np.roll(x, 29)] if name in BINARY else [x]
        expected = getattr(torch, name)(*map(torch.from_numpy, inputs)).numpy()
        tolerance = 8 * np.finfo(x.dtype).eps
        for lanes in widths(library.isa, name, dtype):
            actual = library.apply(name, dtype, *inputs, lanes=lanes)
            np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=f"{name} on {dtype}")

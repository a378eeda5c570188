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

MAX_ULPS = {
    **dict.fromkeys(["log10", "fmod"], 1),
    **dict.fromkeys(["exp", "exp2", "expm1", "log", "log1p", "sin", "cos", "pow", "hypot"], 2),
    **dict.fromkeys(["sinh", "cosh", "acos", "atan"], 2),
    **dict.fromkeys(["log2", "tanh", "erf", "asin", "atan2", "asinh", "acosh", "atanh"], 3),
    "tan": 4,
    "erfc": 5,
    "lgamma": 6,
}
EXTRA_ULPS_WITHOUT_FMA = 1
BINARY = ["atan2", "pow", "fmod", "hypot"]
CASES = [(name, dtype) for name in MAX_ULPS for dtype in DTYPES]
OF_EVERY_WIDTH = [
    "exp",
    "log",
    "sin",
    "erf",
    "atan2",
    "fmod",
]  # one macro widens the operands of all but the last
EXACTLY = {
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "lgamma": lambda x: mpmath.loggamma(x).real,
    "pow": mpmath.power,
    "fmod": math.fmod,
    "atan2": lambda y, x: mpmath.atan2(y, x) if y else math.copysign(1, y) * mpmath.pi,
}


def widths(isa, name, dtype):
    full = VECTOR_BYTES[isa] // np.dtype(DTYPES[dtype]).itemsize
    return [n for n in (1, 2, 4, 8, 16) if n <= full] if name in OF_EVERY_WIDTH else [full]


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
        loops = [loop_source(*case, lanes) for case in CASES for lanes in widths(isa, *case)]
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
    edges = [*limits[:2], *map(math.log, limits), 0.5, 0.75, 1, 1.5, 2, 3, 2**12, 2**18, 2**22, 1e9, 2**60]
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
def operands(name, dtype):
    x, random = sample(dtype), np.random.default_rng(1)
    if name not in BINARY:
        return [x]
    pairs = [(x, random.permutation(x)), [grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * 2)]]
    if (
        name == "pow"
    ):  # results of every size, which magnify the logarithm's error the most, and whole exponents
        bases, reach = random.uniform(0.5, 2, len(x) // 4), math.log(np.finfo(x.dtype).max)
        pairs.append((bases, random.uniform(-reach, reach, len(bases)) / np.log(bases)))
        pairs.append((x[::4], random.integers(-9, 10, len(x[::4]))))
    if name == "fmod":  # whole vectors whose quotients are small, and nearly whole
        divisors = random.uniform(-9, 9, 4096).astype(x.dtype)
        pairs.append((divisors * random.integers(-9999, 9999, len(divisors)), divisors))
    return [np.concatenate(side).astype(x.dtype) for side in zip(*pairs, strict=True)]


@functools.cache
def reference(name, dtype):
    """The exact results on the sample, each as a float64 and what that leaves over."""
    inputs = operands(name, dtype)
    wide = [torch.tensor(x, dtype=torch.float64) for x in inputs]
    if name in ("sinh", "cosh", "fmod", "log1p"):  # PyTorch's vectors overflow or underflow too soon
        with np.errstate(all="ignore"):
            nearest = getattr(np, name)(*(x.numpy() for x in wide))
    else:
        nearest = getattr(torch, name)(*wide).numpy()
    rest = np.zeros_like(nearest)
    if dtype == "f64":
        function = EXACTLY.get(name) or getattr(mpmath, name)
        with mpmath.workprec(100):
            for at in np.flatnonzero(np.isfinite([nearest, *inputs]).all(0) & (nearest != 0)):
                rest[at] = function(*(float(x[at]) for x in inputs)) - float(nearest[at])
    return nearest, rest


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_polynomials_are_accurate(library, name, dtype):
    inputs, (nearest, rest) = operands(name, dtype), reference(name, dtype)
    x, actual = inputs[0], library.apply(name, dtype, *inputs)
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
    assert ulps.max() <= allowed, f"at {[x[finite][ulps.argmax()] for x in inputs]}"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OF_EVERY_WIDTH)
def test_every_width_gives_the_same_bits(library, name, dtype):
    x = np.concatenate([special_values(dtype), np.random.default_rng(0).choice(sample(dtype), 10_000)])
    scalar, *vectors = (
        library.apply(name, dtype, x, x[::-1], lanes=n) for n in widths(library.isa, name, dtype)
    )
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


@pytest.mark.parametrize("dtype", DTYPES)
def test_landmarks_are_exact(library, dtype):
    ones = [(name, 0, 1) for name in ("exp", "cos", "cosh", "erfc")]
    for name, at, value in [
        *ones,
        ("log", 1, 0),
        ("expm1", -np.inf, -1),
        ("acos", -1, np.pi),
        ("atan", 1, np.pi / 4),
    ]:
        assert library.apply(name, dtype, [at])[0] == DTYPES[dtype](value), name


@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_powers_and_their_logarithms_are_exact(library, dtype):
    """Programs round these down, or compare them."""
    largest = 2 ** (np.finfo(DTYPES[dtype]).nmant + 1)
    powers = [(base, n, base**n) for base in range(-300, 300) for n in range(54) if abs(base**n) <= largest]
    bases, exponents, results = zip(*powers, strict=True)
    np.testing.assert_array_equal(library.apply("pow", dtype, bases, exponents), results)
    whole = np.arange(-126.0, 128)
    np.testing.assert_array_equal(library.apply("exp2", dtype, whole), np.exp2(whole))
    np.testing.assert_array_equal(library.apply("log2", dtype, np.exp2(whole)), whole)
    np.testing.assert_array_equal(
        library.apply("log10", dtype, [10.0**n for n in range(-30, 31)]), range(-30, 31)
    )
    np.testing.assert_array_equal(library.apply("hypot", dtype, [3, 5, 8], [4, 12, 15]), [5, 13, 17])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_sigmoids_level_off_at_exactly_one(library, name, dtype):
    """Otherwise GELU of a large negative number is not zero."""
    x = sample(dtype)[~np.isnan(sample(dtype))]
    result = np.abs(library.apply(name, dtype, x))
    assert result.max() == 1
    assert (result[np.abs(x) >= (10 if dtype == "f32" else 20)] == 1).all()

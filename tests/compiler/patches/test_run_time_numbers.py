"""A number that varies between calls gives what Python and eager give, also at its special values."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same

import fuseline

X = torch.tensor([[math.nan, -math.inf, -0.0], [1.5, -2, 0], [0.25, 3, -0.5]])
BYTES = torch.tensor([0, 100, -128], dtype=torch.int8)


def assert_follows(function, calls, exact=False, **options):
    fast = fuseline.compile(function, **{"strict": True, **options})
    for arguments in calls:
        assert_same(fast(*arguments), function(*arguments), exact)


def scalar_function(expression):
    """The number itself, a tensor scaled by it, and a branch on it."""
    compute = eval(f"lambda n, k, a: {expression}")

    def function(x, k, a):
        number = compute(len(x), k, a)
        return (
            repr(type(number)),
            number,
            x[:2].double() * number,
            (x[:2] * number).dtype,
            1 if number > 1 else 0,
        )

    return function


CALLS = [(4, 3, 0.7), (5, 2, 1.3), (9, 5, 2.5), (15, -3, -1.5), (25, -7, 1.0), (35, -1, 0.3)]


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "round(n, -1)",
            "n // 2 // k + n % k",
            "(a + 1e20) - 1e20",
            "a // 0.1 + a % 0.3",
            "max(k, 2.5)",
            "a**3",
        ),
        *(
            pytest.param(expression, marks=pytest.mark.sweep)
            for expression in (
                *("round(k * 5, -1)", "round(a, 1)", "k // -2", "k % -3", "(n * k) // k", "k << n", "k >> 2"),
                *(
                    "n**k",
                    "k**-1",
                    "a**k",
                    "divmod(a, 0.1)[1]",
                    "int(a * n)",
                    "n // a",
                    "n % a",
                    "a * 0.1 * 3",
                ),
                *(
                    "int(n * 0.1 * 30)",
                    "int(n / 10 * 10)",
                    "n * 0.1 + 0.2 - 0.2",
                    "min(1, a)",
                    "float(n**30)",
                ),
                *("n**30 % 7", "n**30 / n**29", "math.ceil(a / 2)", "2 ** math.ceil(math.log2(n))", "k & 3"),
            )
        ),
    ],
)
def test_arithmetic_is_pythons(expression):
    calls = [(torch.ones(n, dtype=torch.int64), k, a) for n, k, a in CALLS]
    assert_follows(scalar_function(expression), calls, exact=True)


def test_a_varying_float_keeps_one_version():
    fast = fuseline.compile(lambda x, a: x * (a % 1.0 + a // 2 - (1 - a) ** 2), strict=True)
    fast(X, 2.5), fast(X, 3.5)
    with torch.compiler.set_stance("fail_on_recompile"):
        for a in (4.25, 7.0, 100.5):
            assert_same(fast(X, a), X * (a % 1.0 + a // 2 - (1 - a) ** 2))


def test_a_float_that_is_no_real_number():
    def function(x, a):
        return (x if a == math.inf else -x) / a, x + (a - a)

    assert_follows(
        function, [(torch.ones(3), a) for a in (0.5, 1.5, math.inf, 0.0, -0.0, math.nan, -math.inf)]
    )


def test_a_division_that_cancels_still_raises():
    fast = fuseline.compile(lambda x, k: x * (len(x) * k // k), dynamic=True)
    assert_same([fast(torch.ones(3), k) for k in (2, 3)], [torch.full((3,), 3.0)] * 2)
    with pytest.raises(ZeroDivisionError):
        fast(torch.ones(3), 0)


def test_length_rounded_to_tens():
    def pad(x):
        return F.pad(x, (0, round(len(x), -1) + 10 - len(x)))

    assert_follows(pad, [(torch.ones(length),) for length in (13, 28, 25, 35)], dynamic=True)


def test_huge_number_from_a_size():
    def scale(x):
        return x.double() / float(math.trunc(math.sqrt(len(x)) ** 50)) * 1e24

    assert_follows(scale, [(torch.ones(length),) for length in (4, 9)], dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gain_drawn_by_python(dtype):
    def louder(wave):
        return wave * random.uniform(0.5, 1.5)

    fast, wave = fuseline.compile(louder), torch.ones(3, dtype=dtype)
    for _ in range(4):
        assert 0.5 <= fast(wave)[0] <= 1.5


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (
            lambda a: torch.baddbmm(X[None], X[None, 1:].mT, X[None, 1:], beta=a, alpha=0.5),
            (0.9, 0.5, 0.0, 0.3),
        ),
        (lambda a: torch.addmm(X[1], X, X, alpha=a), (2, 3, 0, 4)),
        (lambda a: torch.addmv(X[0], X, X[1], beta=a, alpha=a), (0.9, 0.5, 0.0)),
        (lambda a: X**a, (0.3, 0.7, 0.5, -0.5, 0.0, 2.0)),
    ],
    ids=["beta", "alpha", "addmv", "exponent"],
)
def test_a_special_value_arrives_late(function, values):
    assert_follows(function, [(value,) for value in values])


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda a: X.half().clamp(max=a), (0.5, 1.5, 1e6)),
        (lambda a: torch.full((2,), a, dtype=torch.int8), (2, 3, 300)),
        (lambda a: torch.add(BYTES, BYTES, alpha=a), (2, 3, 300)),
        (lambda a: F.leaky_relu(X, a), (0.5, 1.5, 1e40)),
        (lambda a: X * a**5, (2, 3, 2**20)),
    ],
    ids=["clamp", "full", "alpha", "slope", "64 bits"],
)
def test_a_value_that_overflows_raises_as_in_eager(function, values):
    *ordinary, too_large = values
    with pytest.raises((RuntimeError, OverflowError)) as eager:
        function(too_large)
    fast = fuseline.compile(function)
    assert_same([fast(value) for value in ordinary], [function(value) for value in ordinary])
    with pytest.raises(eager.type):
        fast(too_large)

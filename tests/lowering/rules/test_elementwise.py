"""Elementwise ops and factories: types, rounding, special values and broadcasting."""

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import AWKWARD_SIZES, layouts, sample

import fuseline

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
INF, NAN = float("inf"), float("nan")
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 30.0, -30.0, 1e-30, 1e30, INF, -INF, NAN]


def special(dtype):
    return torch.cat([torch.tensor(SPECIAL), torch.randn(21) * 3]).to(dtype)


def test_awkward_sizes(check):
    for size in AWKWARD_SIZES:
        check(lambda x, y: torch.relu(x + y) * 2, sample(3, size), sample(size), kernels=min(size, 1))


def test_broadcasting(check):
    check(lambda a, b, c: a * b + c, sample(4, 1, 19), sample(5, 1), sample(), kernels=1)
    check(lambda a, b: a - b, sample(33, 1), sample(1, 3), kernels=1)


def test_strided_inputs(check):
    x, y = sample(37, 3, 50), sample(37, 3, 50)
    for strided in layouts(y):
        check(lambda a, b: a * b + b, x, strided, kernels=1)
    check(lambda a, b: a + b, x, sample(50).expand(37, 3, 50), kernels=1)


def test_dynamic_sizes_share_one_kernel(check):
    more = [(sample(rows, columns), sample(columns)) for rows, columns in ((2, 3), (9, 64), (40, 1500))]
    check(
        lambda x, b: F.gelu(x + b) / x.shape[0], sample(5, 17), sample(17), more=more, dynamic=True, kernels=1
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_unary_functions(check, dtype):
    names = (
        "abs neg sign sqrt rsqrt reciprocal exp expm1 log log1p tanh erf sin cos floor ceil trunc round "
        "sigmoid relu isnan isinf square"
    )
    check(lambda x: [getattr(torch, name)(x) for name in names.split()], special(dtype))


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_rare_functions(check, dtype):
    names = "exp2 log2 log10 tan asin acos atan sinh cosh asinh acosh atanh erfc lgamma"
    check(lambda x: [getattr(torch, name)(x) for name in names.split()], special(dtype))
    binary = (torch.atan2, torch.hypot, torch.copysign, torch.pow)
    check(lambda a, b: [f(a, b) for f in binary], special(dtype), special(dtype).flip(0))


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_activations(check, dtype):
    def activations(x):
        plain = (
            F.gelu,
            F.silu,
            F.mish,
            F.elu,
            F.selu,
            F.softplus,
            F.hardswish,
            F.hardsigmoid,
            F.relu6,
            F.logsigmoid,
        )
        return [
            *(f(x) for f in plain),
            F.gelu(x, approximate="tanh"),
            F.leaky_relu(x, 0.2),
            F.hardtanh(x, -0.3, 2),
            F.threshold(x, 0.5, 7),
            F.softplus(x, 2, 5),
        ]

    check(activations, sample(101, dtype=dtype) * 4)


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_is_rounded_as_in_eager(check, dtype):
    def arithmetic(a, b):
        return (
            a + b,
            a - b * 0.1234,
            a / b,
            0.1234 - a,
            (a + 0.1234) / 3,
            torch.maximum(a, b),
            a.clamp(-0.3, 0.7),
            a <= b,
        )

    check(arithmetic, special(dtype), special(dtype).roll(5), exact=True)


def test_float_division_with_rounding(check):
    a = torch.tensor([2.0, 4.0, 3.0, -2.0, 7.5, 0.0, -0.0, 5.0, 1.0]).repeat(3)
    b = torch.tensor([0.2, 0.1, 0.1, 0.2, -2.0, -3.0, 2.0, 0.0, INF]).repeat(3)
    check(lambda a, b: (a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)), a, b, exact=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps(check, dtype):
    def arithmetic(a, b):
        quotients = a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a // 7, a / b
        bits = a & b, a | b, a ^ b, ~a, a << 2, a >> (b & 3)
        return a * b * a + b, a - b, -a, a.abs(), a**3, a ** (b & 3), a.clamp(3, 50), a > b, *quotients, *bits

    a, b = sample(37, dtype=dtype), sample(37, dtype=dtype)
    a[:2] = torch.tensor([torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1], dtype=dtype)
    check(arithmetic, a, torch.where(b == 0, 1, b))


def test_logic(check):
    def logic(p, q, x):
        return (
            p & q,
            p | q,
            p ^ q,
            ~p,
            p + q,
            p * q,
            p > q,
            torch.logical_and(p, x),
            x.logical_not(),
            x * p,
            torch.where(p, x, 2),
        )

    check(logic, sample(43, dtype=torch.bool), sample(43, dtype=torch.bool), sample(43).relu())


def test_masks_from_different_widths(check):
    inputs = sample(43, dtype=torch.int64), sample(43, dtype=torch.uint8), sample(43, dtype=torch.float64)
    check(lambda a, b, c: ((a != 4) & (b < 60)) | (c > 1), *inputs, kernels=1)


def test_promotion(check):
    dtypes = (
        torch.bool,
        torch.uint8,
        torch.int32,
        torch.bfloat16,
        torch.float16,
        torch.float32,
        torch.float64,
    )

    def mixed(*xs):
        with_scalars = [
            result
            for x in xs
            for result in (x * 2.5, x + 3, x > 0.5, x * torch.tensor(1.5, dtype=torch.float64))
        ]
        return [a + b for at, a in enumerate(xs) for b in xs[:at]], with_scalars

    check(mixed, *(sample(19, dtype=dtype) for dtype in dtypes))


@pytest.mark.parametrize(
    "source", [torch.float64, torch.float32, torch.float16, torch.int64, torch.int8, torch.bool]
)
def test_conversions(check, source):
    x = (sample(53).abs() * 40).to(source)
    check(lambda x: [x.to(dtype, copy=True) for dtype in (*FLOATS, *INTEGERS, torch.bool)], x, exact=True)


def test_explicit_rounding_is_kept(check):
    x = torch.cat([special(torch.float32), torch.tensor([65519.0, 65520.0, 6e-8, 2.9e-8, 3.1e-8, 3.4e38])])
    check(lambda x: (x - x.bfloat16().float(), x - x.half().float(), x.half(), x[20].half()), x, exact=True)


def test_nothing_is_simplified_away(check):
    check(lambda x: (x * 0 + 7, 1 / (x * -0.0), 1 / (x * 0.0), x - x), special(torch.float32), exact=True)


def test_three_operands(check):
    def fused(a, b, c):
        return (
            a.add(b, alpha=0.3),
            a.addcmul(b, c, value=2),
            a.addcdiv(b, c),
            a.lerp(b, c),
            a.lerp(b, 0.8),
            a.clamp(b, c),
        )

    check(fused, sample(29), sample(29), sample(29))


def test_in_place_forms(check):
    check(
        lambda a, b, c: a.addcmul_(b, c, value=2).add_(b, alpha=0.5).lerp_(c, 0.1),
        sample(29),
        sample(29),
        sample(29),
        kernels=1,
    )


def test_common_compositions(check):
    def composed(x):
        return (
            x.nan_to_num(),
            x.nansum(),
            torch.xlogy(x, x),
            x.logit(),
            x.isfinite(),
            torch.diag_embed(x),
            F.glu(x[1:]),
            x.frac(),
        )

    check(composed, special(torch.float32).clamp(-50, 50))


def test_powers(check):
    check(lambda x: [x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)] + [2**x], sample(29).abs() + 0.1)


def test_factories(check):
    def factories(x):
        return (
            torch.arange(19),
            torch.arange(3, 40, 7, dtype=torch.int32),
            torch.arange(1, 0, -0.13),
            torch.full((3, 5), 2.5) + x,
            torch.zeros(2, 0),
            torch.ones_like(x, dtype=torch.bool),
            x.new_full((7,), -1),
            torch.eye(5, 7),
            torch.linspace(-1, 1, 9),
            x * torch.tensor([1.0, 2, 3, 4, 5]),
        )

    check(factories, sample(5))


def test_linspace_cuts_its_ends_to_integers_first(check):
    def points(start, end):
        ends = ((start, end), (0.9, 10.7), (3, 10**9 + 7), (start, -5))
        return [torch.linspace(*pair, steps, dtype=torch.int64) for pair in ends for steps in (1, 5)]

    check(points, torch.tensor(0.9), torch.tensor(10.7), exact=True)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="eager then has no FMA")
def test_linspace_picks_the_same_frames_as_eager():
    def frames(last):
        dtypes = (torch.int64, torch.float32, torch.bfloat16)
        return [torch.linspace(0, last, steps, dtype=dtype) for dtype in dtypes for steps in (11, 50)]

    more = [(torch.tensor(last),) for last in range(8, 300, 7)]
    harness.check(frames, torch.tensor(99), more=more, exact=True)


def test_sizes_as_values(check):
    def positions(x):
        length = x.shape[1]
        return x / length**0.5 + torch.arange(length) + length // 2, torch.full((length,), length)

    check(positions, sample(3, 10), more=[(sample(4, 37),)], dynamic=True)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(check, divide):
    a, b = torch.arange(50), torch.ones(50, dtype=torch.int64)
    check(divide, a, b)
    b[49] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fuseline.compile(divide, strict=True)(a, b)


def test_smallest_integer_over_minus_one_does_not_trap():
    smallest = torch.full((19,), -(2**31), dtype=torch.int32)
    assert torch.equal(
        fuseline.compile(lambda a, b: a // b, strict=True)(smallest, torch.full_like(smallest, -1)), smallest
    )


def test_huge_integers_in_float_arithmetic(check):
    check(lambda x: (x + 10**19, x / 2**63, x < 2**63), sample(9), exact=True)


def test_division_of_negative_positions(check):
    def divide(x):
        positions = torch.arange(x.shape[0]) - 2048
        return positions % 8, positions.fmod(8), positions // 8, x.roll(3000)

    check(divide, sample(4096), exact=True)

"""The scalar ops, in one table, and the types that they compute in."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

FLOATS = frozenset({torch.float32, torch.float64})
INTEGERS = frozenset({torch.int32, torch.int64})
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {torch.bool}
HALVES = frozenset({torch.float16, torch.bfloat16})
BYTES = frozenset({torch.int8, torch.uint8})

# Narrow types are only loaded, selected, cast and stored; arithmetic happens in the wide one.
WIDENED = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.int8: torch.int32,
    torch.uint8: torch.int32,
    torch.int16: torch.int32,
    torch.bool: torch.int32,
}
DTYPES = NUMBERS | WIDENED.keys()
_OF_SAME_WIDTH = {a: b for a in NUMBERS for b in NUMBERS if a != b and a.itemsize == b.itemsize}


def widened(dtype: torch.dtype) -> torch.dtype:
    return WIDENED.get(dtype, dtype)


@dataclass(frozen=True)
class ScalarOp:
    """An op whose operands all have one type, from `dtypes`."""

    arity: int
    dtypes: frozenset[torch.dtype]
    cost: int  # in additions, roughly
    reference: Callable[..., torch.Tensor]  # its meaning
    compares: bool = False  # gives bool rather than its operands' type
    can_fault: bool = False  # where its second operand is zero
    reinterprets: bool = False  # gives the other type of its operand's width

    def result_type(self, dtype: torch.dtype) -> torch.dtype:
        return torch.bool if self.compares else _OF_SAME_WIDTH[dtype] if self.reinterprets else dtype


def _random_bits(counter: torch.Tensor, *key: torch.Tensor) -> torch.Tensor:
    """Four keyed rounds of a 32-bit multiplication and a shift, which every vector unit has.

    The factors are the fractions of the golden ratio and of the roots of 2, 3 and 5, made odd. The
    rounds alone are a permutation, which would never repeat a number: adding the halfway state mends that.
    """
    states = [counter.long()]
    for word, factor, shift in zip(
        key, (0x9E3779B1, 0x6A09E667, 0xBB67AE85, 0x3C6EF373), (16, 15, 13, 16), strict=True
    ):
        mixed = (states[-1] ^ word.long()) * factor & 0xFFFFFFFF
        states.append(mixed ^ mixed >> shift)
    return (states[4] + states[2]).int()


def _require(x: torch.Tensor, holds: torch.Tensor, fault: torch.Tensor) -> torch.Tensor:
    if not holds.all():
        raise RuntimeError(f"an operand holds a value that its op refuses: fault {fault.item():g}")
    return x


def _recurrence(degree: torch.Tensor, first: torch.Tensor, *factors: torch.Tensor) -> torch.Tensor:
    """The term p[degree], where p[0] is 1, p[1] is `first`, and those before are 0.

    From then on p[k + 1] = ((a + b * k) * p[k] - (c + d * k) * p[k - 1]) / (1 + e * k), for factors a to e.
    """
    (a, b, c, d, e), earlier, latest, k = factors, torch.ones_like(first), first, 1
    while (is_open := (k < degree) & ~latest.isnan()).any():
        following = ((a + b * k) * latest - (c + d * k) * earlier) / (1 + e * k)
        earlier, latest, k = latest, torch.where(is_open, following, latest), k + 1
    return torch.where(degree > 0, latest, degree == 0)


_COSTLY = 60  # a long polynomial, or a loop over the lanes

SCALAR_OPS = {
    "add": ScalarOp(2, NUMBERS, 1, torch.add),
    "sub": ScalarOp(2, NUMBERS, 1, torch.sub),
    "mul": ScalarOp(2, NUMBERS, 1, torch.mul),
    "div": ScalarOp(2, FLOATS, 8, torch.div),
    "muladd": ScalarOp(3, FLOATS, 1, lambda a, b, c: torch.addcmul(c, a, b)),  # may round only once
    "neg": ScalarOp(1, NUMBERS, 1, torch.neg),
    "abs": ScalarOp(1, NUMBERS, 1, torch.abs),
    "maximum": ScalarOp(2, NUMBERS, 2, torch.maximum),
    "minimum": ScalarOp(2, NUMBERS, 2, torch.minimum),
    "copysign": ScalarOp(2, FLOATS, 1, torch.copysign),
    "quotient": ScalarOp(2, INTEGERS, _COSTLY, lambda a, b: a.div(b, rounding_mode="trunc"), can_fault=True),
    "remainder": ScalarOp(2, INTEGERS, _COSTLY, torch.fmod, can_fault=True),
    "require": ScalarOp(3, NUMBERS, 2, _require, can_fault=True),  # x, whether it is valid, the fault's bit
    "power": ScalarOp(2, INTEGERS, _COSTLY, torch.pow),
    "shift_left": ScalarOp(2, INTEGERS, 2, torch.bitwise_left_shift),
    "shift_right": ScalarOp(2, INTEGERS, 2, torch.bitwise_right_shift),
    "bit_and": ScalarOp(2, BITS, 1, torch.bitwise_and),
    "bit_or": ScalarOp(2, BITS, 1, torch.bitwise_or),
    "bit_xor": ScalarOp(2, BITS, 1, torch.bitwise_xor),
    "bit_not": ScalarOp(1, BITS, 1, torch.bitwise_not),
    "bitcast": ScalarOp(1, NUMBERS, 1, lambda x: x.view(_OF_SAME_WIDTH[x.dtype]), reinterprets=True),
    "recurrence": ScalarOp(7, FLOATS, _COSTLY, _recurrence),
    "random_bits": ScalarOp(5, frozenset({torch.int32}), 25, _random_bits),  # of a counter and a key
    **{
        name: ScalarOp(2, NUMBERS, 1, getattr(torch, name), compares=True)
        for name in ("eq", "ne", "lt", "le")
    },
    **{name: ScalarOp(1, FLOATS, 1, getattr(torch, name)) for name in ("floor", "ceil", "trunc", "round")},
    **{
        name: ScalarOp(1, FLOATS, 14, getattr(torch, name))
        for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
    },
    **{
        name: ScalarOp(1, FLOATS, _COSTLY, getattr(torch, name))
        for name in (
            *("exp2", "log2", "log10", "tan", "asin", "acos", "atan"),
            *("sinh", "cosh", "asinh", "acosh", "atanh", "erfc", "lgamma"),
        )
    },
    **{
        name: ScalarOp(2, FLOATS, _COSTLY, getattr(torch, name)) for name in ("atan2", "pow", "fmod", "hypot")
    },
}

# The ops that reductions, scans and scatters may combine with. Only scans take "logaddexp".
COMBINERS = ("add", "mul", "maximum", "minimum", "logaddexp")


def identity(combiner: str, dtype: torch.dtype) -> float:
    """The value that combining leaves unchanged."""
    if combiner in ("add", "mul"):
        return int(combiner == "mul")
    if dtype.is_floating_point:
        return torch.inf if combiner == "minimum" else -torch.inf
    return torch.iinfo(dtype).min if combiner == "maximum" else torch.iinfo(dtype).max

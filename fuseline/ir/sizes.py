"""Sizes: integers, or expanded polynomials over the sizes that are only known at run time.

Static shapes cost integer arithmetic only. Every answer here holds for all values of the symbols,
except `estimate`, which may guide cost but never legality.
"""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import sympy

from fuseline.plan import expressions
from fuseline.plan.expressions import Expression

Size: TypeAlias = int | sympy.Expr

TYPICAL_SIZE = 256


class ceil_div(sympy.Function):  # printed under this name, which generated code defines
    """A quotient rounded up, as one opaque factor of a polynomial."""

    is_integer = True
    is_nonnegative = True


def symbol(name: str, *, positive: bool = False, nonnegative: bool = False) -> Size:
    """A run-time integer, with what is known of its sign."""
    sign = {"positive": True} if positive else {"nonnegative": True} if nonnegative else {}
    return sympy.Symbol(name, integer=True, **sign)


def normal(size: Size) -> Size:
    """A size in its canonical form, so that equal sizes compare equal."""
    return size if isinstance(size, int) else _expanded(size)


@lru_cache(maxsize=1 << 14)
def _expanded(size: sympy.Expr) -> Size:
    expanded = sympy.expand(size)
    return int(expanded) if expanded.is_Integer else expanded


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def rounded_up_quotient(size: Size, divisor: Size) -> Size:
    if not isinstance(divisor, int):
        return ceil_div(size, divisor)
    if isinstance(size := normal(size), int):
        return -(-size // divisor)
    return exact_quotient(size, divisor) or ceil_div(size, divisor)


def rounded_up(size: Size, unit: int) -> Size:
    return rounded_up_quotient(size, unit) * unit


def at_most(lesser: Size, greater: Size) -> bool:
    """Whether `lesser <= greater` can be proved."""
    gap = normal(greater - lesser)
    return gap >= 0 if isinstance(gap, int) else _is_nonnegative(gap)


@lru_cache(maxsize=1 << 14)
def _is_nonnegative(size: sympy.Expr) -> bool:
    # Shifted so that each symbol starts at zero, a polynomial with no negative coefficient cannot dip.
    shift = {quotient: quotient for quotient in size.atoms(ceil_div)}
    shift |= {symbol: symbol + 1 for symbol in size.free_symbols if symbol.is_positive}
    terms = sympy.expand(size.xreplace(shift)).as_coefficients_dict()
    return all(factor >= 0 and term.is_nonnegative for term, factor in terms.items())


def constant_factor(size: Size) -> int:
    """The largest integer that divides every term of a size."""
    return size if isinstance(size, int) else int(size.primitive()[0].p)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that always leaves no remainder."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if size % divisor == 0 else None
    return _polynomial_quotient(size, divisor)


@lru_cache(maxsize=1 << 14)
def _polynomial_quotient(size: Size, divisor: Size) -> Size | None:
    if isinstance(size, int):
        return 0 if size == 0 else None
    ratio = size / divisor
    ratio = sympy.cancel(ratio) if isinstance(divisor, sympy.Add) else sympy.expand(ratio)
    is_whole = all(term.as_numer_denom()[1] == 1 for term in sympy.Add.make_args(sympy.expand(ratio)))
    return normal(ratio) if is_whole else None


def divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder that sum back to `size`. The remainder is small where it can be."""
    if isinstance(size, int) and isinstance(divisor, int):
        return divmod(size, divisor)
    return _divide_terms(size, divisor)


@lru_cache(maxsize=1 << 14)
def _divide_terms(size: Size, divisor: Size) -> tuple[Size, Size]:
    if (whole := exact_quotient(size, divisor)) is not None:
        return whole, 0
    quotient: Size = 0
    for term in map(normal, sympy.Add.make_args(sympy.sympify(size))):
        if isinstance(term, int) and isinstance(divisor, int):
            quotient += term // divisor
        else:
            quotient += exact_quotient(term, divisor) or 0
    return normal(quotient), normal(size - quotient * divisor)


def common_factor(a: Size, b: Size) -> Size:
    """A positive factor of both: 1 if none is known."""
    return math.gcd(a, b) if isinstance(a, int) and isinstance(b, int) else _polynomial_factor(a, b)


@lru_cache(maxsize=1 << 14)
def _polynomial_factor(a: Size, b: Size) -> Size:
    factor = normal(sympy.gcd(a, b))
    return factor if at_most(1, factor) or exact_quotient(b, factor) == 1 else 1


def symbols(sizes: Iterable[Size]) -> list[str]:
    """The names of the symbols in these sizes, sorted."""
    return sorted(
        {symbol.name for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}
    )


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    known = size.xreplace({symbol: sympy.Integer(values[symbol.name]) for symbol in size.free_symbols})
    return int(known.replace(ceil_div, lambda a, b: -(-a // b)))


@lru_cache(maxsize=1 << 14)
def estimate(size: Size) -> int:
    """A guess at the magnitude. It ignores the example inputs, so the first call does not shape the code."""
    if isinstance(size, int):
        return abs(size)
    terms = [
        evaluate(term, dict.fromkeys(symbols([size]), TYPICAL_SIZE)) for term in sympy.Add.make_args(size)
    ]
    return max(abs(sum(terms)), sum(map(abs, terms)) // 2, 1)  # in `s0 - s1` the guesses must not cancel


@lru_cache(maxsize=1 << 14)
def expression(size: Size) -> Expression:
    """The size as a plan holds it."""
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return size.name
    if size.is_Pow:
        return expressions.product([expression(size.base)] * int(size.exp))
    operands = [expression(operand) for operand in size.args]
    if isinstance(size, ceil_div):
        return expressions.apply("ceil_div", *operands)
    if isinstance(size, sympy.Abs):
        return expressions.apply("abs", *operands)
    return expressions.total(operands) if size.is_Add else expressions.product(operands)


class _Printer(sympy.printing.StrPrinter):
    def _print_Pow(self, power: Any, rational: bool = False) -> str:
        return "*".join([self._print(power.base)] * int(power.exp))


@lru_cache(maxsize=1 << 14)
def text(size: Size) -> str:
    """The size as an expression of both Python and C, safe to use as a factor."""
    if isinstance(size, int):
        return str(size)
    printed = _Printer().doprint(size)
    return printed if size.is_Symbol else f"({printed})"

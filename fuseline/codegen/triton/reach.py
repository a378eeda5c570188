"""Upper bounds on a nest's indices, which decide whether they need 64 bits.

A bound is one short polynomial, because it is evaluated for every new set of sizes.
"""

from collections.abc import Iterable
from functools import lru_cache

import sympy

from fuseline.ir import sizes
from fuseline.ir.index import Atom, Axis, Index, Indirect, Quotient, volume
from fuseline.ir.kernels import Nest
from fuseline.ir.sizes import Size


def nest_reach(nest: Nest) -> Size:
    """No index that the nest computes is larger, and no size that it reads."""
    bounds = [_magnitude(volume(axes)) for axes in (nest.outer, nest.inner)]
    bounds += [index_reach(form) for index in nest.indices for form in index.linear_forms()]
    divisors = (atom for index in nest.indices for atom in index.atoms if isinstance(atom, Quotient))
    return largest(bounds + [_magnitude(atom.divisor) for atom in divisors])


@lru_cache(maxsize=1 << 12)
def index_reach(index: Index) -> Size:
    """A bound on the magnitude of an index, and of each partial sum in it."""
    terms = (_magnitude(factor) * _atom_reach(atom) for atom, factor in index.terms)
    return sizes.normal(sum(terms, _magnitude(index.offset)))


def largest(bounds: Iterable[Size]) -> Size:
    """A polynomial that has each term of the bounds with its largest coefficient."""
    coefficients: dict[Size, int] = {}
    for bound in bounds:
        for term, coefficient in _terms(bound):
            coefficients[term] = max(coefficients.get(term, 0), coefficient)
    return sizes.normal(sum(term * coefficient for term, coefficient in coefficients.items()))


def _atom_reach(atom: Atom) -> Size:
    if isinstance(atom, Quotient):
        return sizes.rounded_up_quotient(index_reach(atom.dividend), atom.divisor)
    if isinstance(atom, Axis | Indirect):
        return _magnitude(atom.extent if isinstance(atom, Axis) else atom.bound)
    return _magnitude(atom.divisor)


@lru_cache(maxsize=1 << 12)
def _magnitude(size: Size) -> Size:
    return sizes.normal(sum(abs(coefficient) * abs(term) for term, coefficient in _terms(size)))


def _terms(size: Size) -> list[tuple[Size, int]]:
    if isinstance(size, int):
        return [(1, size)]
    pairs = (term.as_coeff_Mul() for term in sympy.Add.make_args(size))
    return [(sizes.normal(term), int(coefficient)) for coefficient, term in pairs]

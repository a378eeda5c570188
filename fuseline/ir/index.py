"""Indices: an offset plus a sum of coefficient * atom, kept simplified.

Division and remainder round down, as in Python. Divisors are positive.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from fuseline.ir import sizes
from fuseline.ir.node import Node
from fuseline.ir.sizes import Size, at_most, normal

Bounds = tuple[Size, Size] | None  # the least and the greatest value; None when unknown

# A reshape repeats its operand's index in each coordinate, so a chain of them grows exponentially.
# Where composing two stages would take an index past this many divisions, the first is stored instead.
MOST_DIVISIONS = 24


class Axis(Node):
    """A loop variable that counts from 0 up to, but not including, `extent`."""

    name: str
    extent: Size

    @cached_property
    def index(self) -> Index:
        return ZERO if self.extent == 1 else Index(0, ((self, 1),))


class Quotient(Node):
    dividend: Index
    divisor: Size


class Remainder(Node):
    dividend: Index
    divisor: Size


class Indirect(Node):
    """An index computed from data. One outside [0, bound) is a fault, and then stands for 0."""

    value: Any  # a `Value`, which is built on indices and so cannot be named here
    bound: Size
    wraps: bool  # whether a negative value counts from the end


Atom = Axis | Quotient | Remainder | Indirect


class Index(Node):
    offset: Size
    terms: tuple[tuple[Atom, Size], ...]

    def __add__(self, other: Index | Size) -> Index:
        return combine([(self, 1), (as_index(other), 1)])

    def __sub__(self, other: Index | Size) -> Index:
        return combine([(self, 1), (as_index(other), -1)])

    def __mul__(self, factor: Size) -> Index:
        return combine([(self, factor)])

    def __floordiv__(self, divisor: Size) -> Index:
        return _floor_divide(self, normal(divisor))

    def __mod__(self, divisor: Size) -> Index:
        return _modulo(self, normal(divisor))

    def coefficient(self, atom: Atom) -> Size:
        return next((factor for own, factor in self.terms if own is atom), 0)

    def within(self, extent: Size) -> bool:
        """Whether `0 <= self < extent` can be proved."""
        return self.bounds is not None and at_most(0, self.bounds[0]) and at_most(self.bounds[1] + 1, extent)

    @property
    def is_nonnegative(self) -> bool:
        return self.bounds is not None and at_most(0, self.bounds[0])

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom, _ in self.terms)

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """Every atom of the index, including those inside quotients and remainders."""
        found: list[Atom] = []
        for atom, _ in self.terms:
            found += (*atom.dividend.atoms, atom) if isinstance(atom, Quotient | Remainder) else (atom,)
        return tuple(found)

    @cached_property
    def divisions(self) -> int:
        """The number of quotients and remainders in the index as it is written out."""
        return sum(isinstance(atom, Quotient | Remainder) for atom in self.atoms)

    @cached_property
    def indirects(self) -> tuple[Indirect, ...]:
        return tuple(atom for atom in self.atoms if isinstance(atom, Indirect))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        direct = frozenset(atom for atom in self.atoms if isinstance(atom, Axis))
        return direct.union(*(atom.value.axes for atom in self.indirects))

    @cached_property
    def bounds(self) -> Bounds:
        low = high = self.offset
        for atom, factor in self.terms:
            bounds = _atom_bounds(atom)
            if bounds is None or not (at_most(0, factor) or at_most(factor, 0)):
                return None
            least, greatest = bounds if at_most(0, factor) else bounds[::-1]
            low, high = low + factor * least, high + factor * greatest
        return normal(low), normal(high)

    @cached_property
    def symbols(self) -> list[str]:
        used = [size for form in self.linear_forms() for size in (form.offset, *dict(form.terms).values())]
        for atom in self.atoms:
            if not isinstance(atom, Axis):
                used.append(atom.bound if isinstance(atom, Indirect) else atom.divisor)
        return sizes.symbols(used)

    def linear_forms(self) -> Iterator[Index]:
        """This index, and each dividend inside it."""
        yield self
        yield from (atom.dividend for atom in self.atoms if isinstance(atom, Quotient | Remainder))


ZERO = Index(0, ())


def as_index(item: Index | Atom | Size) -> Index:
    if isinstance(item, Index):
        return item
    if isinstance(item, Axis):
        return item.index
    return Index(0, ((item, 1),)) if isinstance(item, Node) else Index(normal(item), ())  # type: ignore[arg-type]


def make_axes(prefix: str, extents: Iterable[Size]) -> tuple[Axis, ...]:
    # In generated code, i8 and i16 are types.
    return tuple(Axis(f"{prefix}{'_' * (at >= 8)}{at}", extent) for at, extent in enumerate(extents))


def volume(axes: Iterable[Axis]) -> Size:
    return sizes.product(axis.extent for axis in axes)


def combine(parts: Iterable[tuple[Index, Size]], offset: Size = 0) -> Index:
    """The offset plus the sum of index * factor."""
    factors: dict[Atom, Size] = {}
    for index, scale in parts:
        offset += index.offset * scale
        for atom, factor in index.terms:
            factors[atom] = factors.get(atom, 0) + factor * scale
    terms = [(atom, kept) for atom, factor in factors.items() if (kept := normal(factor)) != 0]
    return Index(normal(offset), tuple(sorted(terms, key=_term_order)))


def row_major(indices: Iterable[Index], extents: Iterable[Size]) -> Index:
    """The position of an element among all of them, with the last index moving fastest."""
    position = ZERO
    for index, extent in zip(indices, extents, strict=True):
        position = position * extent + index
    return recombine(position)


def unravel(position: Index, extents: Iterable[Size]) -> tuple[Index, ...]:
    """The inverse of `row_major`."""
    extents = tuple(extents)
    digits: list[Index] = []
    for extent in reversed(extents[1:]):
        digits.append(position % extent)
        position //= extent
    return (position, *reversed(digits)) if extents else ()


def flat_index(axes: Sequence[Axis]) -> Index:
    """The number of a point among all points of these axes, with the last moving fastest."""
    return row_major((axis.index for axis in axes), (axis.extent for axis in axes))


def as_one(name: str, axes: Sequence[Axis]) -> tuple[Axis, dict[Axis, Index]]:
    """One axis that runs through all points of `axes`, and each of those in terms of the new one."""
    whole = Axis(name, volume(axes))
    return whole, dict(zip(axes, unravel(whole.index, (axis.extent for axis in axes)), strict=True))


def is_linear(index: Index, *axes: Axis) -> bool:
    """Whether each of the axes moves the index by a fixed step."""
    return not index.indirects and all(
        index.atoms.count(axis) == (index.coefficient(axis) != 0) for axis in axes
    )


def range_guard(index: Index, extent: Size) -> list[Index]:
    """A guard that holds where `0 <= index < extent`."""
    return [index, as_index(extent - 1) - index]


def start_of(address: Index, axes: Iterable[Axis]) -> Index:
    """The address where all of these axes are zero."""
    return substitute(address, dict.fromkeys(axes, ZERO))


def memory_order(axes: Iterable[Axis], address: Index) -> list[Axis]:
    """The axes by how far they move the address, the furthest first. Ties keep their order."""
    return sorted(axes, key=lambda axis: -sizes.estimate(address.coefficient(axis)))


def substitute(
    index: Index, axes: Mapping[Axis, Index], indirects: Mapping[Indirect, Index] | None = None
) -> Index:
    """Replaces axes, all at once, and indirect atoms."""
    replacements: list[tuple[Atom, Index]] = []
    for atom in index.atoms:
        if isinstance(atom, Axis) and atom in axes:
            replacements.append((atom, axes[atom]))
        elif isinstance(atom, Indirect) and indirects and atom in indirects:
            replacements.append((atom, indirects[atom]))
    return _replace_atoms(index, tuple(replacements)) if replacements else index


@lru_cache(maxsize=1 << 15)
def _replace_atoms(index: Index, replacements: tuple[tuple[Atom, Index], ...]) -> Index:
    known = dict(replacements)

    def replaced(atom: Atom) -> Index:
        if isinstance(atom, Quotient):
            return _replace_atoms(atom.dividend, replacements) // atom.divisor
        if isinstance(atom, Remainder):
            return _replace_atoms(atom.dividend, replacements) % atom.divisor
        return known.get(atom) or as_index(atom)

    return recombine(combine([(replaced(atom), factor) for atom, factor in index.terms], index.offset))


def recombine(index: Index) -> Index:
    """Undoes a reshape: `d * (x // d) + x % d` becomes `x`."""
    for atom, factor in index.terms:
        if isinstance(atom, Remainder):
            trial = combine([(index, 1), (as_index(atom), -factor), (_as_difference(atom), factor)])
            if trial.divisions < index.divisions:
                return recombine(trial)
    return index


def always_equal(a: Index, b: Index) -> bool:
    """Whether two indices can be proved equal."""
    if a is b:
        return True
    gap = a - b
    while remainders := [(atom, factor) for atom, factor in gap.terms if isinstance(atom, Remainder)]:
        atom, factor = remainders[0]
        opened = combine([(gap, 1), (as_index(atom), -factor), (_as_difference(atom), factor)])
        if opened.coefficient(atom) != 0:
            return False
        gap = opened
    return gap is ZERO


def _as_difference(atom: Remainder) -> Index:
    return atom.dividend - (atom.dividend // atom.divisor) * atom.divisor


@lru_cache(maxsize=1 << 15)
def _floor_divide(index: Index, divisor: Size) -> Index:
    whole, rest = _split(index, divisor)
    if (constant := _constant_quotient(rest, divisor)) is not None:
        return whole + constant
    if factored := _factor_out(rest, divisor):
        coarse, _, _, remaining = factored
        return whole + coarse // remaining
    if len(rest.terms) == 1 and rest.terms[0][1] == 1:
        atom = rest.terms[0][0]
        if isinstance(atom, Quotient):
            return whole + (atom.dividend + rest.offset * atom.divisor) // (atom.divisor * divisor)
        if isinstance(atom, Remainder) and rest.offset == 0:
            periods = sizes.exact_quotient(atom.divisor, divisor)
            if periods is not None:
                return whole + (atom.dividend // divisor) % periods
    return whole + as_index(Quotient(rest, divisor))


@lru_cache(maxsize=1 << 15)
def _modulo(index: Index, divisor: Size) -> Index:
    _, rest = _split(index, divisor)
    if (constant := _constant_quotient(rest, divisor)) is not None:
        return rest - constant * divisor
    if factored := _factor_out(rest, divisor):
        coarse, fine, factor, remaining = factored
        return (coarse % remaining) * factor + fine
    for atom, factor in rest.terms:
        if isinstance(atom, Remainder) and sizes.exact_quotient(normal(atom.divisor * factor), divisor):
            return combine([(rest, 1), (as_index(atom), -factor), (atom.dividend, factor)]) % divisor
    return as_index(Remainder(rest, divisor))


def _split(index: Index, divisor: Size) -> tuple[Index, Index]:
    """`whole` and `rest` such that `index == divisor * whole + rest`."""
    parts: list[tuple[Index, Size]] = []
    for atom, factor in index.terms:
        sign = -1 if at_most(factor, 0) else 1  # toward zero, or a flip's -1 would become divisor - 1
        quotient, remainder = sizes.divide(normal(sign * factor), divisor)
        is_proper = remainder == 0 or (at_most(0, remainder) and at_most(remainder + 1, divisor))
        parts.append((as_index(atom), sign * quotient if is_proper else 0))
    whole = combine(parts, sizes.divide(index.offset, divisor)[0])
    return whole, combine([(index, 1), (whole, -divisor)])


def _constant_quotient(index: Index, divisor: Size) -> Size | None:
    if index.bounds is None:
        return None
    guess = sizes.divide(index.bounds[0], divisor)[0]
    return next(
        (quotient for quotient in (guess, guess - 1) if (index - quotient * divisor).within(divisor)), None
    )


def _factor_out(index: Index, divisor: Size) -> tuple[Index, Index, Size, Size] | None:
    """Gives coarse, fine, factor and divisor / factor: index == factor * coarse + fine, fine < factor."""
    factors = {sizes.common_factor(factor, divisor) for _, factor in index.terms} - {1, divisor}
    for factor in sorted(factors, key=lambda size: (-sizes.estimate(size), sizes.text(size))):
        coarse, fine = _split(index, factor)
        carry, remaining = _constant_quotient(fine, factor), sizes.exact_quotient(divisor, factor)
        if carry is not None and remaining is not None:
            return coarse + carry, fine - carry * factor, factor, remaining
    return None


def _atom_bounds(atom: Atom) -> Bounds:
    if isinstance(atom, Axis):
        return 0, atom.extent - 1
    if isinstance(atom, Indirect):
        return 0, atom.bound - 1
    if isinstance(atom, Remainder):
        return 0, atom.divisor - 1
    if atom.dividend.bounds is None:
        return None
    low, high = (_constant_quotient(as_index(end), atom.divisor) for end in atom.dividend.bounds)
    if atom.dividend.is_nonnegative:
        return low or 0, atom.dividend.bounds[1] if high is None else high
    return None if low is None or high is None else (low, high)


def _term_order(term: tuple[Atom, Size]) -> tuple[str, str]:
    atom, factor = term
    return (atom.name, "") if isinstance(atom, Axis) else (_atom_order(atom), sizes.text(factor))


@lru_cache(maxsize=1 << 12)
def _atom_order(atom: Quotient | Remainder | Indirect) -> str:
    if isinstance(atom, Indirect):
        return f"~{sizes.text(atom.bound)}"
    terms = ", ".join(f"{_term_order(term)[0]} {sizes.text(term[1])} " for term in atom.dividend.terms)
    return f"{type(atom).__name__}[{terms}]{sizes.text(atom.dividend.offset)}/{sizes.text(atom.divisor)}"

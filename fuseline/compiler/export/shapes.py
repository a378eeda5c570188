"""The shapes that an exported graph accepts, as expressions over the sizes of its inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from typing import Any

import sympy
import torch
from torch.export import Dim

from fuseline.compiler.export.interface import Input
from fuseline.errors import Error
from fuseline.lowering.formulas import formula_of
from fuseline.plan import expressions
from fuseline.plan.expressions import Expression, Operation, apply

Shape = tuple[int, ...]
Sizes = Mapping[sympy.Symbol, int]

_NEAREST, _FARTHEST = 64, 8192  # so many sizes in a row are tried, and without a bound, up to that
_MOST_IN_ALL_COMBINATIONS = 3  # symbols that may be 1; of more, only each alone and all together are tried


def input_name(at: int) -> str:
    return f"input{at}"


def extent_of(at: int, dim: int) -> Expression:
    return Operation("size", (input_name(at), dim))


@dataclass(frozen=True)
class Symbol:
    name: str
    formula: Expression
    place: tuple[int, int]  # the input and the dimension that it is read from
    example: int
    least: int
    greatest: int | None


@dataclass(frozen=True)
class Condition:
    """Its message is `before`, the value of `found`, `after`, and that of any `expected`."""

    holds: Expression
    before: str
    found: Expression
    after: str
    expected: Expression | None = None


class Shapes:
    def __init__(
        self, inputs: Sequence[Input], fakes: Sequence[torch.Tensor], ranges: Mapping[Any, Any]
    ) -> None:
        """`fakes` are the inputs as tracing saw them, and `ranges` those of their symbols."""
        self._inputs = inputs
        self.extents = [[sympy.sympify(_expression(extent)) for extent in fake.shape] for fake in fakes]
        self.symbols: dict[sympy.Symbol, Symbol] = {}
        for at, dim, extent in sorted(self._places(), key=lambda place: not place[2].is_Symbol):
            if len(extent.free_symbols) == 1 and not extent.free_symbols <= self.symbols.keys():
                self._solve(at, dim, extent, ranges, _hint(fakes[at].shape[dim]))
        for at, dim, extent in self._places():
            if not extent.free_symbols <= self.symbols.keys():
                raise Error(
                    f"Cannot tell the sizes apart in dimension {dim} of {inputs[at].name}, which is {extent}."
                )

    def _solve(self, at: int, dim: int, extent: sympy.Expr, ranges: Mapping[Any, Any], example: int) -> None:
        (symbol,) = extent.free_symbols
        offset, factor = extent.subs(symbol, 0), extent.coeff(symbol)
        if not (offset.is_Integer and factor.is_Integer and extent == factor * symbol + offset):
            return
        formula = expressions.total([extent_of(at, dim), -int(offset)])
        declared = self._inputs[at].dims[dim]
        root = getattr(declared, "root", declared)
        is_named = isinstance(root, Dim)
        least, greatest = (root.min, root.max) if is_named else (ranges[symbol].lower, ranges[symbol].upper)
        if not is_named and least <= 2:  # tracing takes any size to be 2 or more
            least = getattr(declared, "min", None) or 1
        self.symbols[symbol] = Symbol(
            root.__name__ if is_named else f"{self._inputs[at].name}.shape[{dim}]",
            formula if factor == 1 else apply("floordiv", formula, int(factor)),
            (at, dim),
            (example - int(offset)) // int(factor),
            max(int(least), 1),
            int(greatest) if greatest < 2**62 else None,
        )

    def _places(self) -> Iterator[tuple[int, int, sympy.Expr]]:
        return (
            (at, dim, extent) for at, shape in enumerate(self.extents) for dim, extent in enumerate(shape)
        )

    def formula(self, expression: sympy.Expr) -> Expression:
        sources = {symbol: known.formula for symbol, known in self.symbols.items()}
        return int(expression) if expression.is_Integer else formula_of(expression, sources)

    def text(self, size: Any) -> str:
        """A size of the traced graph, in the user's names."""
        return str(
            sympy.sympify(_expression(size)).xreplace(
                {symbol: sympy.Symbol(known.name) for symbol, known in self.symbols.items()}
            )
        )

    def conditions(self) -> Iterator[Condition]:
        """The range of each symbol, and then the size of each dimension."""
        for known in self.symbols.values():
            at, dim = known.place
            before = (
                f"{known.name} is "
                if self.extents[at][dim].is_Symbol
                else f"{self._inputs[at].name} makes {known.name} "
            )
            span = (
                f"{known.least} or more" if known.greatest is None else f"{known.least} to {known.greatest}"
            )
            after = f" in dimension {dim} of {self._inputs[at].name}, but the model was exported for {span}"
            yield Condition(apply("ge", known.formula, known.least), before, known.formula, after)
            if known.greatest is not None:
                yield Condition(apply("le", known.formula, known.greatest), before, known.formula, after)
        for at, dim, extent in self._places():
            found, expected = extent_of(at, dim), self.formula(extent)
            if found != expected:
                why = (
                    "the model was exported for "
                    if extent.is_Integer
                    else f"it must be {self.text(extent)}, here "
                )
                before = f"Dimension {dim} of {self._inputs[at].name} has size "
                yield Condition(apply("eq", found, expected), before, found, f", but {why}", expected)

    def at(self, sizes: Sizes) -> list[Shape]:
        return [shape_at(shape, sizes) for shape in self.extents]

    def probes(self) -> Iterator[Sizes]:
        """Sizes to try: each symbol over its range while the others are as in the example, and then ones."""
        example = {symbol: known.example for symbol, known in self.symbols.items()}
        for symbol, known in self.symbols.items():
            least, greatest = max(known.least, 2), known.greatest or max(_FARTHEST, 2 * known.example)
            powers = (2**exponent + step for exponent in range(greatest.bit_length()) for step in (0, 1))
            near = (*range(least, least + _NEAREST), *range(known.example, known.example + _NEAREST))
            sizes = sorted({*near, *powers, greatest}, key=lambda size: abs(size - known.example))
            yield from ({**example, symbol: size} for size in sizes if least <= size <= greatest)
        units = [symbol for symbol, known in self.symbols.items() if known.least == 1]
        counts = range(1, len(units) + 1) if len(units) <= _MOST_IN_ALL_COMBINATIONS else (1, len(units))
        for ones in chain.from_iterable(combinations(units, count) for count in counts):
            yield example | dict.fromkeys(ones, 1)


def shape_at(shape: Sequence[Any], sizes: Sizes) -> Shape:
    values = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
    return tuple(int(sympy.sympify(_expression(extent)).xreplace(values)) for extent in shape)


def traceable_shape(given: Input) -> Shape:
    """Tracing would fix a size of 1, so a larger one stands in where the size is declared to vary."""

    def enlarged(extent: int, declared: Any) -> int:
        root = getattr(declared, "root", declared)
        if not isinstance(root, Dim):
            return 2 if extent == 1 and getattr(declared, "type", None) == Dim.DYNAMIC.type else extent
        size_at = getattr(declared, "fn", int)
        return size_at(2) if extent == size_at(1) and root.max > 1 else extent

    return tuple(map(enlarged, given.example.shape, given.dims))


def _expression(extent: Any) -> Any:
    return extent.node.expr if isinstance(extent, torch.SymInt) else extent


def _hint(extent: Any) -> Any:
    return extent.node.hint if isinstance(extent, torch.SymInt) else extent

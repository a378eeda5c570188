"""The shapes that a traced graph or a saved model accepts, as expressions over the sizes of its inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import sympy
import torch

from fuseline.errors import Error
from fuseline.lowering.formulas import formula_of
from fuseline.plan import expressions
from fuseline.plan.expressions import Expression, Operation, apply

Shape = tuple[int, ...]
Sizes = Mapping[sympy.Symbol, int]


def input_name(at: int) -> str:
    return f"input{at}"


def extent_of(at: int, dim: int) -> Expression:
    return Operation("size", (input_name(at), dim))


def evaluate(expression: Expression, shapes: Sequence[Shape]) -> Any:
    inputs = {input_name(at): SimpleNamespace(size=shape.__getitem__) for at, shape in enumerate(shapes)}
    return expressions.evaluate(expression, inputs)


def failed(conditions: Iterable[Expression], shapes: Sequence[Shape]) -> frozenset[Expression]:
    def holds(condition: Expression) -> bool:
        with suppress(ArithmeticError):
            return evaluate(condition, shapes)
        return False

    return frozenset(condition for condition in conditions if not holds(condition))


def symbolic(size: Any) -> sympy.Expr:
    return sympy.sympify(size.node.expr if isinstance(size, torch.SymInt) else size)


def shape_at(shape: Sequence[Any], sizes: Sizes) -> Shape:
    values = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
    return tuple(int(symbolic(extent).xreplace(values)) for extent in shape)


@dataclass(frozen=True)
class Symbol:
    formula: Expression
    place: tuple[int, int]  # the input and the dimension that it is read from


class Shapes:
    """The shape of each input in terms of some symbols, and how each symbol is read off the inputs."""

    def __init__(self, shapes: Iterable[Iterable[Any]]) -> None:
        self.extents = [list(map(symbolic, shape)) for shape in shapes]
        self.symbols: dict[sympy.Symbol, Symbol] = {}
        for at, dim, extent in sorted(self.places(), key=lambda place: not place[2].is_Symbol):
            if len(extent.free_symbols) == 1 and not extent.free_symbols <= self.symbols.keys():
                self._solve(at, dim, extent)
        for at, dim, extent in self.places():
            if not extent.free_symbols <= self.symbols.keys():
                raise Error(
                    f"Cannot tell the sizes apart in dimension {dim} of input {at}, which is {extent}."
                )

    def _solve(self, at: int, dim: int, extent: sympy.Expr) -> None:
        (symbol,) = extent.free_symbols
        offset, factor = extent.subs(symbol, 0), extent.coeff(symbol)
        if offset.is_Integer and factor.is_Integer and extent == factor * symbol + offset:
            multiple = expressions.total([extent_of(at, dim), -int(offset)])
            formula = multiple if factor == 1 else apply("floordiv", multiple, int(factor))
            self.symbols[symbol] = Symbol(formula, (at, dim))

    def places(self) -> Iterator[tuple[int, int, sympy.Expr]]:
        return (
            (at, dim, extent) for at, shape in enumerate(self.extents) for dim, extent in enumerate(shape)
        )

    def formula(self, expression: sympy.Basic) -> Expression:
        sources = {symbol: known.formula for symbol, known in self.symbols.items()}
        return int(expression) if expression.is_Integer else formula_of(expression, sources)

    def equalities(self) -> Iterator[tuple[int, int, Expression]]:
        """Each dimension that must equal what the symbols give, with that condition."""
        for at, dim, extent in self.places():
            if (expected := self.formula(extent)) != extent_of(at, dim):
                yield at, dim, apply("eq", extent_of(at, dim), expected)

    def at(self, sizes: Sizes) -> list[Shape]:
        return [shape_at(shape, sizes) for shape in self.extents]

    def sizes_of(self, shapes: Sequence[Shape]) -> Sizes:
        return {symbol: evaluate(known.formula, shapes) for symbol, known in self.symbols.items()}

    def in_terms_of(self, other: "Shapes") -> dict[sympy.Symbol, sympy.Expr]:
        """Each symbol as an expression of another description of the same inputs."""
        found = {}
        for symbol, known in self.symbols.items():
            at, dim = known.place
            own = self.extents[at][dim]
            found[symbol] = (other.extents[at][dim] - own.subs(symbol, 0)) / own.coeff(symbol)
        return found

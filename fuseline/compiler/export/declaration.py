"""The sizes that `dynamic_shapes` declares: their names, their ranges, and which of them are worth trying."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from typing import Any

import sympy
from torch.export import Dim

from fuseline.compiler.export.interface import Input
from fuseline.compiler.export.shapes import Shape, Shapes, Sizes, evaluate, extent_of, failed
from fuseline.errors import Error
from fuseline.plan.expressions import Expression, apply

_NEAREST, _FARTHEST = 64, 8192  # so many sizes in a row are tried, and without a bound, sizes up to that
_MOST_IN_ALL_COMBINATIONS = 4  # symbols that may be 1; of more, only each alone and all together are tried


@dataclass(frozen=True)
class Condition:
    """Its message is `before`, the value of `found`, `after`, and that of any `expected`."""

    holds: Expression
    before: str
    found: Expression
    after: str
    expected: Expression | None = None


class Declaration(Shapes):
    def __init__(self, inputs: Sequence[Input], traced: Shapes) -> None:
        """A named `Dim` says what its dimension is. The first trace says it for the others."""
        self._inputs = inputs
        names: dict[sympy.Symbol, sympy.Expr] = {}
        for at, dim, extent in sorted(
            traced.places(), key=lambda place: not _is_named(self._declared(*place[:2]))
        ):
            if extent.is_Symbol:
                names.setdefault(extent, self._extent(at, dim, _symbol(f"{inputs[at].name}.shape[{dim}]")))
        super().__init__(
            (self._extent(at, dim, extent.xreplace(names)) for dim, extent in enumerate(shape))
            for at, shape in enumerate(traced.extents)
        )
        self.ranges: dict[sympy.Symbol, tuple[int, int | None]] = {}
        for symbol, known in self.symbols.items():
            root = _root(self._declared(*known.place))
            least, greatest = getattr(root, "min", None) or 1, getattr(root, "max", None)
            self.ranges[symbol] = (
                int(least),
                int(greatest) if greatest is not None and greatest < 2**62 else None,
            )

    def _declared(self, at: int, dim: int) -> Any:
        return self._inputs[at].dims[dim]

    def _extent(self, at: int, dim: int, otherwise: sympy.Expr) -> sympy.Expr:
        if not _is_named(declared := self._declared(at, dim)):
            return otherwise
        symbol = _symbol(_root(declared).__name__)
        return declared.fn(symbol) if hasattr(declared, "fn") else symbol

    def conditions(self) -> Iterator[Condition]:
        """The range of each symbol, and then the size of each dimension."""
        for symbol, known in self.symbols.items():
            (at, dim), (least, greatest) = known.place, self.ranges[symbol]
            span = f"{least} or more" if greatest is None else f"{least} to {greatest}"
            after = f" in dimension {dim} of {self._inputs[at].name}, but the model was exported for {span}"
            yield Condition(apply("ge", known.formula, least), f"{symbol} is ", known.formula, after)
            if greatest is not None:
                yield Condition(apply("le", known.formula, greatest), f"{symbol} is ", known.formula, after)
        for at, dim, holds in self.equalities():
            extent, before = self.extents[at][dim], f"Dimension {dim} of {self._inputs[at].name} has size "
            why = "the model was exported for " if extent.is_Integer else f"it must be {extent}, here "
            yield Condition(holds, before, extent_of(at, dim), f", but {why}", self.formula(extent))

    def check_example(self, shapes: Sequence[Shape]) -> None:
        for condition in self.conditions():
            if failed([condition.holds], shapes):
                expected = "" if condition.expected is None else evaluate(condition.expected, shapes)
                cause = f"{condition.before}{evaluate(condition.found, shapes)}{condition.after}{expected}"
                raise Error(f"The example does not fit dynamic_shapes, and would be refused: {cause}.")

    def probes(self, center: Sizes) -> Iterator[Sizes]:
        """Sizes to try: each symbol over its range while the others stay as they are, and then ones."""
        for symbol, size in center.items():
            least, greatest = self.ranges[symbol]
            least, greatest = max(least, 2), greatest or max(_FARTHEST, 2 * size)
            powers = (2**exponent + step for exponent in range(greatest.bit_length()) for step in (0, 1))
            near = (*range(least, least + _NEAREST), *range(size, size + _NEAREST))
            others = sorted({*near, *powers, greatest}, key=lambda other: abs(other - size))
            yield from ({**center, symbol: other} for other in others if least <= other <= greatest)
        units = [symbol for symbol, (least, _) in self.ranges.items() if least == 1]
        counts = range(1, len(units) + 1) if len(units) <= _MOST_IN_ALL_COMBINATIONS else (1, len(units))
        for ones in chain.from_iterable(combinations(units, count) for count in counts):
            yield {**center, **dict.fromkeys(ones, 1)}


def traceable(given: Input) -> tuple[Shape, list[Any]]:
    """The shape to trace the example with, and what to tell torch.export of each dimension.

    It would fix a size of 0 or 1, so a larger one stands in. It is told no names or ranges, as it would
    refuse a model whose code takes several paths within them.
    """
    shape, dims = list(given.example.shape), list[Any]()
    for dim, declared in enumerate(given.dims):
        if _is_named(declared):
            size_at = getattr(declared, "fn", int)
            varies = _root(declared).max > 1
            shape[dim] = size_at(2) if varies and shape[dim] <= size_at(1) else shape[dim]
            dims.append(Dim.DYNAMIC if varies else None)
        elif (kind := getattr(declared, "type", None)) in (Dim.DYNAMIC.type, Dim.AUTO.type):
            shape[dim] = max(shape[dim], 2) if kind == Dim.DYNAMIC.type else shape[dim]
            dims.append(Dim.DYNAMIC if kind == Dim.DYNAMIC.type else Dim.AUTO)
        elif kind == Dim.STATIC.type or declared is None or declared == shape[dim]:
            dims.append(None)
        else:
            raise Error(
                f"dynamic_shapes has {declared!r} for dimension {dim} of {given.name}: use a Dim or None."
            )
    return tuple(shape), dims


def _is_named(declared: Any) -> bool:
    return isinstance(declared, Dim) and not isinstance(getattr(declared, "value", None), int)


def _root(declared: Any) -> Any:
    return getattr(declared, "root", declared)


def _symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)

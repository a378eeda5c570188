"""PyTorch's symbolic integers as the IR's sizes, and how to compute each symbol from the inputs.

Tracing may spell one size in several ways, which its guards keep equal. Kernels compare sizes by their
spelling, so an equality that they depend on is guarded here, and one symbol is eliminated by it.

A size that comes from data has no value to guard on, and may be 0 or 1. A call measures it, and what
kernels assume of it is checked then.
"""

from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    guard_bool,
    has_free_unbacked_symbols,
)
from torch.utils._sympy.functions import Max

from fuseline.ir import sizes
from fuseline.ir.buffers import nesting_order
from fuseline.ir.sizes import Size
from fuseline.lowering.builder import CannotLower
from fuseline.lowering.formulas import formula_of, has_formula
from fuseline.plan.expressions import Expression, Operation


class Symbols:
    def __init__(self) -> None:
        self.formulas: dict[str, Expression] = {}
        self._sources: dict[sympy.Expr, Expression] = {}
        self._known: dict[sympy.Expr, Size] = {}
        self._originals: dict[Size, sympy.Expr] = {}  # PyTorch's expression for each of our symbols
        self._extents: set[sympy.Expr] = set()  # of the graph's tensors, less those known to be 0 or 1
        self._gaps: dict[Size, Size] = {}
        self._assumed: dict[sympy.Basic, None] = {}
        self._shapes: Any = None
        self.unmeasured: set[Size] = set()  # the sizes from data that have no formula yet
        self._required: dict[Expression, None] = {}  # of the sizes from data

    @property
    def are_symbolic(self) -> bool:
        return self._shapes is not None

    @property
    def assumptions(self) -> tuple[Expression, ...]:
        """What was decided by this call's sizes. No guard holds one that is true of all sizes from 2 up."""
        decided = (formula_of(fact, self._sources) for fact in self._assumed if fact.free_symbols)
        checks = self._shapes.deferred_runtime_asserts.values() if self._shapes else ()
        facts = dict.fromkeys(self._shapes.replace(check.expr) for some in checks for check in some)
        traced = (formula_of(fact, self._sources) for fact in facts if self.is_checked(fact))
        return (*decided, *traced, *self._required)

    def is_checked(self, fact: sympy.Basic) -> bool:
        """Whether this is about sizes that calls measure. All that tracing assumed of those is checked."""
        is_measured = any(isinstance(self._sources.get(symbol), str) for symbol in fact.free_symbols)
        return is_measured and self._is_computable(fact)

    def declare(self, number: Any) -> None:
        """Gives a symbol to a size that comes from data, if this is a new one. `measure` must follow."""
        if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol and not self.are_known([number]):
            self._shapes, original, name = number.node.shape_env, number.node.expr, f"s{len(self.formulas)}"
            self.formulas[name], self._sources[original] = 0, name
            self._known[original] = symbol = sizes.symbol(name, nonnegative=True)
            self._originals[symbol] = original
            self.unmeasured.add(symbol)

    def measure(self, size: Size, read: Operation) -> None:
        """Says where a size can be read. If it has a formula already, the two must agree."""
        if size in self.unmeasured:
            self.unmeasured.remove(size)
            self.formulas[str(size)] = read
        else:
            self.require(Operation("eq", (read, sizes.expression(size))))

    def require(self, fact: Expression) -> None:
        self._required[fact] = None

    def comes_from_data(self, size: Size) -> bool:
        return not isinstance(size, int) and has_free_unbacked_symbols(self._original(size))

    def bind(self, name: str, example: Any) -> None:
        """Notes the symbols that can be read off an input."""
        found = [(example, Operation("value", (name,)))]
        if isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested:
            found += [(extent, Operation("size", (name, dim))) for dim, extent in enumerate(example.shape)]
            found += [
                (stride, Operation("stride", (name, dim))) for dim, stride in enumerate(example.stride())
            ]
            found.append((example.storage_offset(), Operation("storage_offset", (name,))))
        for number, source in found:
            if isinstance(number, torch.SymInt):
                self._sources.setdefault(number.node.expr, source)
                self._shapes = number.node.shape_env

    def settle_extent(self, extent: Any) -> None:
        """Makes a derived size a constant if it is 0 or 1 in this call, or else guards that it is not 0.

        Dynamo does so for the sizes of inputs. Rules rely on it to broadcast, and to skip empty tensors.
        """
        example, size = extent.node.hint, self.size(extent)
        if example is None or example > 1:
            self._extents.add(extent.node.expr)
            if example is not None and not sizes.at_most(1, size):
                guard_bool(extent != 0)
                self._assumed[sympy.Ne(self._original(size), 0, evaluate=False)] = None
        elif size != example:
            guard_bool(extent == example)
            while (gap := sizes.normal(size - example)) != 0 and not self._eliminate(gap):
                symbol = _symbols_of(gap)[-1]
                value = int(self._shapes.evaluate_expr(self._original(symbol)))
                self._eliminate(symbol - value)
                size = _with(size, symbol, value)

    def nested_strides(self, tensor: torch.Tensor) -> tuple[Size, ...]:
        """Its strides. If no two elements share an address in this call, their spelling proves that.

        Where it must be, a stride is respelled as the span of the dimensions inside it plus a gap.
        """
        shape, traced = tuple(map(self.size, tensor.shape)), tuple(map(self.stride, tensor.stride()))
        if 0 in shape or nesting_order(shape, traced) is not None or has_free_unbacked_symbols(tensor):
            return traced
        order = nesting_order(_hints(tensor.shape), _hints(tensor.stride())) or ()
        strides, inner = list(traced), list[int]()
        for dim in reversed(order):
            gap = sizes.normal(traced[dim] - 1 - sum((shape[at] - 1) * traced[at] for at in inner))
            strides[dim] = sizes.normal(
                self._gap(gap) + 1 + sum((shape[at] - 1) * strides[at] for at in inner)
            )
            inner.append(dim)
        return tuple(strides)

    def _gap(self, size: Size) -> Size:
        """A size that is not negative in this call, guarded and spelled so that this can be proved."""
        if sizes.at_most(0, size):
            return size
        if size not in self._gaps:
            is_zero = self.at_most(0, size) and self.at_most(size, 0)
            self._gaps[size] = 0 if is_zero else self._new_symbol(self._original(size), is_nonnegative=True)
        return self._gaps[size]

    def at_most(self, lesser: Size, greater: Size) -> bool:
        """Whether `lesser <= greater` in this call. Dynamo then guards on the answer, if it could differ."""
        gap = sizes.normal(greater - lesser)
        if isinstance(gap, int) or sizes.at_most(0, gap):
            return sizes.at_most(0, gap)
        question = sympy.Ge(self._original(gap), 0)
        try:
            answer = bool(self._shapes.evaluate_expr(question))
        except GuardOnDataDependentSymNode:
            raise CannotLower("its rule must know a size that comes from data") from None
        self._assumed[question if answer else sympy.Not(question)] = None
        return answer

    def storage_offset(self, name: str) -> Size:
        """An input's storage offset, which may change from call to call even where its shape is static."""
        self.formulas[f"{name}_offset"] = Operation("storage_offset", (name,))
        return sizes.symbol(f"{name}_offset", nonnegative=True)

    def are_known(self, numbers: Iterable[int | torch.SymInt]) -> bool:
        """Whether the inputs' shapes and the sizes measured so far decide all of these."""
        return all(isinstance(number, int) or self._is_computable(number.node.expr) for number in numbers)

    def size(self, number: int | torch.SymInt) -> Size:
        return number if isinstance(number, int) else self._polynomial(number.node.expr)

    def stride(self, number: int | torch.SymInt) -> Size:
        """As `size`, but each `max(1, extent)` is resolved, so that strides are products of sizes."""
        if isinstance(number, int):
            return number
        expression = number.node.expr
        if expression.has(Max):
            expression = expression.replace(_is_at_least_one, self._resolved)
        return self._polynomial(expression)

    def _resolved(self, at_least_one: sympy.Expr) -> sympy.Expr:
        """The `max` may also be the program's own, as in `x[:: max(1, n // 10)]`, so it needs a guard."""
        operand = Max(*at_least_one.args[1:])
        if operand in self._extents:
            return operand
        if not self._is_computable(operand):
            return at_least_one
        if has_free_unbacked_symbols(operand):  # where it is 0, the tensor has no element to step to
            return operand
        return operand if self.at_most(1, self._polynomial(operand)) else sympy.S.One

    def _eliminate(self, zero: Size) -> bool:
        """Given that this polynomial is 0, replaces one of its symbols everywhere. False if none can be."""
        # `s0 = s1 + 1` keeps the knowledge that both are positive, and `s1 = s0 - 1` does not.
        for sign in (1, -1):
            for symbol in _symbols_of(zero):
                if symbol not in _symbols_of(value := sizes.normal(symbol - sign * zero)):
                    self._known = {
                        spelling: _with(size, symbol, value) for spelling, size in self._known.items()
                    }
                    return True
        return False

    def _original(self, size: Size) -> sympy.Expr:
        return sympy.sympify(size).xreplace(self._originals)

    def _is_computable(self, expression: sympy.Expr) -> bool:
        if expression in self._sources or expression in self._known:
            return True
        return has_formula(expression) and all(map(self._is_computable, expression.args))

    def _polynomial(self, expression: sympy.Expr) -> Size:
        if expression not in self._known:
            self._known[expression] = self._converted(expression)
        return self._known[expression]

    def _converted(self, expression: sympy.Expr) -> Size:
        if expression.is_Integer:
            return int(expression)
        is_power = expression.is_Pow and expression.exp.is_Integer and expression.exp > 0
        is_arithmetic = expression.is_Add or expression.is_Mul or is_power
        if is_arithmetic and all(part.is_integer and self._is_computable(part) for part in expression.args):
            return sizes.normal(expression.func(*map(self._polynomial, expression.args)))
        return self._new_symbol(expression)

    def _new_symbol(self, expression: sympy.Expr, *, is_nonnegative: bool = False) -> Size:
        """An expression such as `s0 // 2` is computed before each call, and is one more symbol to kernels."""
        name = f"s{len(self.formulas)}"
        self.formulas[name] = formula_of(expression, self._sources)
        is_nonnegative |= bool(expression.is_nonnegative)
        if has_free_unbacked_symbols(expression):
            is_nonnegative |= bool(self._shapes.bound_sympy(expression).lower >= 0)
        symbol = sizes.symbol(name, positive=bool(expression.is_positive), nonnegative=is_nonnegative)
        self._originals[symbol] = expression
        return symbol


def _is_at_least_one(expression: sympy.Expr) -> bool:
    return isinstance(expression, Max) and expression.args[0] == 1


def _hints(numbers: Iterable[Any]) -> tuple[int, ...]:
    """The numbers' values in this call."""
    return tuple(number if isinstance(number, int) else number.node.hint for number in numbers)


def _symbols_of(size: Size) -> list[sympy.Symbol]:
    return [] if isinstance(size, int) else sorted(size.free_symbols, key=str)


def _with(size: Size, symbol: sympy.Symbol, value: Size) -> Size:
    return size if isinstance(size, int) else sizes.normal(size.xreplace({symbol: sympy.sympify(value)}))

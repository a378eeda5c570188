"""PyTorch's symbolic integers as the IR's sizes, and how to compute each symbol from the inputs."""

from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import Max
from torch.utils._sympy.printers import PythonPrinter

from fuseline.ir import sizes
from fuseline.ir.sizes import Size


class Symbols:
    def __init__(self) -> None:
        self.formulas: dict[str, str] = {}
        self._sources: dict[sympy.Expr, str] = {}
        self._known: dict[sympy.Expr, Size] = {}
        self._originals: dict[Size, sympy.Expr] = {}  # PyTorch's expression for each of our symbols
        self._shapes: Any = None

    def bind(self, name: str, example: Any) -> None:
        """Notes the symbols that can be read off an input."""
        found = [(example, name)]
        if isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested:
            found += [(each, f"{name}.size({dim})") for dim, each in enumerate(example.shape)]
            found += [(each, f"{name}.stride({dim})") for dim, each in enumerate(example.stride())]
            found.append((example.storage_offset(), f"{name}.storage_offset()"))
        for number, source in found:
            if isinstance(number, torch.SymInt):
                self._sources.setdefault(number.node.expr, source)
                self._shapes = number.node.shape_env

    def settle_ones(self, example: Any) -> None:
        """Tracing spells a derived size that comes out as 1 both ways. So it is fixed, under a guard."""
        results = example if isinstance(example, list | tuple) else [example]
        tensors = (each for each in results if isinstance(each, torch.Tensor) and not each.is_nested)
        for size in (size for each in tensors for size in each.shape):
            if isinstance(size, torch.SymInt) and size.node.hint == 1:
                for part in _derived_parts(size.node.expr):
                    self._known[part] = int(size.node.shape_env.evaluate_expr(part))

    def at_most(self, lesser: Size, greater: Size) -> bool:
        """Whether `lesser <= greater` in this call. Dynamo then guards on the answer, if it could differ."""
        gap = sizes.normal(greater - lesser)
        if isinstance(gap, int) or sizes.at_most(0, gap):
            return sizes.at_most(0, gap)
        return bool(self._shapes.evaluate_expr(sympy.Ge(gap.xreplace(self._originals), 0)))

    def storage_offset(self, name: str) -> Size:
        """That of an input, which may change from call to call even where its shape is static."""
        self.formulas[f"{name}_offset"] = f"{name}.storage_offset()"
        return sizes.symbol(f"{name}_offset", nonnegative=True)

    def are_known(self, numbers: Iterable[int | torch.SymInt]) -> bool:
        """Whether the inputs' shapes decide all of these. The size of `x.nonzero()` is not known."""
        return all(isinstance(each, int) or self._is_computable(each.node.expr) for each in numbers)

    def size(self, number: int | torch.SymInt) -> Size:
        return number if isinstance(number, int) else self._polynomial(number.node.expr)

    def stride(self, number: int | torch.SymInt) -> Size:
        """As `size`, but without the `max(1, extent)` that only matters for empty tensors."""
        if isinstance(number, int):
            return number
        expression = number.node.expr
        if expression.has(Max):
            is_floor = lambda part: isinstance(part, Max) and len(part.args) == 2 and part.args[0] == 1  # noqa: E731
            expression = expression.replace(is_floor, lambda part: part.args[1])
        return self._polynomial(expression)

    def _is_computable(self, expression: sympy.Expr) -> bool:
        if expression in self._sources or expression in self._known:
            return True
        return not expression.is_Symbol and all(map(self._is_computable, expression.args))

    def _polynomial(self, expression: sympy.Expr) -> Size:
        if expression not in self._known:
            self._known[expression] = self._converted(expression)
        return self._known[expression]

    def _converted(self, expression: sympy.Expr) -> Size:
        if expression.is_Integer:
            return int(expression)
        is_power = expression.is_Pow and expression.exp.is_Integer and expression.exp > 0
        is_arithmetic = expression.is_Add or expression.is_Mul or is_power
        if is_arithmetic and all(each.is_integer and self._is_computable(each) for each in expression.args):
            return sizes.normal(expression.func(*map(self._polynomial, expression.args)))
        # Anything else, such as s0 // 2, is computed in Python and is one more symbol to kernels.
        name = f"s{len(self.formulas)}"
        self.formulas[name] = self._sources.get(expression) or self._formula(expression)
        signs = {"positive": bool(expression.is_positive), "nonnegative": bool(expression.is_nonnegative)}
        symbol = sizes.symbol(name, **signs)
        self._originals[symbol] = expression
        return symbol

    def _formula(self, expression: sympy.Expr) -> str:
        named = {part: sympy.Symbol(source, **part.assumptions0) for part, source in self._sources.items()}
        return f"int({PythonPrinter().doprint(expression.xreplace(named))})"


def _derived_parts(expression: sympy.Expr) -> list[sympy.Expr]:
    """What a polynomial is made of besides symbols and numbers, such as `s0 // 2`."""
    if expression.is_Add or expression.is_Mul:
        return [part for each in expression.args for part in _derived_parts(each)]
    return [] if expression.is_Atom else [expression]

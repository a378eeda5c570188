"""Sizes that are known only at run time, as small expression trees.

An expression is a number, the name of a symbol, or an operation on expressions. Operations mean what they
mean in Python. The native runner evaluates the common ones, and hands the others back.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias


class Operation(NamedTuple):
    name: str
    operands: tuple["Expression", ...]


Expression: TypeAlias = int | float | str | Operation
Symbols = Mapping[str, Any]


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor) if divisor else 0  # an empty tensor's extent may be the divisor


_OPERATORS = (
    *("add", "mul", "floordiv", "truediv", "mod", "pow", "lshift", "rshift", "and_", "or_", "xor", "not_"),
    *("lt", "le", "eq", "ne", "ge", "gt"),
)
_MATH = (
    *("floor", "ceil", "trunc", "sqrt", "exp", "log", "log2"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
# These take the name of an input or of a call's result: a tensor, a tuple of them, or an integer.
READS: dict[str, Callable[..., int]] = {
    "size": lambda tensor, dim: tensor.size(dim),
    "stride": lambda tensor, dim: tensor.stride(dim),
    "part_size": lambda tensors, at, dim: tensors[at].size(dim),
    "storage_offset": lambda tensor: tensor.storage_offset(),
    "value": int,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **READS,
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(math, name) for name in _MATH},
    **{function.__name__: function for function in (abs, max, min, float, round, ceil_div)},
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}
_INFIX = {
    **{"add": "+", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%", "pow": "**"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">", "and_": "&", "or_": "|"},
}


def apply(name: str, *operands: Expression) -> Expression:
    """One of `OPERATIONS`. On numbers alone it gives a number."""
    if all(isinstance(operand, int | float) for operand in operands):
        return OPERATIONS[name](*operands)
    return Operation(name, operands)


def total(terms: Iterable[Expression]) -> Expression:
    return _combined("add", terms, identity=0)


def product(factors: Iterable[Expression]) -> Expression:
    return _combined("mul", factors, identity=1)


def greatest(candidates: Iterable[Expression]) -> Expression:
    """Among sizes that are not negative."""
    return _combined("max", dict.fromkeys(candidates), identity=0)


def rounded_up(size: Expression, unit: int) -> Expression:
    return product([apply("ceil_div", size, unit), unit])


def _combined(name: str, operands: Iterable[Expression], identity: int) -> Expression:
    """The numbers are folded into one, and the tree is balanced so that it stays shallow."""
    number, parts = identity, list[Expression]()
    for operand in operands:
        if isinstance(operand, int):
            number = OPERATIONS[name](number, operand)
        else:
            parts.append(operand)
    if number != identity or not parts:
        parts.append(number)
    while len(parts) > 1:
        pairs = (tuple(parts[at : at + 2]) for at in range(0, len(parts), 2))
        parts = [Operation(name, pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return parts[0]


def evaluate(expression: Expression, symbols: Symbols) -> Any:
    if type(expression) is str:
        return symbols[expression]
    if type(expression) is not Operation:
        return expression
    name, operands = expression
    if name == "select":  # the other branch may divide by zero
        return evaluate(operands[1 if evaluate(operands[0], symbols) else 2], symbols)
    return OPERATIONS[name](*[evaluate(operand, symbols) for operand in operands])


def replaced(expression: Expression, replacements: Mapping[Expression, Expression]) -> Expression:
    """With other expressions in the place of some operations or symbols."""
    if expression in replacements or not isinstance(expression, Operation):
        return replacements.get(expression, expression)
    return Operation(
        expression.name, tuple(replaced(operand, replacements) for operand in expression.operands)
    )


def names_in(expression: Expression) -> set[str]:
    """The symbols that it uses, and the values that it reads."""
    if isinstance(expression, Operation):
        return set().union(*map(names_in, expression.operands))
    return {expression} if isinstance(expression, str) else set()


def measured_by(sizes: Mapping[str, Expression], calls: Iterable[str]) -> dict[str, str]:
    """For each size that comes from data, the last of the calls whose results it needs."""
    order = {name: at for at, name in enumerate(calls)}
    last = {name: name for name in order}
    for name, size in sizes.items() if order else ():
        if needed := [last[other] for other in names_in(size) if other in last]:
            last[name] = max(needed, key=order.__getitem__)
    return {name: call for name, call in last.items() if name in sizes}


def text(expression: Expression) -> str:
    """For people to read."""
    if not isinstance(expression, Operation):
        return str(expression)
    operands = map(text, expression.operands)
    if expression.name in _INFIX:
        return f"({f' {_INFIX[expression.name]} '.join(operands)})"
    return f"{expression.name}({', '.join(operands)})"

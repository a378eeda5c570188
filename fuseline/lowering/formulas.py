"""PyTorch's symbolic expressions as the expression trees of a plan."""

from collections.abc import Mapping
from functools import reduce

import sympy

from fuseline.plan.expressions import OPERATIONS, Expression, Operation

# By the names of sympy's classes, PyTorch's and our own. One with more than two operands is taken in pairs.
_OPERATIONS = {
    **dict.fromkeys(("Add", "FloatAdd"), "add"),
    **dict.fromkeys(("Mul", "FloatMul"), "mul"),
    **dict.fromkeys(("FloorDiv", "CleanDiv", "FloatFloorDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod", "FloatMod"), "mod"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "pow"),
    **dict.fromkeys(("floor", "FloorToInt"), "floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "ceil"),
    **dict.fromkeys(("RoundToInt", "RoundDecimal"), "round"),
    **dict.fromkeys(("And", "BitwiseFn_bitwise_and"), "and_"),
    **dict.fromkeys(("Or", "BitwiseFn_bitwise_or"), "or_"),
    **{"BitwiseFn_bitwise_xor": "xor", "Not": "not_", "TruncToInt": "trunc", "ToFloat": "float"},
    **{"Abs": "abs", "Max": "max", "Min": "min", "Equality": "eq", "Unequality": "ne"},
    **{"StrictLessThan": "lt", "LessThan": "le", "GreaterThan": "ge", "StrictGreaterThan": "gt"},
    **{f"OpaqueUnaryFn_{name}": name for name in OPERATIONS},
}
_COMPOSITES = ("ModularIndexing", "Identity", "Where", "Piecewise", "ExprCondPair", "TruncToFloat")


def has_formula(expression: sympy.Basic) -> bool:
    """Whether the top of the expression can be converted. A symbol cannot: it must be read off an input."""
    return _is_literal(expression) or type(expression).__name__ in (*_OPERATIONS, *_COMPOSITES)


def formula_of(size: sympy.Expr, sources: Mapping[sympy.Expr, Expression]) -> Expression:
    """`sources` says how to read some expressions off the inputs."""
    return sources.get(size) or Operation("trunc", (_converted(size, sources),))


def _converted(expression: sympy.Basic, sources: Mapping[sympy.Expr, Expression]) -> Expression:
    if expression in sources:
        return sources[expression]
    if _is_literal(expression):
        return float(expression) if expression.is_Number and not expression.is_Integer else _whole(expression)
    kind = type(expression).__name__
    if kind == "Piecewise":
        *cases, (last, _) = ([_converted(part, sources) for part in case.args] for case in expression.args)
        return reduce(lambda rest, case: Operation("select", (case[1], case[0], rest)), reversed(cases), last)
    operands = tuple(_converted(operand, sources) for operand in expression.args)
    match kind:
        case "Identity":
            return operands[0]
        case "Where":
            return Operation("select", operands)
        case "TruncToFloat":
            return Operation("float", (Operation("trunc", operands),))
        case "ModularIndexing":
            return Operation("mod", (Operation("floordiv", operands[:2]), operands[2]))
        case "Pow" if isinstance(operands[1], int) and operands[1] > 0:
            kind, operands = "Mul", (1, *[operands[0]] * operands[1])
    if len(operands) == 1:
        return Operation(_OPERATIONS[kind], operands)
    return reduce(lambda left, right: Operation(_OPERATIONS[kind], (left, right)), operands)


def _is_literal(expression: sympy.Basic) -> bool:
    return bool(expression.is_Number) or isinstance(expression, sympy.logic.boolalg.BooleanAtom)


def _whole(literal: sympy.Basic) -> int:
    return int(literal) if literal.is_Integer else int(bool(literal))

"""Python's arithmetic on symbolic numbers, where PyTorch's gives another value or type."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar

import sympy
import torch
from torch import SymFloat, SymInt
from torch.fx.experimental.proxy_tensor import get_proxy_mode, handle_sym_dispatch
from torch.fx.experimental.sym_node import SymNode, to_node, wrap_node
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._sympy.reference import PythonReferenceAnalysis, TensorReferenceAnalysis
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges

from fuseline.compiler.patches.replacing import replaced, wrapped

# AOTAutograd would compute these on tensors, where Python's integers may not fit.
_IN_64_BITS = ("trunc_to_int", "floor_to_int", "ceil_to_int", "round_to_int", "pow_by_natural")


class _FloatOp(sympy.Function):
    """An op that sympy cannot simplify. It would take floats for reals, and `(a + 1e20) - 1e20` for `a`."""

    is_real = True
    precedence = 1000  # it prints its own parentheses
    compute: ClassVar[Callable[[Any, Any], Any]]
    sign: ClassVar[str]

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        return sympy.Float(cls.compute(float(a), float(b))) if a.is_Number and b.is_Number else None

    def _torch_sympystr(self, printer: Any) -> str:
        a, b = map(printer._print, self.args)
        return f"(({a}) {self.sign} ({b}))"


class FloatAdd(_FloatOp):
    compute, sign, _torch_handler_name = operator.add, "+", "add"


class FloatMul(_FloatOp):
    compute, sign, _torch_handler_name = operator.mul, "*", "mul"


class FloatMod(_FloatOp):
    compute, sign, _torch_handler_name = operator.mod, "%", "fuseline_mod"


class FloatFloorDiv(_FloatOp):
    compute, sign, _torch_handler_name = operator.floordiv, "//", "fuseline_floordiv"


def _stays_a_number(*_: Any) -> Any:
    raise NotImplementedError


# PyTorch finds the meaning of an op by name. These names are new, and expressions outlive their trace.
for _op in (FloatMod, FloatFloorDiv):
    setattr(SymPyValueRangeAnalysis, _op._torch_handler_name, staticmethod(lambda *_: ValueRanges.unknown()))
    setattr(PythonReferenceAnalysis, _op._torch_handler_name, staticmethod(_op.compute))
    setattr(TensorReferenceAnalysis, _op._torch_handler_name, staticmethod(_stays_a_number))


@contextmanager
def as_in_python() -> Iterator[None]:
    with ExitStack() as stack:
        for name, wrapper in {"add": _sum, "sub": _difference, "mul": _product}.items():
            stack.enter_context(wrapped(SymNode, name, wrapper))
        for kind in (SymInt, SymFloat):
            for name, binary in _BINARY.items():
                for prefix, order in (("", 1), ("r", -1)):
                    if hasattr(kind, method := f"__{prefix}{name}__"):
                        stack.enter_context(wrapped(kind, method, partial(_dispatch, binary, order)))
        stack.enter_context(wrapped(SymInt, "__round__", _rounded))
        for name in _IN_64_BITS:
            stack.enter_context(replaced(TensorReferenceAnalysis, name, staticmethod(_stays_a_number)))
        yield


def _sum(add: Any, a: SymNode, b: SymNode) -> SymNode:
    return _float_node(FloatAdd, a, b) if _are_floats(a, b) else add(a, b)


def _difference(subtract: Any, a: SymNode, b: SymNode) -> SymNode:
    return _float_node(FloatAdd, a, b.neg()) if _are_floats(a, b) else subtract(a, b)


def _product(multiply: Any, a: SymNode, b: SymNode) -> SymNode:
    return _float_node(FloatMul, a, b) if _are_floats(a, b) else multiply(a, b)


def _are_floats(a: SymNode, b: SymNode) -> bool:
    """This is false while a tracer records the op, which it then calls again for the result."""
    return a.is_float() and a.has_hint() and b.has_hint() and not get_proxy_mode()


def _float_node(op: type[_FloatOp], a: SymNode, b: SymNode) -> SymNode:
    result = op.compute(a.hint, b.hint)
    if all(map(math.isfinite, (a.hint, b.hint, result))):  # type: ignore[arg-type]
        return SymNode(op(a.expr, b.expr), a.shape_env, float, result)
    for operand in (a, b):  # sympy cannot compare what is not a real number, so this is a constant
        if operand.expr.free_symbols:
            operand.guard_float("", 0)
    return a.wrap_float(result)


def _float(op: type[_FloatOp], a: Any, b: Any) -> Any:
    if get_proxy_mode():
        return handle_sym_dispatch(op.compute, (a, b), {})
    node = (a if isinstance(a, SymInt | SymFloat) else b).node
    return wrap_node(_float_node(op, *(to_node(node, torch.sym_float(number)) for number in (a, b))))


def _dispatch(binary: Callable[..., Any], order: int, method: Any, number: Any, other: Any) -> Any:
    """Calls our version of an operator, unless an operand depends on data and so cannot be guarded."""
    original = partial(method, number, other)
    is_known = all(isinstance(_hint(operand), int | float) for operand in (number, other))
    return binary(original, *(number, other)[::order]) if is_known else original()


def _hint(number: Any) -> Any:
    return getattr(number.node, "hint", None) if isinstance(number, SymInt | SymFloat) else number


def _has_float(*numbers: Any) -> bool:
    return any(isinstance(number, float | SymFloat) for number in numbers)


def _require_nonzero(divisor: Any) -> None:
    """The guard keeps the error even where the division is simplified away, or caught."""
    if divisor == 0:
        raise ZeroDivisionError("division by zero")


def _quotient(original: Callable[[], Any], a: Any, b: Any) -> Any:
    _require_nonzero(b)
    return original()


def _floored_quotient(original: Callable[[], Any], a: Any, b: Any) -> Any:
    _require_nonzero(b)
    if _has_float(a, b):
        return _float(FloatFloorDiv, a, b)
    return original() if b > 0 else -a // abs(b)  # PyTorch's simplifications assume a positive divisor


def _remainder(original: Callable[[], Any], a: Any, b: Any) -> Any:
    _require_nonzero(b)
    if _has_float(a, b):
        return _float(FloatMod, a, b)
    return original() if b > 0 else -(-a % abs(b))


def _power(original: Callable[[], Any], base: Any, exponent: Any) -> Any:
    """PyTorch refuses a negative base, unless the result is an integer."""
    if not _has_float(base, exponent) and exponent >= 0:
        return original()
    if base > 0 or (base == 0 and exponent >= 0):
        return original()
    exponent = guard_scalar(exponent)
    if base == 0 or not math.isfinite(exponent) or exponent % 1:
        return guard_scalar(base) ** exponent
    return -((-base) ** exponent) if exponent % 2 else (-base) ** exponent


def _shifted(original: Callable[[], Any], number: Any, count: Any) -> Any:
    if count < 0:
        raise ValueError("negative shift count")
    return original()


def _rounded(_: Any, number: SymInt, digits: Any = None) -> Any:
    """PyTorch ignores the digits. A tie goes to the even neighbour."""
    if digits is None or digits >= 0:
        return number
    unit = 10 ** -int(digits)
    return (number + (unit // 2 - 1) + number // unit % 2) // unit * unit


_BINARY = {
    "truediv": _quotient,
    "floordiv": _floored_quotient,
    "mod": _remainder,
    "pow": _power,
    "lshift": _shifted,
    "rshift": _shifted,
}

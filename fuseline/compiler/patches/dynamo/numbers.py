"""Numbers that Dynamo would trace with other values or types than Python and NumPy give them."""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.guards import install_guard
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable, TupleVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch.overrides import TorchFunctionMode

from fuseline.compiler.patches.replacing import wrapped


@contextmanager
def preserved() -> Iterator[None]:
    with (
        wrapped(VariableBuilder, "wrap_symfloat", _symbolic_if_real),
        wrapped(VariableBuilder, "wrap_unspecialized_primitive", _in_full_precision),
        wrapped(BuiltinVariable, "_call_min_max_binary", _keeping_its_type),
        wrapped(BuiltinVariable, "call_function", _dividing_with_remainder),
    ):
        yield


def _symbolic_if_real(wrap: Any, builder: Any, value: float) -> Any:
    """A symbol stands for a real number, so an infinity, a NaN or -0.0 must get a version of its own."""
    with config.patch(specialize_float=config.specialize_float or not _is_real(value)):
        variable = wrap(builder, value)
    if isinstance(variable, SymNodeVariable):
        install_guard(builder.source.make_guard(_guard_real))
    return variable


def _is_real(value: Any) -> bool:
    return type(value) is float and math.isfinite(value) and (value != 0 or math.copysign(1, value) > 0)


def _guard_real(builder: Any, guard: Any) -> None:
    builder.get_guard_manager(guard).add_lambda_guard(
        _is_real, [f"{guard.name} is finite, and not -0.0"], None
    )


class _FloatsInFullPrecision(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_float = function is torch.tensor and not kwargs and isinstance(args[0], float)
        return function(*args, dtype=torch.float64) if is_float else function(*args, **(kwargs or {}))


def _in_full_precision(wrap: Any, builder: Any, value: Any) -> Any:
    """Dynamo passes a random draw as a float64 tensor, but would trace it as one of the default type."""
    with _FloatsInFullPrecision():
        return wrap(builder, value)


def _dividing_with_remainder(call: Any, builtin: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo takes `divmod` of a symbolic number for a TypeError."""
    if builtin.fn is not divmod or not any(isinstance(number, SymNodeVariable) for number in args):
        return call(builtin, tracer, args, kwargs)
    parts = (BuiltinVariable(part) for part in (operator.floordiv, operator.mod))
    return TupleVariable([call(part, tracer, args, kwargs) for part in parts])


def _keeping_its_type(choose: Any, builtin: Any, tracer: Any, a: Any, b: Any) -> Any:
    """`max(2, 0.5)` is an integer. Where the types differ, a guard decides which operand is the result."""
    kinds = SymNodeVariable | ConstantVariable
    if isinstance(a, kinds) and isinstance(b, kinds) and a.python_type() is not b.python_type():
        first, second = (side.sym_num if isinstance(side, SymNodeVariable) else side.value for side in (a, b))
        is_second = second > first if builtin.fn is max else second < first
        if isinstance(is_second, torch.SymBool) and is_second.node.has_hint():
            return b if is_second else a
    return choose(builtin, tracer, a, b)

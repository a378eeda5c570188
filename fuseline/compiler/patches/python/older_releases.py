"""Python that torch 2.11 traces wrongly, and 2.14 does not."""

import inspect
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from fuseline.compiler.patches.python import graph_breaks
from fuseline.compiler.patches.replacing import wrapped


@contextmanager
def corrected() -> Iterator[None]:
    with (
        wrapped(variables.UserDefinedObjectVariable, "method_setattr_standard", _through_properties),
        wrapped(variables.UserDefinedClassVariable, "var_getattr", _guarding_constants),
        wrapped(variables.BuiltinVariable, "call_function", _checking_repetition),
        wrapped(InstructionTranslatorBase, "_format_value", _formatting_a_copy),
    ):
        yield


def _through_properties(
    assign: Any, owner: Any, tracer: Any, name: Any, value: Any, *rest: Any, **named: Any
) -> Any:
    """A property's setter would run only after the graph."""
    goes_to_the_dictionary = any((*rest, *named.values()))
    if (
        name.is_python_constant()
        and type(value) is not variables.DeletedVariable
        and not goes_to_the_dictionary
    ):
        inherited = inspect.getattr_static(type(owner.value), name.as_python_constant(), None)
        if type(inherited) is property and inspect.isfunction(inherited.fset):
            return variables.UserFunctionVariable(inherited.fset).call_function(tracer, [owner, value], {})
    return assign(owner, tracer, name, value, *rest, **named)


def _guarding_constants(read: Any, kind: Any, tracer: Any, name: str) -> Any:
    """A counter that a class keeps would stay at the value that it had during tracing."""
    value = read(kind, tracer, name)
    is_stored = type(inspect.getattr_static(kind.value, name, None)) in (int, float, bool, str)
    if is_stored and type(value) is variables.ConstantVariable and kind.source is not None:
        install_guard(AttrSource(kind.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))
    return value


def _checking_repetition(call: Any, builtin: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """`items *= 2` would make a new list."""
    if builtin.fn is operator.imul and isinstance(args[0], variables.ListVariable) and args[0].source:
        graph_breaks.refuse("a list is repeated in place")
    return call(builtin, tracer, args, kwargs)


def _formatting_a_copy(format_value: Any, tracer: Any, *args: Any) -> None:
    """The text of a symbolic number would inherit its source, and so be replaced by the number."""
    if type(number := tracer.stack[-1].realize()) is variables.SymNodeVariable:
        tracer.stack[-1] = variables.SymNodeVariable(number.proxy, number.sym_num)
    format_value(tracer, *args)

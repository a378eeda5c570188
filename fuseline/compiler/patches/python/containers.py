"""Lists, deques and dictionaries that come from outside a frame, and that it changes or compares."""

import operator
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch._dynamo import symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import specialize_symnode
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lists import DequeVariable

from fuseline.compiler.guards import object_guards
from fuseline.compiler.patches.python import graph_breaks, side_effects
from fuseline.compiler.patches.replacing import replaced, wrapped

_OrderedDictVariable = getattr(variables.dicts, "OrderedDictVariable", variables.ConstDictVariable)


@contextmanager
def tracked() -> Iterator[None]:
    handlers = symbolic_convert.compare_op_handlers
    identity = {name: partial(_noting_identities, handlers[name]) for name in ("is", "is not")}
    with (
        replaced(symbolic_convert, "compare_op_handlers", handlers | identity),
        wrapped(variables.BuiltinVariable, "call_function", _noting_operator_is),
        wrapped(VariableBuilder, "wrap_listlike", _with_its_bound),
        wrapped(_OrderedDictVariable, "call_method", _checking_order),
        wrapped(variables.ListVariable, "call_method", _with_constant_positions),
        wrapped(SideEffects, "prune_dead_object_new", _preparing_the_replay),
    ):
        yield


def _noting_identities(compare: Any, tracer: Any, operands: Any, kwargs: Any) -> Any:
    result = compare(tracer, operands, kwargs)
    if all(operand.is_realized() and side_effects.is_from_outside(operand) for operand in operands):
        for operand in operands:
            object_guards.note_compared(operand)
    return result


def _noting_operator_is(call: Any, builtin: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    if builtin.fn is operator.is_ or builtin.fn is operator.is_not:
        return _noting_identities(partial(call, builtin), tracer, args, kwargs)
    return call(builtin, tracer, args, kwargs)


def _with_its_bound(wrap: Any, builder: Any, value: Any) -> Any:
    """Dynamo would let a deque grow past its `maxlen` until the frame ends."""
    variable = wrap(builder, value)
    if type(value) is deque:
        install_guard(AttrSource(builder.source, "maxlen").make_guard(GuardBuilder.CONSTANT_MATCH))
        variable.maxlen = variables.ConstantVariable.create(value.maxlen)
    return variable


def _checking_order(call: Any, table: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "move_to_end" and side_effects.is_from_outside(table):
        graph_breaks.refuse("an OrderedDict is reordered")
    return call(table, tracer, name, args, kwargs)


def _with_constant_positions(call: Any, items: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "pop":
        args = [specialize_symnode(position) for position in args]
    return call(items, tracer, name, args, kwargs)


def _preparing_the_replay(prune: Any, effects: Any, tracer: Any) -> None:
    prune(effects, tracer)
    for variable in filter(side_effects.is_from_outside, effects.id_to_variable.values()):
        if isinstance(variable, variables.UserDefinedSetVariable) and effects.is_modified(
            _items_of(variable)
        ):
            graph_breaks.refuse("an instance of a subclass of `set` is changed")
        if type(variable) is DequeVariable:
            # Dynamo refuses to replay a bounded deque, though emptying and filling it is right.
            variable.maxlen = variables.ConstantVariable.create(None)


def _items_of(subclassed_set: Any) -> Any:
    return subclassed_set._base_vt if hasattr(subclassed_set, "_base_vt") else subclassed_set._set_vt

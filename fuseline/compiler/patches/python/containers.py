"""Lists, deques and dictionaries that come from outside a frame, and that it changes."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import specialize_symnode
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lists import DequeVariable

from fuseline.compiler.patches.python import graph_breaks, side_effects
from fuseline.compiler.patches.replacing import wrapped

_OrderedDictVariable = getattr(variables.dicts, "OrderedDictVariable", variables.ConstDictVariable)


@contextmanager
def tracked() -> Iterator[None]:
    with (
        wrapped(VariableBuilder, "wrap_listlike", _with_its_bound),
        wrapped(_OrderedDictVariable, "call_method", _checking_order),
        wrapped(variables.ListVariable, "call_method", _with_constant_positions),
        wrapped(SideEffects, "prune_dead_object_new", _preparing_the_replay),
    ):
        yield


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

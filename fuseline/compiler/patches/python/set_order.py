"""Dynamo walks a set in the order in which its items were added, and Python in that of their hashes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch._dynamo import variables

from fuseline.compiler import torch_internals
from fuseline.compiler.patches.replacing import wrapped


def as_in_python() -> AbstractContextManager[None]:
    return before_walks(_reorder)


def _reorder(variable: Any) -> None:
    """A set from outside was read in Python's order."""
    if variable.source is None and all(key.vt.is_python_constant() for key in variable.items):
        keys = {key.vt.as_python_constant(): key for key in variable.items}
        for constant in set(iter(keys)):  # a dictionary itself would size the table in advance
            variable.items[keys[constant]] = variable.items.pop(keys[constant])


@contextmanager
def before_walks(visit: Callable[[Any], None]) -> Iterator[None]:
    """Visits each set of several items whose order is about to matter."""

    def visit_sets(operands: Any) -> None:
        for operand in operands:
            is_set = isinstance(operand, variables.SetVariable) and operand.python_type() in (set, frozenset)
            if is_set and len(operand.items) > 1:
                visit(operand)

    def walk(original: Any, *args: Any, **kwargs: Any) -> Any:
        visit_sets(args)
        return original(*args, **kwargs)

    def call_method(call: Any, sequence: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        visit_sets(args if name == "extend" else ())
        return call(sequence, tracer, name, args, kwargs)

    walks: list[Any] = [(variables.SetVariable, "unpack_var_sequence", walk)]
    if torch_internals.RELEASE >= (2, 14):  # it has more ways to walk one
        walks += [
            (variables.SetVariable, "tp_iter_impl", walk),
            (variables.SetVariable, "tp_repr_impl", walk),
            (variables.FrozensetVariable, "tp_repr_impl", walk),
            (variables.DictBuiltinVariable, "call_custom_dict_fromkeys", walk),
            (variables.lists.CommonListMethodsVariable, "call_method", call_method),
        ]
    with ExitStack() as patches:
        for owner, name, wrapper in walks:
            patches.enter_context(wrapped(owner, name, wrapper))
        yield

"""Reports each use of a dictionary during a trace. This is a part of `missing_guards.reads_guarded`.

Dynamo keeps the entries in the `items` of its variable for a dictionary, so every use reads that attribute.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo.variables import ConstDictVariable

from fuseline.compiler.guards.dictionary_uses import DictionaryUses

# These look up single keys, or hand the entries to another dictionary. Any other reader may see the order.
_BLIND_TO_ORDER = frozenset(
    {
        *("__contains__", "__getitem__", "get", "getitem_const", "getitem_const_raise_exception_if_absent"),
        *("maybe_getitem_const", "realize_key_vt", "len", "__len__", "mp_length_impl", "is_python_constant"),
        *("__setitem__", "mp_ass_subscript_impl", "pop", "setdefault"),
        *("copy", "update", "keys_as_python_constant"),
        "as_python_constant",  # often tried in vain, so a success is reported through `note_walk`
    }
)


@contextmanager
def noted_in(uses: DictionaryUses) -> Iterator[None]:
    kind: Any = ConstDictVariable
    if "items" not in kind.__init__.__code__.co_names:
        raise AttributeError("ConstDictVariable no longer keeps its entries in `items`")
    outer = vars(kind).get("items")
    kind.items = _Items(uses)
    try:
        yield
    finally:
        if outer is None:
            del kind.items
        else:
            kind.items = outer


class _Items:
    """A descriptor that tells from the name of the reading method whether the order can show."""

    def __init__(self, uses: DictionaryUses) -> None:
        self._uses = uses

    def __get__(self, variable: Any, kind: type) -> Any:
        if variable is None:
            return self
        frame = sys._getframe(1)
        if frame.f_code.co_name == "__getattr__":  # a lazy variable passes the read on
            frame = sys._getframe(2)
        reader = frame.f_locals.get("name") if frame.f_code.co_name == "call_method" else frame.f_code.co_name
        self._uses.note_read(variable)
        if reader not in _BLIND_TO_ORDER:
            self._uses.note_walk(variable)
        return vars(variable)["items"]

    def __set__(self, variable: Any, items: Any) -> None:
        vars(variable)["items"] = items

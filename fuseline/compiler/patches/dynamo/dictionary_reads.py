"""Notes how tracing uses each dictionary, so that its keys and their order are guarded only if they matter.

Dynamo keeps the entries in the `items` of its model of a dictionary, so every use shows as a read of that.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo.variables import ConstantVariable, ConstDictVariable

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


class DictionaryReads:
    """While it watches, it is the descriptor of `items`."""

    def __init__(self) -> None:
        self._is_walked: dict[Any, bool] = {}  # by each model that was read
        self._walked_keys: set[frozenset[Any]] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        kind: Any = ConstDictVariable
        outer = vars(kind).get("items")
        kind.items = self
        try:
            yield
        finally:
            if outer is None:
                del kind.items
            else:
                kind.items = outer

    def note_walk(self, variable: Any) -> None:
        """Only literal keys count, as Dynamo itself guards on the order of a dictionary with others."""
        self._is_walked[variable] = True
        if isinstance(items := vars(variable)["items"], dict):
            self._walked_keys.add(
                frozenset(key.vt.value for key in items if type(key.vt) is ConstantVariable)
            )

    def is_untouched(self, variable: Any) -> bool:
        return type(variable) is ConstDictVariable and variable not in self._is_walked

    def is_walked(self, variable: Any) -> bool:
        return self._is_walked.get(variable, False)

    def may_show_order(self, dictionary: dict[Any, Any]) -> bool:
        """A copy, or the `**keywords` of a callee, can show the order only if it has two of the same keys."""
        return any(len(keys.intersection(dict.keys(dictionary))) > 1 for keys in self._walked_keys)

    def __get__(self, variable: Any, kind: type) -> Any:
        if variable is None:
            return self
        frame = sys._getframe(1)
        if frame.f_code.co_name == "__getattr__":  # a lazy variable passes the read on
            frame = sys._getframe(2)
        reader = frame.f_locals.get("name") if frame.f_code.co_name == "call_method" else frame.f_code.co_name
        self._is_walked.setdefault(variable, False)
        if reader not in _BLIND_TO_ORDER:
            self.note_walk(variable)
        return vars(variable)["items"]

    def __set__(self, variable: Any, items: Any) -> None:
        vars(variable)["items"] = items

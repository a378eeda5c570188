"""Interning: nodes with equal fields are one object, so comparing and hashing a graph costs nothing."""

from dataclasses import dataclass
from typing import Any, Self, dataclass_transform
from weakref import WeakValueDictionary

_nodes: "WeakValueDictionary[tuple[Any, ...], Any]" = WeakValueDictionary()


class _Interned(type):
    __match_args__: tuple[str, ...]  # the names of the fields

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        node = _nodes.get(key)
        if node is None:
            node = super().__call__(*fields)
            if len(fields) < len(cls.__match_args__):  # a default is the same as its value written out
                node = node.replaced()
            _nodes[key] = node
        return node


@dataclass_transform(frozen_default=True, eq_default=False)
class Node(metaclass=_Interned):
    """Subclasses are frozen dataclasses, built from positional fields."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def replaced(self, **changes: Any) -> Self:
        """The node that differs from this one in these fields."""
        fields = {name: getattr(self, name) for name in type(self).__match_args__} | changes
        return type(self)(*fields.values())

"""Interning: nodes with equal fields are one object, so comparing and hashing a graph costs nothing."""

from dataclasses import dataclass
from typing import Any, dataclass_transform
from weakref import WeakValueDictionary

_nodes: "WeakValueDictionary[tuple[Any, ...], Any]" = WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        node = _nodes.get(key)
        if node is None:
            node = _nodes[key] = super().__call__(*fields)
        return node


@dataclass_transform(frozen_default=True, eq_default=False)
class Node(metaclass=_Interned):
    """Subclasses are frozen dataclasses, built from positional fields."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)

"""The globals, methods and closures that some of Dynamo's guards read, as entries of a checklist.

Dynamo's tree waits for memory several times at each step. A path qualifies here if it leads from a global, or
from the class of a model's part, through modules, classes and functions to one of those or to a constant.
"""

import ast
import gc
import operator
import re
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._dynamo.source import GlobalSource
from torch._guards import ChainedSource, Source

from fuseline.compiler.torch_internals import guard_kinds
from fuseline.runtime.checklist import Checklist

UNKNOWN: Any = object()

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_DEFINITIONS = (FunctionType, BuiltinFunctionType, CodeType, CellType, ModuleType, type)
ON_IDENTITY = guard_kinds("ID_MATCH", "CLASS_MATCH", "MODULE_MATCH", "FUNCTION_MATCH", "BUILTIN_MATCH")
_ON_CONSTANT = guard_kinds("BOOL_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH", "NONE_MATCH", "TYPE_MATCH")
_STORED = {
    FunctionType: ("__code__", "__defaults__", "__closure__", "__name__"),
    CellType: ("cell_contents",),
}
_STEP = re.compile(r"\.(\w+)|\[(\d+|'\w+')\]")


class Bindings:
    def __init__(self, scope: dict[str, Any], class_of: Callable[[Source], Any]) -> None:
        """`class_of` gives the class of a source whose type is watched elsewhere, or else UNKNOWN."""
        self._scope, self._class_of = scope, class_of
        self._reached: dict[str, Any] = {}
        self._items: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}

    def covers(self, kind: str, source: Source) -> bool:
        """Whether the answer of such a guard follows from what is noted."""
        if (value := self._reach(source)) is UNKNOWN or type(value) is dict:
            return False
        if kind == "CLOSURE_MATCH":
            return type(value) is not FunctionType or self._attribute(value, "__code__") is not UNKNOWN
        if kind == "SEQUENCE_LENGTH":
            return type(value) is tuple
        return kind in ON_IDENTITY or (kind in _ON_CONSTANT and is_constant(value))

    def expect_unchanged(self, checklist: Checklist) -> None:
        for table, key, item in self._items.values():
            checklist.expect_object(item, operator.getitem, table, key)
        for owner, name, value in self._attributes.values():
            checklist.expect_object(value, getattr, owner, sys.intern(name))

    def _reach(self, source: Source) -> Any:
        if (name := source.name) not in self._reached:
            self._reached[name] = self._follow(source, name)
        return self._reached[name]

    def _follow(self, source: Source, name: str) -> Any:
        """A source's name is Python, and tells its last steps whichever class of source it is."""
        if type(source) is GlobalSource:
            return self._item(self._scope, source.global_name)
        if not isinstance(source, ChainedSource):
            return UNKNOWN
        if name == f"type({(base := source.base.name)})":
            return self._class_of(source.base)
        value = self._reach(source.base)
        if name == f"dict({base}.__dict__)" and isinstance(value, type):
            return gc.get_referents(vars(value))[0]  # `vars` of a class is only a view
        steps = name.removeprefix(base)
        if not name.startswith(base) or _STEP.sub("", steps):
            return UNKNOWN
        for attribute, key in _STEP.findall(steps):
            value = (
                self._attribute(value, attribute) if attribute else self._item(value, ast.literal_eval(key))
            )
        return value

    def _attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is ModuleType:
            return self._item(vars(owner), name)
        if name not in _STORED.get(type(owner), ()) and (type(owner), name) != (type, "__mro__"):
            return UNKNOWN
        try:
            value = getattr(owner, name)
        except ValueError:
            return UNKNOWN
        return self._noted(self._attributes, owner, name, value)

    def _item(self, table: Any, key: Any) -> Any:
        if type(table) is tuple and type(key) is int:
            return table[key] if key < len(table) else UNKNOWN
        if type(table) is not dict or (value := table.get(key, UNKNOWN)) is UNKNOWN:
            return UNKNOWN
        return self._noted(self._items, table, key, value)

    @staticmethod
    def _noted(notes: dict[Any, Any], owner: Any, name: str, value: Any) -> Any:
        """Data is left out: it may be large, or be replaced before each call."""
        if not (_is_definition(value) or (type(value) is dict and value.get("__name__") == "builtins")):
            return UNKNOWN
        notes[id(owner), name] = owner, name, value
        return value


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def _is_definition(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_definition, value))
    return type(value) in _CONSTANTS or issubclass(type(value), _DEFINITIONS)

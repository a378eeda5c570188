"""A guard that the classes and functions that tracing used have not been patched or reloaded.

Dynamo guards on the type of each object, and takes the type's methods for granted. This guard looks at each
class and function once, however many layers share it.
"""

import abc
import gc
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from torch._C._dynamo.guards import dict_version

from fuseline.compiler.guards import lookups
from fuseline.compiler.guards.shortcuts import QuickCheck, Shortcut, Variables
from fuseline.runtime.checklist import Checklist

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
# Dynamo patches these on nn.Module as soon as anyone calls torch.compile.
_CONSTRUCTORS = ("__init__", "__setstate__")
_LITERALS = (bool, int, float, complex, str, bytes, type(None))


@dataclass
class Used:
    """What the tracing of one frame has met."""

    classes: set[type] = field(default_factory=set)
    functions: set[FunctionType] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # of the attributes that it may have looked up
    # Whether any function with this code would do, because Dynamo's guards find the closure of each anew.
    is_replaceable: dict[CodeType, bool] = field(default_factory=dict)


class Unchanged(Shortcut):
    """The guard. It refers to definitions weakly, because a method's closure may hold a whole model."""

    def __init__(self, manager: Any, used: Used) -> None:
        super().__init__(manager, "the classes and functions that it calls are as they were")
        self._names = frozenset(used.names)
        self._replaceable = frozenset(code for code, is_so in used.is_replaceable.items() if is_so)
        bases = {base for cls in used.classes for base in cls.__mro__}
        definitions = [*filter(is_mutable, bases), *used.functions]
        self._classes = list(map(weakref.ref, bases))
        self._summaries = [(weakref.ref(one), self._summary(one)) for one in definitions]

    def passes(self, variables: Variables) -> bool:
        living = [(found, summary) for ref, summary in self._summaries if (found := ref()) is not None]
        definitions = [definition for definition, _ in living]
        methods = (member for definition in definitions for member in list(vars(definition).values()))
        # The state is read before the summaries, as another thread may be patching.
        state = _quick_check([*definitions, *filter(self._is_replaceable, methods)])
        is_same = all(self._summary(definition) == summary for definition, summary in living)
        self.remembered = state if is_same else None
        return is_same

    def _summary(self, definition: Any) -> Any:
        """All of a class or function that a trace can depend on, without holding any of it."""
        if isinstance(definition, FunctionType):
            code, defaults, keyword_defaults = (getattr(definition, name) for name in lookups.FUNCTION_PARTS)
            return _identity(
                (code, defaults, tuple((keyword_defaults or {}).items()), definition.__globals__)
            )
        members = members_of(definition, self._names)
        summaries = {name: self._member_summary(member) for name, member in members.items()}
        classes = (found for ref in self._classes if (found := ref()) is not None)
        return (
            _identity(definition.__mro__),
            summaries,
            list(map(id, virtual_subclasses(definition, classes))),
        )

    def _member_summary(self, member: Any) -> Any:
        if self._is_replaceable(member):  # a context manager may make its patch anew for each call
            return self._summary(member)
        # Dynamo does guard on the value of plain data, so for that it only matters that it is there.
        return _identity(member) if _is_descriptor(member) else None

    def _is_replaceable(self, member: Any) -> bool:
        return type(member) is FunctionType and member.__code__ in self._replaceable


def members_of(cls: type, names: Collection[str]) -> dict[str, Any]:
    """The class's own members that a trace can depend on, if it looked up these names."""
    return {
        name: member
        for name, member in (list(vars(cls).items()) if is_mutable(cls) else ())
        if (name in names and not (cls is nn.Module and name in _CONSTRUCTORS))
        or (_is_operator(name) and _is_descriptor(member))
    }


def virtual_subclasses(cls: type, classes: Iterable[type]) -> list[type]:
    """Those of the classes that `register` has made subclasses of this abstract class."""
    if type(cls).__subclasscheck__ is not abc.ABCMeta.__subclasscheck__:
        return []
    return [other for other in classes if cls not in other.__mro__ and issubclass(other, cls)]


def is_mutable(cls: type) -> bool:
    return not cls.__flags__ & _IMMUTABLE_TYPE


def _quick_check(definitions: Sequence[Any]) -> QuickCheck:
    """A quick check that fails after any write to the definitions, even a harmless one such as a counter."""
    classes = [cls for cls in definitions if isinstance(cls, type)]
    functions = {function for function in definitions if isinstance(function, FunctionType)}
    checklist = Checklist()
    # `vars` of a class is only a view of its dictionary.
    dictionaries = gc.get_referents(*map(vars, classes))
    for dictionary in (*dictionaries, *filter(None, (function.__kwdefaults__ for function in functions))):
        checklist.expect_same_number(dict_version, dictionary)
    bases = {base for cls in classes for base in cls.__mro__[1:]}
    for cls in set(classes) - bases:
        checklist.expect_same_object(getattr, cls, "__mro__")
    for function in functions:
        for part in lookups.parts_of(function):
            checklist.expect_same_object(getattr, function, part.name)
    checklist.expect_same_number(abc.get_cache_token)
    return checklist.checker()


def _is_operator(name: str) -> bool:
    return name.startswith("__") and name not in _CONSTRUCTORS


def _is_descriptor(member: Any) -> bool:
    return hasattr(type(member), "__get__")


def _identity(value: Any) -> Any:
    if type(value) in _LITERALS:
        return repr(value)
    if type(value) is tuple:
        return tuple(map(_identity, value))
    if isinstance(value, staticmethod | classmethod):
        return id(type(value)), _identity(value.__func__)
    if isinstance(value, property):
        return _identity((value.fget, value.fset, value.fdel))
    try:
        return id(value), weakref.ref(value)  # a new object may get the address of a dead one
    except TypeError:
        return id(value)

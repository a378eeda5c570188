"""Finds the objects that a call may use, from the callable and its arguments."""

import dis
import enum
import functools
import inspect
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader, Dataset

_STATEFUL = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    torch.amp.GradScaler,
)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_NEVER_ENTERED = (ModuleType, torch.Tensor, Iterator, Dataset, DataLoader)
_LIBRARIES = frozenset({"torch", "fuseline", "numpy", *sys.stdlib_module_names})
_INSTALLED = re.compile("(site|dist)-packages")
_READS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")


class Hold(enum.Enum):
    """How an object is reached."""

    NAMED = enum.auto()  # as a variable of a function, a class or a Python module, or inside one
    HELD = enum.auto()  # as an argument, or through some object's attributes
    OWNED = enum.auto()  # as the state of a module, an optimizer or the like


class Slots(MutableMapping[Any, Any]):
    """An object's slots, as a `__dict__` would show them."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, slot: Any) -> Any:
        try:
            return slot.__get__(self._owner)
        except AttributeError:
            raise KeyError(slot) from None

    def __setitem__(self, slot: Any, value: Any) -> None:
        slot.__set__(self._owner, value)

    def __delitem__(self, slot: Any) -> None:
        slot.__delete__(self._owner)

    def __iter__(self) -> Iterator[Any]:
        classes = (vars(cls) for cls in type(self._owner).__mro__ if "__slots__" in vars(cls))
        members = (member for attributes in classes for member in attributes.values())
        return (member for member in members if inspect.ismemberdescriptor(member) and member in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Namespaces:
    """The user's classes and Python modules. Of all that they hold, only what the code names is followed."""

    def __init__(self) -> None:
        self._names = {"__call__", "forward"}
        self._spaces: list[Any] = []

    def meet(self, thing: Any) -> list[Any]:
        """The attributes that come within reach with this function, class or module."""
        if isinstance(thing, FunctionType) and not _is_library(thing.__globals__.get("__name__")):
            spaces, names = self._spaces, set(_operands(thing.__code__, _READS_OF_ATTRIBUTES) - self._names)
            self._names |= names
        elif isinstance(thing, type | ModuleType) and _is_users(thing):
            spaces, names = [thing], self._names
            self._spaces.append(thing)
        else:
            return []
        return [value for space in spaces for name, value in list(vars(space).items()) if name in names]


def reachable(roots: Iterable[Any]) -> Iterator[tuple[Any, Hold]]:
    """Yields each object once, nearest first. An object's attributes come as its `__dict__` and `Slots`."""
    waiting = deque((root, Hold.HELD) for root in roots)
    seen: dict[int, Any] = {}
    namespaces = _Namespaces()
    while waiting:
        value, hold = waiting.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value, hold
            parts, hold = _parts(value, hold)
            waiting.extend((part, hold) for part in parts if type(part) not in _ATOMS)
            waiting.extend((part, Hold.NAMED) for part in namespaces.meet(value))


def _parts(whole: Any, hold: Hold) -> tuple[Iterable[Any], Hold]:
    if isinstance(whole, dict):
        return list(dict.values(whole)), hold
    if isinstance(whole, list | tuple | set | frozenset | deque):
        return list(whole), hold
    if type(whole) is Slots:
        return list(whole.values()), hold
    if isinstance(whole, type):
        return whole.__bases__, hold
    if isinstance(whole, FunctionType):
        return _variables(whole), Hold.NAMED
    if isinstance(whole, MethodType):
        return (whole.__self__, whole.__func__), hold
    if isinstance(whole, BuiltinMethodType):
        return (whole.__self__,), hold
    if isinstance(whole, staticmethod | classmethod | property):
        return (whole.fget if isinstance(whole, property) else whole.__func__,), hold
    if isinstance(whole, functools.partial):
        return (whole.func, *whole.args, *whole.keywords.values()), hold
    if isinstance(whole, LazyModuleMixin):  # its first call makes it another module, for good
        return (), hold
    if isinstance(whole, _STATEFUL):
        return (vars(whole), Slots(whole), type(whole)), Hold.OWNED
    is_foreign = isinstance(whole, SimpleNamespace) or not _is_library(type(whole).__module__)
    if is_foreign and not isinstance(whole, _NEVER_ENTERED):
        return (getattr(whole, "__dict__", None), Slots(whole), type(whole)), Hold.HELD
    return (), hold


def _variables(function: Any) -> Iterator[Any]:
    yield getattr(function, "__wrapped__", None)
    if _is_library(function.__globals__.get("__name__")):
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    yield from map(function.__globals__.get, _operands(function.__code__, ("LOAD_GLOBAL",)))
    yield from map(sys.modules.get, _operands(function.__code__, ("IMPORT_NAME",)))
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def _operands(code: CodeType, instructions: tuple[str, ...]) -> frozenset[str]:
    return frozenset(name for instruction, name in _named_in(code) if instruction in instructions)


@functools.lru_cache(maxsize=1 << 10)
def _named_in(code: CodeType) -> frozenset[tuple[str, str]]:
    own = ((step.opname, step.argval) for step in dis.get_instructions(code) if step.opcode in dis.hasname)
    return frozenset(own).union(
        *(_named_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


def _is_users(space: type | ModuleType) -> bool:
    """Installed packages do not count, because their code would lead to most of the package."""
    module = space if isinstance(space, ModuleType) else sys.modules.get(space.__module__)
    about = vars(module) if module else {}
    return not _is_library(about.get("__name__")) and not _INSTALLED.search(str(about.get("__file__")))


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES

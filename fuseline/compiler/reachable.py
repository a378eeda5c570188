"""Finds the objects that a call may use, from the callable and its arguments."""

import dis
import enum
import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader, Dataset

_STATEFUL = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    torch.amp.GradScaler,
)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_NEVER_ENTERED = (type, ModuleType, torch.Tensor, Iterator, Dataset, DataLoader)
_LIBRARIES = frozenset({"torch", "fuseline", "numpy", *sys.stdlib_module_names})


class Hold(enum.Enum):
    """How an object is reached."""

    NAMED = enum.auto()  # as a variable of a function, or inside one
    HELD = enum.auto()  # as an argument, or through some object's attributes
    OWNED = enum.auto()  # as the state of a module, an optimizer or the like


def reachable(roots: Iterable[Any]) -> Iterator[tuple[Any, Hold]]:
    """Each object once, nearest first. An object's attributes come as its `__dict__`."""
    waiting = deque((each, Hold.HELD) for each in roots)
    seen: dict[int, Any] = {}
    while waiting:
        each, hold = waiting.popleft()
        if id(each) not in seen:
            seen[id(each)] = each
            yield each, hold
            parts, hold = _parts(each, hold)
            waiting.extend((part, hold) for part in parts if type(part) not in _ATOMS)


def _parts(whole: Any, hold: Hold) -> tuple[Iterable[Any], Hold]:
    if isinstance(whole, dict):
        return list(dict.values(whole)), hold
    if isinstance(whole, list | tuple | set | frozenset):
        return list(whole), hold
    if isinstance(whole, FunctionType):
        return _variables(whole), Hold.NAMED
    if isinstance(whole, MethodType):
        return (whole.__self__, whole.__func__), hold
    if isinstance(whole, functools.partial):
        return (whole.func, *whole.args, *whole.keywords.values()), hold
    if isinstance(whole, LazyModuleMixin):  # its first call makes it another module, for good
        return (), hold
    if isinstance(whole, _STATEFUL):
        return (vars(whole),), Hold.OWNED
    is_foreign = isinstance(whole, SimpleNamespace) or not _is_library(type(whole).__module__)
    if is_foreign and not isinstance(whole, _NEVER_ENTERED) and hasattr(whole, "__dict__"):
        return (vars(whole),), Hold.HELD
    return (), hold


def _variables(function: Any) -> Iterator[Any]:
    yield getattr(function, "__wrapped__", None)
    if _is_library(function.__globals__.get("__name__")):
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    yield from map(function.__globals__.get, _global_names(function.__code__))
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


@functools.lru_cache(maxsize=1 << 10)
def _global_names(code: CodeType) -> frozenset[str]:
    own = frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return own.union(*(_global_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES

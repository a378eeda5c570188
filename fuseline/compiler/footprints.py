"""Which objects decide a guard of Dynamo's: while their memory stays the same, so does its answer."""

import builtins
import ctypes
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from gc import get_referents
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch._guards import ChainedSource, Guard, Source

from fuseline.runtime import memory_watch
from fuseline.runtime.memory_watch import Span

_ANCHORS = (nn.Module, ModuleType, FunctionType, type)  # what is likely to be the same in the next call
_DICTIONARIES = (dict, OrderedDict)
_RECORDS = (FunctionType, CellType, property)  # their attributes lie in the objects themselves
_CONSTANTS = (bool, int, float, str, type(None), CodeType, torch.dtype, torch.device)
_STRUCTURE = ("type(x)", "x.__class__", "x.__dict__", "dict(x.__dict__)")
_ON_IDENTITY = (
    *("TYPE_MATCH", "ID_MATCH", "DUPLICATE_INPUT", "NOT_PRESENT_IN_GENERIC_DICT"),
    *("BUILTIN_MATCH", "CLASS_MATCH", "CLOSURE_MATCH", "FUNCTION_MATCH", "MODULE_MATCH"),
)
_ON_KEYS = (
    *("DICT_CONTAINS", "DICT_NOT_CONTAINS", "DICT_KEYS_MATCH"),
    *("EMPTY_NN_MODULE_HOOKS_DICT", "SEQUENCE_LENGTH"),
)
_ON_VALUE = ("BOOL_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH", "NONE_MATCH")
_WORD = ctypes.sizeof(ctypes.c_void_p)  # an object starts with its reference count, and then its type
_MISSING = object()


class OpaqueError(Exception):
    """The guard may depend on more than is known here."""


@dataclass(frozen=True)
class Question:
    """A guard, without its hold on all that was traced."""

    kind: str
    sources: tuple[Source, ...]
    attribute: str | None

    @staticmethod
    def of(guard: Guard) -> "Question":
        keywords = getattr(guard.create_fn, "keywords", {})
        others = [each for each in keywords.values() if isinstance(each, Source)]
        sources = (guard.originating_source, *others)
        return Question(guard.inner_create_fn().__name__, sources, keywords.get("attr"))


class Footprint:
    """All that some guards read, on their ways from an anchor, which each call has to look up anew."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        self.anchors: dict[str, Any] = {}  # by the Python that finds them
        self.objects: dict[int, Any] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        self._scope = scope
        self._reached: dict[str, tuple[Any, str | None]] = {}

    @property
    def models(self) -> list[nn.Module]:
        return [each for each in self.anchors.values() if isinstance(each, nn.Module)]

    def add(self, question: Question) -> list[Any]:
        """Returns the anchors of its sources."""
        anchors = []
        for source in question.sources:
            value, anchor = self._reach(source)
            if anchor is None or not _is_decided(question, value):
                raise OpaqueError
            if question.kind == "TENSOR_MATCH":
                self.tensors[id(value)] = value
            self._watch(value)
            if question.kind == "HASATTR" and isinstance(value, nn.Module):
                self._watch(value._parameters, value._buffers, value._modules)
            anchors.append(self.anchors[anchor])
        return anchors

    def _reach(self, source: Source) -> tuple[Any, str | None]:
        if (name := source.name) in self._reached:
            return self._reached[name]
        if not isinstance(source, ChainedSource):
            value, anchor = _evaluate(name, None, self._scope), None
        else:
            parent, anchor = self._reach(source.base)
            step = name.replace(source.base.name, "x")
            value = _evaluate(step, parent, self._scope)
            if anchor is not None and step != "x":
                if not _follows_from(parent, step, value):
                    raise OpaqueError
                self._watch(parent)
        if anchor is None and (issubclass(type(value), _ANCHORS) or value is vars(builtins)):
            self.anchors[anchor := name] = value
        self._reached[name] = value, anchor
        return value, anchor

    def _watch(self, *values: Any) -> None:
        for value in values:
            if id(value) in self.objects or type(value) in (*_CONSTANTS, tuple):
                continue
            self.objects[id(value)] = value
            if isinstance(value, type):
                self._watch(*get_referents(vars(value)), *value.__mro__[1:])
            elif type(value) not in _DICTIONARIES and not isinstance(value, torch.Tensor):
                self._watch(type(value), *([vars(value)] if type(value).__dictoffset__ else []))


def span_of(value: Any) -> Span:
    if isinstance(value, type):
        return id(value) + _WORD, 3 * _WORD  # as far as its name
    has_fields = type(value) in (*_DICTIONARIES, *_RECORDS)
    return id(value) + _WORD, (type(value).__basicsize__ - _WORD if has_fields else _WORD)


@functools.cache
def dictionaries_have_versions() -> bool:
    """Whether a dictionary's own bytes change with each of its values, as they do until Python 3.13."""
    module = nn.Module()
    spans = [span_of(vars(module))]
    before = memory_watch.read(spans)
    module.training = False
    return sys.implementation.name == "cpython" and memory_watch.read(spans) != before


def _evaluate(step: str, parent: Any, scope: Mapping[str, Any]) -> Any:
    try:
        return _function_of(step)(parent, **scope)
    except Exception:
        raise OpaqueError from None


@functools.lru_cache(maxsize=4096)
def _function_of(step: str) -> Callable[..., Any]:
    return eval(f"lambda x, L, G: {step}", {})  # Dynamo's own guards evaluate the same text


def _follows_from(parent: Any, step: str, value: Any) -> bool:
    """False where code may have computed the value, as a property does."""
    if "L[" in step or "G[" in step:
        return False
    if step in _STRUCTURE or (isinstance(parent, type) and step in ("x.__mro__", "x.__name__")):
        return True
    if type(parent) in (*_DICTIONARIES, *_RECORDS, tuple, CodeType):
        return not step.endswith("()")
    return step.startswith("x.") and _stored(parent, step[2:]) is value


def _stored(owner: Any, name: str | None) -> Any:
    places = (*(owner.__mro__ if isinstance(owner, type) else [owner]), *type(owner).__mro__)
    return next((vars(each)[name] for each in places if name in getattr(each, "__dict__", ())), _MISSING)


def _is_decided(question: Question, value: Any) -> bool:
    """Whether the guard reads no more of the value than is watched."""
    if question.kind == "TENSOR_MATCH":
        is_plain = type(value) in (torch.Tensor, nn.Parameter)
        return is_plain and value.layout == torch.strided and not value.is_nested
    if question.kind == "HASATTR":
        is_absent = _stored(value, question.attribute) is _MISSING
        return is_absent and _stored(value, "__getattr__") in (_MISSING, nn.Module.__getattr__)
    if question.kind in _ON_KEYS:
        return type(value) in (*_DICTIONARIES, tuple)
    return question.kind in _ON_IDENTITY or (question.kind in _ON_VALUE and _is_constant(value))


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS

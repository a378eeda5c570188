"""Describes what guards expect, in words that are the same in every process for the same code and values.

Classes, functions and other objects that guards know by address are numbered as they are met. So equal
descriptions also say that the same ones are identical.
"""

import importlib.metadata
import importlib.util
import inspect
import sys
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars
from torch._guards import Source

from fuseline.compiler.capture import graph_cache
from fuseline.compiler.capture.graph_cache import OpaqueError
from fuseline.compiler.guards import definitions, lookups
from fuseline.compiler.guards.bindings import ON_IDENTITY

_LITERALS = frozenset({*graph_cache.LITERALS, bytes, range, torch.Size})
# Dynamo calls these while it traces, and their results belong to one process.
_UNREPEATABLE = frozenset(
    map(id, (hash, importlib.util.find_spec, importlib.metadata.version, sys.getrecursionlimit))
)
# Dynamo guards on nothing that it reads of these.
_UNGUARDED = (inspect.Signature, inspect.Parameter)

_ON_VALUE = {"CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "CLOSURE_MATCH"}
_ON_LENGTH = {"SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"}
_ON_KEYS = {"DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"}
# These expect the same whatever they are built on, so it is enough that they pass.
_SELF_CONTAINED = {
    *("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"),
    *("NOT_PRESENT_IN_GENERIC_DICT", "DUPLICATE_INPUT", "DISTINCT", "NOT_NONE_MATCH", "SHAPE_ENV"),
}
# What these expect is part of a record's key.
_AMBIENT = {
    *("DETERMINISTIC_ALGORITHMS", "GRAD_MODE", "DEFAULT_DEVICE", "GLOBAL_STATE"),
    *("TORCH_FUNCTION_STATE", "AUTOGRAD_SAVED_TENSORS_HOOKS"),
}


def is_literal(value: Any) -> bool:
    if type(value) is slice:
        return is_literal((value.start, value.stop, value.step))
    return all(map(is_literal, value)) if type(value) in (tuple, frozenset) else type(value) in _LITERALS


class Describer:
    """Describes one frame. `names` are those of the attributes that tracing may have looked up in classes."""

    def __init__(self, variables: Mapping[str, Any], scope: dict[str, Any], names: Collection[str]) -> None:
        self.met: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._described: set[int] = set()
        self._names, self._scope = names, scope
        self._namespace = {**_get_closure_vars(), "L": variables, "G": scope}
        self._values: dict[Source, Any] = {}

    def value_of(self, source: Source) -> Any:
        return source.get_value(self._namespace, {}, self._values)

    def number_of(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def expectation(self, kind: str, source: Source, keywords: Mapping[str, Any]) -> str:
        """What a guard of this kind would expect, if it were built now."""
        if kind in _SELF_CONTAINED or kind in _AMBIENT:
            return ""
        value = self.value_of(source)
        if keywords.get("only_for_address"):
            return f"{self.exactly(type(value))} {self._numbered(value)}"
        if kind in _ON_VALUE or kind in ON_IDENTITY:
            return self.exactly(value)
        if kind == "TYPE_MATCH":
            return self.exactly((type(value), repr(value) if type(value) in _UNGUARDED else None))
        if kind == "HASATTR":
            return str(hasattr(value, keywords["attr"]))
        if kind in _ON_LENGTH:
            return f"{self.exactly(type(value))} of {len(value)}"
        if kind in _ON_KEYS:
            stored = dict.keys(value) if isinstance(value, dict) else value.keys()
            moved = OrderedDict.keys(value) if isinstance(value, OrderedDict) else ()
            return self.exactly((type(value), *stored, *moved))
        if kind == "TENSOR_MATCH" and not source.is_dict_key() and not source.is_specialized_nn_module():
            return self._tensor(value, keywords["size"], keywords["stride"])
        raise OpaqueError(f"guard {kind} on {source.name}")

    def exactly(self, value: Any) -> str:
        if id(value) in _UNREPEATABLE:
            raise OpaqueError(f"call of {value.__name__}")
        if type(value) in (tuple, list):
            return f"{type(value).__name__}({', '.join(map(self.exactly, value))})"
        if type(value) is dict:
            return f"dict of {self.exactly(list(value.items()))}"
        if type(value) in (set, frozenset) and is_literal(items := tuple(value)):
            return f"{type(value).__name__}{sorted(map(repr, items))}"
        if is_literal(value):
            return repr(value)
        is_new = id(value) not in self._described
        self._described.add(id(value))
        return " ".join((self._numbered(value), *(self._parts(value) if is_new else ())))

    def _numbered(self, value: Any) -> str:
        if (number := self._numbers.setdefault(id(value), len(self.met))) == len(self.met):
            self.met.append(value)
        return f"#{number}"

    def virtual_subclasses(self) -> str:
        """Which of the classes that were met are registered with which abstract ones."""
        classes = [value for value in self.met if isinstance(value, type)]
        return repr(
            [list(map(self.number_of, definitions.virtual_subclasses(cls, classes))) for cls in classes]
        )

    def _parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, type):
            yield f"class {value.__module__}.{value.__qualname__}"
            yield self.exactly((type(value), value.__mro__[1:]))
            for name, member in sorted(definitions.members_of(value, self._names).items()):
                is_unguarded = issubclass(value, type) and not hasattr(type(member), "__get__")
                yield f"{name}={self.exactly(member) if is_unguarded else self._roughly(member)}"
            if issubclass(value, Enum):  # Dynamo looks members up by name or value without a guard
                yield self.exactly(dict(value.__members__))
                yield self._roughly(vars(value).get("_missing_"))
        elif isinstance(value, FunctionType):
            yield f"function of {value.__globals__.get('__name__')} {value.__globals__ is self._scope}"
            yield self.exactly(value.__code__)
            cells = (lookups.Lookup(cell, "cell_contents").value for cell in value.__closure__ or ())
            yield self._roughly((*cells, value.__defaults__, *(value.__kwdefaults__ or {}).items()))
            # Dynamo has no guard on annotations, nor on which attributes a method has.
            yield repr((sorted(vars(value)), "__annotations__" in self._names and value.__annotations__))
        elif isinstance(value, CodeType):
            yield graph_cache.digest_of(value)
        elif isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            yield f"module {value.__name__}"
        elif isinstance(value, Enum):
            own = {name: part for name, part in vars(value).items() if name in self._names}
            yield self.exactly((type(value), value.name, value.value, own))
        elif isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            yield f"op {value}"
        elif type(value) is object:
            yield "sentinel"
        else:
            yield graph_cache.name_of_builtin(value)

    def _roughly(self, value: Any) -> str:
        """A part of a definition. If the frame depends on more of its data, there is a guard on that."""
        if isinstance(value, type | FunctionType) or is_literal(value):
            return "unrepeatable" if id(value) in _UNREPEATABLE else self.exactly(value)
        kind = type(value)
        parts: Iterable[Any] = value if kind is tuple else ()
        if issubclass(kind, staticmethod | classmethod | MethodType):
            parts = [value.__func__]
        elif issubclass(kind, property):
            parts = [value.fget, value.fset, value.fdel]
        elif issubclass(kind, partial):
            parts = [value.func, value.args, *value.keywords.items()]
        elif callable(value) or hasattr(kind, "__get__"):
            own = object.__getattribute__(value, "__dict__").values() if kind.__dictoffset__ else ()
            parts = [kind, getattr(value, "__name__", None) if not kind.__dictoffset__ else None]
            parts += [part for part in own if type(part) is FunctionType]
        return f"{kind.__qualname__}({', '.join(map(self._roughly, parts))})"

    def _tensor(
        self, tensor: torch.Tensor, sizes: Iterable[int | None], strides: Iterable[int | None]
    ) -> str:
        """A size that is None may vary. The guards on symbolic sizes check it."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested:
            raise OpaqueError(f"tensor of type {type(tensor).__name__}")
        if marks := [
            name for name in vars(tensor) if name.startswith("_dynamo") and name.endswith("indices")
        ]:
            raise OpaqueError(f"tensor marked with {marks[0]}")
        pairs = zip((*sizes, *strides), (*tensor.shape, *tensor.stride()), strict=True)
        layout = [None if expected is None else actual for expected, actual in pairs]
        kind = type(tensor).__name__, tensor.dtype, tensor.device, torch._C._dispatch_keys(tensor).raw_repr()
        history = tensor.requires_grad, tensor.is_leaf, tensor._is_view()
        return f"{kind} {history} {layout} {tensor.storage_offset()}"

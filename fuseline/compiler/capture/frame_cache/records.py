"""What is stored of a frame, and where."""

import importlib
import io
import marshal
import pickle
import sys
from collections import namedtuple
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch._dynamo import config
from torch._dynamo.source import GlobalSource
from torch._guards import Source

from fuseline.compiler import torch_internals
from fuseline.compiler.capture import graph_cache
from fuseline.compiler.capture.frame_cache.descriptions import is_literal
from fuseline.compiler.capture.graph_cache import OpaqueError, StoredGraph
from fuseline.compiler.capture.graphs import Backend
from fuseline.compiler.guards import overridden_kernels
from fuseline.compiler.guards.object_guards import InPython
from fuseline.runtime import host
from fuseline.runtime.build import cache

_KIND = "frame"
_MOST_FOR_A_KEY = 8  # such as first calls of different sizes, or models of one class
_OUTLINE_LEVELS = 2  # the variables, and what is in `*args` and `**kwargs`
_SINCE = (2, 14)  # earlier releases of torch spell their guards differently
# Each named tuple's constructor has globals of its own, all alike.
_NAMED_TUPLE, _NAMED_TUPLES_GLOBALS = "<named tuple>", namedtuple("Any", ()).__new__.__globals__


@dataclass(frozen=True)
class StoredGuard:
    kind: str
    source: Source
    keywords: tuple[tuple[str, Any], ...]
    expects: str


@dataclass(frozen=True)
class Definitions:
    """The classes and functions that tracing used, by the numbers that a `Describer` gives them."""

    others: tuple[Any, ...]  # that no guard leads to. They are stored by name, and described last
    expects: tuple[str, ...]
    classes: tuple[int, ...]
    functions: tuple[int, ...]
    replaceable: tuple[int, ...]  # code


@dataclass(frozen=True)
class Method:
    """Stands for a constant of the code, such as the method that makes a named tuple."""

    owner: int  # by the number that a `Describer` gives it
    name: str


@dataclass(frozen=True)
class Record:
    code: CodeType
    imports: dict[str, str]  # the modules that the code and the guards find under aliases
    installed: dict[str, tuple[str, Any]]  # their other new globals: a kind, and what it takes to make one
    names: frozenset[str]  # of the attributes that tracing may have looked up
    guards: tuple[StoredGuard, ...]
    definitions: Definitions
    ordered: frozenset[Source]  # dictionaries whose order is guarded
    on_sizes: tuple[str, ...]  # the guards on symbolic sizes, in Python
    in_python: InPython
    builtins: tuple[tuple[str | None, str], ...]  # a module, and a builtin that its globals must not hide
    folded: tuple[tuple[Any, str], ...]  # PyTorch's functions that tracing called, and their results
    graph: StoredGraph
    shapes: Any  # Dynamo's history of the frame's sizes, after the trace


def key_of(frame: Any, shapes: Any, version: int, backend: Backend) -> str | None:
    """All that a frame depends on besides what its guards read. None if it may not come from the cache."""
    is_watched = graph_cache.is_logged() or torch._logging._internal.log_state.artifact_names
    has_modes = torch._C._len_torch_function_stack() or torch._C._autograd._top_saved_tensors_default_hooks(
        True
    )
    if is_watched or has_modes or torch_internals.RELEASE < _SINCE or overridden_kernels.current():
        return None
    if backend.options.passes or backend.options.verify:
        return None
    options = [
        (name, sorted(value) if isinstance(value, frozenset) else value)
        for name, value in backend.options.arguments().items()
    ]
    state = torch._C._dynamo.guards.GlobalStateGuard().__getstate__(), graph_cache.settings()
    process = host.cpu(), sys.version, sys.flags.optimize, np.__version__, _dynamos_settings()
    history = version, sorted(shapes.automatic_dynamic.items())
    parts = _outline(dict(frame.f_locals), _OUTLINE_LEVELS), history, options, state, process
    return cache.digest(graph_cache.digest_of(frame.f_code), *map(repr, parts))


def _dynamos_settings() -> list[Any]:
    """Their own hash differs between processes, as some are sets of functions."""
    settings = config.save_config_portable()
    return [
        sorted(str(getattr(item, "__qualname__", type(item))) for item in value)
        if type(value) is set
        else value
        for value in settings.values()
        if type(value) in (bool, int, str, set)
    ]


def _outline(value: Any, levels: int) -> Any:
    """Tells most frames of the same code apart, so that few records share a key."""
    if levels and type(value) in (tuple, dict):
        named = value.items() if type(value) is dict else enumerate(value)
        return [(name, _outline(item, levels - 1)) for name, item in named if type(name) in (int, str)]
    if type(value) is FunctionType:
        return value.__code__.co_qualname, value.__qualname__
    if isinstance(value, torch.nn.Module):
        return [(type(part).__qualname__, len(vars(part))) for part in value.modules()]
    return (value.dtype, value.dim()) if type(value) is torch.Tensor else type(value).__qualname__


def write(key: str, record: Record, addresses: Iterable[int]) -> None:
    """Refuses a record that holds one of the addresses, as a number or in a description."""
    pickler = _Pickler(file := io.BytesIO(), record.installed)
    try:
        pickler.dump(record)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise OpaqueError(f"part that has no name ({error})") from None
    data = file.getvalue()
    if any(pickle.encode_long(address) in data or str(address).encode() in data for address in addresses):
        raise OpaqueError("call of id")
    cache.write(_KIND, key, marshal.dumps([data, *_stored(key)][:_MOST_FOR_A_KEY]))


def read(key: str) -> list["Unpickler"]:
    """The latest comes first."""
    return [Unpickler(io.BytesIO(data)) for data in _stored(key)]


def module_named(name: str) -> Any:
    """A record of another program must not make this one import that program's packages."""
    if name.partition(".")[0] not in sys.modules:
        raise OpaqueError(f"package {name}, which is not imported")
    return importlib.import_module(name)


def name_of_globals(namespace: dict[str, Any]) -> str:
    """Some of Python's modules, such as `_collections_abc`, have another's `__name__`."""
    if namespace.keys() == _NAMED_TUPLES_GLOBALS.keys():
        return _NAMED_TUPLE
    for name in (namespace.get("__name__", ""), *sys.stdlib_module_names):
        if getattr(sys.modules.get(name), "__dict__", None) is namespace:
            return name
    raise OpaqueError(f"globals of {namespace.get('__name__')}")


def globals_named(name: str) -> dict[str, Any]:
    return dict(_NAMED_TUPLES_GLOBALS) if name == _NAMED_TUPLE else vars(module_named(name))


def _stored(key: str) -> list[bytes]:
    return marshal.loads(data) if (data := cache.read(_KIND, key)) else []


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, installed: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._installed = installed

    def reducer_override(self, value: Any) -> Any:
        if type(value) is GlobalSource and value.global_name in self._installed:
            return _installed_source, (value.global_name,)
        if type(value) is not CodeType:
            return NotImplemented
        if not all(
            is_literal(constant) or type(constant) in (CodeType, Method) for constant in value.co_consts
        ):
            raise OpaqueError("code that holds an object")
        return _code_with, (marshal.dumps(value.replace(co_consts=())), value.co_consts)


class Unpickler(pickle.Unpickler):
    """Gives the installed globals new names, because the old ones were unique only in their own process."""

    def renamed(self, name: str) -> str:
        return f"{name}_{self._suffix}"

    def load(self) -> Any:
        self._suffix = torch._dynamo.bytecode_transformation.unique_id("restored")
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        module_named(module)
        found = super().find_class(module, name)
        return (lambda name: GlobalSource(self.renamed(name))) if found is _installed_source else found


def _installed_source(name: str) -> Source:
    return GlobalSource(name)


def _code_with(code: bytes, constants: tuple[Any, ...]) -> CodeType:
    return marshal.loads(code).replace(co_consts=constants)

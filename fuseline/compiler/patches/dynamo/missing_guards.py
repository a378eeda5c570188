"""Guards on Python state that Dynamo reads while it traces, and then takes for granted."""

import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo import config, convert_frame
from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource, LocalSource, SkipGuardSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    PythonModuleVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    builder,
    functions,
)
from torch._guards import ChainedSource, Guard, Source

from fuseline.compiler.guards import definitions, guard_locks, lookups, object_guards
from fuseline.compiler.guards.callees import TRUSTED
from fuseline.compiler.guards.dictionary_uses import DictionaryUses
from fuseline.compiler.patches.dynamo import dictionary_reads
from fuseline.compiler.patches.replacing import replaced, wrapped

_CONFIG = {
    "skip_nnmodule_hook_guards": False,  # a hook may be added after the first call
    "skip_no_tensor_aliasing_guards_on_parameters": False,  # weights may be tied
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,  # it misses an assignment to `__class__`
}
GETATTR = "tp_getattro_impl" if hasattr(UserDefinedObjectVariable, "tp_getattro_impl") else "var_getattr"
_HASATTR_TAKES_A_NAME = "attr" in inspect.signature(GuardBuilder.HASATTR).parameters  # not in torch 2.11
_TYPE_CACHES = ("torch._dynamo.variables.base", "torch._dynamo.variables.object_protocol")


def caches_emptied() -> AbstractContextManager[None]:
    """Dynamo keeps the signature that a function had before it was reloaded."""
    return replaced(functions, "_spec_cache", weakref.WeakKeyDictionary())


@contextmanager
def slots_read_anew() -> Iterator[None]:
    """Dynamo would remember for ever which operators each class has, and keep the class alive."""
    members = (member for name in _TYPE_CACHES for member in vars(sys.modules[name]).values())
    caches = [
        cache for cache in members if hasattr(cache, "cache_clear") and cache.__module__ in _TYPE_CACHES
    ]
    if not caches:
        raise AttributeError(f"there are no caches in {' or '.join(_TYPE_CACHES)}")
    for cache in caches:
        cache.cache_clear()
    try:
        yield
    finally:
        for cache in caches:
            cache.cache_clear()


@contextmanager
def reads_guarded() -> Iterator[None]:
    """Notes the classes, functions, objects and builtins that a frame reads, and guards on them."""
    reads = _Reads()
    with (
        config.patch(_CONFIG),
        dictionary_reads.noted_in(reads.dictionaries),
        wrapped(builder.VariableBuilder, "_wrap", reads.value),
        wrapped(UserDefinedObjectVariable, GETATTR, reads.attribute),
        wrapped(UserFunctionVariable, "bind_args", reads.call),
        wrapped(InstructionTranslatorBase, "load_builtin_from_argval", reads.builtin),
        wrapped(ConstDictVariable, "as_python_constant", reads.folded_dictionary),
        wrapped(convert_frame, "CheckFunctionManager", reads.build_guards),
    ):
        yield


@contextmanager
def absences_guarded() -> Iterator[None]:
    """Guards on the keys and attributes that the traced code looked for and may not have found."""
    with (
        wrapped(ConstDictVariable, "getitem_const_raise_exception_if_absent", _guard_absent_key),
        wrapped(PythonModuleVariable, GETATTR, _guard_absent_attribute),
        wrapped(PythonModuleVariable, "call_obj_hasattr", _guard_presence),
        wrapped(UserFunctionVariable, GETATTR, _guard_absent_attribute),
        wrapped(UserFunctionVariable, "call_obj_hasattr", _guard_presence),
    ):
        yield


def aliases_guarded() -> AbstractContextManager[None]:
    return wrapped(builder, "make_dupe_guard", _guard_sameness)


def constants_compared_exactly() -> AbstractContextManager[None]:
    return wrapped(GuardBuilder, "EQUALS_MATCH", _guard_constant)


class _Reads:
    """Notes what the tracing of one frame reads. Each method wraps one of Dynamo's."""

    def __init__(self) -> None:
        self._used = definitions.Used(names={"forward", "_call_impl"})
        self._guarded_functions: set[FunctionType] = set()
        self._objects: list[object_guards.Read] = []
        self._builtins: dict[tuple[int, str], lookups.Lookup] = {}  # each among the globals that lack it
        self.dictionaries = DictionaryUses()

    def value(self, wrap: Callable[..., Any], reader: Any, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return wrap(reader, value)
        self._used.classes.update((kind, value) if issubclass(kind, type) else (kind,))
        if kind is FunctionType:
            self._guarded_functions.add(value)
        elif kind is MethodType:
            _guard_method(value, reader.source)
        elif value is os.environ:  # Dynamo takes all the standard library's globals for constants
            reader.source = AttrSource(reader.tx.import_source("os"), "environ")
        elif kind is tuple and _has_mutable_part(value):  # Dynamo takes this for a constant too
            with replaced(ConstantVariable, "is_literal", lambda *_: False):
                return wrap(reader, value)
        variable = wrap(reader, value)
        if isinstance(variable, UserDefinedObjectVariable) or value in reader.tx.output.side_effects:
            self._objects.append(object_guards.Read(reader.source, value, variable))
        return variable

    def attribute(self, read: Callable[..., Any], owner: Any, tx: Any, name: str) -> Any:
        self._used.names.add(name)
        is_written = tx.output.side_effects.has_pending_mutation_of_attr(owner, name)
        if not is_written and type(owner.value).__dictoffset__ and _is_guardable(owner.source):
            _guard_own_entry(owner.value, owner.source, name)
        return read(owner, tx, name)

    def call(self, bind: Callable[..., Any], callee: Any, *args: Any) -> Any:
        self._used.names.update((callee.fn.__name__, *callee.fn.__code__.co_names))
        if callee.fn not in self._guarded_functions:
            self._used.functions.add(callee.fn)
        source, known = callee.get_source(), self._used.is_replaceable
        is_found_anew = isinstance(source, ChainedSource) and _is_guardable(source)
        has_state = bool(callee.fn.__closure__ or vars(callee.fn))
        known[callee.fn.__code__] = known.get(callee.fn.__code__, True) and (is_found_anew or not has_state)
        return bind(callee, *args)

    def builtin(self, load: Callable[..., Any], tx: Any, name: str) -> Any:
        if name not in tx.f_globals and str(tx.f_globals.get("__name__")).partition(".")[0] not in TRUSTED:
            self._builtins[id(tx.f_globals), name] = lookups.Lookup(tx.f_globals, name)
        return load(tx, name)

    def folded_dictionary(self, fold: Callable[..., Any], dictionary: Any) -> Any:
        """A function of a dictionary of constants, such as `bool`, is computed while tracing."""
        constant = fold(dictionary)
        dictionary.install_dict_keys_match_guard()
        self.dictionaries.note_walk(dictionary)
        return constant

    def build_guards(
        self, build: Callable[..., Any], code: Any, output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._used.names.update(code.co_names)
        objects = object_guards.with_guarded_type(self._objects, output)
        object_guards.add_to_dynamos(objects, self.dictionaries, output)
        built = build(code, output, *args, **kwargs)
        in_python = object_guards.InPython.of(objects, output)
        output.extra_guards = ExtraGuards(self._used, in_python, list(self._builtins.values()))
        output.extra_guards.add_to(built.guard_manager, output)
        return built


@dataclass(frozen=True)
class ExtraGuards:
    """The guards that join Dynamo's after those are built."""

    used: definitions.Used
    in_python: object_guards.InPython
    builtins: list[lookups.Lookup]

    def add_to(self, manager: Any, output: Any) -> None:
        self.in_python.add_to(manager, output)
        definitions.Unchanged(manager, self.used)
        # A global that is defined later, as in a notebook, would hide the builtin of its name.
        lookups.guard(manager.root, [(name, lookups.ABSENT) for name in self.builtins])
        guard_locks.managers.add(manager)


def _has_mutable_part(value: Any) -> bool:
    return any(map(_has_mutable_part, value)) if type(value) is tuple else type(value) in (list, set)


def _guard_own_entry(value: Any, source: Source, name: str) -> None:
    """A new entry in an object's own dictionary would hide what its class or its `__getattr__` supplies."""
    member = next((vars(base)[name] for base in type(value).__mro__ if name in vars(base)), None)
    if inspect.isdatadescriptor(member):
        return
    if name not in (entries := object.__getattribute__(value, "__dict__")):
        install_guard(source.make_guard(partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)))
    elif type(entries[name]) is MethodType:
        _guard_method(entries[name], AttrSource(source, name))


def _guard_method(method: MethodType, source: Source) -> None:
    """torch 2.11 takes a stored bound method for granted."""
    if type(method.__func__) is FunctionType and _is_guardable(source):
        install_guard(AttrSource(source, "__func__").make_guard(GuardBuilder.CLOSURE_MATCH))


def _guard_presence(ask: Callable[..., Any], owner: Any, tx: Any, name: str) -> Any:
    """A Python module or a function may gain or lose an attribute."""
    _guard_hasattr(owner, name)
    return ask(owner, tx, name)


def _guard_absent_attribute(read: Callable[..., Any], owner: Any, tx: Any, name: str) -> Any:
    """The traced code may have a default for it."""
    try:
        return read(owner, tx, name)
    except ObservedAttributeError:
        _guard_hasattr(owner, name)
        raise


def _guard_hasattr(owner: Any, name: str) -> None:
    if type(owner) not in (PythonModuleVariable, UserFunctionVariable) or not _is_guardable(owner.source):
        return
    if _HASATTR_TAKES_A_NAME:
        install_guard(owner.source.make_guard(partial(GuardBuilder.HASATTR, attr=name)))
    else:
        install_guard(AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))


def _guard_absent_key(look_up: Callable[..., Any], dictionary: Any, tx: Any, key: Any) -> Any:
    """The traced code may catch the KeyError."""
    if key not in dictionary:
        dictionary.install_dict_contains_guard(tx, [key])
    return look_up(dictionary, tx, key)


def _guard_sameness(make_guard: Callable[..., Any], source: Source, earlier: Source | None) -> Any:
    """Dynamo makes no guard if one object is reached both through an argument and through a global."""
    if (guard := make_guard(source, earlier)) or source == earlier:
        return guard
    is_needed = _is_guardable(source) and _is_guardable(earlier)
    return partial(GuardBuilder.DUPLICATE_INPUT, source_b=earlier) if is_needed else None


def _is_guardable(source: Source | None) -> bool:
    while isinstance(source, ChainedSource) and not isinstance(source, SkipGuardSource):
        source = source.base
    return isinstance(source, LocalSource | GlobalSource)


def _guard_constant(
    guard_equal: Callable[..., None], guards: Any, guard: Guard, *args: Any, **kw: Any
) -> None:
    """Dynamo compares by `==`, so code for 0.0 would serve -0.0, and code for (1,) would serve (1.0,)."""
    guard_equal(guards, guard, *args, **kw)
    value = guards.get(guard.originating_source)
    if (type(value) in (tuple, complex) and value != ()) or (type(value) is float and value == 0):
        text = repr(value)
        guards.get_guard_manager(guard).add_lambda_guard(
            lambda other: other is value or repr(other) == text, [f"{guard.name} is exactly {text}"], None
        )

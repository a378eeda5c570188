"""The state of a model that some of Dynamo's guards read, in a form that is quick to compare.

Only the plainest guards qualify: those that go from a module, through entries of dictionaries, to a constant,
an identity, a type, a set of keys or a tensor's layout. A dictionary's version changes with any entry.
"""

import dataclasses
import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import TensorGuards, dict_version
from torch._dynamo import source as sources
from torch._guards import ChainedSource, Source

from fuseline.compiler.guards.bindings import ON_IDENTITY, UNKNOWN, Bindings, is_constant
from fuseline.compiler.torch_internals import guard_kinds

# DISTINCT is our own kind of guard, and torch 2.11 has no DICT_NOT_CONTAINS.
_ON_TYPE = (*guard_kinds("TYPE_MATCH", "NOT_PRESENT_IN_GENERIC_DICT"), "DISTINCT")
_ON_KEYS = (
    *guard_kinds("DICT_CONTAINS", "DICT_KEYS_MATCH", "EMPTY_NN_MODULE_HOOKS_DICT"),
    "DICT_NOT_CONTAINS",
)
_ON_VALUE = guard_kinds("BOOL_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH", "NONE_MATCH", "SEQUENCE_LENGTH")


class Reader:
    """Follows guards to their values, and notes all that lies on the way from a model."""

    def __init__(self, variables: Mapping[str, Any], scope: dict[str, Any]) -> None:
        self.bindings = Bindings(scope, self._class_of)
        self.models: dict[str, nn.Module] = {}  # by the Python that finds them
        self.objects: dict[int, Any] = {}
        self.dictionaries: dict[int, dict[Any, Any]] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        self._variables = variables
        self._reached: dict[str, tuple[Any, bool]] = {}

    def covers(self, kind: str, source: Source, operand: Any) -> bool:
        """Whether the answer of such a guard follows from what is noted."""
        value, is_in_model = self._reach(source)
        if not is_in_model or value is UNKNOWN:
            return False
        if kind in ON_IDENTITY:
            return True
        if kind == "HASATTR":  # torch 2.11 has the name in the source, which is then known to be there
            return operand is None or self._lacks(value, operand)
        if kind == "TENSOR_MATCH":
            if is_dense := type(value) in (torch.Tensor, nn.Parameter) and _is_dense(value):
                self.tensors[id(value)] = value
            return is_dense
        if is_constant(value):
            return kind in (*_ON_TYPE, *_ON_VALUE)
        if isinstance(value, dict):
            return kind in (*_ON_TYPE, *_ON_KEYS, "SEQUENCE_LENGTH") and self._note(value)
        return kind in _ON_TYPE and self._note(value)

    def covers_with_bindings(self, kind: str, source: Source, operand: Any) -> bool:
        if kind == "DUPLICATE_INPUT":
            return all(self.covers_with_bindings("ID_MATCH", side, None) for side in (source, operand))
        return self.covers(kind, source, operand) or self.bindings.covers(kind, source)

    def class_behind(self, source: Source) -> tuple[Source, type] | None:
        """If the source goes through `type(x)` for an `x` in a model: the source of `x`, and its class."""
        while isinstance(source, ChainedSource):
            value, is_in_model = self._reach(source.base)
            if type(source) is sources.TypeSource and is_in_model and value is not UNKNOWN:
                return source.base, type(value)
            source = source.base
        return None

    def _class_of(self, source: Source) -> Any:
        value, is_in_model = self._reach(source)
        is_object = is_in_model and value is not UNKNOWN and not isinstance(value, dict)
        return type(value) if is_object and self._note(value) else UNKNOWN

    def _lacks(self, module: Any, name: str) -> bool:
        """`definitions` guards that the class does not gain the name."""
        if getattr(type(module), "__getattr__", None) is not nn.Module.__getattr__ or not self._note(module):
            return False
        tables = [vars(module).get(table) for table in ("_parameters", "_buffers", "_modules")]
        return all(map(self._note, tables)) and not hasattr(type(module), name) and not hasattr(module, name)

    def _reach(self, source: Source) -> tuple[Any, bool]:
        """The value, and whether it is a model or inside one."""
        if (name := source.name) not in self._reached:
            if isinstance(source, ChainedSource):
                parent, is_in_model = self._reach(source.base)
                value = parent if name == source.base.name else self._step(parent, source)
            else:
                is_local = isinstance(source, sources.LocalSource)
                value = self._variables.get(source.local_name, UNKNOWN) if is_local else UNKNOWN  # type: ignore[attr-defined]
                is_in_model = False
            if not is_in_model and issubclass(type(value), nn.Module):
                self.models[name], is_in_model = value, True
            self._reached[name] = value, is_in_model
        return self._reached[name]

    def _step(self, parent: Any, source: Any) -> Any:
        is_in_model = self._reach(source.base)[1]
        if type(parent) is tuple and type(source) is sources.GetItemSource and type(source.index) is int:
            return parent[source.index] if 0 <= source.index < len(parent) else UNKNOWN
        if not (self._note(parent) if is_in_model else type(parent) is dict):
            return UNKNOWN
        if not isinstance(parent, dict):
            if not isinstance(source, sources.AttrSource):
                return UNKNOWN
            if source.member == "__dict__":
                return vars(parent)
            if source.member == "__class__":
                return type(parent)
            is_computed = hasattr(type(getattr(type(parent), source.member, None)), "__set__")
            return UNKNOWN if is_computed else vars(parent).get(source.member, UNKNOWN)
        if type(source) is sources.ConstDictKeySource:
            return list(parent)[source.index] if source.index < len(parent) else UNKNOWN
        if type(source) is sources.DictGetItemSource:
            key = self._reach(source.index)[0] if isinstance(source.index, Source) else source.index
            return parent.get(key, UNKNOWN) if is_constant(key) else UNKNOWN
        return UNKNOWN

    def _note(self, value: Any) -> bool:
        if isinstance(value, dict):  # reordering an OrderedDict leaves its version as it is
            if is_plain := type(value) is dict or (type(value) is OrderedDict and not value):
                self.dictionaries[id(value)] = value
            return is_plain
        is_record = issubclass(type(value), nn.Module) or dataclasses.is_dataclass(type(value))
        if not is_record or type(value).__getattribute__ is not object.__getattribute__:
            return False
        self.objects[id(value)] = value
        return hasattr(value, "__dict__") and self._note(vars(value))


class State:
    """What a reader has noted, as it is now. It keeps all of that alive but the models themselves."""

    def __init__(self, reader: Reader, on_death: Callable[[Any], None]) -> None:
        self._find_models = eval(f"lambda L: [{', '.join(reader.models)}]", {})
        self._models = [weakref.ref(each, on_death) for each in reader.models.values()]
        models = list(reader.models.values())
        self._parts = [each for each in reader.objects.values() if not any(each is one for one in models)]
        self._types = list(map(type, models + self._parts))
        self._attributes = list(map(vars, models + self._parts))
        self._dictionaries = [table for table in reader.dictionaries.values() if table]
        self._versions = list(map(dict_version, self._dictionaries))
        self._empty = [table for table in reader.dictionaries.values() if not table]
        self._bindings_hold = reader.bindings.checker()
        self._tensors = list(reader.tensors.values())
        self._touched = [*self._parts, *self._dictionaries, *self._tensors, *reader.bindings.objects()]
        self._layouts = TensorGuards(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def holds(self, variables: Mapping[str, Any]) -> bool:
        try:
            models = self._find_models(variables)
        except (LookupError, TypeError):
            return False
        # A copy touches all its items in a tight loop, where the processor overlaps the misses of its caches.
        self._touched.copy()
        objects = models + self._parts
        return (
            _are_same(models, [each() for each in self._models])
            and list(map(dict_version, self._dictionaries)) == self._versions
            and not any(self._empty)  # quicker, and from Python 3.12 `update` may leave their versions
            and list(map(type, objects)) == self._types
            and _are_same(list(map(vars, objects)), self._attributes)
            and self._bindings_hold()
            and self._layouts.check(*self._tensors)
        )


@functools.cache
def versions_follow_attributes() -> bool:
    """On Python 3.13.0, setting an attribute leaves the version of the object's dictionary as it is."""
    trial: Any = type("Trial", (), {})()
    versions = set()
    for trial.attribute in range(100):  # often enough for the interpreter to specialize the store
        versions.add(dict_version(vars(trial)))
    return len(versions) == 100


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(map(operator.is_, these, those))


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested

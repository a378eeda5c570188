"""The state of a model that some of Dynamo's guards read, in a form that is quick to compare.

Only the plainest guards qualify: those that go from a module, through entries of dictionaries, to a constant,
an identity, a type, a set of keys or a tensor's layout. A dictionary's version changes with any entry.
"""

import dataclasses
import functools
import keyword
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import TensorGuards, dict_version
from torch._dynamo import source as sources
from torch._guards import ChainedSource, Source

from fuseline.compiler.guards.bindings import ON_IDENTITY, UNKNOWN, Bindings, is_constant
from fuseline.compiler.guards.shortcuts import QuickCheck
from fuseline.compiler.torch_internals import guard_kinds
from fuseline.runtime import object_fields, tensor_fields
from fuseline.runtime.checklist import Checklist

# DISTINCT is our own kind of guard, and torch 2.11 has no DICT_NOT_CONTAINS.
_ON_TYPE = (*guard_kinds("TYPE_MATCH", "NOT_PRESENT_IN_GENERIC_DICT"), "DISTINCT")
_ON_KEYS = (
    *guard_kinds("DICT_CONTAINS", "DICT_KEYS_MATCH", "EMPTY_NN_MODULE_HOOKS_DICT"),
    "DICT_NOT_CONTAINS",
)
_ON_VALUE = guard_kinds("BOOL_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH", "NONE_MATCH", "SEQUENCE_LENGTH")
SAME_VERSION = "SAME_VERSION"  # no guard of Dynamo's: a frozen weight has not been written since


class Reader:
    """Follows guards to their values, and notes all that lies on the way from a model."""

    def __init__(self, variables: Mapping[str, Any], scope: dict[str, Any]) -> None:
        self.bindings = Bindings(scope, self._class_of)
        self.models: dict[str, nn.Module] = {}  # by the Python that finds them
        self.objects: dict[int, Any] = {}
        self.dictionaries: dict[int, dict[Any, Any]] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        self.versioned: dict[int, torch.Tensor] = {}  # those whose elements matter too
        self.scope, self._variables = scope, variables
        self._reached: dict[str, tuple[Any, bool]] = {}

    def covers(self, kind: str, source: Source, operand: Any) -> bool:
        """Whether the answer of such a guard follows from what is noted."""
        value, is_in_model = self._reach(source)
        if not is_in_model or value is UNKNOWN:
            return False
        if kind in ON_IDENTITY:
            return True
        if kind == "HASATTR":  # torch 2.11 has the name in the source, which is then known to be there
            return operand is None or self._owns(value, operand) or self._lacks(value, operand)
        if kind in ("TENSOR_MATCH", SAME_VERSION):
            if is_checkable := tensor_fields.is_checkable(value):
                (self.versioned if kind == SAME_VERSION else self.tensors)[id(value)] = value
            return is_checkable
        if is_constant(value):
            return kind in (*_ON_TYPE, *_ON_VALUE)
        if isinstance(value, dict):
            return kind in (*_ON_TYPE, *_ON_KEYS, "SEQUENCE_LENGTH") and self._note(value)
        return kind in _ON_TYPE and self._note(value)

    def covers_with_bindings(self, kind: str, source: Source, operand: Any) -> bool:
        if kind == "DUPLICATE_INPUT":
            return all(self.covers_with_bindings("ID_MATCH", side, None) for side in (source, operand))
        return self.covers(kind, source, operand) or self.bindings.covers(kind, source)

    def path_to(self, source: Source) -> tuple[Source, str]:
        """For a value that `covers` has accepted: its model, and Python for the way from there to it."""
        if source.name in self.models:
            return source, ""
        step: Any = source
        model, path = self.path_to(step.base)
        if source.name == step.base.name:
            return model, path
        if isinstance(source, sources.AttrSource):
            is_plain = source.member.isidentifier() and not keyword.iskeyword(source.member)
            return model, f"{path}.{source.member}" if is_plain else f"{path}.__dict__[{source.member!r}]"
        key = self._reach(step.index)[0] if isinstance(step.index, Source) else step.index
        return model, f"{path}[{key!r}]"

    def class_behind(self, source: Source) -> tuple[Source, type] | None:
        """If the source goes through `type(x)` for an `x` in a model: the source of `x`, and its class."""
        while isinstance(source, ChainedSource):
            value, is_in_model = self._reach(source.base)
            is_class = type(source) is sources.TypeSource or (
                getattr(source, "member", None) == "__class__" and value.__class__ is type(value)
            )
            if is_class and is_in_model and value is not UNKNOWN:
                return source.base, type(value)
            source = source.base
        return None

    def _class_of(self, source: Source) -> Any:
        value, is_in_model = self._reach(source)
        is_object = is_in_model and value is not UNKNOWN and not isinstance(value, dict)
        return type(value) if is_object and self._note(value) else UNKNOWN

    def _owns(self, value: Any, name: str) -> bool:
        """`definitions` guards that the class does not gain the name."""
        is_object = not isinstance(value, dict) and self._note(value)
        return is_object and name in vars(value) and not hasattr(type(value), name)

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
                value = self._root(source)
                is_in_model = False
            if not is_in_model and issubclass(type(value), nn.Module):
                self.models[name], is_in_model = value, True
            self._reached[name] = value, is_in_model
        return self._reached[name]

    def _root(self, source: Source) -> Any:
        if isinstance(source, sources.LocalSource):
            return self._variables.get(source.local_name, UNKNOWN)
        return (
            self.scope.get(source.global_name, UNKNOWN) if type(source) is sources.GlobalSource else UNKNOWN
        )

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


def quick_check(
    reader: Reader,
    inputs: Sequence[str],
    part_ids: frozenset[int],
    scope: dict[str, Any],
    has_tensor_guard: bool,
) -> QuickCheck:
    """Passes while all that the reader has noted stays as it is now, and no input is a part of the model.

    It keeps all of that alive but the models themselves, so it must be dropped when one of them dies.
    """
    names: dict[str, Any] = {"rest_holds": _checklist(reader, has_tensor_guard).checker(), "parts": part_ids}
    tests = []
    for at, (source, model) in enumerate(reader.models.items()):
        names |= {f"class{at}": type(model), f"attributes{at}": vars(model)}
        tests.append(f"id(model := {source}) == {id(model)}")
        tests.append(f"type(model) is class{at} and model.__dict__ is attributes{at}")
    tests += ["rest_holds()", *(f"id({source}) not in parts" for source in inputs)]
    # A source may lead nowhere in another call, as the guards on the way to it have not run.
    text = (
        f"def holds(L):\n try: return {' and '.join(tests)}\n except (LookupError, TypeError): return False"
    )
    exec(text, names := {**scope, **names})
    return names.pop("holds")


def _checklist(reader: Reader, has_tensor_guard: bool) -> Checklist:
    checklist, models = Checklist(), set(map(id, reader.models.values()))
    for table in reader.dictionaries.values():
        object_fields.expect_same_entries(checklist, table, dict_version)
    for part in (part for key, part in reader.objects.items() if key not in models):
        object_fields.expect_same_class_and_attributes(checklist, part)
    reader.bindings.expect_unchanged(checklist)
    for tensor in reader.tensors.values():
        tensor_fields.expect_unchanged(checklist, tensor)
        if id(tensor) in reader.versioned and not tensor.is_inference():
            checklist.expect_same_number(getattr, tensor, "_version")
    # A guard on a tensor also depends on the thread's dispatch keys, for which any one tensor can stand.
    for tensor in islice(reader.tensors.values(), 0 if has_tensor_guard else 1):
        guard = TensorGuards(*[tensor], dynamic_dims_sizes=None, dynamic_dims_strides=None)
        checklist.expect_object(True, guard.check, tensor)
    return checklist


@functools.cache
def versions_follow_attributes() -> bool:
    """On Python 3.13.0, setting an attribute leaves the version of the object's dictionary as it is."""
    trial: Any = type("Trial", (), {})()
    versions = set()
    for trial.attribute in range(100):  # often enough for the interpreter to specialize the store
        versions.add(dict_version(vars(trial)))
    return len(versions) == 100

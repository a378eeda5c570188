"""Guards on the mutable objects that a frame reads: that they stay distinct, and keep their order."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch._dynamo.guards import GuardBuilder, _get_closure_vars
from torch._dynamo.source import DictGetItemSource
from torch._guards import ChainedSource, Guard, Source

from fuseline.compiler.guards.dictionary_uses import DictionaryUses

_MODULE_TABLES = frozenset({"__dict__", *vars(nn.Module())})
_CONTAINERS = (dict, list, set)


@dataclass(frozen=True)
class Read:
    source: Source
    value: Any
    variable: Any  # Dynamo's model of the value


def with_guarded_type(reads: Iterable[Read], output: Any) -> list[Read]:
    """One read for each object whose type Dynamo guards. Other reads were unused or abandoned."""
    kinds = (GuardBuilder.TYPE_MATCH, GuardBuilder.SEQUENCE_LENGTH)
    names = {guard.name for guard in output.guards if guard.create_fn in kinds}
    constants = {guard.name for guard in output.guards if guard.create_fn is GuardBuilder.CONSTANT_MATCH}
    names.update(
        constants.intersection(read.source.name for read in reads if type(read.value) in (list, set))
    )
    return list({id(read.value): read for read in reads if read.source.name in names}.values())


def add_to_dynamos(reads: Sequence[Read], dictionaries: DictionaryUses, output: Any) -> None:
    guards = list(output.guards)
    with_all_keys = {guard.name for guard in guards if guard.create_fn is GuardBuilder.DICT_KEYS_MATCH}
    with_some_keys = {name for guard in guards for name in _dictionaries_indexed(guard)}
    for read in reads:
        source, value = read.source, read.value
        if not isinstance(value, (*_CONTAINERS, tuple)):
            output.guards.add(source.make_guard(partial(DISTINCT, address=id(value))))
        elif isinstance(value, dict) and not _is_module_table(source):
            if dictionaries.is_untouched(read.variable):
                continue
            # Dynamo forgets to guard on the keys for `not`, `|` and the hooks on all modules, among others.
            is_only_indexed = source.name in with_some_keys and not dictionaries.is_walked(read.variable)
            if source.name in with_all_keys or not is_only_indexed or not value:
                output.guards.add(source.make_guard(GuardBuilder.DICT_KEYS_MATCH))
                if dictionaries.may_show_order(value):
                    output.guard_on_key_order.add(source)
            if not value:  # the guard on the order of no keys would skip those on the attributes
                output.guard_on_key_order.discard(source)


def _dictionaries_indexed(guard: Guard) -> Iterator[str]:
    source = guard.originating_source
    if guard.inner_create_fn().__name__.endswith("CONTAINS"):
        yield source.name
    while isinstance(source, ChainedSource):
        if isinstance(source, DictGetItemSource):
            yield source.base.name
        source = source.base


def _is_module_table(source: Source) -> bool:
    return getattr(source, "member", None) in _MODULE_TABLES


def DISTINCT(builder: Any, guard: Guard, address: int) -> None:  # named like the methods of GuardBuilder
    """Two objects that tracing saw apart must not become one. Dynamo checks that only for tensors."""
    if id(builder.get(guard)) == address:  # or else a descriptor makes a new object at each look-up
        builder.no_tensor_aliasing_names.append(builder.arg_ref(guard))
        builder.no_tensor_aliasing_guard_managers.append(builder.get_guard_manager(guard))


@dataclass(frozen=True)
class InPython:
    """Dynamo's own tree of guards takes no new kinds of guard on a dictionary."""

    ordered: list[Source]  # OrderedDicts, which keep their order
    distinct: list[Source]  # containers

    @staticmethod
    def of(reads: Sequence[Read], output: Any) -> "InPython":
        guarded = {guard.name for guard in output.guards}
        in_order = [source for source in output.guard_on_key_order if source.name in guarded]
        found = zip(in_order, _finder(in_order, output)(output.local_scope), strict=True)
        movable = [source for source, value in found if isinstance(value, OrderedDict) and len(value) > 1]
        return InPython(movable, _containers_like_written_ones(reads))

    def add_to(self, manager: Any, output: Any) -> None:
        def guard(sources: Sequence[Source], holds: Callable[[Any], bool], claim: str) -> None:
            find = _finder(sources, output)
            manager.root.add_epilogue_lambda_guard(lambda scope: holds(find(scope)), [claim], None)

        if self.ordered:
            now = _orders(_finder(self.ordered, output)(output.local_scope))
            guard(
                self.ordered, lambda found: _orders(found) == now, "its ordered dictionaries keep their order"
            )
        if self.distinct:
            guard(self.distinct, _are_distinct, "its containers are distinct objects")


def _are_distinct(values: Sequence[Any]) -> bool:
    return len(set(map(id, values))) == len(values)


def _finder(sources: Sequence[Source], output: Any) -> Callable[[Any], list[Any]]:
    """A function from a frame's variables to the sources' values. A source's name is a Python expression."""
    names = ", ".join(source.name for source in sources)
    return eval(f"lambda L: [{names}]", {**_get_closure_vars(), "G": output.global_scope})


def _orders(dictionaries: Sequence[OrderedDict[Any, Any]]) -> list[list[int]]:
    """Dynamo guards on the order in which the keys are stored, which `move_to_end` does not change."""
    orders = []
    for dictionary in dictionaries:
        places = {key: at for at, key in enumerate(dict.keys(dictionary))}
        orders.append([places[key] for key in OrderedDict.keys(dictionary)])
    return orders


def _containers_like_written_ones(reads: Sequence[Read]) -> list[Source]:
    containers = [
        read for read in reads if isinstance(read.value, _CONTAINERS) and not _is_module_table(read.source)
    ]
    written = {type(read.value) for read in containers if _identity_matters(read.variable)}
    alike = [read.source for read in containers if type(read.value) in written]
    return alike if len(alike) > len(written) else []


def note_compared(variable: Any) -> None:
    """Notes that the frame asks whether this container is the same object as another from outside."""
    variable.mutation_type.is_compared = True


def _identity_matters(variable: Any) -> bool:
    state = variable.mutation_type
    return getattr(state, "is_modified", True) or getattr(state, "is_compared", False)

"""Guards on items and attributes that no source of Dynamo's leads to, such as another module's globals."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch._dynamo.guards import GuardManagerType

ABSENT: Any = object()
FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")  # reloading a function may replace these

_LITERALS = (int, float, str)


@dataclass(frozen=True, eq=False)
class Lookup:
    """An item of a dictionary, or an attribute of anything else."""

    owner: Any
    name: str

    @property
    def value(self) -> Any:
        if type(self.owner) is dict:
            return self.owner.get(self.name, ABSENT)
        with suppress(Exception):  # a property or an empty cell may raise anything
            return getattr(self.owner, self.name)
        return ABSENT

    def __str__(self) -> str:
        owner = (
            self.owner.get("__name__") if type(self.owner) is dict else getattr(self.owner, "__name__", None)
        )
        return f"{owner or type(self.owner).__name__}.{self.name}"


def parts_of(function: FunctionType) -> list[Lookup]:
    """A function's code and defaults. Defaults that it lacks cannot change a call that went without them."""
    return [Lookup(function, part) for part in FUNCTION_PARTS if getattr(function, part)]


def guard(root: Any, expected: Collection[tuple[Lookup, Any]]) -> None:
    """Adds a comparison for each look-up to Dynamo's C++ tree of guards. Only an item may be ABSENT."""
    if not expected:
        return
    kind = GuardManagerType.GUARD_MANAGER
    held: dict[Any, Any] = {id(lookup.owner): lookup.owner for lookup, _ in expected}
    held[object()] = [value for _, value in expected]  # so that their addresses are not used again
    owners = root.globals_dict_manager(held, "lookups", held, kind)
    for lookup, value in expected:
        # The example must look mutable, or Dynamo skips the owner's guards while `held` is unchanged.
        owner = owners.dict_getitem_manager(id(lookup.owner), "lookups", object(), kind)
        if value is ABSENT:
            owner.add_dict_contains_guard(False, lookup.name, [f"{lookup} is still undefined"], None)
            continue
        reach = owner.dict_getitem_manager if type(lookup.owner) is dict else owner.getattr_manager
        manager, claim = reach(lookup.name, str(lookup), None, kind), [f"{lookup} is as it was"]
        if type(value) in _LITERALS and value == value:
            manager.add_equals_match_guard(value, claim, None)
        else:
            manager.add_id_match_guard(id(value), claim, None)

"""An object's `__dict__`, which Dynamo models as a view of the changes to its attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo.variables import dicts

from fuseline.compiler.patches.replacing import replaced, wrapped


@contextmanager
def kept_whole() -> Iterator[None]:
    with (
        wrapped(dicts.DunderDictVariable, "__init__", _with_its_owner),
        replaced(dicts.DunderDictVariable, "reconstruct", _read_from_its_owner),
        wrapped(dicts.SideEffectsProxyDict, "__iter__", _in_order),
    ):
        yield


def _with_its_owner(initialize: Any, view: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo drops the attributes of a new object to which no variable refers."""
    initialize(view, *args, **kwargs)
    view.owner = view.items.item


def _read_from_its_owner(view: Any, codegen: Any) -> None:
    codegen(view.owner)
    codegen.extend_output(codegen.create_load_attrs("__dict__"))


def _in_order(keys_of: Any, entries: Any) -> Iterator[Any]:
    """Dynamo lists the attributes that were assigned before all others."""
    places = {name: at for at, name in enumerate(entries.item_dict)}
    return iter(sorted(keys_of(entries), key=lambda key: places.get(key.vt.value, len(places))))

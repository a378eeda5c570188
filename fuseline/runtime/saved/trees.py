"""How a saved model's arguments and results are nested.

A tree is JSON: an object with one of the keys "tensor" (a position among the flat inputs or outputs),
"number" (the same, for a Python number), "constant", "list", "tuple", "dict", "namedtuple" or "record".
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from fuseline.errors import Error

Tree = dict[str, Any]


class Record(dict[str, Any]):
    """Stands for a dataclass or a Hugging Face output, whose class may not be installed.

    A field can be read as an attribute, by its name, or by its position.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The result has no field {name!r}, only {', '.join(self)}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return tuple(self.values())[key] if isinstance(key, int | slice) else super().__getitem__(key)


def builder(tree: Tree) -> Callable[[Sequence[Any]], Any]:
    """From the flat outputs to the result."""
    kind, content = next(iter(tree.items()))
    if kind == "tensor":
        return itemgetter(content)
    if kind == "number":
        return lambda outputs: outputs[content].item()
    if kind == "constant":
        return lambda outputs: content
    if kind in ("list", "tuple"):
        make: Callable[..., Any] = list if kind == "list" else tuple
        parts = list(map(builder, content))
        return lambda outputs: make([part(outputs) for part in parts])
    keys, parts = [key for key, _ in content], [builder(child) for _, child in content]
    if kind == "namedtuple":
        return lambda outputs: _named_tuple(tuple(keys), [part(outputs) for part in parts])
    make = dict if kind == "dict" else Record
    return lambda outputs: make(zip(keys, [part(outputs) for part in parts], strict=True))


def _named_tuple(keys: tuple[str, ...], items: Sequence[Any]) -> Any:
    return _tuple_class(keys)(*items)


@functools.cache
def _tuple_class(keys: tuple[str, ...]) -> type:
    """Pickle cannot find the class by its name, so it is told how to make one."""
    methods = {"__slots__": (), "__reduce__": lambda result: (_named_tuple, (keys, tuple(result)))}
    return type("Result", (collections.namedtuple("Result", keys, rename=True),), methods)


def flatten_call(
    parameters: Sequence[Tree], is_ordered: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The tensors among a call's arguments, in the order of the model's inputs.

    `is_ordered` says that the model's result depends on the order of a dictionary, or of its `**kwargs`.
    """
    names = [parameter["name"] for parameter in parameters]
    by_position = {parameter["position"]: parameter["name"] for parameter in parameters}
    if not all(at in by_position for at in range(len(args))):
        raise Error(f"The model takes {_listed(names)}, but got {len(args)} arguments by position.")
    given = {by_position[at]: value for at, value in enumerate(args)}
    for name, value in kwargs.items():
        if name not in names:
            raise Error(f"The model has no argument {name!r}: it was exported with {_listed(names)}.")
        if name in given:
            raise Error(f"The model got {name} twice.")
        given[name] = value
    leaves: list[Any] = []
    for parameter in parameters:
        name, tree = parameter["name"], parameter["tree"]
        if name in given:
            _flatten(tree, given[name], name, leaves, is_ordered)
        elif "constant" in tree and not parameter["is_optional"]:
            raise Error(f"Pass {name}={tree['constant']!r}, as when the model was exported.")
        elif "constant" not in tree:
            raise Error(f"The argument {name} is missing: the model was exported with {_listed(names)}.")
    gathered = [parameter["name"] for parameter in parameters if parameter["is_gathered"]]
    if is_ordered and [name for name in kwargs if name in gathered] != gathered:
        raise Error(f"The model depends on the order of its keywords, which must be {_listed(gathered)}.")
    return leaves


def _flatten(tree: Tree, value: Any, name: str, leaves: list[Any], is_ordered: bool) -> None:
    kind, content = next(iter(tree.items()))
    if kind == "tensor":
        leaves.append(value)
    elif kind == "constant":
        if not isinstance(value, bool | int | float | str | None) or value != content:
            raise Error(f"{name} must be {content!r}, as when the model was exported, not {value!r}.")
    elif kind in ("dict", "record") or (kind == "namedtuple" and isinstance(value, Mapping)):
        keys = [key for key, _ in content]
        if not isinstance(value, Mapping) or value.keys() != set(keys):
            raise Error(f"{name} must be a dictionary with the keys {keys}.")
        if is_ordered and list(value) != keys:
            raise Error(f"The model depends on the order of {name}, whose keys must come as {keys}.")
        for key, child in content:
            _flatten(child, value[key], f"{name}[{key!r}]", leaves, is_ordered)
    else:
        if not isinstance(value, list | tuple) or len(value) != len(content):
            raise Error(f"{name} must be a list or tuple of {len(content)} items.")
        for at, (child, item) in enumerate(zip(content, value, strict=True)):
            _flatten(child[1] if kind == "namedtuple" else child, item, f"{name}[{at}]", leaves, is_ordered)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "no arguments"

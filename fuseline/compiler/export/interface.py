"""Takes a model's arguments and result apart into flat tensors, and trees that say how those were nested.

runtime/saved/trees.py describes the trees, and reads them.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.errors import Error
from fuseline.runtime.saved.trees import Tree

_CONSTANTS = bool | int | float | str | None
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    example: Tensor
    dims: tuple[Any, ...]  # for each dimension, what `dynamic_shapes` says of it


class Arguments:
    """The example call."""

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        self._args = (args,) if isinstance(args, Tensor) else args
        self._kwargs = {} if kwargs is None else kwargs
        if not isinstance(self._args, tuple | list) or not isinstance(self._kwargs, Mapping):
            raise Error("args must be a tuple of example arguments, and kwargs a dictionary of them or None.")
        try:
            signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        except ValueError:  # a function of C++ has none
            signature = inspect.signature(lambda *args, **kwargs: None)
        try:
            bound = signature.bind(*self._args, **self._kwargs).arguments
        except TypeError as error:
            raise Error(f"The model cannot be called with these example arguments: {error}.") from None
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(self._args), dict(self._kwargs))
        self.inputs: list[Input] = []
        self.parameters: list[Tree] = []
        self.has_dictionaries = False  # of several items, whose order the model might see
        self.is_ordered = False  # whether it does, which only tracing can tell
        self._order = 1
        self._keywords: list[str | None] = []  # under which each parameter was passed
        self._add_parameters(signature, bound, dynamic_shapes)

    def _add_parameters(self, signature: inspect.Signature, bound: Mapping[str, Any], shapes: Any) -> None:
        named: dict[str, tuple[int | None, Any]] = {}  # the position of each argument, and its value
        order, gathered = list(signature.parameters), {}
        for name, value in bound.items():
            kind, at = signature.parameters[name].kind, order.index(name)
            if kind is inspect.Parameter.VAR_POSITIONAL:
                gathered[name] = [f"{name}[{index}]" for index in range(len(value))]
                named |= {f"{name}[{index}]": (at + index, item) for index, item in enumerate(value)}
            elif kind is inspect.Parameter.VAR_KEYWORD:
                gathered[name] = list(value)
                self.has_dictionaries |= len(value) > 1
                named |= {key: (None, item) for key, item in value.items()}
            else:
                named[name] = at if kind in _BY_POSITION else None, value
        shapes = _by_name(shapes, list(named), list(bound), gathered)
        for count, (name, (position, value)) in enumerate(named.items()):
            tree = self._tree(value, name, shapes.get(name))
            default = (
                signature.parameters[name].default
                if name in signature.parameters
                else inspect.Parameter.empty
            )
            is_optional = "constant" in tree and type(default) is type(value) and default == value
            is_gathered = name not in signature.parameters and position is None  # by **kwargs
            flags = {"is_optional": is_optional, "is_gathered": is_gathered}
            self.parameters.append({"name": name, "position": position, "tree": tree, **flags})
            self._keywords.append(name if count >= len(self._args) else None)
        self._values = [value for _, value in named.values()]

    def _tree(self, value: Any, name: str, shapes: Any) -> Tree:
        if isinstance(value, Tensor):
            self.inputs.append(Input(name, value, _dims(shapes, value, name)))
            return {"tensor": len(self.inputs) - 1}
        if isinstance(value, _CONSTANTS):
            if shapes is not None:
                raise Error(f"{name} is a Python value, which a saved model fixes. Pass it as a tensor.")
            return {"constant": value}
        children = _children(value)
        if children is None or dataclasses.is_dataclass(value):
            raise Error(
                f"Cannot export {name}, a {type(value).__name__}: pass tensors, in lists or dictionaries."
            )
        self.has_dictionaries |= isinstance(value, Mapping) and len(value) > 1
        parts = dict(enumerate(shapes)) if isinstance(shapes, list | tuple) else shapes or {}
        keys = list(children) if isinstance(value, Mapping) else list(range(len(children)))
        if not isinstance(parts, Mapping) or not parts.keys() <= set(keys):
            raise Error(f"dynamic_shapes for {name} must be nested as {name} is.")
        pairs = zip(keys, children.values(), strict=True)
        return _node(value, [self._tree(item, f"{name}[{key!r}]", parts.get(key)) for key, item in pairs])

    def reversed(self) -> "Arguments":
        """The same call, with the items of each dictionary and the keywords in the opposite order."""
        other = copy.copy(self)
        other._order = -1
        return other

    def call(self, model: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """Calls the model as in the example, but with these tensors."""
        rest = iter(tensors)

        def rebuilt(value: Any) -> Any:
            if isinstance(value, Tensor):
                return next(rest)
            if isinstance(value, Mapping):
                return dict([(key, rebuilt(item)) for key, item in value.items()][:: self._order])
            if isinstance(value, list | tuple):
                return getattr(type(value), "_make", type(value))(map(rebuilt, value))
            return value

        pairs = list(zip(self._keywords, map(rebuilt, self._values), strict=True))
        keywords = {key: value for key, value in pairs[:: self._order] if key}
        return model(*(value for key, value in pairs if not key), **keywords)


def flatten_result(result: Any) -> tuple[list[Tensor], Tree]:
    """Each output is a contiguous tensor of its own, as the caller provides its memory."""
    outputs: list[Tensor] = []

    def tree(value: Any) -> Tree:
        if isinstance(value, Tensor) and value.is_complex():
            raise Error(
                "Cannot export a model that returns a complex tensor: return its `torch.view_as_real`."
            )
        if isinstance(value, Tensor):
            outputs.append(value.clone(memory_format=torch.contiguous_format))
            return {"tensor": len(outputs) - 1}
        if type(value) in (int, torch.SymInt):  # a size may vary in one variant, and be fixed in another
            outputs.append(torch.full((), value, dtype=torch.int64))
            return {"number": len(outputs) - 1}
        if isinstance(value, _CONSTANTS):
            return {"constant": value}
        if isinstance(value, torch.SymFloat | torch.SymBool):
            raise Error(
                "Cannot export a model that returns a float or a boolean that it computes from sizes."
            )
        if (children := _children(value)) is None:
            raise Error(
                f"Cannot export a model that returns a {type(value).__name__}: return tensors, in lists, "
                "dictionaries or dataclasses. A Hugging Face model leaves out its cache with use_cache=False."
            )
        return _node(value, list(map(tree, children.values())))

    return outputs, tree(result)


def _children(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value if all(isinstance(key, _CONSTANTS) for key in value) else None
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        return dict(zip(names, value, strict=True) if names else enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _node(value: Any, trees: list[Tree]) -> Tree:
    keys = list(_children(value) or ())
    if dataclasses.is_dataclass(value):
        kind = "record"
    elif isinstance(value, Mapping):
        kind = "dict"
    elif keys and isinstance(keys[0], str):
        kind = "namedtuple"
    else:
        return {"list" if isinstance(value, list) else "tuple": trees}
    return {kind: list(zip(keys, trees, strict=True))}


def _by_name(
    shapes: Any, names: list[str], parameters: list[str], gathered: Mapping[str, list[str]]
) -> dict[str, Any]:
    """As in torch.export, `*args` and `**kwargs` may each have one entry for all that they gather."""
    if isinstance(shapes, list | tuple):
        is_gathered = len(shapes) == len(parameters) and all(
            map(_is_for_many, (shapes[parameters.index(name)] for name in gathered))
        )
        if not is_gathered and len(shapes) != len(names):
            raise Error(
                f"dynamic_shapes has {len(shapes)} entries, but the example has {len(names)} arguments."
            )
        shapes = dict(zip(parameters if is_gathered else names, shapes, strict=True))
    if not isinstance(shapes, Mapping | None):
        raise Error(
            f"dynamic_shapes must be a dictionary, a tuple or None, as in torch.export, not {shapes!r}."
        )
    found = dict(shapes or {})
    for name in gathered.keys() & found.keys():
        part = found.pop(name) or {}
        found |= part if isinstance(part, Mapping) else dict(zip(gathered[name], part, strict=False))
    if unknown := [name for name in found if name not in names]:
        raise Error(
            f"dynamic_shapes names {unknown[0]!r}, but the example's arguments are {', '.join(names)}."
        )
    return found


def _is_for_many(shapes: Any) -> bool:
    """Whether it describes several tensors, and not the dimensions of one."""
    if isinstance(shapes, Mapping):
        return all(isinstance(key, str) for key in shapes)
    return shapes is None or all(isinstance(part, Mapping | list | tuple | None) for part in shapes)


def _dims(shapes: Any, tensor: Tensor, name: str) -> tuple[Any, ...]:
    rank = tensor.dim()
    if isinstance(shapes, list | tuple) and len(shapes) == rank:
        return tuple(shapes)
    if isinstance(shapes, Mapping | None) and all(dim in range(-rank, rank) for dim in shapes or ()):
        by_dim = {dim % rank: declared for dim, declared in (shapes or {}).items()}
        return tuple(map(by_dim.get, range(rank)))
    raise Error(f"dynamic_shapes for {name} must say which of its {rank} dimensions vary, but is {shapes!r}.")

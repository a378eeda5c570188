"""Chooses the sizes to make symbolic before they have changed, because they surely will.

Dynamo waits for each size to change, and compiles again each time. For text that takes too many graphs.
A wrong choice costs only time, since guards check whatever stays constant.
"""

import re
from collections import UserDict
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch._guards import Source

from fuseline.compiler.capture.huggingface import tracing as huggingface

_NAMED_LEVELS = 3  # a variable, a key of its `**kwargs`, and a key of that argument
_MOST_COORDINATES, _FEWEST_POINTS = 4, 256
_MEASURE = re.compile(r"\.size\(\)\[\d+\]$|\.\w+$")  # a size of a tensor, or a number in an attribute
_POSITION = re.compile(r"\[\d+\]$")  # of a layer in its list


class Forecast:
    """The choices for one trace of a frame. Values are identified by the names of Dynamo's sources."""

    def __init__(self, variables: Mapping[str, Any], earlier_versions: int) -> None:
        arguments = list(_arguments(variables))
        self.is_generating = huggingface.is_generating(arguments)
        self.argument_names = frozenset(_given(variables, _NAMED_LEVELS))
        self._keeps_changing = earlier_versions >= 2
        self._texts = [x for x in arguments if isinstance(x, torch.Tensor) and _may_be_text(x)]
        self._caches: dict[str, type] = {}
        self._lengths: set[str] = set()
        self._is_first = not earlier_versions
        self._coordinates: set[str] = set()

    def note(self, source: Source, value: Any) -> None:
        """Tracing reads an object before it reads the object's attributes."""
        if self.is_generating and huggingface.is_cache(value):
            self._caches[source.name] = type(value)
            self._lengths.update(f"{source.name}.{name}" for name in huggingface.length_attributes(value))
        elif self._is_first and type(value) is torch.Tensor and _holds_points(value):
            self._coordinates.add(f"{source.name}.size()[{value.dim() - 1}]")

    def size_stays(self, source: str) -> bool:
        """Points seldom change their number of coordinates, and loops over a symbolic one are slow."""
        return source in self._coordinates

    def number_varies(self, source: str) -> bool:
        return source in self._lengths

    def equals_of(self, source: str) -> Hashable | None:
        """Names the sizes that grow together: the same size, in a cache's layers of the same kind."""
        layer = max((cache for cache in self._caches if cache in source), key=len, default=None)
        if layer is None or not (measure := _MEASURE.search(source)):
            return None
        return _POSITION.sub("", layer), self._caches[layer], measure[0]

    def varying_dims(self, source: str, tensor: torch.Tensor, has_changed: bool) -> Collection[int]:
        """Tokens and masks have no size that the weights fix. Dynamo still sets apart a size of 1."""
        rank = tensor.dim()
        if not self.is_generating:
            is_text = rank <= 2 and (_holds_integers(tensor) or self._masks_a_text(tensor))
            return range(rank) if self._keeps_changing and has_changed and is_text else ()
        if _holds_integers(tensor):
            return range(rank)
        if rank == 3 or any(cache in source for cache in self._caches):
            return {0, max(rank - 2, 0)}  # the batch and the length
        is_attention_mask = rank == 4 and tensor.shape[1] == 1  # all heads share it
        return range(rank) if is_attention_mask or rank == 2 else ()

    def _masks_a_text(self, tensor: torch.Tensor) -> bool:
        """A mask has a number for each position of another argument, which holds tokens or embeddings."""
        return any(tensor.shape == text.shape[:2] for text in self._texts)


def _arguments(variables: Mapping[str, Any]) -> Iterator[Any]:
    """A frame's variables, with what is in its `*args` and `**kwargs`."""
    for value in variables.values():
        yield from [*value.values()] if type(value) is dict else value if type(value) is tuple else [value]


def _given(arguments: Mapping[Any, Any], levels: int) -> Iterator[tuple[str, ...]]:
    """The path to each argument that is not None, also inside `**kwargs` and dictionaries of features."""
    for name, value in dict(arguments).items():  # a collection may take Dynamo's names out of globals
        if type(name) is str and value is not None:
            yield (name,)
            entries = vars(value).get("data") if isinstance(value, UserDict) else value
            if levels > 1 and type(entries) is dict:
                yield from ((name, *path) for path in _given(entries, levels - 1))


def _may_be_text(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and tensor.dim() == (2 if _holds_integers(tensor) else 3)


def _holds_points(tensor: torch.Tensor) -> bool:
    if tensor.is_nested or tensor.dim() < 2 or not tensor.is_floating_point():
        return False
    return tensor.shape[-1] <= _MOST_COORDINATES and tensor.shape[-2] >= _FEWEST_POINTS


def _holds_integers(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())

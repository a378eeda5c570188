"""A quantized layer computes its `weight` whenever it is read. A write would be lost, so it raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fuseline.errors import Error

_as = Tensor._make_subclass  # `as_subclass` would make a view, with an endless chain of bases
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
_REFUSAL = (
    "A quantized layer's weight cannot be changed or trained. Change the model before you quantize it, as by "
    "merging adapters or resizing embeddings, or work on `weight.clone()`."
)


def computed_weight(compute: Callable[[Any], Tensor | None]) -> Any:
    """A property for models that read a weight or its type."""

    def get(layer: Any) -> Tensor | None:
        if torch.compiler.is_compiling():
            return compute(layer)
        with torch.inference_mode(False):  # or it would have no count of its writes
            weight = compute(layer)
        return _as(ReadOnly, weight) if type(weight) is Tensor else weight

    return property(get)


class ReadOnly(Tensor):
    """Its views are read-only too. All other results are plain tensors."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        plain: list[tuple[Tensor, int]] = []

        def unwrap(weight: Tensor) -> Tensor:
            plain.append((weight := _as(Tensor, weight), weight._version))
            return weight

        def wrap(result: Any) -> Any:
            is_view = type(result) is Tensor and any(_is_alias(result, x) for x, _ in plain)
            return _as(cls, result) if is_view else result

        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            raise Error(_REFUSAL)
        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(cls, unwrap, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if any(weight._version != version or weight.requires_grad for weight, version in plain):
            raise Error(_REFUSAL)
        return tuple(map(wrap, result)) if type(result) is tuple else wrap(result)

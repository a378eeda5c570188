"""The layers that are quantized, and their classes before and after conversion.

A layer keeps its class, as the base of a new one. So its own `forward` still runs, whatever that does.
"""

import functools
import inspect
from dataclasses import replace
from typing import Any, ClassVar, SupportsIndex

from torch import Tensor, nn

from fuseline.errors import Error
from fuseline.quantization.attention import ProjectedAttention
from fuseline.quantization.modules import Converted, Prepared, Scaled
from fuseline.quantization.packed import (
    PackedAttention,
    PackedEmbedding,
    PackedLinear,
    PackedTransposedLinear,
)
from fuseline.quantization.quantizer import Quantizer
from fuseline.quantization.read_only import computed_weight

_DIRECT = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def quantizers_for(layer: Any, of_input: Quantizer, of_weight: Quantizer) -> dict[str, Quantizer]:
    """The layer's quantizers, by the name of the tensor. A kind of layer that is not quantized has none."""
    inputs, weights = ["input"], ["weight"]
    if isinstance(layer, _TRANSPOSED):
        of_weight = replace(of_weight, axis=1, groups=layer.groups)
    elif any(map(_is_transposed_linear, type(layer).__mro__)):
        of_weight = replace(of_weight, axis=1)
    elif isinstance(layer, nn.MultiheadAttention):
        inputs = ["query", "key", "value"]
        weights = [f"{role}_proj_weight" for role in (["in"] if layer.in_proj_weight is not None else "qkv")]
    elif not isinstance(layer, _DIRECT):
        return {}
    if isinstance(layer, nn.modules.conv._ConvNd):  # a whole sample is its token
        of_input = replace(of_input, token_dims=1 + len(layer.kernel_size))
    settings = dict.fromkeys(inputs, of_input) | dict.fromkeys(weights, of_weight)
    return {name: replace(quantizer, prefix=f"{name}_") for name, quantizer in settings.items()}


def packed_base(float_class: type) -> tuple[Any, Any]:
    """The class that computes with a packed weight, and the base whose `forward` it replaces, or Nones."""
    kinds = {nn.Linear: PackedLinear, nn.Embedding: PackedEmbedding, nn.MultiheadAttention: PackedAttention}
    for base in float_class.__mro__:
        if kind := PackedTransposedLinear if _is_transposed_linear(base) else kinds.get(base):
            return kind, base
    return None, None


def is_weight(name: str) -> bool:
    return name.endswith("weight")


def _is_transposed_linear(cls: type) -> bool:
    """Whether this is Hugging Face's `Conv1D`, a linear layer with a transposed weight that GPT-2 uses."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


class _Derived(Scaled):
    """The first base of each new class."""

    float_class: ClassVar[Any]
    input_names: ClassVar[tuple[str, ...]]
    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        """Skips the layer's own `__init_subclass__`, which might register the new class."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain = object.__new__(self.float_class)
        plain.__dict__.update(self.__dict__)
        create, arguments, *state = plain.__reduce_ex__(protocol)
        return (restore_layer, (self.kind, create, arguments), *state)


class _Prepared(_Derived, Prepared):
    kind = "Prepared"

    def rounded_weight(self, name: str) -> Tensor:
        return self.quantized(name, getattr(self, name))


class _Int8(_Derived, Converted):
    kind = "Int8"
    float_like: Tensor  # empty: it follows the model's type

    def rounded_weight(self, name: str) -> Tensor | None:
        if (quantizer := self.quantizers.get(name)) is None:
            return None
        integers, scale = quantizer.buffer(self, "int8"), quantizer.buffer(self, "scale")
        step = quantizer.spread(scale / quantizer.levels, integers)
        return (integers.to(step.dtype) * step).to(self.float_like.dtype)


class _Packed(_Derived):
    kind = "Packed"
    quantizers: dict[str, Quantizer] = {}  # noqa: RUF012  (its weight's own op rounds the input)


def _with_rounded_input(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The input is the first argument, which may come by the name that the layer's own class gives it."""
    name = "" if args else next((keyword for keyword in layer.input_names if keyword in kwargs), "")
    x = args[0] if args else kwargs.get(name)
    if not isinstance(x, Tensor):
        raise Error(
            f"A quantized {layer.float_class.__name__} takes a tensor first, not a {type(x).__name__}. "
            "If this layer takes something else, name it in `skip`."
        )
    x = layer.quantized("input", x)
    return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, name: x})


def _input_names(float_class: type) -> tuple[str, ...]:
    """The name of `forward`'s first argument in the class and its bases, to which it may pass keywords."""
    forwards = (vars(cls)["forward"] for cls in float_class.__mro__ if "forward" in vars(cls))
    return tuple(name for forward in forwards for name in list(inspect.signature(forward).parameters)[1:2])


class _PreparedLayer(_Prepared):
    stand_in_class: ClassVar[Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs on a stand-in that has the rounded weight. Other code and threads still see the parameter."""
        stand_in = object.__new__(self.stand_in_class)
        for name in stand_in.copied:  # torch 2.11 cannot trace a copy of the whole dictionary
            if name in self.__dict__:
                stand_in.__dict__[name] = self.__dict__[name]
        stand_in.__dict__["weight"], stand_in.__dict__["stands_for"] = self.rounded_weight("weight"), self
        args, kwargs = _with_rounded_input(self, args, kwargs)
        return stand_in.forward(*args, **kwargs)


class _StandIn:
    stands_for: nn.Module
    copied: ClassVar[tuple[str, ...]]  # the attributes for which `__getattr__` would not be asked
    weight = None  # hides a parametrization's property

    def __init_subclass__(cls) -> None:
        """Skips the layer's own `__init_subclass__`, as `_Derived` does."""
        own = [base for base in cls.__mro__ if base not in (_StandIn, *nn.Module.__mro__)]
        names = {name for base in own for name in vars(base) if not name.startswith("__")}
        cls.copied = ("_parameters", "_buffers", "_modules", *sorted(names - {"forward"}))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stands_for, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stands_for, name, value)
        self.__dict__[name] = value


def _in_floating_point(name: str) -> Any:
    return computed_weight(lambda layer: layer.rounded_weight(name))


class _Int8Layer(_Int8):
    weight = _in_floating_point("weight")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _with_rounded_input(self, args, kwargs)
        return super().forward(*args, **kwargs)


class _Int8Attention(_Int8):
    in_proj_weight = _in_floating_point("in_proj_weight")
    q_proj_weight = _in_floating_point("q_proj_weight")
    k_proj_weight = _in_floating_point("k_proj_weight")
    v_proj_weight = _in_floating_point("v_proj_weight")


@functools.cache
def derived_class(kind: str, float_class: type) -> Any:
    """`kind` is "Prepared", "Int8" or "Packed"."""
    members: dict[str, Any] = {"float_class": float_class, "__module__": __name__}
    members["input_names"] = _input_names(float_class)
    if kind == "Packed":
        packed, base = packed_base(float_class)
        bases = (_Packed, *(() if float_class is base else (float_class,)), packed, base)
    elif issubclass(float_class, nn.MultiheadAttention):
        own = () if float_class is nn.MultiheadAttention else (float_class,)
        bases = (_Prepared if kind == "Prepared" else _Int8Attention, *own, ProjectedAttention)
    elif issubclass(float_class, Prepared):
        bases = (_Int8, float_class)
    elif kind == "Prepared":
        bases = (_PreparedLayer, float_class)
        members["stand_in_class"] = type(float_class.__name__, (_StandIn, float_class), {})
    else:
        bases = (_Int8Layer, float_class)
    return type(kind + float_class.__name__, bases, members)


def restore_layer(kind: str, create: Any, arguments: Any) -> nn.Module:
    """Pickled layers name this function: it must keep its import path."""
    layer = create(*arguments)
    layer.__class__ = derived_class(kind, layer.__class__)
    return layer

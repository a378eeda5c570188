"""The steps from a floating-point model to one in int8, or to one with weights of 4 or 8 bits."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fuseline.errors import Error
from fuseline.quantization import ranks
from fuseline.quantization.arguments import (
    checked_batches,
    checked_bits,
    checked_groups,
    checked_rate,
    checked_scheme,
    named,
    require_module,
    skipped_modules,
)
from fuseline.quantization.attention import leave_fast_paths
from fuseline.quantization.layers import is_weight, quantizers_for
from fuseline.quantization.modules import Converted, FakeQuantize, Prepared, Scaled, evaluating, read_format
from fuseline.quantization.quantizer import ABS_MAX, CHANNEL_WISE, MOVING_AVERAGE, TOKEN_WISE, Quantizer
from fuseline.quantization.rewriting import Rounded, convert_module, prepare_layer, restore_float
from fuseline.quantization.weights import blank_layers, chosen_layers, held_weights, pack_layers, saved_layers

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    *,
    weights: str = CHANNEL_WISE,
    activations: str = MOVING_AVERAGE,
    weight_bits: int = 8,
    activation_bits: int = 8,
    moving_rate: float = 0.9,
    skip: str | Iterable[str] = (),
    across_ranks: bool = True,
) -> Model:
    """A copy of the model whose linear layers and convolutions round their inputs and weights.

    `skip` names modules to leave alone, with all that is inside them. With `across_ranks`, the processes
    of a distributed job agree on each input's scale, so they must all train or calibrate together.
    """
    _require_float("prepare", model)
    rate = checked_rate(moving_rate)
    weights = checked_scheme("weights", weights, (CHANNEL_WISE, ABS_MAX, MOVING_AVERAGE))
    activations = checked_scheme("activations", activations, (MOVING_AVERAGE, TOKEN_WISE, ABS_MAX))
    of_weight = Quantizer("", weights, checked_bits("weight_bits", weight_bits), rate)
    of_input = Quantizer(
        "", activations, checked_bits("activation_bits", activation_bits), rate, across_ranks
    )
    model = _copied(model)
    skipped = skipped_modules(model, skip)
    for name, layer in list(model.named_modules()):
        if layer not in skipped and any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
            raise Error(f"{named([name])} has no weights yet: call the model once before `prepare`.")
        if layer not in skipped and (quantizers := quantizers_for(layer, of_input, of_weight)):
            prepare_layer(layer, quantizers)
    leave_fast_paths(model)
    return model


def calibrate(model: nn.Module, batches: Iterable[Any]) -> None:
    """Lets the scales learn from each batch, as from a training call, while all else runs as in evaluation.

    A batch is a tuple or list of arguments, a mapping of keyword arguments, or the only argument.
    """
    prepared = _prepared_modules("calibrate", model).values()
    batches = checked_batches("calibrate", batches)
    try:
        for module in prepared:
            module.is_calibrating = True
        _run("calibrate", model, batches)
    finally:
        for module in prepared:
            module.is_calibrating = False


def _run(taker: str, model: nn.Module, batches: Iterable[Any]) -> None:
    count = 0
    with evaluating(model), torch.no_grad():
        for batch in batches:
            count += 1
            kwargs = dict(batch) if isinstance(batch, Mapping) else {}
            args = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else [batch]
            try:
                model(*args, **kwargs)
            except (TypeError, AttributeError) as failure:
                if any(isinstance(leaf, Tensor) for leaf in tree_leaves([*args, kwargs])):
                    raise
                raise Error(
                    f"The model refused a batch of `{taker}`, a {type(batch).__name__} with no tensor. "
                    'A batch holds the model\'s arguments: for text, `tokenizer(text, return_tensors="pt")`.'
                ) from failure
    if not count:
        raise Error(f"`{taker}` got no batches.")


def convert(model: Model) -> Model:
    """A copy of a prepared model for inference, with int8 weights and with its scales fixed."""
    prepared = _prepared_modules("convert", model)
    prepared = {
        name: module for name, module in prepared.items() if not getattr(module, "record_only", False)
    }
    for name, module in prepared.items():
        if (bits := max(quantizer.bits for quantizer in module.quantizers.values())) > 8:
            raise Error(f"{named([name])} has {bits} bits, but `convert` makes int8, which holds 8 at most.")
    learning = {name: states for name, module in prepared.items() if (states := _states(module))}
    unseen = [name for name, states in learning.items() if not all(states)]
    layers = [name for name in learning if not isinstance(prepared[name], FakeQuantize)]
    if unseen and set(layers or learning) <= set(unseen):
        raise Error(
            f"The model is not calibrated: {named(unseen)} saw no input. Call `calibrate` or train it "
            f"before `convert`.{_without_calibration(prepared[name] for name in layers)}"
        )
    if unseen:
        warnings.warn(
            f"Never called in calibration, so left in floating point: {named(unseen)}.", stacklevel=2
        )

    converted = _copied(model).eval()
    rounded: Rounded = {}
    for name in prepared:
        own = converted.get_submodule(name)
        if name not in unseen:
            convert_module(own, rounded)
            _require_sound_scales(name, own)
        elif not isinstance(own, FakeQuantize):
            restore_float(own)
    return converted.requires_grad_(False)


def quantize_weights(
    model: Model,
    *,
    bits: int = 4,
    group_size: int = 32,
    calibration: Iterable[Any] | None = None,
    skip: str | Iterable[str] = (),
) -> Model:
    """A copy of the model for inference, whose linear layers and embeddings have weights of 4 or 8 bits.

    Each `group_size` neighbouring inputs of one output share a step and a zero. With `calibration`, batches
    as for `calibrate`, the roundings keep each layer's output on those. `skip` names modules to leave alone.
    """
    _require_float("quantize_weights", model)
    bits, group_size = checked_groups(bits, group_size)
    batches = None if calibration is None else list(checked_batches("calibration", calibration))
    layers = chosen_layers(original := _unwrapped(model), skipped_modules(original, skip))
    if not layers:
        raise Error("`quantize_weights` found no linear layer or embedding to quantize.")
    packed = _copied(model, layers.values()).eval()
    run = None if batches is None else partial(_run, "calibration", packed, batches)
    with torch.no_grad():
        pack_layers(packed, list(layers), bits, group_size, run)
    return packed.requires_grad_(False)


def load(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """The quantized model that `state_dict` was saved from. `model` gives its architecture, in floating
    point; it is not changed."""
    _require_float("load", model)
    if not isinstance(state_dict, Mapping) or not any(key.endswith("format") for key in state_dict):
        raise Error("`load` takes the `state_dict()` of a model from `convert` or `quantize_weights`.")
    _require_unsaved_buffers(model)
    packed = saved_layers(_unwrapped(model), state_dict)
    converted = _copied(model, packed.values()).eval()
    blank_layers(converted, list(packed), state_dict)
    rounded: Rounded = {}
    unset = Quantizer("", ABS_MAX, 8)
    for name, module in list(converted.named_modules()):
        prefix = f"{name}." if name else ""
        quantizers = getattr(module, "quantizers", None) if isinstance(module, FakeQuantize) else None
        quantizers = quantizers or ({} if name in packed else quantizers_for(module, unset, unset))
        keys = {tensor: f"{prefix}{quantizer.prefix}format" for tensor, quantizer in quantizers.items()}
        if any(key in state_dict for key in keys.values()):
            if not isinstance(module, FakeQuantize):
                saved = {tensor: read_format(state_dict, key) for tensor, key in keys.items()}
                for tensor, (scheme, bits) in saved.items():
                    if scheme == (TOKEN_WISE if is_weight(tensor) else CHANNEL_WISE):
                        raise Error(f"{keys[tensor]!r} is damaged: {scheme} is no scheme for the {tensor}.")
                    quantizers[tensor] = replace(quantizers[tensor], scheme=scheme, bits=bits)
                prepare_layer(module, quantizers)
            convert_module(module, rounded)
    state_dict = _fitted(state_dict, converted, _unwrapped(model))
    try:
        converted.load_state_dict(state_dict, assign=any(weight.is_meta for weight in model.parameters()))
    except RuntimeError as mismatch:
        raise Error(f"The state_dict is not of this model. {mismatch}") from None
    return converted.requires_grad_(False)


def _require_unsaved_buffers(model: nn.Module) -> None:
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name in module._non_persistent_buffers_set and buffer.is_meta and buffer.numel():
                raise Error(
                    f"The buffer {name!r} of {named([prefix])} is on the meta device, and no state_dict "
                    "holds it. Put only the parameters there, as Accelerate's `init_empty_weights()` does."
                )


def _fitted(state_dict: Mapping[str, Tensor], converted: nn.Module, model: nn.Module) -> Mapping[str, Tensor]:
    """Gives a tied tensor all its names, and floats the model's types, which assigning them would not."""
    fitted: Any = OrderedDict(state_dict)
    fitted._metadata = copy.deepcopy(getattr(state_dict, "_metadata", None))  # assigning leaves marks in it
    own = converted.state_dict(keep_vars=True)
    saved = {id(tensor): state_dict[key] for key, tensor in own.items() if key in state_dict}
    for key, tensor in own.items():
        if isinstance(tensor, Tensor) and id(tensor) in saved:
            fitted.setdefault(key, saved[id(tensor)])
    for key in model.state_dict():  # not the quantized tensors, whose wrong types are refused
        if all(isinstance(x, Tensor) and x.is_floating_point() for x in (own.get(key), fitted.get(key))):
            fitted[key] = fitted[key].to(own[key].dtype)
    return fitted


def _require_float(function: str, model: nn.Module) -> None:
    require_module(function, model)
    for name, module in model.named_modules():
        if isinstance(module, Converted) or (
            isinstance(module, Scaled) and not isinstance(module, FakeQuantize)
        ):
            raise Error(f"`{function}` takes the original model, but {named([name])} is quantized already.")


def _prepared_modules(function: str, model: nn.Module) -> dict[str, Prepared]:
    require_module(function, model)
    found = {
        name: module
        for name, module in _unwrapped(model).named_modules()
        if isinstance(module, Prepared) and not isinstance(module, Converted)
    }
    if not found:
        raise Error(f"`{function}` takes the result of `prepare`, but this model has no fake quantization.")
    return found


def _states(module: Prepared) -> list[float]:
    """The `state` of each moving average in the module, which is zero if it has seen no input."""
    states = (quantizer.buffer(module, "state") for quantizer in module.quantizers.values())
    return [float(ranks.whole(state)) for state in states if state is not None]


def _without_calibration(layers: Iterable[Prepared]) -> str:
    """Advice on the settings that would free these layers of their moving averages."""
    settings = {
        f'weights="{CHANNEL_WISE}"' if is_weight(tensor) else f'activations="{TOKEN_WISE}"'
        for layer in layers
        for tensor, quantizer in layer.quantizers.items()
        if quantizer.scheme == MOVING_AVERAGE
    }
    return f" With {' and '.join(sorted(settings))}, its layers need neither." if settings else ""


def _require_sound_scales(name: str, module: Any) -> None:
    for tensor, quantizer in module.quantizers.items():
        if (scale := quantizer.buffer(module, "scale")) is None:
            continue
        if (ranks.whole(scale) < 0).any():
            raise Error(f"The {tensor} of {named([name])} has a negative scale, so its state is damaged.")
        if not ranks.whole(scale).isfinite().all():
            source = "is" if is_weight(tensor) else "was, in calibration or training,"
            raise Error(f"The {tensor} of {named([name])} {source} infinite or NaN, so it has no scale.")


def _unwrapped(model: Any) -> Any:
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def _copied(model: Model, to_be_packed: Iterable[nn.Module] = ()) -> Model:
    """Weights that are to be packed are not copied.

    `deepcopy` alone refuses a weight that a hook has computed, as pruning's does.
    """
    copies = {id(weight): weight for layer in to_be_packed for weight in held_weights(layer)}
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = (value for value in attributes if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(
        _unwrapped(model), copies | {id(value): value.detach().clone() for value in computed}
    )

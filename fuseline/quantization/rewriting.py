"""Changes one module in place: from floating point to prepared, and from there to int8."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fuseline.quantization import ranks
from fuseline.quantization.layers import derived_class, is_weight
from fuseline.quantization.modules import evaluating, format_of
from fuseline.quantization.quantizer import MOVING_AVERAGE, STATISTICS, TOKEN_WISE, Quantizer, widened

Rounded = dict[tuple[int, Quantizer], tuple[Tensor, Tensor]]  # by a weight's id: the weight and its integers


def prepare_layer(layer: Any, quantizers: dict[str, Quantizer]) -> None:
    with evaluating(layer):  # in training, reading a spectrally normalized weight changes it
        weights = {name: getattr(layer, name).detach() for name in quantizers if is_weight(name)}
    first = next(iter(weights.values()))
    zero = torch.zeros((), dtype=torch.promote_types(first.dtype, torch.float32), device=first.device)
    layer.__class__ = derived_class("Prepared", layer.__class__)
    layer.quantizers = quantizers
    for name, quantizer in quantizers.items():
        if name in weights and quantizer.scheme != MOVING_AVERAGE:
            layer.add_scale(quantizer, ranks.whole(quantizer.peak(weights[name])))
        elif quantizer.scheme != TOKEN_WISE:
            layer.add_scale(quantizer, zero)


def restore_float(layer: Any) -> None:
    """Undoes `prepare_layer`."""
    _take_scales(layer)
    layer.__class__ = layer.float_class
    del layer.quantizers


def convert_module(module: Any, rounded: Rounded) -> None:
    """Converts a prepared layer or a `FakeQuantize`, in evaluation mode. Shared weights stay shared."""
    quantizers: dict[str, Quantizer] = module.quantizers
    scales = _take_scales(module)
    module.__class__ = getattr(module, "float_class", type(module))
    settle_weights(module)
    device = next((tensor.device for tensor in (*module.parameters(), *scales.values())), None)
    for name, quantizer in quantizers.items():
        module.register_buffer(quantizer.prefix + "format", format_of(quantizer, device))
        scale = scales[quantizer.prefix + "scale"] if quantizer.scheme == MOVING_AVERAGE else None
        if is_weight(name):
            weight = getattr(module, name)
            delattr(module, name)
            if scale is None:
                scale = quantizer.peak(weight)
                _, integers = rounded.setdefault(
                    (id(weight), quantizer), (weight, _integers(quantizer, weight, scale))
                )
            else:
                integers = _integers(quantizer, weight, ranks.whole(scale))
            module.register_buffer(quantizer.prefix + "int8", integers)
            float_like = torch.empty(0, dtype=weight.dtype, device=device)
            module.register_buffer("float_like", float_like, persistent=False)
        if scale is not None:
            module.register_buffer(quantizer.prefix + "scale", scale)
    module.__class__ = derived_class("Int8", module.__class__)


def _integers(quantizer: Quantizer, weight: Tensor, scale: Tensor) -> Tensor:
    return quantizer.steps(widened(weight.detach()), quantizer.spread(scale, weight)).to(torch.int8)


def _take_scales(module: Any) -> dict[str, Tensor]:
    names = [quantizer.prefix + name for quantizer in module.quantizers.values() for name in STATISTICS]
    return {name: module._buffers.pop(name) for name in names if name in module._buffers}


def settle_weights(layer: Any) -> None:
    """Makes plain parameters of those that a hook or a parametrization computes."""
    for hook in list(layer._forward_pre_hooks.values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(layer, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(layer, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            prune.remove(layer, hook._tensor_name)
    if parametrize.is_parametrized(layer):
        # `remove_parametrizations` would change the class, which the original model shares.
        values = {name: getattr(layer, name) for name in layer.parametrizations}
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        for key, hook in list(layer._load_state_dict_pre_hooks.items()):
            if hook.hook.__module__ == parametrizations.__name__:  # weight norm's cannot be pickled
                del layer._load_state_dict_pre_hooks[key]
        for name, value in values.items():
            layer.register_parameter(name, nn.Parameter(value.detach()))

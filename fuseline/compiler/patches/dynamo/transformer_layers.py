"""Traces PyTorch's transformer layers by their ordinary path, with the answers of their fast path.

The fast path makes a whole layer one opaque op. Its switch is global, so only the traced layers find it off.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake

from fuseline.compiler.patches.dynamo import stand_ins
from fuseline.compiler.patches.replacing import wrapped

_ENCODER_FORWARD, _DECODER_FORWARD = nn.TransformerEncoder.forward, nn.TransformerDecoder.forward


@contextmanager
def opened() -> Iterator[None]:
    with (
        stand_ins.traced({torch.backends.mha.get_fastpath_enabled: _is_fast_path_on}, callers="torch.nn."),
        stand_ins.traced({_ENCODER_FORWARD: _encode, _DECODER_FORWARD: _decode}),
    ):
        yield


def padding_dropped() -> AbstractContextManager[None]:
    """The same for `torch.export`, which runs the layers' Python on fake tensors."""
    return wrapped(nn.TransformerEncoder, "forward", _encode_if_fake)


def _is_fast_path_on() -> bool:
    """The frame cache finds a stand-in by its name."""
    return False


def _encode_if_fake(forward: Any, encoder: Any, src: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    return (_encode if is_fake(src) else forward)(encoder, src, *args, **kwargs)


def _encode(
    encoder: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
) -> torch.Tensor:
    """Imitates eager's fast path, which drops the padding before the layers and gives zeros in its place."""
    padding = src_key_padding_mask
    if padding is None or mask is not None or not _may_drop_padding(encoder, src, padding):
        return _ENCODER_FORWARD(encoder, src, mask, padding, _hint(encoder, mask, is_causal))
    is_padding = padding != 0
    length = padding.shape[1] - is_padding.sum(1, keepdim=True)
    dropped = torch.arange(padding.shape[1], device=padding.device) >= length
    if getattr(encoder, "mask_check", True):  # then it does so only if all padding is on the right
        dropped = dropped & (dropped == is_padding).all()
    else:
        padding = torch.zeros_like(padding)
    padding = padding.masked_fill(dropped, True if padding.dtype == torch.bool else -torch.inf)
    hidden = src.masked_fill(dropped[..., None], 0)
    for layer in encoder.layers:
        hidden = layer(hidden, src_key_padding_mask=padding, is_causal=bool(is_causal))
    hidden = hidden.masked_fill(dropped[..., None], 0)
    return hidden if encoder.norm is None else encoder.norm(hidden)


def _decode(
    decoder: Any,
    tgt: Any,
    memory: Any,
    tgt_mask: Any = None,
    memory_mask: Any = None,
    tgt_key_padding_mask: Any = None,
    memory_key_padding_mask: Any = None,
    tgt_is_causal: bool | None = None,
    memory_is_causal: bool = False,
) -> torch.Tensor:
    masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
    return _DECODER_FORWARD(
        decoder, tgt, memory, *masks, _hint(decoder, tgt_mask, tgt_is_causal), memory_is_causal
    )


def _hint(stack: Any, mask: Any, is_causal: bool | None) -> bool | None:
    """Without a hint, Python reads the mask to see if it is causal. PyTorch's layers need only the mask."""
    if is_causal is not None or mask is None:
        return is_causal
    plain = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
    is_plain = all(
        type(layer) in plain and type(layer.self_attn) is nn.MultiheadAttention for layer in stack.layers
    )
    return False if is_plain else None


def _may_drop_padding(encoder: Any, src: Any, padding: Any) -> bool:
    first = encoder.layers[0]
    if not (torch.backends.mha._is_fastpath_enabled and getattr(encoder, "use_nested_tensor", False)):
        return False
    if first.training or src.dim() != 3 or src.is_nested or torch.is_autocast_enabled():
        return False
    parts = (first.self_attn.out_proj, first.norm1, first.norm2, first.linear1, first.linear2)
    tensors = (src, first.self_attn.in_proj_weight, first.self_attn.in_proj_bias)
    tensors += tuple(tensor for part in parts for tensor in (part.weight, part.bias))
    return (
        (padding.dtype == torch.bool or padding.is_floating_point())
        and not (torch.overrides.has_torch_function(tensors) and not torch.compiler.is_exporting())
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    )

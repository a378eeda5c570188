"""PyTorch's fused attention kernels, forward and backward, as library ops.

Tensors are [batch, heads, length, width]. PyTorch chooses among flash, memory-efficient and cuDNN attention
as it does in eager. On CPU tensors it has one flash kernel.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from fuseline.runtime.triton.executor import Unsuitable

aten = torch.ops.aten

ALIGNMENT = 8  # elements: the kernels read rows in units of 16 bytes
EFFICIENT_ROWS = (
    32  # on NVIDIA's GPUs, the memory-efficient kernel pads the log-sum-exp to a multiple of this
)
_FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    *,
    is_causal: bool,
    scale: float | None,
    with_log_sum: bool,
) -> tuple[Tensor, ...]:
    """Gives the result, and the log-sum-exp of each row if that is wanted. Keys may have fewer heads."""
    heads, rows, width = *query.shape[1:3], value.shape[3]
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    with _as_library_call():
        query, key, value = map(_padded, (query, key, value))
        bias = None if bias is None else _aligned(bias).expand(-1, -1, rows, -1)
        backend = _choice(query, key, value, bias, is_causal)
        if backend not in _FUSED and key.shape[1] != heads:  # not every kernel takes groups of heads
            key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
            backend = _choice(query, key, value, bias, is_causal)
        if backend not in _FUSED:
            raise Unsuitable("PyTorch has no fused kernel for this attention")
        if not query.is_cuda:
            results = aten._scaled_dot_product_flash_attention_for_cpu(
                query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale
            )
        elif backend == SDPBackend.FLASH_ATTENTION:
            results = aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)
        elif backend == SDPBackend.EFFICIENT_ATTENTION:
            results = aten._scaled_dot_product_efficient_attention(
                query, key, value, _for_every_head(bias, query), with_log_sum, 0.0, is_causal, scale=scale
            )
        else:
            results = aten._scaled_dot_product_cudnn_attention(
                query, key, value, bias, with_log_sum, 0.0, is_causal, scale=scale
            )
    result = _trimmed(results[0], width)
    return (result, _trimmed(results[1].flatten(2), rows)) if with_log_sum else (result,)


def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    result: Tensor,
    gradient: Tensor,
    log_sum: Tensor,
    *,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """Gives the gradients of the queries, the keys and the values."""
    rows, keys, widths = query.shape[2], key.shape[2], [x.shape[3] for x in (query, key, value)]
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    with _as_library_call():
        query, key, value = map(_padded, (query, key, value))
        bias = None if bias is None else _aligned(bias).expand(-1, -1, rows, -1)
        with torch.enable_grad():  # some kernels take fewer shapes backward than forward
            backend = _choice(query.detach().requires_grad_(), key, value, bias, is_causal)
        if backend not in _FUSED:
            raise Unsuitable("PyTorch has no fused kernel for this attention")
        result, gradient = (_as_forward_gives(backend, _padded(x), query) for x in (result, gradient))
        operands, log_sum = (gradient, query, key, value), log_sum.contiguous()
        no_seed = query.new_empty((), dtype=torch.int64)  # only dropout reads it
        if not query.is_cuda:
            gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *operands, result, log_sum, 0.0, is_causal, attn_mask=bias, scale=scale
            )
        elif backend == SDPBackend.FLASH_ATTENTION:
            state = query.new_empty(2, dtype=torch.int64 if torch.version.hip else torch.uint64)
            gradients = aten._scaled_dot_product_flash_attention_backward(
                *operands,
                result,
                log_sum,
                None,
                None,
                rows,
                keys,
                0.0,
                is_causal,
                state,
                no_seed,
                scale=scale,
            )
        elif backend == SDPBackend.EFFICIENT_ATTENTION:
            if rows % EFFICIENT_ROWS and not torch.version.hip:
                log_sum = F.pad(log_sum, (0, -rows % EFFICIENT_ROWS), value=math.inf)
            saved, wanted = (result, log_sum, no_seed, no_seed), [True, True, True, False]
            gradients = aten._scaled_dot_product_efficient_attention_backward(
                *operands, _for_every_head(bias, query), *saved, 0.0, wanted, is_causal, scale=scale
            )
        else:
            saved = (result, log_sum[..., None], no_seed, no_seed)
            gradients = aten._scaled_dot_product_cudnn_attention_backward(
                *operands, *saved, bias, None, None, rows, keys, 0.0, is_causal, scale=scale
            )
    return tuple(map(_trimmed, gradients, widths))


@contextmanager
def _as_library_call() -> Iterator[None]:
    """Keeps the operands' types and records no gradients. An error is a refusal of the arguments."""
    try:
        with torch._C._DisableAutocast(), torch.no_grad():
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Unsuitable(str(error)) from error


def _choice(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool) -> SDPBackend:
    is_grouped = key.shape[1] != query.shape[1]
    return SDPBackend(torch._fused_sdp_choice(query, key, value, bias, 0.0, is_causal, enable_gqa=is_grouped))


def _padded(x: Tensor) -> Tensor:
    """Zeros at the end of a head change no product."""
    padding = -x.shape[-1] % ALIGNMENT
    return _aligned(F.pad(x, (0, padding)) if padding else x)


def _aligned(x: Tensor) -> Tensor:
    """Copies the tensor unless its rows are contiguous and start at multiples of 16 bytes."""
    *outer, last = x.stride()
    if last == 1 and math.gcd(x.storage_offset(), *outer) % ALIGNMENT == 0:
        return x
    steps = [
        stride * ALIGNMENT if extent == 1 else stride for extent, stride in zip(x.shape, outer, strict=False)
    ]
    if last == 1 and math.gcd(x.storage_offset(), *steps) % ALIGNMENT == 0:
        return x.as_strided(x.shape, (*steps, 1))
    length = x.shape[-1]
    return x.new_empty((*x.shape[:-1], length + -length % ALIGNMENT))[..., :length].copy_(x)


def _as_forward_gives(backend: SDPBackend, x: Tensor, query: Tensor) -> Tensor:
    """The result or its gradient, in the layout that the kernel's own forward pass would have given it.

    The memory-efficient kernel assumes that layout. cuDNN's plans are cached by the strides of the other
    operands alone, and eager's calls share them. The flash kernels take any layout.
    """
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        return x.transpose(1, 2).contiguous().transpose(1, 2)
    if backend == SDPBackend.CUDNN_ATTENTION:
        order = [*sorted(range(3), key=query.stride, reverse=True), 3]
        return x.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
    return x


def _trimmed(x: Tensor, length: int) -> Tensor:
    return x if x.shape[-1] == length else x[..., :length]


def _for_every_head(bias: Tensor | None, query: Tensor) -> Tensor | None:
    return None if bias is None else bias.expand(*query.shape[:3], -1)

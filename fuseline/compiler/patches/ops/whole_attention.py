"""Keeps `scaled_dot_product_attention` whole while AOTAutograd traces it.

PyTorch would pick one of five implementations, of which one stores the scores and three draw random numbers
that no kernel of ours could draw again. The call is caught in the dispatcher, which also sees it below
autocast and inside other ops.
"""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fuseline.compiler import op_names
from fuseline.compiler.options import Options
from fuseline.compiler.patches.ops import python_kernels
from fuseline.lowering.graph import DEVICE_TYPES
from fuseline.lowering.rules.attention_ops import ATTENTION, dimension_order
from fuseline.lowering.rules.random import SEEDS
from fuseline.target import GPUS

_OP = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def kept_whole(options: Options) -> AbstractContextManager[None]:
    """Does nothing if the options may leave attention to PyTorch, which should then run eager's kernel."""
    is_allowed = not options.allow_ops or any("attention" in name for name in options.allow_ops)
    if not is_allowed or any("attention" in name for name in options.deny_ops):
        return nullcontext()
    tracer, is_triton = threading.get_ident(), options.target in ("triton", *GPUS)
    may_draw = op_names.RANDOM not in options.deny_ops

    def kernel(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = _attention(is_triton, may_draw, *args, **kwargs) if threading.get_ident() == tracer else None
        return _OP._op_dk(_COMPOSITE, *args, **kwargs) if result is None else result

    return python_kernels.swapped({_OP: _OP.py_kernels | {_COMPOSITE: kernel}})


def _attention(
    is_triton: bool,
    may_draw: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor | None:
    """Traces our op, or gives None if PyTorch should choose the implementation."""
    operands = [query, key, value]
    needs_gradients = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    is_cpp = query.device.type == "cpu" and not is_triton
    if (
        (is_cpp and not needs_gradients and not dropout_p)  # all lower to one kernel
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or not all(map(_is_ordinary, operands if attn_mask is None else [*operands, attn_mask]))
        or (attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled())
        or query.dtype not in _FLOATS
        or not 0 <= dropout_p <= 1
        or (dropout_p and not may_draw)
    ):
        return None
    with disable_proxy_modes_tracing():  # for eager's checks, and the layout of its result
        stand_ins = map(_stand_in, (*operands, attn_mask))
        like = _OP._op_dk(_COMPOSITE, *stand_ins, dropout_p, is_causal, **options)
    seed = SEEDS(1, query.device)[0] if dropout_p else None
    result = ATTENTION(*operands, attn_mask, seed, dropout_p, is_causal, options.get("scale"), like.shape)[0]
    if like.grad_fn is not None and not like.grad_fn.name().startswith("ScaledDotProduct"):
        result = result.clone()  # the caller may overwrite it, as eager does not save this result
    order = dimension_order(like)
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _stand_in(x: torch.Tensor | None) -> torch.Tensor | None:
    """An empty copy. An op on `x` itself, if it is a stale view, would refresh it outside the trace."""
    if x is None:
        return None
    return torch.empty_strided(
        x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad
    )


def _is_ordinary(x: torch.Tensor) -> bool:
    return (
        type(x) in (FunctionalTensor, FakeTensor)
        and x.device.type in DEVICE_TYPES
        and x.layout == torch.strided
        and not x.is_nested
        and not has_free_unbacked_symbols(x)
        and bool(x.numel() != 0)
    )

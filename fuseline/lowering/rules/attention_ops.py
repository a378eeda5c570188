"""Attention as two ops of our own, with one signature for every device, dropout included.

The forward op saves two statistics of each row, from which the backward op computes the weights again.
The PyTorch code below defines both ops. `whole_attention.py` puts them into a graph.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuseline.lowering.rules.random import RANDOM_BITS, threshold

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, float dropout_p, bool is_causal,"
    " float? scale"
)
_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define(f"attention({_ARGUMENTS}, SymInt[] shape) -> (Tensor, Tensor, Tensor)")
_library.define(
    f"attention_backward(Tensor gradient, Tensor result, Tensor peak, Tensor log_total, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor)"
)
ATTENTION, ATTENTION_BACKWARD = (
    torch.ops.fuseline.attention.default,
    torch.ops.fuseline.attention_backward.default,
)


def dimension_order(x: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost. Finding them adds no guards."""
    strides = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in x.stride()]
    return sorted(range(x.dim()), key=lambda dim: -strides[dim])


def survival_scale(dropout_p: float) -> float:
    return 0.0 if dropout_p == 1 else 1 / (1 - dropout_p)


def empty_like(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor in the layout of `x`, so that merging the heads again needs no copy."""
    order = dimension_order(x) if x.dim() == len(shape) and 0 not in x.stride() else range(len(shape))
    return torch.empty_permuted(shape, list(order), dtype=x.dtype, device=x.device)


def _empty_results(query: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """The result, each row's peak, and the logarithm of its total."""
    shape, wide = args[-1], torch.promote_types(query.dtype, torch.float32)
    return empty_like(query, shape), *(query.new_empty(shape[:-1], dtype=wide) for _ in range(2))


def _empty_gradients(gradient: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Every matrix of the result's batch gets its own gradients, even where several share an operand."""
    return tuple(empty_like(x, (*gradient.shape[:-2], *x.shape[-2:])) for x in args[3:6])


def _terms(batch: Sequence[int], *args: Any) -> tuple[Any, ...]:
    """The widened operands, the scale, the scores and dropout's factors."""
    *operands, mask, seed, dropout_p, is_causal, scale = args
    wide = torch.promote_types(operands[0].dtype, torch.float32)
    query, key, value = (
        (x.repeat_interleave(batch[-1] // x.shape[-3], -3) if x.dim() > 2 else x).to(wide) for x in operands
    )
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = (query @ key.mT * scale).expand(*batch, -1, -1)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.where(scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    if seed is None:
        return query, key, value, scale, scores, 1
    survives = RANDOM_BITS(seed, scores.shape) >> 1 < threshold(1 - dropout_p)
    return query, key, value, scale, scores, survives.to(wide) * survival_scale(dropout_p)


def _attention(*args: Any) -> tuple[Tensor, ...]:
    *_, value, _, scores, factors = _terms(args[-1][:-2], *args[:-1])
    peak = scores.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
    total = (scores - peak).exp().sum(-1, keepdim=True)
    log_total = total.where(total != 0, 1).log()
    results = ((scores - peak - log_total).exp() * factors) @ value, peak[..., 0], log_total[..., 0]
    return tuple(map(Tensor.copy_, _empty_results(*args), results))


def _attention_backward(*args: Any) -> tuple[Tensor, ...]:
    return tuple(map(Tensor.copy_, _empty_gradients(*args), _gradients(*args)))


def _gradients(*args: Any) -> tuple[Tensor, ...]:
    gradient, result, peak, log_total = (x.to(args[2].dtype) for x in args[:4])
    query, key, value, scale, scores, factors = _terms(gradient.shape[:-2], *args[4:])
    weights = (scores - peak[..., None] - log_total[..., None]).exp()
    if weights.requires_grad:  # the saved total is a constant to autograd, so it needs its gradient back
        total = weights.sum(-1, keepdim=True)
        weights = weights / total.where(total != 0, 1)
    of_scores = weights * (gradient @ value.mT * factors - (gradient * result).sum(-1, keepdim=True)) * scale
    return of_scores @ key, of_scores.mT @ query, (weights * factors).mT @ gradient


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:8]


def _differentiate(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    # For a second derivative, autograd must see the ops.
    gradients = (_gradients if torch.is_grad_enabled() else ATTENTION_BACKWARD)(
        gradient, *saved, *ctx.settings
    )
    # Autograd sums over what was broadcast, but knows nothing of groups of heads.
    summed = (
        part.unflatten(-3, (x.shape[-3], -1)).sum(-3)
        if x.dim() > 2 and x.shape[-3] != part.shape[-3]
        else part
        for part, x in zip(gradients, saved[3:6], strict=True)
    )
    return *summed, *[None] * 6


_library.impl("attention", _attention, "CompositeExplicitAutograd")
_library.impl("attention_backward", _attention_backward, "CompositeExplicitAutograd")
torch.library.register_fake(ATTENTION, _empty_results, lib=_library)
torch.library.register_fake(ATTENTION_BACKWARD, _empty_gradients, lib=_library)
torch.library.register_autograd(ATTENTION, _differentiate, setup_context=_save, lib=_library)

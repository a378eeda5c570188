"""A linear layer and its cross entropy, computed a few rows at a time so that the logits are never stored.

If the loss is one number, its gradient is a factor that can be applied last. Each chunk then adds to the loss
and to the layer's gradients at once, the backward pass only scales those, and no product is computed twice.
Otherwise the backward pass computes each chunk's logits again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

CHUNKS = 8

_UNREDUCED = 0  # as ATen numbers its reductions


@dataclass(frozen=True)
class Settings:
    ignored: int
    reduction: str
    smoothing: float
    needs: Sequence[bool]  # whether the rows, the weight and the bias need gradients


def loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor | None,
    *,
    is_transposed: bool,
    selections: Sequence[Any],
    dtypes: Sequence[torch.dtype],
    **settings: Any,
) -> Tensor:
    """`shares` weighs the classes. `selections` index the rows. `dtypes` are the logits' and the loss's."""
    for index in selections:
        x = x[index]
    given = (x.reshape(-1, x.shape[-1]), weight.T if is_transposed else weight, bias)
    operands = [None if operand is None else operand.to(dtypes[0]) for operand in given]
    needs = [torch.is_grad_enabled() and getattr(operand, "requires_grad", False) for operand in operands]
    with torch._C._DisableAutocast():
        result = _Loss.apply(*operands, labels.flatten(), shares, Settings(**settings, needs=needs))
    return (result.view(labels.shape) if result.dim() else result).to(dtypes[1])


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, labels: Tensor, shares: Any, settings: Settings
    ) -> Tensor:
        # In float16 the slopes would underflow before a gradient scaler's factor reached them.
        ctx.settings, ctx.dtype = settings, x.dtype
        ctx.is_late = settings.reduction == "none" or x.dtype == torch.float16
        needs = (False,) * 3 if ctx.is_late else settings.needs
        losses, *gradients = _sweep(x, weight, bias, labels, shares, None, settings, needs)
        counts = labels != settings.ignored
        total = (
            _row_shares(labels, counts, shares, losses.dtype).sum() if settings.reduction == "mean" else None
        )
        if ctx.is_late:
            # The caller may change in place what eager does not save.
            x, weight = x if settings.needs[1] else x.clone(), weight if settings.needs[0] else weight.clone()
            gradients = [x, weight, None if bias is None else bias.clone(), labels, shares]
        ctx.save_for_backward(counts.any(), total, *gradients)
        if settings.reduction == "none":
            return losses
        return losses.sum() if total is None else losses.sum() / total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        has_labels, total, *saved = ctx.saved_tensors
        scale = torch.where(has_labels, scale if total is None else scale / total, 0)
        if ctx.is_late:
            x, weight, bias, labels, shares = saved
            scales = scale.expand(labels.shape)
            _, *parts = _sweep(x, weight, bias, labels, shares, scales, ctx.settings, ctx.settings.needs)
        else:
            parts = [None if part is None else part.to(scale.dtype) * scale for part in saved]
        return *(None if part is None else part.to(ctx.dtype) for part in parts), None, None, None


def _sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shares: Tensor | None,
    scales: Tensor | None,
    settings: Settings,
    needs: Sequence[bool],
) -> tuple[Any, ...]:
    """Each row's loss, and the gradients of their sum, with each row's loss times its scale."""
    # The chunks are equal, so that they share kernels. Copies of the last row fill them up, and are ignored.
    count, wide = x.shape[0], torch.promote_types(x.dtype, torch.float32)
    height = torch.sym_max((count + CHUNKS - 1) // CHUNKS, 2)
    losses: list[Tensor] = []
    of_rows: list[Tensor] = []
    of_weight = of_bias = None
    for chunk in range(CHUNKS):
        places = torch.arange(height, device=x.device) + chunk * height
        sources = places.clamp_max(count - 1)
        rows, wanted = x[sources], labels[sources].where(places < count, settings.ignored)
        logits = aten.linear(_after(rows, *losses[-1:], *of_rows[-1:], of_weight, of_bias), weight, bias)
        loss, slopes = _loss_and_slopes(logits.to(wide), wanted, shares, settings)
        slopes = (slopes if scales is None else slopes * _counted(scales[sources], wanted, settings)).to(
            x.dtype
        )
        losses.append(loss)
        if needs[0]:
            of_rows.append(slopes @ weight)
        if needs[1]:
            of_weight = _plus((slopes.T @ rows).to(wide), of_weight)
        if needs[2]:
            of_bias = _plus(slopes.sum(0, dtype=wide), of_bias)
    kept = torch.arange(count, device=x.device)
    return torch.cat(losses)[kept], torch.cat(of_rows)[kept] if of_rows else None, of_weight, of_bias


def _loss_and_slopes(
    logits: Tensor, labels: Tensor, shares: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient."""
    classes, counts = logits.shape[1], labels != settings.ignored
    peak = logits.amax(-1)
    below = logits - peak[:, None]
    weights = below.exp()
    total = weights.sum(-1)
    # The loss is the sum of -log(probability) over the classes, each with its mass.
    mass = _row_shares(labels, counts, shares, logits.dtype) * (1 - settings.smoothing)
    losses = mass * (peak + aten.nll_loss(logits, labels, None, _UNREDUCED, settings.ignored) + total.log())
    is_label = torch.arange(classes, device=logits.device) == labels[:, None]
    masses = torch.where(is_label, mass[:, None], 0)
    if settings.smoothing:
        spread = (logits.new_ones(classes) if shares is None else shares.to(logits.dtype)) / classes
        spread = spread * settings.smoothing
        losses = losses + spread.sum() * total.log() - (spread * below).sum(-1)
        mass, masses = mass + spread.sum() * counts, masses + spread * counts[:, None]
    return losses.where(counts, 0), weights * (mass / total)[:, None] - masses


def _row_shares(labels: Tensor, counts: Tensor, shares: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (counts if shares is None else shares[labels.where(counts, 0)].where(counts, 0)).to(dtype)


def _counted(scales: Tensor, labels: Tensor, settings: Settings) -> Tensor:
    """An ignored row takes no gradient, not even a NaN."""
    return scales.where(labels != settings.ignored, 0)[:, None]


def _plus(term: Tensor, earlier: Tensor | None) -> Tensor:
    return term if earlier is None else term + earlier


def _after(x: Tensor, *earlier: Tensor | None) -> Tensor:
    """Multiplies by a 1 that depends on the earlier tensors, or fusion would compute all chunks at once."""
    elements = [tensor[(0,) * tensor.dim()].float() for tensor in earlier if tensor is not None]
    return x * torch.stack(elements).sum().isnan().to(x.dtype).clamp_min(1) if elements else x

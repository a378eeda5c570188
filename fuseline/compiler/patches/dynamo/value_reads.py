"""Traces PyTorch's layers and functions whose Python reads a tensor's value, which would break the graph."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from fuseline.compiler.patches.dynamo import stand_ins
from fuseline.lowering.rules.requirements import VALIDATE

_NORMALIZE, _GAUSSIAN_LOSS = _BatchNorm.forward, F.gaussian_nll_loss


@contextmanager
def avoided() -> Iterator[None]:
    with (
        stand_ins.traced({_NORMALIZE: _normalize}, suits=_may_be_cumulative),
        stand_ins.traced(
            {_GAUSSIAN_LOSS: _gaussian_loss, torch.cov: _covariance, torch.corrcoef: _correlation}
        ),
    ):
        yield


def _may_be_cumulative(norm: Any) -> bool:
    """Other norms are spared the time that tracing a stand-in takes."""
    return getattr(getattr(norm, "value", None), "momentum", 0) is None


def _normalize(norm: Any, input: Tensor) -> Tensor:
    """With `momentum=None` the running statistics are averages over a number of batches that is data."""
    averages, count = (norm.running_mean, norm.running_var), norm.num_batches_tracked
    is_cumulative = norm.momentum is None and norm.training and norm.track_running_stats
    if not is_cumulative or any(state is None for state in (*averages, count)) or input.numel() == 0:
        return _NORMALIZE(norm, input)
    norm._check_input_dim(input)
    mean, variance = (torch.zeros_like(average) for average in averages)
    count.add_(1)
    result = F.batch_norm(input, mean, variance, norm.weight, norm.bias, True, 1.0, norm.eps)
    share = 1 / count.double()
    for average, latest in zip(averages, (mean, variance), strict=True):
        average.copy_(share * latest.double() + (1 - share) * average.double())
    return result


def _gaussian_loss(
    input: Tensor, target: Tensor, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    if not isinstance(var, Tensor) or reduction not in ("none", "mean", "sum") or not _fits(var, input):
        return _GAUSSIAN_LOSS(input, target, var, full, eps, reduction)
    VALIDATE(~(var < 0).any(), "var has negative entry/entries")
    floored = (var if var.dim() == input.dim() else var[..., None]).clone()
    with torch.no_grad():  # the gradient passes the floor
        floored.clamp_(min=eps)
    losses = (floored.log() + (input - target) ** 2 / floored) * 0.5
    losses = losses + math.log(2 * math.pi) * 0.5 if full else losses
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _fits(variance: Tensor, x: Tensor) -> bool:
    """Whether it has the shape of `x`, but for at most one dimension that is shared."""
    if variance.dim() != x.dim():
        return variance.shape == x.shape[:-1]
    return [own for own, other in zip(variance.shape, x.shape, strict=True) if own != other] in ([], [1])


def _has_observations(x: Tensor, correction: int) -> bool:
    """Eager warns of too few."""
    return x.is_floating_point() and x.dim() in (1, 2) and x.numel() > 0 and x.shape[-1] > correction


def _covariance(input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    if fweights is not None or aweights is not None or not _has_observations(input, correction):
        return torch.cov(input, correction=correction, fweights=fweights, aweights=aweights)
    rows = torch.atleast_2d(input)
    centred = rows - rows.sum(1, keepdim=True) / rows.shape[1]
    return (centred @ centred.t() / (rows.shape[1] - correction)).squeeze()


def _correlation(input: Tensor) -> Tensor:
    if not _has_observations(input, 1):
        return torch.corrcoef(input)
    covariance = _covariance(input)
    if covariance.dim() == 0:
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)

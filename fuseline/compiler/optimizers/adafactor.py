"""Adafactor's step as one graph. PyTorch's own takes each norm to Python, which breaks the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def step(compiled_update: Callable[..., None], optimizer: Any) -> None:
    """All that a schedule or the step count changes reaches the graph in one table."""
    rows, numbers, counters = [], [], []
    for group in optimizer.param_groups:
        lists: list[list[Any]] = [[] for _ in range(6)]
        optimizer._init_group(group, *lists)
        rate, (floor, least_size) = float(group["lr"]), group["eps"]
        shared = (-1 if group["maximize"] else 1, 1 - rate * group["weight_decay"], least_size, group["d"])
        for parameter, gradient, *state, counter in zip(*lists, strict=True):
            count, eps = counter.item() + 1, torch.finfo(parameter.dtype).eps if floor is None else floor
            rows.append([parameter, gradient, *(tensor for tensor in state if tensor is not None)])
            numbers.append((*shared, eps, count ** group["beta2_decay"], min(rate, count**-0.5)))
            counters.append(counter)
    if rows:
        compiled_update(rows, torch.tensor(numbers, dtype=torch.float64).to(rows[0][0].device))
        torch._foreach_add_(counters, 1)


def update(rows: Sequence[Sequence[Tensor]], numbers: Tensor) -> None:
    for at, (parameter, gradient, *state) in enumerate(rows):
        wide = torch.promote_types(parameter.dtype, torch.float32)
        direction, shrink, least_size, limit, eps, share, rate = numbers[at].to(parameter.device, wide)
        slope = gradient.to(wide) * direction
        squares = slope.square()
        recent = [squares.mean(dim, keepdim=True) for dim in (-1, -2)] if len(state) == 2 else [squares]
        averages = [old.to(wide).lerp(new, share) for old, new in zip(state, recent, strict=True)]
        estimate = averages[0]
        if len(state) == 2:
            estimate = estimate * averages[1] / estimate.mean(-2, keepdim=True).maximum(eps)
        change = slope * estimate.maximum(eps * eps).rsqrt()
        size = _root_mean_square(parameter.to(wide)).maximum(least_size) * rate
        parameter.copy_(
            parameter.to(wide) * shrink - change * (size / (_root_mean_square(change) / limit).clamp_min(1))
        )
        for tensor, average in zip(state, averages, strict=True):
            tensor.copy_(average)


def _root_mean_square(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()

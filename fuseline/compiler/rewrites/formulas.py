"""Ops in terms of other ops, where PyTorch has no decomposition, or one that loses a NaN."""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fuseline.lowering.rules.recurrence_ops import (
    RECURRENCE,
    RECURRENCE_BACKWARD,
    recurrence,
    recurrence_backward,
)
from fuseline.lowering.rules.reductions import AVERAGED

aten = torch.ops.aten

# These `_foreach_` ops do to each tensor of their lists what the op of the same name does to one.
_FOR_EACH = (
    *("add", "sub", "mul", "div", "pow", "addcmul", "addcdiv", "lerp"),
    *("clamp_min", "clamp_max", "copy", "zero"),
    *("abs", "neg", "sign", "ceil", "floor", "round", "trunc", "frac", "reciprocal", "sqrt", "rsqrt", "max"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "erf", "erfc", "lgamma", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)


def own_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    table: dict[OpOverload, Callable[..., Any]] = {
        aten.addbmm.default: _summed_products,
        aten.detach_copy.default: aten.clone.default,
        aten.select_copy.int: partial(_copied, aten.select.int),
        aten.slice_copy.Tensor: partial(_copied, aten.slice.Tensor),
        RECURRENCE: partial(recurrence, torch.ops.higher_order.scan),
        RECURRENCE_BACKWARD: partial(recurrence_backward, torch.ops.higher_order.scan),
        aten._trilinear.default: _trilinear,
        aten.smooth_l1_loss_backward.default: _smooth_l1_gradient,
        aten.soft_margin_loss_backward.default: _soft_margin_gradient,
    }
    singles = {name: getattr(aten, name) for name in _FOR_EACH}
    singles |= {"maximum": aten.clamp_min, "minimum": aten.clamp_max, "norm": aten.linalg_vector_norm}
    for name, single in singles.items():
        packet = getattr(aten, f"_foreach_{name}")
        scaled = partial(_scaled, single) if name.startswith("addc") else single
        table |= {getattr(packet, overload): partial(_for_each, scaled) for overload in packet.overloads()}
    return table


def _copied(view: OpOverload, *args: Any) -> Tensor:
    return view(*args).clone(memory_format=torch.contiguous_format)


def _for_each(single: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    lists = [argument for argument in args if isinstance(argument, Sequence)]
    if not next(items[0] for items in lists if isinstance(items[0], Tensor)).is_cpu:
        raise NotImplementedError("on a GPU, PyTorch takes many tensors in one launch")
    columns = (
        argument if isinstance(argument, Sequence) else [argument] * len(lists[0]) for argument in args
    )
    return [single(*row, **kwargs) for row in zip(*columns, strict=True)]


def _scaled(single: Callable[..., Tensor], x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Tensor:
    return single(x, a, b, value=value)


def _summed_products(x: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    """A product of three tensors, each of which lacks some dimensions, summed over some: `F.bilinear`."""
    *lacking, summed = dims[:4]
    letters = string.ascii_lowercase[: a.dim() + len(lacking[0])]

    def named(absent: Sequence[int]) -> str:
        return "".join(letter for dim, letter in enumerate(letters) if dim not in absent)

    first, second, third, result = map(named, (*lacking, summed))
    between = "".join(letter for letter in letters if letter in first + second and letter in third + result)
    pairs = torch.einsum(f"{first},{second}->{between}", a, b)
    return torch.einsum(f"{between},{third}->{result}", pairs, c)


def _smooth_l1_gradient(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    gap = _widened(x) - _widened(target)
    slope = torch.where(gap <= -beta, -1.0, torch.where(gap >= beta, 1.0, gap / beta))
    return _loss_gradient(grad, x, slope, reduction)


def _soft_margin_gradient(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    odds = torch.exp(-_widened(target) * _widened(x))
    return _loss_gradient(grad, x, -_widened(target) * odds / (1 + odds), reduction)


def _loss_gradient(grad: Tensor, x: Tensor, slope: Tensor, reduction: int) -> Tensor:
    return ((slope / x.numel() if reduction == AVERAGED else slope) * grad).to(x.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))

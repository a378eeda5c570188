"""Moves the scale of each input channel from frozen weights to the operand that they multiply.

    before:  y[i, j] = contract(x[i, k], w[j, k] for k)
    after:   c[k] = the RMS over j of w[j, k] / norm(w[j])
             y[i, j] = contract(x[i, k] * c[k], w[j, k] / c[k] for k)

A rounding error is relative to the norm of its block. Without this, a channel with large inputs and small
weights would swamp the inputs beside it, and lose its own weights among theirs.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from fuseline.ir.index import Axis
from fuseline.ir.stages import Define
from fuseline.ir.values import Reduce, Value, cast, op, where
from fuseline.lowering.passes.cpu.packing import Operand
from fuseline.lowering.passes.tables import stored

# These keep the scaled operands from underflowing and from overflowing.
_LEAST_SCALE, _LARGEST_NORM = 2.0**-40, 2.0**110


def channel_axes(weight: Operand) -> list[Axis]:
    return [*weight.batch, *weight.product.over]


def scale_stages(siblings: Sequence[Operand]) -> list[Define]:
    """The last holds the scales. Siblings get the same ones, so that they still share their left operand."""
    channels = channel_axes(siblings[0])
    stages = [_share_stages(weight) for weight in siblings]
    first, *others = (shares.element(channels) for _, shares in stages)
    mean = sum(others, first) / sum(weight.outer.extent for weight in siblings)
    scale = cast(op("minimum", op("sqrt", mean), 1), torch.float32)
    return [
        *(stage for pair in stages for stage in pair),
        stored(siblings[0].stage, "scales", channels, scale),
    ]


def balanced(weight: Operand, scales: Define) -> Operand:
    scale = scales.element(channel_axes(weight))
    left, right = weight.product.left * scale, where(scale > 0, weight.value / scale, 0)
    return replace(weight, product=weight.product.replaced(left=left, right=right))


def _share_stages(weight: Operand) -> tuple[Define, Define]:
    """Each output's sum of squares, and each channel's shares of those, added up."""

    def total(role: str, axes: Sequence[Axis], over: tuple[Axis, ...], term: Value) -> Define:
        return stored(weight.stage, role, axes, Reduce(term.dtype, "add", over, term))

    wide, outputs = cast(weight.value, torch.float64), [*weight.batch, weight.outer]
    norms = total("norms", outputs, weight.product.over, wide * wide)
    share = wide * wide / op("minimum", norms.element(outputs), _LARGEST_NORM**2)
    share = where(op("eq", wide, 0), 0, where(share < torch.inf, op("maximum", share, _LEAST_SCALE**2), 1))
    return norms, total("shares", channel_axes(weight), (weight.outer,), share)

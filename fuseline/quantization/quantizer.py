"""The arithmetic of quantization: how one tensor gets its scale, and is rounded to it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fuseline import recomputation
from fuseline.errors import Error
from fuseline.quantization import ranks

# Saved models hold a scheme's position here.
SCHEMES = ABS_MAX, CHANNEL_WISE, TOKEN_WISE, MOVING_AVERAGE = (
    "abs_max",
    "channel_wise_abs_max",
    "token_wise_abs_max",
    "moving_average_abs_max",
)
STATISTICS = ("scale", "accum", "state")  # the buffers of a moving average
SMALLEST_SCALE = 1e-35  # stands in for zero as a divisor; 127 divided by it is still finite
NAN_CODE = -128  # no number is rounded to it, so it carries a NaN through int8


@dataclass(frozen=True)
class Quantizer:
    """The settings for one tensor. Its state is in those buffers of a module that start with `prefix`."""

    prefix: str
    scheme: str
    bits: int
    moving_rate: float = 0.9
    across_ranks: bool = False
    axis: int = 0  # of the channels
    groups: int = 1  # if the first axis is cut into groups, which each have channels of their own
    token_dims: int = 1  # how many of the last axes make up one token

    @property
    def levels(self) -> int:
        """The number of levels on each side of zero."""
        return (1 << self.bits - 1) - 1

    @property
    def is_shared(self) -> bool:
        """Whether other processes agree with this one on the scale."""
        has_peers = self.across_ranks and dist.is_available() and dist.is_initialized()
        return has_peers and self.scheme in (ABS_MAX, MOVING_AVERAGE)

    def buffer(self, owner: nn.Module, name: str) -> Any:
        return owner._buffers.get(self.prefix + name)  # `getattr` would cost each compiled call a guard

    def peak(self, x: Tensor) -> Tensor:
        """The largest magnitude: one number, a vector of channels, or one for each token."""
        magnitudes = widened(x.detach()).abs()
        if self.scheme == TOKEN_WISE:
            return ranks.reduced(magnitudes.amax(list(range(-self.token_dims, 0)), keepdim=True))
        if self.scheme != CHANNEL_WISE:
            return ranks.whole(magnitudes.amax())
        if self.groups > 1:
            magnitudes = magnitudes.unflatten(0, (self.groups, -1))
            return magnitudes.amax([1, *range(3, magnitudes.dim())]).flatten()
        if not -x.dim() <= self.axis < x.dim():
            raise Error(f"`axis` is {self.axis}, but the value has {x.dim()} dimensions.")
        others = [dim for dim in range(x.dim()) if dim not in (self.axis, self.axis + x.dim())]
        return ranks.reduced(magnitudes.amax(others)) if others else magnitudes

    def spread(self, scale: Tensor, x: Tensor) -> Tensor:
        """The scale in a shape that broadcasts over `x`."""
        if self.scheme != CHANNEL_WISE:
            return scale
        shape = [1] * x.dim()
        shape[self.axis] = x.shape[self.axis]
        if self.groups == 1:
            return scale.view(shape)
        scale = scale.view(self.groups, *shape)
        return scale.expand(-1, x.shape[0] // self.groups, *shape[1:]).flatten(0, 1)

    def fixed_scale(self, owner: nn.Module, x: Tensor) -> Tensor:
        """The scale outside training."""
        return ranks.whole(self.buffer(owner, "scale")) if self.scheme == MOVING_AVERAGE else self.peak(x)

    def learned_scale(self, owner: nn.Module, x: Tensor) -> Tensor:
        """The scale in a training call, which the owner's buffers record."""
        recorded, is_repeated = self.buffer(owner, "scale"), _is_recomputing(x)
        if is_repeated is True and self.scheme == MOVING_AVERAGE:
            return ranks.whole(recorded)
        scale = self.peak(x)
        if self.is_shared:
            dist.all_reduce(scale, dist.ReduceOp.MAX)
        if self.scheme == MOVING_AVERAGE:
            state, accum = self.buffer(owner, "state"), self.buffer(owner, "accum")
            new_state = self.moving_rate * ranks.whole(state) + 1
            new_accum = self.moving_rate * ranks.whole(accum) + scale
            ranks.store(state, _unless(is_repeated, new_state, state))
            ranks.store(accum, _unless(is_repeated, new_accum, accum))
            scale = _unless(is_repeated, new_accum / new_state, recorded)
        if recorded is not None and is_repeated is not True:
            ranks.store(recorded, _unless(is_repeated, scale, recorded))
        return scale

    def observe(self, owner: nn.Module, x: Tensor) -> None:
        """Learns without rounding. An empty tensor teaches nothing, but other ranks wait for its peak."""
        if x.numel() or self.is_shared:
            self.learned_scale(owner, x if x.numel() else x.new_zeros(()))

    def fake(self, owner: nn.Module, x: Tensor, learns: bool) -> Tensor:
        """Rounds in floating point. A moving average that has seen nothing yet leaves `x` as it is."""
        if x.numel() == 0:
            if learns:
                self.observe(owner, x)
            return x
        scale = self.spread(self.learned_scale(owner, x) if learns else self.fixed_scale(owner, x), x)
        wide = widened(x.detach())
        rounded = (self.steps(wide, scale) * scale / self.levels).to(x.dtype)
        if self.scheme == MOVING_AVERAGE and not learns:
            rounded = torch.where(ranks.whole(self.buffer(owner, "state")) > 0, rounded, x.detach())
        return _StraightThrough.apply(x, rounded) if x.requires_grad else rounded

    def steps(self, x: Tensor, scale: Tensor) -> Tensor:
        clipped = torch.minimum(torch.maximum(x, -scale), scale)
        return torch.round(self.levels * clipped / scale.clamp_min(SMALLEST_SCALE))

    def through_int8(self, owner: nn.Module, x: Tensor) -> Tensor:
        """Rounds by way of integers, which the compiler then computes with. Multiplying is quicker than
        the division in `steps`, and differs only at a near tie."""
        if x.numel() == 0:
            return x
        scale = self.spread(self.fixed_scale(owner, x), x)
        scaled = widened(x.detach()) * (self.levels / scale.clamp_min(SMALLEST_SCALE))
        steps = scaled.clamp(-self.levels, self.levels).round()
        if self.scheme == MOVING_AVERAGE:
            steps = steps.nan_to_num(NAN_CODE, math.inf, -math.inf).to(torch.int8).to(scaled.dtype)
            steps = torch.where(steps > NAN_CODE, steps, math.nan)
        else:  # the scale carries a NaN
            steps = steps.to(torch.int8).to(scaled.dtype)
        return (steps * (scale / self.levels)).to(x.dtype)


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _is_recomputing(x: Tensor) -> bool | Tensor:
    """A checkpoint runs its forward pass again, which must learn nothing. Compiled code gets a tensor."""
    if not torch.compiler.is_compiling():
        return recomputation.is_under_way()
    if torch.compiler._is_exporting_flag:  # Dynamo in torch 2.11 takes `is_exporting()` to be always true
        return False
    return torch.ops.fuseline.is_recomputing.default(torch.empty((), device=x.device))


def _unless(is_repeated: bool | Tensor, new: Tensor, buffer: Tensor) -> Tensor:
    if isinstance(is_repeated, bool):
        return new
    return torch.where(is_repeated, ranks.whole(buffer), ranks.whole(new))


class _StraightThrough(torch.autograd.Function):
    """`rounded`, with the gradient going to `x`. Unlike `x + (rounded - x).detach()` it is exact."""

    @staticmethod
    def forward(x: Tensor, rounded: Tensor) -> Tensor:
        return rounded.clone()  # an input that is returned may not be changed in place afterwards

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is saved."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

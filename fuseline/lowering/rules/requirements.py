"""The checks that eager makes of a tensor's values. A kernel makes them as it reads the tensor."""

import torch

from fuseline.errors import InvalidValueError, Requirement
from fuseline.ir.values import Value, cast, const, op, where
from fuseline.lowering.builder import Builder, Operand, Tensor, require_fitting, widen
from fuseline.lowering.rules.registry import lowers

_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define(
    "within(Tensor x, float low, float high, str requirement) -> Tensor", tags=(torch.Tag.pointwise,)
)


def _within(x: torch.Tensor, low: float, high: float, requirement: str) -> torch.Tensor:
    if not ((x >= low) & (x <= high)).all():
        raise InvalidValueError(Requirement[requirement].value)
    return x.clone()


_library.impl("within", _within, "CompositeExplicitAutograd")
torch.library.register_fake("fuseline::within", lambda x, *_: torch.empty_like(x), lib=_library)
torch.library.register_autograd("fuseline::within", lambda _, grad: (grad, None, None, None), lib=_library)

WITHIN = torch.ops.fuseline.within.default  # `within`, for the passes over ATen graphs


def _validate(holds: torch.Tensor, message: str) -> None:
    if not holds:
        raise ValueError(message)


_library.define("validate(Tensor holds, str message) -> ()")
_library.impl("validate", _validate, "CompositeExplicitAutograd")
torch.library.register_fake("fuseline::validate", lambda *_: None, lib=_library)

# A check that no result depends on. A kernel computes the flag, and the launcher reads it.
VALIDATE = torch.fx.node.has_side_effect(torch.ops.fuseline.validate.default)


def required(x: Value, holds: Value, requirement: Requirement) -> Value:
    """`x`, but computing it is a fault unless `holds`."""
    return op("require", x, where(holds, const(1, x.dtype), 0), requirement.bit)


def within(x: Value, low: Value | float, high: Value | float, requirement: Requirement) -> Value:
    """`x`, but computing it is a fault unless it lies in the range. A NaN lies in no range."""
    return required(x, (x >= low) & (x <= high), requirement)


@lowers(WITHIN)
def within_range(builder: Builder, x: Tensor, low: float, high: float, requirement: str) -> Value:
    return within(widen(x.value), low, high, Requirement[requirement])


def filler(builder: Builder, value: Operand, dtype: torch.dtype) -> Operand:
    """What a tensor is filled with. Eager refuses a number that overflows, also in a tensor of one."""
    require_fitting(dtype, value)
    if (
        not isinstance(value, Tensor)
        or dtype in (torch.bool, torch.float64)
        or value.dtype in (torch.bool, dtype)
    ):
        return value
    number = cast(value.value, torch.float64)
    if dtype.is_floating_point:
        size = op("abs", number)
        fits = ~((size > torch.finfo(dtype).max) & (size < torch.inf))
    else:
        limits = torch.iinfo(dtype)
        wraps = dtype == torch.uint8 and not value.dtype.is_floating_point
        fits = (number >= (-limits.max if wraps else limits.min)) & (number <= limits.max)
    return Tensor(value.axes, builder.share(required(widen(value.value), fits, Requirement.FILLER)))

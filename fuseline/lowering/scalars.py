"""Decides which scalar operands of an op a rule may take, and which may stay run-time values.

Eager treats some values apart: a `beta` of 0 hides NaN, and many ops refuse what their type cannot hold.
Such a value becomes a constant, which rules can tell apart, and guards keep it from the general version.
"""

import math
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.node import map_aggregate, map_arg

from fuseline.lowering.builder import CannotLower

aten = torch.ops.aten

# With these, every value of an operand follows the same formula.
_PLAIN = frozenset(
    getattr(aten, name)
    for name in ("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "remainder", "fmod")
)
# By the argument's name. For the other exponents that eager singles out, only the rounding differs.
_SPECIAL = {"beta": (0,), "alpha": (0,), "exponent": (0.5, -0.5)}


def with_constants(node: fx.Node) -> Any:
    """The node's arguments and keywords, with a constant for each symbolic scalar that must be one."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return node.args, node.kwargs
    parameters = {parameter.name: parameter for parameter in schema.arguments}
    constants, may_overflow = {}, False
    for name, operand in (dict(zip(parameters, node.args, strict=False)) | dict(node.kwargs)).items():
        number: Any = operand.meta.get("val") if isinstance(operand, fx.Node) else operand
        is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat) and number.node.has_hint()
        if not (is_symbolic or type(number) in (int, float)) or "int" in str(parameters[name].type):
            continue
        fits = _fits(number, name, node)
        may_overflow |= not fits
        if is_symbolic and (not fits or _is_special(number, name, node)):
            constants[operand] = guard_scalar(number)
    arguments = map_arg((node.args, node.kwargs), lambda operand: constants.get(operand, operand))
    if may_overflow and _overflows_in_eager(node.target, arguments):
        raise CannotLower("a scalar does not fit its type")
    return arguments


def _is_special(number: Any, name: str, node: fx.Node) -> bool:
    if node.target.overloadpacket in _PLAIN:  # type: ignore[union-attr]
        return False
    if name == "exponent" and isinstance(number, torch.SymInt):
        return not node.meta["val"].is_floating_point() and bool(number < 0)
    return any(number == value for value in _SPECIAL.get(name, ()))


def _fits(number: Any, name: str, node: fx.Node) -> bool:
    """Whether the result's type holds it. A kernel takes a run-time integer as an int64."""
    dtype = getattr(node.meta.get("val"), "dtype", torch.bool)
    is_plain = node.target.overloadpacket in _PLAIN and name != "alpha"  # type: ignore[union-attr]
    is_integer = isinstance(number, int | torch.SymInt)
    if is_plain or dtype == torch.bool or (is_integer and dtype.is_floating_point and dtype.itemsize > 2):
        dtype = torch.int64 if is_integer else torch.float64
    if dtype == torch.float64 or (isinstance(number, float) and not math.isfinite(number)):
        return True
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    low, high = limits.min, limits.max
    if is_integer:
        low, high = max(int(low), -(2**63)), min(int(high), 2**63 - 1)
    return bool(low <= number <= high)


def _overflows_in_eager(op: Any, arguments: Any) -> bool:
    """Some ops refuse such a scalar and others round it, so the op is asked, on tensors of one element."""

    def small(operand: Any) -> Any:
        value = operand.meta.get("val") if isinstance(operand, fx.Node) else operand
        if isinstance(value, torch.Tensor):
            return torch.zeros([1] * value.dim(), dtype=value.dtype, device="cpu")
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return 1 if isinstance(operand, fx.Node) else value

    if op.overloadpacket is aten.arange or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    args, kwargs = map_aggregate(arguments, small)
    try:
        op(*args, **kwargs)
    except (RuntimeError, OverflowError, IndexError, ValueError) as error:
        return isinstance(error, OverflowError) or "overflow" in str(error).lower()
    return False

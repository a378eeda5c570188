"""Decides which scalar operands of an op may stay run-time values.

Eager treats some values apart: a `beta` of 0 hides NaN. Such a value becomes a constant, which rules can
tell apart, and guards keep it from the general version.
"""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.node import map_arg

from fuseline.lowering.builder import CannotLower

aten = torch.ops.aten

_INT64 = torch.iinfo(torch.int64)
# By op, the arguments and their values. Eager singles out more exponents, but those only round otherwise.
_SPECIAL: dict[Any, dict[str, tuple[float, ...]]] = {
    **{op: {"beta": (0,), "alpha": (0,)} for op in (aten.addmm, aten.baddbmm, aten.addmv)},
    aten.pow: {"exponent": (0.5, -0.5)},
}


def with_constants(node: fx.Node) -> Any:
    """The node's arguments and keywords, with a constant for each symbolic scalar that must be one."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.args, node.kwargs
    parameters = {parameter.name: parameter for parameter in node.target._schema.arguments}
    special, constants = _SPECIAL.get(node.target.overloadpacket, {}), {}
    for name, operand in (dict(zip(parameters, node.args, strict=False)) | dict(node.kwargs)).items():
        number = operand.meta.get("val") if isinstance(operand, fx.Node) else None
        if not isinstance(number, torch.SymInt | torch.SymFloat) or not number.node.has_hint():
            continue
        is_integer, is_size = isinstance(number, torch.SymInt), "int" in str(parameters[name].type)
        if is_integer and not is_size and not _INT64.min <= number <= _INT64.max:
            raise CannotLower("a scalar does not fit 64 bits")
        if any(number == value for value in special.get(name, ()) if not is_integer or value % 1 == 0):
            constants[operand] = guard_scalar(number)
    return map_arg((node.args, node.kwargs), lambda operand: constants.get(operand, operand))

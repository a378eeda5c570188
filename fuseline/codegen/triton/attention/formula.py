"""Reads a score as `scale * (query @ key.T) + bias`, which is all that PyTorch's fused kernels compute."""

import math
from dataclasses import dataclass, replace

from fuseline.codegen.triton.attention.terms import has_dot
from fuseline.ir.values import Const, Dot, Op, Value, cast, const, index_value, op, where

# A score that is replaced by this or less is read as hidden. That is wrong only in a row whose other
# scores are low too, and the row's log-sum-exp shows it.
HIDING_FILL = -9000.0


class NotExpressible(Exception):
    """Its message says what PyTorch's fused kernels lack."""


@dataclass(frozen=True)
class Formula:
    dot: Dot
    scale: float | None = 1.0  # None stands for the reciprocal of the root of a symbolic depth
    bias: Value | None = None
    visible: Value | None = None  # where this does not hold, the sum is replaced by `fill`
    fill: float = -math.inf  # the greatest of the fills that have been read as -inf
    selects: bool = False  # whether any score is replaced, which also hides a NaN

    def with_mask_as_bias(self) -> "Formula":
        if self.visible is None:
            return self
        bias = where(self.visible, self.bias or const(0, self.dot.dtype), -math.inf)
        return replace(self, bias=bias, visible=None)

    @property
    def may_mask_finitely(self) -> bool:
        """Whether the bias may hold numbers like `finfo.min`. A row of those has equal weights."""
        return self.bias is not None and _may_be_low(self.bias)


def read_formula(score: Value) -> Formula:
    if isinstance(score, Dot):
        return Formula(score)
    inner = [operand for operand in score.operands if has_dot(operand)]
    if not isinstance(score, Op) or len(inner) != 1:
        raise NotExpressible("the score uses more than one product")
    formula, others = read_formula(inner[0]), [operand for operand in score.args if operand is not inner[0]]
    is_first, dtype = score.args[0] is inner[0], formula.dot.dtype
    match score.name, others:
        case "cast", [] if score.dtype.is_floating_point:
            return replace(formula, bias=formula.bias and cast(cast(formula.bias, score.dtype), dtype))
        case "mul" | "div", [Const(number=number)] if 0 < number < math.inf and formula.scale is not None:
            factor = number if score.name == "mul" else 1 / number
            if (fill := formula.fill * factor) <= HIDING_FILL and (is_first or score.name == "mul"):
                bias = formula.bias and formula.bias * factor
                return replace(formula, scale=formula.scale * factor, bias=bias, fill=fill)
        case "mul", [other] if formula == Formula(formula.dot) and other is _default_scale(formula.dot):
            return replace(formula, scale=None)
        case "add" | "sub", [term] if formula.fill == -math.inf and (is_first or score.name == "add"):
            formula, term = formula.with_mask_as_bias(), cast(term if score.name == "add" else -term, dtype)
            return replace(formula, bias=formula.bias + term if formula.bias else term)
        case "where", [condition, Const(number=fill)] if fill <= HIDING_FILL and not is_first:
            visible = condition if score.args[1] is inner[0] else ~condition
            return replace(
                formula.with_mask_as_bias(), visible=visible, fill=max(formula.fill, fill), selects=True
            )
    raise NotExpressible(f"the score applies {score.name} to the product")


def _may_be_low(bias: Value) -> bool:
    if isinstance(bias, Op) and bias.name in ("cast", "where"):
        return any(map(_may_be_low, bias.args[bias.name == "where" :]))
    return not isinstance(bias, Const) or -math.inf < bias.number < HIDING_FILL / 2


def _default_scale(dot: Dot) -> Value:
    return 1 / op("sqrt", index_value(dot.over[0].extent, dot.dtype))

"""Turns a formula on scalars into a rule that broadcasts and promotes as eager does."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch

from fuseline.ir.scalar_ops import widened
from fuseline.ir.values import Const, Value, cast
from fuseline.lowering.builder import Builder, Tensor, require_fitting
from fuseline.lowering.rules.registry import lowers

Formula = Callable[..., Value]
Scalars = Literal["rounded", "wide", "checked"]  # as tensors are; not rounded; refused if out of range


def elementwise(
    *ops: Any, scalars: Scalars = "rounded", compares: bool = False
) -> Callable[[Formula], Formula]:
    """Registers a formula. Its numeric arguments arrive as values of one type, wide enough for arithmetic.

    Eager first rounds each operand to the common type, though some ops treat `scalars` otherwise.
    The common type is the result's, except for an op that `compares`.
    """

    def register(formula: Formula) -> Formula:
        lowers(*ops)(partial(apply_formula, formula, scalars, compares))
        return formula

    return register


def is_constant(value: Value | float, number: float) -> bool:
    return (value.number if isinstance(value, Const) else value) == number


def apply_formula(
    formula: Formula, scalars: Scalars, compares: bool, builder: Builder, *args: Any, **kwargs: Any
) -> Value:
    common = common_type(builder.example_args) if compares else builder.dtype
    if scalars == "checked":
        require_fitting(common, *args, *kwargs.values())

    def converted(operand: Any) -> Any:
        if operand is None or isinstance(operand, str):
            return operand
        is_scalar = not isinstance(operand, Tensor) or operand.rank == 0
        stays_wide = scalars == "wide" and is_scalar and common.is_floating_point
        return cast(builder.element(operand, widened(common) if stays_wide else common), widened(common))

    return formula(*map(converted, args), **{key: converted(operand) for key, operand in kwargs.items()})


def common_type(examples: tuple[Any, ...]) -> torch.dtype:
    stand_ins = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    operands = [
        torch.empty([0] * example.dim(), dtype=example.dtype, device="meta")
        if isinstance(example, torch.Tensor)
        else stand_ins.get(type(example), example)
        for example in examples
    ]
    return torch.result_type(operands[0], operands[-1])

"""What `tl.dot` asks of its operands, in a matrix product and in attention."""

import torch

from fuseline.codegen.triton.expressions import type_text
from fuseline.codegen.triton.tiling import fitted
from fuseline.ir.formats import GroupFormat
from fuseline.ir.groups import row_parts, weight_factors
from fuseline.ir.index import Axis
from fuseline.ir.rewrite import at
from fuseline.ir.scalar_ops import HALVES
from fuseline.ir.values import Const, Contract, Op, Value, cast, uncast, where

SMALLEST_SIDE = 16


def dot_side(length: int, axis: Axis) -> int:
    """A tile's length along an axis."""
    return max(fitted(length, axis.extent), SMALLEST_SIDE)


def operands(contract: Contract) -> tuple[Value, Value]:
    """A product's two sides, in int8 or half precision if they were only widened from it.

    Of a product in groups they are the codes, less their zeros, which bfloat16 holds exactly.
    """
    if rows := row_parts(contract):
        return cast(rows.code, torch.bfloat16), cast(weight_factors(contract)[0], torch.bfloat16)
    left, right = narrowed(*(cast(side, contract.factor_type) for side in contract.operands))
    return left, right


def block_scale(contract: Contract) -> tuple[Axis, Value] | None:
    """For a product in groups: the blocks of its depth, and the factor of each block's sum."""
    if (rows := row_parts(contract)) is None:
        return None
    (depth,), step = contract.over, weight_factors(contract)[1]
    return rows.block, rows.step * at(step, [depth], [rows.block.index * block_length(contract)])


def block_length(contract: Contract) -> int:
    """For a product in groups: how deep a tile is. For any other product, 0."""
    return (
        contract.right_format.block
        if isinstance(contract.right_format, GroupFormat) and row_parts(contract)
        else 0
    )


def narrowed(*sides: Value) -> tuple[Value, ...]:
    """The float32 operands of a product, in half precision if that holds them all. Its products are exact."""
    if sides[0].dtype == torch.float32 and not all(isinstance(side, Const) for side in sides):
        for dtype in (torch.bfloat16, torch.float16):
            narrow = tuple(filter(None, (exactly_as(side, dtype) for side in sides)))
            if len(narrow) == len(sides):
                return narrow
    return sides


def exactly_as(value: Value, dtype: torch.dtype) -> Value | None:
    """The value in a narrower type, if it is made only of elements and constants of that type."""
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return cast(value, dtype) if cast(cast(value, dtype), value.dtype) is value else None
    if isinstance(value, Op) and value.name == "where":
        then, otherwise = (exactly_as(choice, dtype) for choice in value.args[1:])
        return then and otherwise and where(value.args[0], then, otherwise)
    return uncast(value) if uncast(value).dtype == dtype and dtype in HALVES else None


def dot_line(total: str, left: str, right: str, factors: torch.dtype, sums: torch.dtype) -> str:
    precision = "input_precision=PRECISION, " if factors == torch.float32 else ""
    return f"{total} = tl.dot({left}, {right}, {total}, {precision}out_dtype={type_text(sums)})"

"""What `tl.dot` asks of its operands, in a matrix product and in attention."""

import torch

from fuseline.codegen.triton.expressions import type_text
from fuseline.codegen.triton.tiling import fitted
from fuseline.ir.index import Axis
from fuseline.ir.scalar_ops import HALVES
from fuseline.ir.values import Value, uncast

SMALLEST_SIDE = 16


def dot_side(length: int, axis: Axis) -> int:
    """A tile's length along an axis."""
    return max(fitted(length, axis.extent), SMALLEST_SIDE)


def narrowed(*sides: Value) -> tuple[Value, ...]:
    """The operands of a product, in half precision if they were all only widened from it."""
    narrow = tuple(map(uncast, sides))
    dtypes = {each.dtype for each in narrow}
    return narrow if sides[0].dtype == torch.float32 and len(dtypes) == 1 and dtypes <= HALVES else sides


def dot_line(total: str, left: str, right: str, factors: torch.dtype, sums: torch.dtype) -> str:
    precision = "input_precision=PRECISION, " if factors == torch.float32 else ""
    return f"{total} = tl.dot({left}, {right}, {total}, {precision}out_dtype={type_text(sums)})"

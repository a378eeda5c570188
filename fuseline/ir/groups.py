"""The operands of a product whose right one has a `GroupFormat`, as values and as their parts."""

from typing import NamedTuple

import torch

from fuseline.ir.formats import GroupFormat
from fuseline.ir.index import Axis, Index
from fuseline.ir.rewrite import at, loads
from fuseline.ir.values import Contract, Load, Op, Value, cast, index_value, op, uncast


class WeightParts(NamedTuple):
    word: Load
    zero: Load
    step: Load


class RowParts(NamedTuple):
    """The left operand is `code * step`."""

    code: Value  # an int8
    block: Axis
    step: Value  # over `block` in place of the depth


def widened_weight(format: GroupFormat, k: Index, word: Value, zero: Value, step: Value) -> Value:
    code = op("shift_right", word, index_value(format.shift(k), torch.int32)) & (2**format.bits - 1)
    zero = cast(zero, torch.float32)
    zero = zero if format.bits == 8 else zero * 2.0 ** (format.bits - 8)
    return (cast(code, torch.float32) - zero) * cast(step, torch.float32)


def weight_factors(product: Contract) -> tuple[Value, Value]:
    """The code less its zero, and the step."""
    assert isinstance(product.right, Op)
    centered, step = product.right.args
    return centered, step


def weight_parts(product: Contract) -> WeightParts:
    return WeightParts(*loads([product.right]))


def row_parts(product: Contract) -> RowParts | None:
    """The left operand's, if the right one is in groups and each of its blocks meets codes with one step."""
    format, left, k = product.right_format, product.left, product.over[-1]
    if not isinstance(format, GroupFormat) or not isinstance(left, Op) or left.name != "mul":
        return None
    block, member = Axis("blocks", k.extent // format.block), Axis("member", format.block)
    code, step = uncast(left.args[0]), at(left.args[1], [k], [block.index * format.block + member.index])
    is_rounded = len(product.over) == 1 and code.dtype == torch.int8 and member not in step.axes
    return RowParts(code, block, step) if is_rounded else None

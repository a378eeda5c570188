"""Weights of 4 or 8 bits in groups. quantization/groups.py defines these ops, and checks their operands."""

from dataclasses import dataclass

import torch

from fuseline.ir.formats import GroupFormat
from fuseline.ir.groups import widened_weight
from fuseline.ir.index import Axis, Index, as_index, flat_index, unravel, volume
from fuseline.ir.rewrite import at
from fuseline.ir.values import Contract, Load, Value, cast, checking, inside, op, where
from fuseline.lowering.builder import Builder, Tensor
from fuseline.lowering.rules.indexing import checked
from fuseline.lowering.rules.registry import lowers
from fuseline.native.constants import GROUP_MAX_DEPTH


@dataclass(frozen=True)
class _Weight:
    codes: Tensor
    groups: Tensor
    format: GroupFormat

    def at(self, row: Index, k: Index) -> Value:
        """An element, before its row's scale."""
        word, zero, step = self.format.positions(row, k)
        return widened_weight(self.format, k, self.codes.at(word), self.groups.at(zero), self.groups.at(step))


@lowers("fuseline.grouped_rows")
def grouped_rows(
    builder: Builder, ids: Tensor | None, codes: Tensor, groups: Tensor, scales: Tensor, *settings: int
) -> Value:
    *tokens, feature = builder.axes
    row = tokens[0].index if ids is None else checked(ids.at(tokens), scales.shape[0])
    weight = _Weight(codes, groups, GroupFormat(*settings[:2]))
    return checking([row], weight.at(row, feature.index) * scales.at([row]))


@lowers("fuseline.grouped_linear")
def grouped_linear(
    builder: Builder, x: Tensor, codes: Tensor, groups: Tensor, scales: Tensor, *settings: int
) -> Value:
    *tokens, output = builder.axes
    weight = _Weight(codes, groups, format := GroupFormat(*settings[:2]))
    depth = settings[2] + -settings[2] % format.group_size
    row, column, k = Axis("i0", volume(tokens)), Axis("i1", output.extent), Axis("k", depth)
    left = _rounded(builder, x, row, k, format.block)
    lies_so = depth <= GROUP_MAX_DEPTH and all(_is_stored(builder, table) for table in (codes, groups))
    product = Contract(torch.float32, (k,), left, weight.at(column.index, k.index))
    total = builder.stage((row, column), (k,), product.replaced(right_format=format if lies_so else None))
    return at(total, [row, column], [flat_index(tokens), output.index]) * scales.at([output])


def _rounded(builder: Builder, x: Tensor, row: Axis, k: Axis, length: int) -> Value:
    """The input as a matrix, padded with zeros: codes of 8 bits, times a step for each block of them."""
    block, member = Axis("i1", k.extent // length), Axis("i2", length)
    feature = block.index * length + member.index
    guard = [as_index(x.shape[-1] - 1) - feature]
    element = cast(x.at([*unravel(row.index, x.shape[:-1]), feature], guard), torch.float32)
    element = where(inside(guard), element, 0)
    peak = builder.reduce("maximum", op("abs", element), [member])
    step = builder.share(op("maximum", peak * (1 / 127), torch.finfo(torch.float32).tiny))
    code = builder.share(cast(op("round", element / step), torch.int8))
    return at(cast(code, torch.float32) * step, [block, member], [k.index // length, k.index % length])


def _is_stored(builder: Builder, table: Tensor) -> bool:
    """Whether it is contiguous in memory that no pass will replace by a formula."""
    element = table.value
    if not isinstance(element, Load) or element.buffer in builder.defined.values():
        return False
    return not (element.address - flat_index(table.axes)).terms

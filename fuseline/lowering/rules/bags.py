"""Bags of embeddings. Their lengths are data, so each row is scattered into its bag."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from fuseline.errors import Requirement
from fuseline.ir.index import Axis, Index
from fuseline.ir.scalar_ops import INTEGERS, identity
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, at_least_zero, cast, checking, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Scattered, Tensor, widen
from fuseline.lowering.rules.distances import norm
from fuseline.lowering.rules.elementwise import is_nan
from fuseline.lowering.rules.indexing import after_scatter, checked, filled, flattened
from fuseline.lowering.rules.ordering import run_numbers
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.requirements import required

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


@dataclass(frozen=True)
class _Members:
    """The row and the bag of each lookup along `axis`. A lookup that does not count has bag 0."""

    axis: Axis
    row: Index
    bag: Index
    counts: Value
    number: Value  # of its bag, even if it does not count

    def combined(self, builder: Builder, combiner: str, value: Value, bags: Size, *features: Axis) -> Tensor:
        nothing = identity(combiner, value.dtype)
        empty = filled([bags, *(axis.extent for axis in features)], nothing, value.dtype)
        position = (self.bag, *(axis.index for axis in features))
        term = checking(position, where(self.counts, value, nothing))
        return after_scatter(builder, Scattered(empty, (self.axis, *features), position, term, combiner))


def _members(
    builder: Builder, ids: Tensor, offsets: Tensor, rows: Size, bags: Size, padding: Size
) -> _Members:
    if ids.rank != 1 or offsets.rank != 1 or ids.is_empty or bags == 0:
        raise CannotLower("it has no bags, or nothing in them")
    if offsets.dtype not in INTEGERS:
        raise CannotLower(f"its offsets are {offsets.dtype}")
    earlier = offsets.axes[0].index - 1
    is_rising = ~at_least_zero(earlier) | (offsets.at([earlier], [earlier]) <= offsets.value)
    starts = Tensor(offsets.axes, required(offsets.value, is_rising, Requirement.OFFSETS))
    number = run_numbers(builder, starts, ids.shape[0]) - 1
    is_padding = op("eq", cast(ids.value, torch.int64), builder.element(padding, torch.int64))
    counts = (number < index_value(bags)) & ~is_padding
    bag = checked(builder.share(where(counts, number, 0)), bags)
    return _Members(ids.axes[0], checked(ids.value, rows), bag, counts, number)


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    builder: Builder,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding: Size = -1,
) -> tuple[Any, ...]:
    """The result, each lookup's bag, each bag's size, and the rows that the maxima come from."""
    (bag, feature), counted = builder.axes, builder.results[2]
    if table.is_empty or counted is None or (weights is not None and weights.dtype != table.dtype):
        raise CannotLower("its arguments do not fit")
    members = _members(builder, ids, offsets, table.shape[0], bag.extent, padding)
    size = members.combined(builder, "add", const(1, torch.int64), counted.shape[0])
    element = checking([members.row], widen(table.at([members.row, feature])))
    chosen_row = None
    if mode == _MAX:
        result, chosen_row = _maxima(builder, members, element, ids)
        result = where(size.at([bag]) > 0, result, 0)
    else:
        element = element if weights is None else element * widen(weights.value)
        result = members.combined(builder, "add", element, bag.extent, feature).value
    if mode == _MEAN:
        result = result / cast(op("maximum", size.at([bag]), 1), result.dtype)
    return result, members.number, size, chosen_row


def _maxima(builder: Builder, members: _Members, element: Value, ids: Tensor) -> tuple[Value, Value]:
    """Eager starts from a bag's first element and moves on only to a greater one, so never to a NaN."""
    (bag, feature), place = builder.axes, index_value(members.axis)
    first = members.combined(builder, "minimum", place, bag.extent).at([members.bag])
    element = where(is_nan(element) & (first < place), -math.inf, element)
    best = members.combined(builder, "maximum", element, bag.extent, feature)
    is_best = op("eq", element, best.at([members.bag, feature])) | is_nan(element)
    end = index_value(members.axis.extent)
    chosen = members.combined(builder, "minimum", where(is_best, place, end), bag.extent, feature).value
    row = ids.at([checked(where(chosen < end, chosen, 0), members.axis.extent)])
    return best.value, where(chosen < end, row, 0)


@lowers(aten._embedding_bag_backward)
def table_gradient(
    builder: Builder,
    grad: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _: Tensor,
    size: Tensor,
    chosen_rows: Tensor,
    rows: Size,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: Size = -1,
) -> Scattered:
    if by_frequency:
        raise CannotLower("it scales by frequency")
    (bag, feature), zeros = grad.axes, filled(builder.result.shape, 0, builder.dtype)
    members = _members(builder, ids, offsets, rows, bag.extent, padding)
    if mode == _MAX:
        is_filled = size.at([bag]) > 0
        position = (checked(where(is_filled, chosen_rows.value, 0), rows), feature.index)
        return Scattered(zeros, grad.axes, position, where(is_filled, grad.value, 0), "add")
    share = widen(grad.at([members.bag, feature]))
    share = share if weights is None else share * widen(weights.value)
    share = share / cast(size.at([members.bag]), share.dtype) if mode == _MEAN else share
    position = (members.row, feature.index)
    return Scattered(zeros, (members.axis, feature), position, where(members.counts, share, 0), "add")


@lowers(aten._embedding_bag_per_sample_weights_backward)
def weights_gradient(
    builder: Builder,
    grad: Tensor,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _: Tensor,
    mode: int,
    padding: Size = -1,
) -> Value:
    members, feature = _members(builder, ids, offsets, table.shape[0], grad.shape[0], padding), grad.axes[1]
    product = widen(grad.at([members.bag, feature])) * widen(table.at([members.row, feature]))
    return where(members.counts, builder.reduce("add", product, [feature]), 0)


@lowers(aten.embedding_renorm)
def shorten_rows(builder: Builder, table: Tensor, ids: Tensor, longest: Operand, order: Operand) -> Any:
    ids, feature = flattened(ids), table.axes[1]
    if ids.is_empty:
        return table.value
    row = checked(ids.value, table.shape[0], wraps=True)
    element = widen(table.at([row, feature]))
    length, limit = norm(builder, element, order, [feature]), builder.element(longest, element.dtype)
    shortened = builder.share(where(length > limit, element * (limit / (length + 1e-7)), element))
    return Scattered(table, (*ids.axes, feature), (row, feature.index), shortened)

"""Bags of embeddings, whose lengths are data.

On the CPU each bag is a ragged reduction. On a GPU, and in gradients, each lookup finds its own bag.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from fuseline.errors import Requirement
from fuseline.ir.index import Axis, Index, as_index
from fuseline.ir.ragged import Bounds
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

    def combined(self, builder: Builder, combiner: str, value: Value, bags: Size, *features: Axis) -> Tensor:
        nothing = identity(combiner, value.dtype)
        empty = filled([bags, *(axis.extent for axis in features)], nothing, value.dtype)
        position = (self.bag, *(axis.index for axis in features))
        term = checking(position, where(self.counts, value, nothing))
        return after_scatter(builder, Scattered(empty, (self.axis, *features), position, term, combiner))


@dataclass(frozen=True)
class _Ranges(_Members):
    """The same lookups as each bag sees them: those within its bounds."""

    bounds: Bounds

    def combined(self, builder: Builder, combiner: str, value: Value, bags: Size, *features: Axis) -> Tensor:
        nothing = const(identity(combiner, value.dtype), value.dtype)
        term = self.bounds.around(self.axis, where(self.counts, value, nothing), nothing)
        return Tensor((builder.axes[0], *features), builder.reduce(combiner, term, [self.axis]))


def _starts(ids: Tensor, offsets: Tensor, bags: Size) -> Tensor:
    if ids.rank != 1 or offsets.rank != 1 or ids.is_empty or bags == 0:
        raise CannotLower("it has no bags, or nothing in them")
    if offsets.dtype not in INTEGERS:
        raise CannotLower(f"its offsets are {offsets.dtype}")
    earlier = offsets.axes[0].index - 1
    is_rising = ~at_least_zero(earlier) | (offsets.at([earlier], [earlier]) <= offsets.value)
    return Tensor(offsets.axes, required(offsets.value, is_rising, Requirement.OFFSETS))


def _bag_numbers(builder: Builder, ids: Tensor, offsets: Tensor, bags: Size) -> Value:
    """The bag of each lookup, even of one that does not count."""
    return run_numbers(builder, _starts(ids, offsets, bags), ids.shape[0]) - 1


def _is_wanted(builder: Builder, row: Value, padding: Size) -> Value:
    if padding == -1:
        return const(True, torch.bool)
    return op("ne", cast(row, torch.int64), builder.element(padding, torch.int64))


def _members(
    builder: Builder, ids: Tensor, offsets: Tensor, rows: Size, bags: Size, padding: Size
) -> _Members:
    number = _bag_numbers(builder, ids, offsets, bags)
    counts = (number < index_value(bags)) & _is_wanted(builder, ids.value, padding)
    bag = checked(builder.share(where(counts, number, 0)), bags)
    return _Members(ids.axes[0], checked(ids.value, rows), bag, counts)


def _ranges(builder: Builder, ids: Tensor, offsets: Tensor, rows: Size, padding: Size) -> _Ranges:
    bag, axis = builder.axes[0], Axis("lookup", ids.shape[0])
    starts, room = _starts(ids, offsets, bag.extent), axis.extent + 1
    begin = cast(starts.at([bag]), torch.int64)
    begin = required(begin, at_least_zero(bag.index - 1) | op("eq", begin, 0), Requirement.OFFSETS)
    later = as_index(offsets.shape[0] - 2) - bag.index  # how many offsets follow the next
    end = cast(offsets.at([bag.index + 1], [later]), torch.int64)
    end = required(end, ~at_least_zero(later) | (begin <= end), Requirement.OFFSETS)
    end = where(at_least_zero(later), end, index_value(axis.extent))
    bounds, row = Bounds(checked(begin, room), checked(end, room)), ids.at([axis])
    return _Ranges(axis, checked(row, rows), bag.index, _is_wanted(builder, row, padding), bounds)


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
    sizes = members.combined(builder, "add", const(1, torch.int64), counted.shape[0])
    size = sizes.at([bag])
    if builder.target.is_cpu(builder.device) and ids.shape != (1,):
        members = _ranges(builder, ids, offsets, table.shape[0], padding)
        begin, end = map(index_value, members.bounds)
        size = (
            end - begin
            if padding == -1
            else members.combined(builder, "add", const(1, torch.int64), bag.extent).value
        )
    element = checking([members.row], widen(table.at([members.row, feature])))
    chosen_row = None
    if mode == _MAX:
        result, chosen_row = _maxima(builder, members, element, ids)
        result = where(size > 0, result, 0)
    else:
        element = element if weights is None else element * widen(weights.at([members.axis]))
        result = members.combined(builder, "add", element, bag.extent, feature).value
    if mode == _MEAN:
        result = result / cast(op("maximum", size, 1), result.dtype)
    return result, _bag_numbers(builder, ids, offsets, bag.extent), sizes, chosen_row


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

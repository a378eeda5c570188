"""Sorting rows, choosing from them by rank, and searching sorted ones.

A short row is ranked by comparing all its pairs, which fuses with other work. A longer one takes a `Sort`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuseline.errors import Requirement
from fuseline.ir import sizes
from fuseline.ir.index import Axis, as_index
from fuseline.ir.sizes import Size
from fuseline.ir.values import SortMethod, Value, cast, checking, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Scattered, Tensor, replace_at, widen
from fuseline.lowering.rules.elementwise import is_nan
from fuseline.lowering.rules.indexing import checked, filled, flattened, occurrences
from fuseline.lowering.rules.promotion import common_type
from fuseline.lowering.rules.reductions import without
from fuseline.lowering.rules.registry import lowers
from fuseline.lowering.rules.requirements import required

aten = torch.ops.aten

LONGEST_PAIRED = 64
ALWAYS_STABLE = 16  # eager sorts rows of up to this length by insertion
SHORTEST_BY_RADIX = 32768


def partner_of(builder: Builder, axis: Axis) -> Axis:
    """An axis with which to visit all pairs. In vectors that is the fastest way through a short row."""
    if axis.extent == 0 or not builder.at_most(axis.extent, LONGEST_PAIRED):
        raise CannotLower(f"its rows are empty, or longer than {LONGEST_PAIRED}")
    return Axis("partner", axis.extent)


def _rank(builder: Builder, x: Tensor, dim: int, descending: bool = False) -> Value:
    """The element's place after a stable sort, in which NaN is greatest."""
    partner = partner_of(builder, x.axes[dim])
    own, other = widen(x.value), widen(x.at(replace_at(x.axes, dim, partner.index)))
    own, other = (other, own) if descending else (own, other)
    is_earlier = index_value(partner) < index_value(x.axes[dim])
    precedes = where(is_earlier, (other <= own) | is_nan(own), ~((own <= other) | is_nan(other)))
    return builder.reduce("add", cast(precedes, torch.int32), [partner])


def _order(
    builder: Builder, x: Tensor, dim: int, count: Size, method: SortMethod, descending: bool = False
) -> Tensor:
    if x.is_empty:
        raise CannotLower("its rows are empty")
    return Tensor(x.axes, builder.sort(x.value, x.axes[dim], count, descending, method))


def _chosen(x: Tensor, axes: Sequence[Axis], dim: int, position: Value) -> tuple[Tensor, ...]:
    """The elements at a position along one dimension, and that position."""
    element = x.at(replace_at(axes, dim, checked(position, x.shape[dim])))
    return tuple(Tensor(tuple(axes), result) for result in (element, position))


def _in_rows(x: Tensor, dim: int | None) -> tuple[Tensor, int]:
    return (flattened(x), 0) if dim is None or x.rank == 0 else (x, dim % x.rank)


def _reduced(x: Tensor, dim: int, position: Value) -> tuple[Tensor, ...]:
    return tuple(without(x, [x.axes[dim]], part.value) for part in _chosen(x, x.axes, dim, position))


@lowers(aten.sort.default, aten.sort.stable)
def sort(
    builder: Builder, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Any, ...]:
    if x.rank == 0 or x.shape[dim] == 1:
        return x.value, const(0, torch.int64)
    length = x.shape[dim]
    stable = stable or sizes.at_most(length, ALWAYS_STABLE) or _keeps_ties(builder, x, dim, descending)
    if not (stable and sizes.at_most(length, ALWAYS_STABLE)):
        order = _order(builder, x, dim, length, "stable" if stable else "unstable", descending)
        return _chosen(x, x.axes, dim, order.value)
    position = tuple(replace_at(x.axes, dim, checked(_rank(builder, x, dim, descending), length)))
    return tuple(
        Scattered(filled(x.shape, 0, carried.dtype), x.axes, position, carried)
        for carried in (x.value, index_value(x.axes[dim]))
    )


def _keeps_ties(builder: Builder, x: Tensor, dim: int, descending: bool) -> bool:
    """Eager's CPU kernel skips a row that is broadcast, and has a radix sort for a lone row of integers."""
    if builder.device.type != "cpu":
        return False
    if statically_known_true(builder.example_args[0].stride(dim) == 0):
        return True
    if descending or x.rank != 1 or x.dtype.is_floating_point or x.dtype == torch.bool:
        return False
    has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
    return has_fbgemm and not builder.at_most(x.shape[0], SHORTEST_BY_RADIX - 1)


@lowers(aten.topk.default)
def topk(
    builder: Builder, x: Tensor, count: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Any, ...]:
    _require_numbers(x)
    if x.rank == 0:
        return x.value, const(0, torch.int64)
    order = _order(builder, x, dim, count, "top" if sorted else "unsorted_top", largest)
    return _chosen(x, builder.axes, dim, order.at(builder.axes))


@lowers(aten.kthvalue.default)
def kth_value(builder: Builder, x: Tensor, count: Size, dim: int = -1, *_: Any) -> tuple[Tensor, ...]:
    _require_numbers(x)
    x, dim = _in_rows(x, dim)
    if not (builder.at_most(1, count) and builder.at_most(count, x.shape[dim])):
        raise CannotLower("its row has no such element")
    order = _order(builder, x, dim, count, "last")
    return _reduced(x, dim, order.at(replace_at(x.axes, dim, as_index(count - 1))))


def _median(skips_nan: bool, builder: Builder, x: Tensor, dim: int | None = None, *_: Any) -> Any:
    _require_numbers(x)
    x, dim = _in_rows(x, dim)
    axis, is_missing = x.axes[dim], is_nan(widen(x.value))
    is_short = sizes.at_most(axis.extent, LONGEST_PAIRED)
    length = index_value(axis.extent, torch.int32 if is_short else torch.int64)
    numbers = builder.reduce("add", cast(~is_missing, length.dtype), [axis])
    middle = op("shift_right", op("maximum", numbers - 1, 0), 1)
    wanted = middle if skips_nan else where(numbers < length, numbers, middle)  # the first NaN
    if is_short:
        is_wanted = op("eq", _rank(builder, x, dim), wanted)
        chosen = builder.reduce("maximum", where(is_wanted, index_value(axis, torch.int32), 0), [axis])
    else:
        order = _order(builder, x, dim, axis.extent, "stable")
        chosen = order.at(replace_at(x.axes, dim, checked(wanted, axis.extent)))
    return _reduced(x, dim, chosen)[: len(builder.results)]


lowers(aten.median.default, aten.median.dim)(lambda *args: _median(False, *args))
lowers(aten.nanmedian.default, aten.nanmedian.dim)(lambda *args: _median(True, *args))


@lowers(aten.mode.default)
def mode(builder: Builder, x: Tensor, dim: int = -1, *_: Any) -> tuple[Tensor, ...]:
    """The last element of the first longest run of equal ones, in the sorted row."""
    if x.dtype.is_floating_point:
        raise CannotLower("eager's answer for a row with a NaN follows from no order")
    if builder.device.type != "cpu":
        raise CannotLower("on a GPU, eager chooses among equal elements in another way")
    x, dim = _in_rows(x, dim)
    axis, order = x.axes[dim], _order(builder, x, dim, x.shape[dim], "unstable")
    row = Tensor(x.axes, builder.share(widen(_chosen(x, x.axes, dim, order.value)[0].value)))
    place, before = index_value(axis), axis.index - 1
    is_start = op("ne", row.value, row.at(replace_at(x.axes, dim, before), [before]))
    run = place - builder.scan("maximum", where(is_start, place, 0), axis)
    is_longest = op("eq", run, builder.reduce("maximum", run, [axis]))
    end = builder.reduce("minimum", where(is_longest, place, index_value(axis.extent)), [axis])
    return _reduced(x, dim, order.at(replace_at(x.axes, dim, checked(end, axis.extent))))


def _require_numbers(x: Tensor) -> None:
    if x.dtype == torch.bool:
        raise CannotLower("it has no numbers to compare")


@lowers(aten.searchsorted)
def search(
    builder: Builder,
    row: Tensor,
    sought: Operand,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    **_: Any,
) -> Value:
    """A binary search, step for step as in eager."""
    if row.rank == 0 or (side == "left" and right) or side not in (None, "left", "right"):
        raise CannotLower("its arguments do not fit")
    batch, length = builder.axes[: row.rank - 1], row.shape[-1]
    if row.rank > 1:
        builder.require_shape(builder.result.shape[:-1], row.shape[:-1])
    if sorter is not None:
        builder.require_shape(sorter.shape, row.shape)
        if sorter.dtype != torch.int64:
            raise CannotLower(f"its sorter is {sorter.dtype}")
    dtype = common_type(builder.example_args[:2])
    key = widen(builder.element(sought, dtype))
    low, high = const(0, torch.int64), index_value(length)
    if sorter is not None:  # eager checks all of it, not only what the search meets
        strays = (sorter.value < 0) | (sorter.value >= high)
        found = builder.reduce("maximum", widen(strays), sorter.axes)
        low = required(low, op("eq", found, 0), Requirement.SORTER)
    for _step in range(_bit_length(builder, length)):
        middle = op("shift_right", low + high, 1)
        place = checked(op("minimum", middle, index_value(length - 1)), length)
        place = place if sorter is None else checked(sorter.at([*batch, place]), length)
        met = widen(cast(row.at([*batch, place]), dtype))
        goes_left = (met > key if right or side == "right" else met >= key) | (low >= high)
        low, high = where(goes_left, low, middle + 1), where(goes_left, middle, high)
    return low


@lowers(aten.bucketize)
def bucketize(builder: Builder, x: Operand, boundaries: Tensor, **options: Any) -> Value:
    builder.require_shape(boundaries.shape, boundaries.shape[:1] or [1])
    return search(builder, boundaries, x, **options)


def _bit_length(builder: Builder, length: Size) -> int:
    """The bits of a length. A symbolic length's are rounded up, so that one graph serves many lengths."""
    if isinstance(length, int):
        return length.bit_length()
    return next(bits for bits in (8, 16, 32, 63) if builder.at_most(length, 2**bits - 1))


def run_numbers(builder: Builder, starts: Tensor, length: Size) -> Value:
    """How many of the runs have started, at each point of an axis `i0` of this length."""
    axis, room = Axis("i0", length), sizes.normal(length + 1)
    marks = occurrences(builder, [room], starts.axes, checked(starts.value, room))
    return builder.scan("add", marks.at([axis]), axis)


@lowers(aten.repeat_interleave.Tensor)
def repeat_positions(builder: Builder, repeats: Tensor, output_size: Size | None = None) -> Value:
    is_given, (output_size,) = output_size is not None, builder.result.shape
    if repeats.rank != 1 or repeats.is_empty:
        raise CannotLower("its shapes do not fit")
    count = cast(repeats.value, torch.int64)
    if not is_given:
        total = builder.reduce("add", required(count, count >= 0, Requirement.REPEATS), repeats.axes)
        builder.measure(total, output_size)
    counts = checking([checked(count, sizes.normal(output_size + 1))], count)
    ends = Tensor(repeats.axes, builder.scan("add", counts, *repeats.axes))
    return index_value(checked(run_numbers(builder, ends, output_size), repeats.shape[0]))

"""Sorting short rows, and searching sorted ones.

`topk`, `kthvalue` and `mode` stay in PyTorch: which of equal elements it picks follows from no rule.
"""

from typing import Any

import torch

from fuseline.errors import Requirement
from fuseline.ir import sizes
from fuseline.ir.index import Axis
from fuseline.ir.sizes import Size
from fuseline.ir.values import Value, cast, checking, const, index_value, op, where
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


@lowers(aten.sort.default, aten.sort.stable)
def sort(
    builder: Builder, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Any, ...]:
    if x.rank == 0 or x.shape[dim] == 1:
        return x.value, const(0, torch.int64)
    if not stable and not builder.at_most(x.shape[dim], ALWAYS_STABLE):
        raise CannotLower(f"without stable=True, eager orders ties by no rule in rows past {ALWAYS_STABLE}")
    position = tuple(replace_at(x.axes, dim, checked(_rank(builder, x, dim, descending), x.shape[dim])))
    return tuple(
        Scattered(filled(x.shape, 0, carried.dtype), x.axes, position, carried)
        for carried in (x.value, index_value(x.axes[dim]))
    )


def _median(skips_nan: bool, builder: Builder, x: Tensor, dim: int | None = None, *_: Any) -> Any:
    if x.dtype == torch.bool:
        raise CannotLower("it has no numbers to compare")
    x, dim = (flattened(x), 0) if dim is None or x.rank == 0 else (x, dim)
    axis, rank, is_missing = x.axes[dim], _rank(builder, x, dim), is_nan(widen(x.value))
    length = index_value(axis.extent, torch.int32)
    numbers = builder.reduce("add", cast(~is_missing, torch.int32), [axis])
    middle = op("shift_right", op("maximum", numbers - 1, 0), 1)
    wanted = middle if skips_nan else where(numbers < length, numbers, middle)  # the first NaN
    chosen = builder.reduce(
        "maximum", where(op("eq", rank, wanted), index_value(axis, torch.int32), 0), [axis]
    )
    results = (x.at(replace_at(x.axes, dim, checked(chosen, axis.extent))), chosen)
    return tuple(without(x, [axis], result) for result in results[: len(builder.results)])


lowers(aten.median.default, aten.median.dim)(lambda *args: _median(False, *args))
lowers(aten.nanmedian.default, aten.nanmedian.dim)(lambda *args: _median(True, *args))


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
def repeat_positions(builder: Builder, repeats: Tensor, **_: Any) -> Value:
    (output_size,) = builder.result.shape
    if repeats.rank != 1 or repeats.is_empty:
        raise CannotLower("its shapes do not fit")
    count = cast(repeats.value, torch.int64)
    counts = checking([checked(count, sizes.normal(output_size + 1))], count)
    ends = Tensor(repeats.axes, builder.scan("add", counts, *repeats.axes))
    return index_value(checked(run_numbers(builder, ends, output_size), repeats.shape[0]))

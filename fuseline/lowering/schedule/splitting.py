"""Splits a long reduction on the CPU into partial results and their combination.

    before:  total = sum(x[j] for j < 65536)
    after:   partial[chunk] = sum(x[8192 * chunk + step] for step < 8192)
             total = sum(partial[chunk] for chunk < 8)

The chunks are fixed by the shape, so the result does not depend on the number of threads. A GPU's
reductions are split after fusion, in `codegen/triton/chunks.py`, where each call's sizes can decide.
"""

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.index import Axis, as_index, flat_index, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.ragged import ragged_bounds
from fuseline.ir.rewrite import at, can_fault
from fuseline.ir.scalar_ops import identity
from fuseline.ir.values import Reduce, at_least_zero, load, where
from fuseline.lowering.schedule.loops import tidy
from fuseline.target import Target

ENOUGH_ROWS = 8  # to keep threads busy
LONG_ROW, ROW_CHUNK = 1 << 16, 1 << 13
LONG_COLUMN, COLUMN_CHUNK = 1 << 11, 1 << 7  # a column is read with a stride, so a chunk must stay in cache
NARROW, LONG_NARROW_COLUMN = 1 << 10, 1 << 9  # threads do better to share out the rows of a narrow table


def split_reduction(nest: Nest, target: Target) -> list[Nest]:
    """The nest itself, or the nest of its partial results and the nest that combines them."""
    if len(nest.row_stores) != 1 or not isinstance(nest.row_stores[0].value, Reduce):
        return [nest]
    if not target.is_cpu(nest.row_stores[0].buffer.device) or ragged_bounds(nest.row_stores[0].value):
        return [nest]
    length = volume(nest.inner)
    is_few_rows = sizes.at_most(volume(nest.outer), ENOUGH_ROWS - 1)
    is_narrow_sum = nest.row_stores[0].value.combiner == "add" and sizes.at_most(volume(nest.outer), NARROW)
    is_long = sizes.estimate(length) >= (LONG_NARROW_COLUMN if is_narrow_sum else LONG_COLUMN)
    if not is_long and (isinstance(length, int) or not is_few_rows):
        return [nest]
    if runs_down_columns(nest):
        return _split(tidy(nest), COLUMN_CHUNK)
    if is_few_rows and not sizes.at_most(length, LONG_ROW - 1):
        return _split(tidy(nest), ROW_CHUNK)
    return [nest]


def runs_down_columns(nest: Nest) -> bool:
    """Whether a reduction's neighbours in memory belong to different results."""
    tidied = tidy(nest)
    streamed = [source for source in tidied.loads if not source.axes.isdisjoint(tidied.outer)]
    across, down = (
        {source.address.coefficient(axis) for source in streamed for axis in axes}
        for axes in (tidied.outer, tidied.inner)
    )
    return 1 in across and 1 not in down and sizes.estimate(volume(nest.outer)) >= ENOUGH_ROWS


def _split(nest: Nest, points_in_chunk: int) -> list[Nest]:
    (store,) = nest.row_stores
    reduction = store.value
    assert isinstance(reduction, Reduce)
    axis = _axis_to_split(nest.inner)
    others = tuple(other for other in nest.inner if other is not axis)
    wanted = max(1, points_in_chunk // sizes.estimate(volume(nest.inner[nest.inner.index(axis) + 1 :])))
    factor = sizes.constant_factor(axis.extent)
    length = next((length for length in range(wanted, wanted // 4, -1) if factor % length == 0), wanted)
    chunk, step = Axis("chunk", sizes.rounded_up_quotient(axis.extent, length)), Axis("step", length)
    position = chunk.index * length + step.index
    room = as_index(axis.extent - 1) - position
    if chunk.extent == 1 or (not room.is_nonnegative and can_fault([reduction.body])):
        return [nest]
    body = where(
        at_least_zero(room),
        at(reduction.body, [axis], [position], [room]),
        identity(reduction.combiner, reduction.dtype),
    )
    inner = tuple(step if old is axis else old for old in nest.inner if old in others or length > 1)

    outer = (chunk, *nest.outer)
    partials = contiguous(
        f"{store.buffer.name}_partial", reduction.dtype, [volume(outer)], store.buffer.device
    )
    address = flat_index(outer)
    partial = Reduce(reduction.dtype, reduction.combiner, inner, body)
    total = Reduce(reduction.dtype, reduction.combiner, (chunk,), load(partials, [address]))
    return [
        Nest(outer, inner, (), (Store(partials, address, partial, None),)),
        Nest(nest.outer, (chunk,), (), (Store(store.buffer, store.address, total, None),)),
    ]


def _axis_to_split(inner: tuple[Axis, ...]) -> Axis:
    """The outermost axis that is long enough to share out, or else the longest."""
    longest = max(inner, key=lambda axis: sizes.estimate(axis.extent))
    return next((axis for axis in inner if sizes.estimate(axis.extent) >= ENOUGH_ROWS), longest)

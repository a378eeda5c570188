"""Turns a sum down columns into partial sums of each thread, which a kernel that reads its terms can keep.

    before:  for column: total[column] = sum(x[row, column] for row)
    after:   for row, column: sums[this thread, column] += x[row, column]
             for column: total[column] = sum(sums[thread, column] for thread)

So a bias's gradient, or batch norm's statistics, take no pass of their own. Which thread adds which terms
may vary. They are added in float64 and rounded once, so that almost never changes a result.
"""

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.index import Axis, flat_index, volume
from fuseline.ir.kernels import PARTIAL_SUM, THREADS, Nest, Store
from fuseline.ir.ragged import ragged_bounds
from fuseline.ir.values import Reduce, cast, load
from fuseline.lowering.schedule.splitting import runs_down_columns
from fuseline.target import Target

FEWEST_ROWS, MOST_COLUMNS = 32, 1 << 14
LINE = 16  # sums; a spare line ends each thread's, so that a whole vector fits at any column


def as_partial_sums(nest: Nest, target: Target) -> tuple[Nest, Nest] | None:
    """The nest that adds each term to its thread's sums, and the nest that adds up the threads."""
    if len(nest.row_stores) != 1 or not isinstance(total := nest.row_stores[0].value, Reduce):
        return None
    (store,), columns = nest.row_stores, volume(nest.outer)
    if not (
        total.combiner == "add"
        and total.dtype.is_floating_point
        and target.is_cpu(store.buffer.device)
        and all(load.dtype != torch.float64 for load in nest.loads)
        and sizes.estimate(volume(nest.inner)) >= FEWEST_ROWS
        and sizes.estimate(columns) <= MOST_COLUMNS
        and not ragged_bounds(total)
        and runs_down_columns(nest)
    ):
        return None
    width, thread = (sizes.rounded_up_quotient(columns, LINE) + 1) * LINE, Axis("thread", THREADS)
    name, device = f"{store.buffer.name}_partial_sums", store.buffer.device
    sums = contiguous(name, torch.float64, [sizes.normal(THREADS * width)], device)
    column = flat_index(nest.outer)
    merged = Reduce(torch.float64, "add", (thread,), load(sums, [thread.index * width + column]))
    return (
        Nest(nest.inner + nest.outer, (), (), (Store(sums, column, total.body, PARTIAL_SUM),)),
        Nest(
            nest.outer, (thread,), (), (Store(store.buffer, store.address, cast(merged, total.dtype), None),)
        ),
    )

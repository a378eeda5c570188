"""Keeps a GPU busy when there are few rows, as in decoding.

Heads that share their keys become rows of one tile. The keys are cut into chunks, each for a program of
its own, and a second kernel combines the chunks' results.
"""

import math
from dataclasses import dataclass

from fuseline.codegen.triton.attention.kernel import Span
from fuseline.codegen.triton.attention.terms import sharing_keys, store_to, with_head_groups
from fuseline.codegen.triton.candidates import Writer
from fuseline.ir import sizes
from fuseline.ir.index import Axis, as_one, volume
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.sizes import Size, rounded_up_quotient
from fuseline.ir.values import Attend, Load, Reduce, Value, const, index_value, op, where
from fuseline.target import Gpu

FEW_ROWS = 64
PROGRAMS_PER_MULTIPROCESSOR = 2
# A chunk is a multiple of this many keys, and so of every tile. Many rows have more results to combine.
CHUNK_FOR_FEW_ROWS, CHUNK_FOR_MANY_ROWS = 128, 1024


@dataclass(frozen=True)
class Split:
    chunks: Nest  # attention to one chunk of the keys; the chunk is its first axis
    span: Span  # the keys of that chunk
    combination: Nest


def with_packed_rows(nest: Nest) -> Nest:
    """Joins few rows with the heads that share their keys, which are then read once for all of them."""
    grouped = with_head_groups(nest)
    *batch, row, column = grouped.outer
    group = [axis for axis in sharing_keys(grouped) if isinstance(axis.extent, int)]
    if not group or not sizes.at_most(row.extent, FEW_ROWS):
        return nest
    rows, moves = as_one("rows", [*group, row])
    return grouped.rewritten(
        (*(axis for axis in batch if axis not in group), rows, column), nest.inner, moves
    )


def chunk_count(nest: Nest, gpu: Gpu) -> Size:
    """It is 1 where the rows alone give enough programs, or the keys are few."""
    return rounded_up_quotient(nest.inner[0].extent, _chunk_length(nest, gpu))


def split_keys(writer: Writer, nest: Nest) -> Split:
    attend, length = nest.attends[0], _chunk_length(nest, writer.gpu)
    chunk, one = Axis("chunk", chunk_count(nest, writer.gpu)), const(1, attend.dtype)
    stores = []

    def stored(kind: str, factor: Value, value: Value, axes: tuple[Axis, ...]) -> Load:
        element = writer.table(f"chunk_{kind}", attend.dtype, (chunk, *axes))
        part = Attend(attend.dtype, kind, attend.over, attend.score, factor, value)
        stores.append(store_to(element, part))
        return element

    def combined(combiner: str, term: Value) -> Value:
        return Reduce(attend.dtype, combiner, (chunk,), term)

    peaks, totals = (stored(kind, one, one, nest.outer[:-1]) for kind in ("peak", "total"))
    peak = combined("maximum", where(op("eq", totals, 0), -math.inf, peaks))
    peak = where(op("eq", peak, -math.inf), 0, peak)
    shares = where(op("eq", totals, 0), 0, totals * op("exp", peaks - peak))
    total = combined("add", shares)
    results = {"peak": peak, "total": total}
    if not attend.is_statistic:
        weighted = combined("add", shares * stored("safe_softmax", attend.factor, attend.value, nest.outer))
        results["softmax"] = weighted / total
        results["safe_softmax"] = weighted / where(op("eq", total, 0), 1, total)
    rewriter = Rewriter(done={node: results[node.kind] for node in nest.attends})
    outer = tuple(axis for axis in nest.outer if axis.extent != 1)
    return Split(
        Nest((chunk, *nest.outer), nest.inner, (), tuple(stores)),
        Span((index_value(chunk.index * length),), (index_value(chunk.index * length + length),)),
        Nest(outer, (chunk,), (), tuple(store.rewritten(rewriter) for store in nest.stores)),
    )


def _chunk_length(nest: Nest, gpu: Gpu) -> Size:
    *batch, row, _ = nest.outer
    unit = CHUNK_FOR_FEW_ROWS if sizes.at_most(row.extent, FEW_ROWS) else CHUNK_FOR_MANY_ROWS
    keys = volume(batch) * rounded_up_quotient(row.extent, FEW_ROWS) * nest.inner[0].extent
    programs = PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors
    return sizes.normal(unit * rounded_up_quotient(keys, unit * programs))

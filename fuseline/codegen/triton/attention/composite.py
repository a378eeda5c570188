"""Attention as cuBLAS's products with a softmax kernel between them.

It stores the scores and the weights, for one tile of rows at a time. The softmax kernel computes any formula,
and for dropout it draws the same bits as the fused kernels of both passes do.
"""

import math
from collections.abc import Sequence

from fuseline.codegen.triton.attention.epilogues import epilogue
from fuseline.codegen.triton.attention.terms import store_to, summed_operand, used_type
from fuseline.codegen.triton.candidates import Writer
from fuseline.codegen.triton.library import library_candidates
from fuseline.ir import sizes
from fuseline.ir.index import Axis, volume
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.sizes import rounded_up_quotient
from fuseline.ir.values import Attend, Contract, Reduce, Value, cast, const, op, where
from fuseline.plan.triton import FIRST_ROW, Step

# The fused kernel needs no memory for scores, and a model that fits with it must fit with this too.
# A tile passes this by less than one row of each matrix.
TILE_BYTES = 256 << 20


def composite_steps(writer: Writer, name: str, nests: Sequence[Nest]) -> list[Step]:
    most_scores = TILE_BYTES // sum(map(_bytes_per_score, nests))
    parts = (_in_tiles(writer, f"{name}_part{at}", nest, most_scores) for at, nest in enumerate(nests))
    return [step for part in parts for step in part]


def _bytes_per_score(nest: Nest) -> int:
    weights = (summed_operand(attend, nest) for attend in nest.attends if not attend.is_statistic)
    scores = sum(used_type(dot, nest).itemsize for dot in nest.contracts)
    return scores + sum(weight.dtype.itemsize for weight in weights)


def _in_tiles(writer: Writer, name: str, nest: Nest, most_scores: int) -> list[Step]:
    """Tiles may overlap, so they only fill temporaries. An epilogue then makes the nest's stores once."""
    *batch, row, column = nest.outer
    results = {
        node: writer.table(node.kind, used_type(node, nest), nest.outer[: -1 if node.is_statistic else None])
        for node in nest.attends
    }
    stores = tuple(store_to(result, cast(node, result.dtype)) for node, result in results.items())
    whole = Nest(nest.outer, nest.inner, (), stores)
    tiles = rounded_up_quotient(row.extent, rounded_up_quotient(most_scores, volume((*batch, *nest.inner))))
    if tiles == 1:
        steps = _tile_steps(writer, name, whole)
    else:
        tile_row = Axis(row.name, rounded_up_quotient(row.extent, tiles))
        moves = {row: tile_row.index + sizes.symbol(FIRST_ROW, nonnegative=True)}
        tile = whole.rewritten((*batch, tile_row, column), nest.inner, moves)
        steps = writer.row_loop(row.extent, tile_row.extent, _tile_steps(writer, name, tile))
    return [*steps, epilogue(writer, f"{name}_epilogue", nest, results)]


def _tile_steps(writer: Writer, name: str, nest: Nest) -> list[Step]:
    """Each of the nest's stores is one sum or one statistic, perhaps rounded."""
    rows, (key,), attend = nest.outer[:-1], nest.inner, nest.attends[0]
    steps: list[Step] = []
    from_scores = Rewriter()
    for position, dot in enumerate(nest.contracts):
        scores = writer.table("scores", used_type(dot, nest), (*rows, key))
        product = cast(Contract(dot.dtype, dot.over, dot.left, dot.right), scores.dtype)
        product_nest = Nest((*rows, key), dot.over, (), (store_to(scores, product),))
        steps += _multiplied(writer, f"{name}_scores{position}", product_nest)
        from_scores.done[dot] = cast(scores, dot.dtype)

    weights, statistics = _softmax(attend.kind, from_scores.value(attend.score), key)
    weight_stores, statistic_stores, sum_stores = [], [], []
    for store in nest.stores:
        node = store.value if isinstance(store.value, Attend) else store.value.operands[0]
        assert isinstance(node, Attend)
        if node.is_statistic:
            statistic_stores.append(store.replaced(value=cast(statistics[node.kind], store.buffer.dtype)))
            continue
        stored = writer.table("weights", summed_operand(node, nest).dtype, (*rows, key))
        weighted = (
            weights if node.factor is const(1, node.dtype) else weights * from_scores.value(node.factor)
        )
        weight_stores.append(store_to(stored, cast(weighted, stored.dtype)))
        total = Contract(node.dtype, (key,), cast(stored, node.dtype), node.value)
        sum_stores.append(store.replaced(value=cast(total, store.buffer.dtype)))
    softmax = Nest(
        tuple(axis for axis in rows if axis.extent != 1),
        (key,),
        tuple(weight_stores),
        tuple(statistic_stores),
    )
    steps.append(writer.loops(f"{name}_weights", softmax))
    if sum_stores:
        steps += _multiplied(writer, f"{name}_sums", Nest(nest.outer, nest.inner, (), tuple(sum_stores)))
    return steps


def _softmax(kind: str, score: Value, key: Axis) -> tuple[Value, dict[str, Value]]:
    """The weights, and the statistics of a row by their kinds."""
    if kind == "exp":
        return op("exp", score), {}
    peak: Value = Reduce(score.dtype, "maximum", (key,), score)
    peak = where(op("eq", peak, -math.inf), 0, peak)
    total = Reduce(score.dtype, "add", (key,), op("exp", score - peak))
    divisor = total if kind == "softmax" else where(op("eq", total, 0), 1, total)
    return op("exp", score - peak) * (1 / divisor), {"peak": peak, "total": total}


def _multiplied(writer: Writer, name: str, nest: Nest) -> list[Step]:
    return list(library_candidates(writer, name, nest)[0].steps)

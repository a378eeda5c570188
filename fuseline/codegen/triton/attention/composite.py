"""Attention as cuBLAS's products with a softmax kernel between them. It stores the scores and the weights."""

import math

from fuseline.codegen.triton.attention.terms import store_to, summed_operand, used_type
from fuseline.codegen.triton.candidates import Step, Writer
from fuseline.codegen.triton.library import library_candidates
from fuseline.ir import sizes
from fuseline.ir.index import Axis, volume
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter
from fuseline.ir.values import Contract, Reduce, Value, cast, const, op, where

# The fused kernel needs no memory for scores, and a model that fits with it must fit with this too.
MOST_BYTES = 256 << 20


def stored_bytes(nest: Nest) -> sizes.Size:
    scores = sum(used_type(dot, nest).itemsize for dot in nest.contracts)
    weights = sum(
        summed_operand(attend, nest).dtype.itemsize for attend in nest.attends if not attend.is_statistic
    )
    return sizes.normal(volume((*nest.outer[:-1], *nest.inner)) * (scores + weights))


def composite_steps(writer: Writer, name: str, nest: Nest) -> list[Step]:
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
    element_stores, row_stores, results = [], [], Rewriter()
    for node in nest.attends:
        if node.is_statistic:
            results.done[node] = statistic = writer.table(node.kind, node.dtype, rows)
            row_stores.append(store_to(statistic, statistics[node.kind]))
            continue
        stored = writer.table("weights", summed_operand(node, nest).dtype, (*rows, key))
        weighted = (
            weights if node.factor is const(1, node.dtype) else weights * from_scores.value(node.factor)
        )
        element_stores.append(store_to(stored, cast(weighted, stored.dtype)))
        results.done[node] = Contract(node.dtype, (key,), cast(stored, node.dtype), node.value)
    softmax = Nest(
        tuple(axis for axis in rows if axis.extent != 1), (key,), tuple(element_stores), tuple(row_stores)
    )
    steps.append(writer.loops(f"{name}_weights", softmax))

    sums = Nest(nest.outer, nest.inner, (), tuple(store.rewritten(results) for store in nest.stores))
    if not sums.contracts:
        return [*steps, writer.pointwise(f"{name}_epilogue", sums.outer, sums.stores)]
    return steps + _multiplied(writer, f"{name}_sums", sums)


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

"""Turns masks into bounds on the loop over the keys.

Eager's kernels skip blocks only for `is_causal`. Under any other mask they multiply every key and value,
so a NaN or an infinity there reaches the result. Those masks therefore need a kernel that first looks for
such elements. Where it finds one, nothing is skipped.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce

import torch

from fuseline.codegen.triton.attention.kernel import Alarm, Span
from fuseline.codegen.triton.attention.terms import (
    causal_test,
    key_operands,
    row_operands,
    store_to,
    unnormalized,
)
from fuseline.codegen.triton.candidates import Writer
from fuseline.ir import sizes
from fuseline.ir.attention import MASKING_BIAS, Visibility, visibility
from fuseline.ir.index import Axis
from fuseline.ir.kernels import Nest
from fuseline.ir.rewrite import Rewriter, at
from fuseline.ir.scalar_ops import widened
from fuseline.ir.sizes import Size
from fuseline.ir.values import Reduce, Value, cast, index_value, op, where
from fuseline.plan.triton import Step

# With fewer scores in a matrix, the kernels that come first would cost more than skipping saves.
FEWEST_SCORES_BY_POSITION, FEWEST_SCORES_BY_DATA = 256**2, 1024**2
FEWEST_ROWS = 65  # a single block of rows reads the keys once, as the search for NaNs would


def causal_span(nest: Nest) -> Span:
    """The keys that `is_causal` leaves."""
    (key,), test = nest.inner, causal_test(nest.attends[0])
    if test is None:
        return Span()
    if test.coefficient(key) == 1:
        return Span(starts=(index_value(key.index - test),))
    return Span(ends=(index_value(key.index + test + 1),))


def gain_from_skipping(nest: Nest) -> Size:
    """A size that is negative where a mask other than `is_causal` is not worth skipping."""
    row, (key,), visible = nest.outer[-2], nest.inner, _visibility(nest)
    if causal_test(nest.attends[0]) or any(
        sizes.at_most(axis.extent + 1, FEWEST_ROWS) for axis in (row, key)
    ):
        return -1
    if visible.starts or visible.ends:
        return sizes.normal(row.extent * key.extent - FEWEST_SCORES_BY_POSITION)
    if visible.ceiling and visible.ceiling.axes >= {row, key}:
        return sizes.normal(row.extent * key.extent - FEWEST_SCORES_BY_DATA)
    return -1


def visible_span(writer: Writer, name: str, nest: Nest) -> tuple[list[Step], Span]:
    """The keys that the mask leaves to each row. If positions do not say, a kernel reads the mask first."""
    visible = _visibility(nest)
    if visible.starts or visible.ends or visible.ceiling is None:
        return [], Span(visible.starts, visible.ends)
    # A finite bias hides a key only behind other keys, and a gradient's weights are normalized already.
    is_gradient = nest.attends[0].kind == "exp"
    is_hidden = visible.ceiling <= (-math.inf if is_gradient else MASKING_BIAS)
    (key,), axes = nest.inner, tuple(axis for axis in nest.outer if axis in is_hidden.axes)
    position, count = index_value(key, torch.int32), index_value(key.extent, torch.int32)
    start: Value = Reduce(torch.int32, "minimum", (key,), where(is_hidden, count, position))
    end: Value = Reduce(torch.int32, "maximum", (key,), where(is_hidden, 0, position + 1))
    if not is_gradient:
        start, end = where(op("eq", end, 0), 0, start), where(op("eq", end, 0), count, end)
    starts, ends = (writer.table(role, torch.int32, axes) for role in ("starts", "ends"))
    stores = (store_to(starts, start), store_to(ends, end))
    return [writer.loops(f"{name}_bounds", Nest(axes, (key,), (), stores))], Span((starts,), (ends,))


def find_non_finite(writer: Writer, name: str, nests: Sequence[Nest]) -> tuple[list[Step], tuple[Alarm, ...]]:
    """Flags each position at which an operand is not finite. The nests have the same batch axes."""
    by_shape: dict[tuple[Axis, Axis], dict[Value, None]] = defaultdict(dict)
    for nest in nests:
        for operand, along, across in _operands(nest):
            position, width = Axis("position", along.extent), Axis("width", across.extent)
            by_shape[position, width][at(operand, [along, across], [position.index, width.index])] = None
    steps: list[Step] = []
    alarms = []
    for (position, width), matrices in by_shape.items():
        is_bad = reduce(operator.or_, map(is_not_finite, matrices))
        axes = tuple(axis for axis in (*nests[0].outer[:-2], position) if axis in is_bad.axes)
        flags = writer.table("non_finite", torch.int32, axes)
        store = store_to(flags, Reduce(torch.int32, "maximum", (width,), cast(is_bad, torch.int32)))
        steps.append(writer.loops(f"{name}_check{len(steps)}", Nest(axes, (width,), (), (store,))))
        alarms.append(Alarm(op("ne", flags, 0), position))
    return steps, tuple(alarms)


def is_not_finite(value: Value) -> Value:
    return ~(op("abs", cast(value, widened(value.dtype))) < math.inf)


def _operands(nest: Nest) -> Iterator[tuple[Value, Axis, Axis]]:
    """Each matrix that the nest multiplies, and each saved statistic, with its two axes."""
    row, (key,) = nest.outer[-2], nest.inner
    yield from ((operand, row, width) for operand, width in row_operands(nest))
    yield from ((operand, key, width) for operand, width in key_operands(nest))
    for statistic in unnormalized(nest.attends[0])[1]:
        yield statistic, key if key in statistic.axes else row, nest.contracts[0].over[0]


def _visibility(nest: Nest) -> Visibility:
    """Without the saved statistics, the mask does not vary with the head unless it did so in the model."""
    attend = nest.attends[0]
    rewriter = Rewriter(done={attend.score: unnormalized(attend)[0]})
    return visibility(
        Nest(nest.outer, nest.inner, (), tuple(store.rewritten(rewriter) for store in nest.stores))
    )

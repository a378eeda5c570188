"""Attention as a call of PyTorch's flash, memory-efficient or cuDNN kernel.

Prologue kernels write out the operands that are not strided tensors, and an epilogue makes the stores.
PyTorch gives one log-sum-exp for each row. It stands as the row's peak, with a total of 1.
It loses the total of a row that a finite mask hides wholly, so the epilogues of both passes redo such rows.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch

from fuseline.codegen.triton.attention.epilogues import epilogue
from fuseline.codegen.triton.attention.formula import HIDING_FILL, Formula, NotExpressible, read_formula
from fuseline.codegen.triton.attention.kernel import Alarm
from fuseline.codegen.triton.attention.skipping import is_not_finite
from fuseline.codegen.triton.attention.terms import (
    causal_test,
    has_dot,
    sharing_keys,
    summed_operand,
    unnormalized,
    with_head_groups,
)
from fuseline.codegen.triton.candidates import Writer, is_strided, view
from fuseline.codegen.triton.dots import exactly_as, operands
from fuseline.ir import sizes
from fuseline.ir.buffers import coordinates, nesting_order
from fuseline.ir.index import Axis, Index, as_index, as_one, flat_index, volume
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import at, walk
from fuseline.ir.values import (
    Aggregate,
    Attend,
    Dot,
    IndexValue,
    Load,
    Op,
    Reduce,
    Value,
    const,
    op,
    where,
)
from fuseline.plan.triton import LibraryCall, Step, View

ROW_ALIGNMENT = 8  # elements, of a bias
_DROPOUT = "PyTorch's kernels would draw other bits for dropout than the other pass does"


def forward_steps(writer: Writer, name: str, nest: Nest) -> list[Step]:
    """Raises NotExpressible."""
    nest, key_head = _with_batch_and_heads(nest, keeps_groups=True)
    (batch, head, row, column), (key,), attend = nest.outer, nest.inner, nest.attends[0]
    if attend.is_statistic:
        raise NotExpressible("only the statistics of the scores are used")
    if attend.factor is not const(1, attend.dtype):
        raise NotExpressible(_DROPOUT)
    formula = read_formula(attend.score)
    (depth,) = formula.dot.over
    # Attention that is written out differs from PyTorch's in rows that are wholly masked or not finite.
    is_written_out = attend.kind == "softmax" or (formula.selects and causal_test(attend) is None)
    # The check finds values that a causal kernel skips in the last row, which must see them all.
    may_be_causal = not is_written_out or sizes.at_most(key.extent, row.extent)
    call = _Call(
        writer, name, formula, _Frame(batch, head, row, key), summed_operand(attend, nest), may_be_causal
    )

    def of_keys(value: Value, width: Axis) -> View:
        group = sizes.exact_quotient(head.extent, key_head.extent)
        return call.operand(at(value, [head], [key_head.index * group]), (batch, key_head, key, width))

    query = call.operand(formula.dot.left, (batch, head, row, depth))
    arguments = (query, of_keys(formula.dot.right, depth), of_keys(attend.value, column), call.bias())
    results = [call.result(formula.dot.left, nest.outer)]
    is_checked = is_written_out or formula.may_mask_finitely
    if is_checked or len(nest.attends) > 1:
        results.append(writer.table("log_sum", torch.float32, (batch, head, row)))
    views = [
        view(element.buffer, element.address, axes)
        for element, axes in zip(results, (nest.outer, nest.outer[:-1]), strict=False)
    ]
    steps = call.steps("attention", arguments, views, with_log_sum=len(results) > 1)
    result, log_sum = results[0], results[-1]
    peak = where(op("eq", log_sum, -math.inf), 0, log_sum)
    statistics = {"peak": peak, "total": const(1, attend.dtype)}
    known = {node: statistics.get(node.kind, result) for node in nest.attends}
    alarms = _doubts(nest, result, log_sum, is_written_out and call.is_causal) if is_checked else ()
    return [*steps, epilogue(writer, f"{name}_epilogue", nest, known, alarms)]


def backward_steps(
    writer: Writer, name: str, row_means: Nest | None, nests: Sequence[Nest], storing_means: Sequence[Step]
) -> list[Step]:
    """`row_means` sums the result times its gradient. PyTorch does that itself, but an epilogue that redoes
    rows needs the steps that store those sums. Raises NotExpressible.
    """
    if any(isinstance(value, Op) and value.name == "random_bits" for value in walk(nests[0].attends)):
        raise NotExpressible(_DROPOUT)
    nests = [_with_batch_and_heads(nest, keeps_groups=False)[0] for nest in nests]
    source = next(
        ((nest, attend) for nest in nests for attend in nest.attends if has_dot(attend.factor)), None
    )
    if source is None or row_means is None or volume((source[0].outer[-2], *source[0].inner)) == 1:
        raise NotExpressible("the kernel does not read all that PyTorch's backward pass needs")
    nest, attend = source
    score, statistics = unnormalized(attend)
    formula, is_transposed = read_formula(score), _is_transposed(nest)
    order = slice(None, None, -1 if is_transposed else 1)
    frame = _Frame(*nest.outer[:2], *[nest.outer[2], *nest.inner][order])
    match attend.factor:
        case Op(name="mul", args=(Op(name="sub", args=(Dot() as of_weights, Load() as mean)), _)):
            (depth,), (width,) = formula.dot.over, of_weights.over
        case _:
            raise NotExpressible("the gradient of the weights has another form")
    (query, key), (gradient, value) = formula.dot.operands[order], of_weights.operands[order]
    call = _Call(writer, name, formula, frame, summed_operand(attend, nest), may_be_causal=True)
    by_query, by_key = (frame.batch, frame.head, frame.query), (frame.batch, frame.head, frame.key)
    log_sum = reduce(operator.add, statistics)
    arguments = (
        call.operand(query, (*by_query, depth)),
        call.operand(key, (*by_key, depth)),
        call.operand(value, (*by_key, width)),
        call.bias(),
        call.operand(_forward_result(row_means, mean, width), (*by_query, width)),
        call.operand(gradient, (*by_query, width)),
        call.operand(log_sum, by_query, torch.float32),
    )
    shapes = ((*by_query, depth), (*by_key, depth), (*by_key, width))
    results = [call.result(like, axes) for like, axes in zip((query, key, value), shapes, strict=True)]
    views = [
        view(element.buffer, element.address, axes) for element, axes in zip(results, shapes, strict=True)
    ]
    steps = call.steps("attention_backward", arguments, views)
    steps += storing_means if formula.may_mask_finitely else []
    for position, nest in enumerate(nests):
        known: dict[Attend, Value] = {}
        queries = nest.inner[0] if _is_transposed(nest) else nest.outer[2]
        for attend in nest.attends:
            which = 0 if not _is_transposed(nest) else 1 if has_dot(attend.factor) else 2
            # Two backward passes of one model can meet in a kernel, and even in a nest.
            own = {*unnormalized(attend)[1], attend.value, *walk([attend.factor])}
            wanted = [*statistics, mean if which < 2 else at(gradient, [width], [nest.outer[3].index])]
            if not own.issuperset(at(value, [frame.query], [queries.index]) for value in wanted):
                raise NotExpressible("the kernel holds the gradients of several attentions")
            known[attend] = at(results[which], shapes[which], [axis.index for axis in nest.outer])
        along = Axis("position", queries.extent) if _is_transposed(nest) else queries
        is_masked = at(log_sum, [frame.query], [along.index]) < HIDING_FILL / 2
        alarms = [Alarm(is_masked, along)] if formula.may_mask_finitely else []
        steps.append(epilogue(writer, f"{name}_epilogue{position}", nest, known, alarms))
    return steps


@dataclass(frozen=True)
class _Frame:
    """The axes of the scores, in PyTorch's order."""

    batch: Axis
    head: Axis
    query: Axis
    key: Axis


class _Call:
    """Gathers one call's operands, with the prologues that they need."""

    def __init__(
        self, writer: Writer, name: str, formula: Formula, frame: _Frame, values: Value, may_be_causal: bool
    ) -> None:
        self.writer, self.name, self.frame = writer, name, frame
        self.prologues: list[Step] = []
        self.dtype = values.dtype if values.dtype == operands(formula.dot)[0].dtype else formula.dot.dtype
        if self.dtype == torch.float64:
            raise NotExpressible("PyTorch's fused kernels do not take float64")
        is_diagonal = formula.visible and _as_test(formula.visible) is frame.query.index - frame.key.index
        self.is_causal = bool(is_diagonal and may_be_causal)
        self.formula = formula if self.is_causal else formula.with_mask_as_bias()
        if self.formula.bias and not exactly_as(self.formula.bias, self.dtype):
            raise NotExpressible("the bias is more precise than the operands")

    def operand(self, value: Value, axes: Sequence[Axis], dtype: torch.dtype | None = None) -> View:
        element = exactly_as(value, dtype or self.dtype)
        if element is None:
            raise NotExpressible("the operands differ in precision")
        if not _is_matrix(element, axes) or not element.axes.issuperset(_longer_than_one(axes)):
            element = self._staged(element, axes, flat_index(axes))
        assert isinstance(element, Load)
        return view(element.buffer, element.address, axes)

    def bias(self) -> View | None:
        """It keeps a length of 1 in the dimensions that it is broadcast over."""
        if (bias := self.formula.bias and exactly_as(self.formula.bias, self.dtype)) is None:
            return None
        frame = self.frame
        rows = [
            axis if axis in bias.axes else Axis(axis.name, 1)
            for axis in (frame.batch, frame.head, frame.query)
        ]
        if not _is_matrix(bias, (*rows, frame.key)):
            pitch = sizes.rounded_up(frame.key.extent, ROW_ALIGNMENT)
            bias = self._staged(
                bias, (*rows, frame.key), flat_index(rows) * pitch + frame.key.index, volume(rows) * pitch
            )
        assert isinstance(bias, Load)
        return view(bias.buffer, bias.address, (*rows, frame.key))

    def result(self, like: Value, axes: Sequence[Axis]) -> Load:
        """A temporary in the layout that PyTorch is likeliest to return, which saves a copy."""
        batch, head, position, width = axes
        stored = exactly_as(like, self.dtype)
        is_by_head = not (isinstance(stored, Load) and _is_matrix(stored, axes)) or sizes.at_most(
            stored.address.coefficient(position), stored.address.coefficient(head)
        )
        # Without a bias, half precision goes to a kernel that follows the layout of its operands.
        follows = self.formula.bias is None and self.dtype != torch.float32
        return self.writer.table(
            "attended", self.dtype, axes if is_by_head and follows else (batch, position, head, width)
        )

    def steps(
        self, name: str, arguments: Sequence[View | None], results: Sequence[View], **options: bool
    ) -> list[Step]:
        settings = {"is_causal": self.is_causal, "scale": self.formula.scale, **options}
        return [*self.prologues, LibraryCall(name, tuple(arguments), tuple(settings.items()), tuple(results))]

    def _staged(
        self, value: Value, axes: Sequence[Axis], address: Index, elements: sizes.Size | None = None
    ) -> Load:
        buffer = self.writer.temporary("staged", value.dtype, sizes.normal(elements or volume(axes)))
        name = f"{self.name}_prologue{len(self.prologues)}"
        self.prologues.append(self.writer.pointwise(name, axes, [Store(buffer, address, value, None)]))
        return Load(value.dtype, buffer, (address,), ())


def _with_batch_and_heads(nest: Nest, *, keeps_groups: bool) -> tuple[Nest, Axis]:
    """The nest with exactly two batch axes, and an axis that counts the heads of its keys."""
    nest = with_head_groups(nest) if keeps_groups else nest
    *leading, row, column = nest.outer
    leading = _longer_than_one(leading)
    group = leading[-1:] if keeps_groups and leading and leading[-1] in sharing_keys(nest) else []
    cut = max(len(leading) - len(group) - 1, 0)
    (batch, batch_moves), (head, head_moves) = as_one("batch", leading[:cut]), as_one("head", leading[cut:])
    merged = nest.rewritten((batch, head, row, column), nest.inner, batch_moves | head_moves)
    return merged, Axis("key_head", volume(axis for axis in leading[cut:] if axis not in group))


def _is_transposed(nest: Nest) -> bool:
    """Whether the rows of a gradient's nest are the keys. The saved statistics vary with the queries."""
    varying = {axis for statistic in unnormalized(nest.attends[0])[1] for axis in statistic.axes}
    return nest.outer[-2] not in varying and (nest.inner[0] in varying or nest.inner[0].extent == 1)


def _forward_result(row_means: Nest, mean: Load, width: Axis) -> Value:
    """Attention's own result, in the row whose mean this is. Only `row_means` reads it."""
    for store in (store for store in row_means.row_stores if store.buffer is mean.buffer):
        extents = tuple(axis.extent for axis in row_means.outer)
        strides = tuple(map(store.address.coefficient, row_means.outer))
        match store.value:
            case Reduce(over=(inner,), body=Op(name="mul", args=(_, result))) if (
                store.address.is_affine
                and nesting_order(extents, strides) is not None
                and not any(isinstance(value, Aggregate) for value in walk([result]))
            ):
                row = coordinates(mean.address - store.address.offset, extents, strides)
                return at(result, (*row_means.outer, inner), (*row, width.index))
    raise NotExpressible("the kernel does not read attention's result as a tensor")


def _doubts(nest: Nest, result: Load, log_sum: Load, is_causal: bool) -> tuple[Alarm, ...]:
    """Signs that PyTorch's result is not the formula's. For an empty row, it gives 0 or an infinity."""
    *_, row, column = nest.outer
    alarms = [Alarm(is_not_finite(log_sum) | op("eq", log_sum, 0) | (log_sum < HIDING_FILL / 2), row)]
    if is_causal:
        position = Axis("position", column.extent)
        last_row = at(result, [row, column], [as_index(row.extent - 1), position.index])
        alarms.append(Alarm(is_not_finite(last_row), position))
    return tuple(alarms)


def _as_test(condition: Value) -> Index | None:
    """An index that is at least zero exactly where the condition holds."""
    if isinstance(condition, Op) and condition.name == "bit_not":
        opposite = _as_test(condition.args[0])
        return opposite and opposite * -1 - 1
    return condition.index if isinstance(condition, IndexValue) else None


def _is_matrix(value: Value, axes: Sequence[Axis]) -> bool:
    """Whether the value is an element of a strided tensor that is contiguous along the last axis."""
    if not (isinstance(value, Load) and is_strided(value)):
        return False
    return axes[-1].extent == 1 or value.address.coefficient(axes[-1]) == 1


def _longer_than_one(axes: Sequence[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.extent != 1]

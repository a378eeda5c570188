"""What both back ends derive from attention's expressions."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from fuseline.ir.index import Axis, is_linear
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, can_fault, walk
from fuseline.ir.values import Attend, Const, Dot, IndexValue, Op, Value, cast, const, index_value, op, where
from fuseline.native.constants import (
    ATTENTION_MAX_DOTS,
    ATTENTION_MAX_SUMS,
    NEGLIGIBLE_IN_FLOAT32,
    NEGLIGIBLE_IN_FLOAT64,
)

MOST_DOTS, MOST_SUMS = ATTENTION_MAX_DOTS, ATTENTION_MAX_SUMS  # in one nest

# A bias this low, such as `finfo.min`, counts as a mask: no product is assumed to cancel half of it.
MASKING_BIAS = -1e30
# By type, how far below its row's peak a score has no weight. Smaller weights would soon be denormal.
NEGLIGIBLE = {torch.float32: NEGLIGIBLE_IN_FLOAT32, torch.float64: NEGLIGIBLE_IN_FLOAT64}

Side = Literal["start", "end"]


def can_share_a_nest(attends: Collection[Attend]) -> bool:
    """Whether they have the same weights: they are one softmax and its statistics, or unnormalized sums."""
    kinds = [attend.kind for attend in attends if not attend.is_statistic]
    return (
        len({attend.score for attend in attends}) == 1
        and sum(isinstance(value, Dot) for value in walk(attends)) <= MOST_DOTS
        and (kinds == ["exp"] * len(attends) if "exp" in kinds else len(kinds) <= 1)
        and len(kinds) <= MOST_SUMS
    )


def sums_of(nest: Nest) -> list[Attend]:
    """The nest's weighted sums. If it has only statistics, the first stands in for a sum that is not read."""
    return [attend for attend in nest.attends if not attend.is_statistic] or nest.attends[:1]


def is_per_row(store: Store, nest: Nest) -> bool:
    """Whether a store needs only the statistics of a row, and not its columns."""
    attends = (value for value in walk(store.operands) if isinstance(value, Attend))
    return nest.outer[-1] not in store.address.axes and all(attend.is_statistic for attend in attends)


def spreads_statistics(nest: Nest) -> bool:
    """Whether a store of each column needs a statistic of its row, which the CPU's driver lacks there."""
    by_column = walk(
        value for store in nest.stores if not is_per_row(store, nest) for value in store.operands
    )
    return any(isinstance(value, Attend) and value.is_statistic for value in by_column)


@dataclass(frozen=True)
class Visibility:
    """What is known of the scores before any product, so that masked blocks can be skipped.

    Each row sees only the keys from the greatest of `starts`, and below the least of `ends`. There its
    scores are at most `ceiling`.
    """

    starts: tuple[Value, ...]
    ends: tuple[Value, ...]
    ceiling: Value | None


def visibility(nest: Nest) -> Visibility:
    (key,), ceiling = nest.inner, _ceiling(nest.attends[0].score)
    if ceiling is None:
        return Visibility((), (), None)
    sides: dict[Side, list[Value]] = {"start": [], "end": []}
    settled: dict[Value, Value] = {}
    for test, holds in _unless_masked(ceiling):
        if bound := key_bound(test, holds, key):
            sides[bound[0]].append(bound[1])
            settled[test] = const(holds, torch.bool)
    ceiling = Rewriter(done=settled).value(ceiling)
    return Visibility(
        tuple(sides["start"]), tuple(sides["end"]), None if isinstance(ceiling, Const) else ceiling
    )


def conjuncts(condition: Value, holds: bool = True) -> Iterator[tuple[Value, bool]]:
    """The tests in a condition, each with the outcome that it must have for the condition to be `holds`."""
    if isinstance(condition, Op) and condition.name == "bit_not":
        yield from conjuncts(condition.args[0], not holds)
    elif isinstance(condition, Op) and condition.name == ("bit_and" if holds else "bit_or"):
        for operand in condition.args:
            yield from conjuncts(operand, holds)
    else:
        yield condition, holds


def key_bound(test: Value, holds: bool, key: Axis) -> tuple[Side, Value] | None:
    """If a test has this outcome just for the keys from a start, or below an end, gives that position."""
    if can_fault([test]):
        return None
    if isinstance(test, IndexValue):
        visible = test.index if holds else test.index * -1 - 1
        if (step := visible.coefficient(key)) not in (1, -1) or not is_linear(visible, key):
            return None
        edge = key.index - visible * step
        return ("start", index_value(edge)) if step == 1 else ("end", index_value(edge + 1))
    if isinstance(test, Op) and test.name in ("lt", "le"):
        for is_below, (position, limit) in ((True, test.args), (False, test.args[::-1])):
            if isinstance(position, IndexValue) and position.index is key.index and key not in limit.axes:
                limit = op("minimum", op("maximum", cast(limit, torch.int64), -1), index_value(key.extent))
                is_inclusive = (test.name == "le") == is_below
                return "end" if is_below == holds else "start", limit + 1 if is_inclusive else limit
    return None


def _unless_masked(ceiling: Value) -> Iterator[tuple[Value, bool]]:
    """The tests in a ceiling, each with its outcome wherever the ceiling is not -inf."""
    if isinstance(ceiling, Op) and ceiling.name == "where":
        condition, *choices = ceiling.args
        for taken, other in ((0, 1), (1, 0)):
            if choices[other] is const(-math.inf, ceiling.dtype):
                yield from conjuncts(condition, taken == 0)
                yield from _unless_masked(choices[taken])


def _ceiling(score: Value) -> Value | None:
    """A bound on the score that needs no product, if there is one."""
    holds_dot: set[Value] = set()
    bounds: dict[Value, Value] = {}  # in the score's type; a value that is missing has no bound
    unbounded = const(math.inf, score.dtype)
    for value in walk([score]):
        if isinstance(value, Dot) or not holds_dot.isdisjoint(value.operands):
            holds_dot.add(value)
        elif value.dtype.is_floating_point:
            bounds[value] = cast(value, score.dtype)
        if value not in holds_dot or not isinstance(value, Op) or not value.dtype.is_floating_point:
            continue
        first, last = value.args[0], value.args[-1]
        if value.name == "where" and first not in holds_dot and any(arg in bounds for arg in value.args):
            bounds[value] = where(first, *(bounds.get(arg, unbounded) for arg in value.args[1:]))
        elif value.name == "add" and all(arg in bounds for arg in value.args):
            bounds[value] = bounds[first] + bounds[last]
        elif value.name == "add" and (bias := bounds.get(first) or bounds.get(last)) is not None:
            if (bound := _with_bias(bias)) is not unbounded:
                bounds[value] = bound
        elif first in bounds and holds_dot.isdisjoint(value.args[1:]) and _keeps_order(value):
            bounds[value] = _through(value, bounds[first])
    return bounds.get(score)


def _through(step: Op, bound: Value) -> Value:
    """A bound on the result of an op that keeps order, from one on its first operand."""
    if isinstance(bound, Op) and bound.name == "where":
        return where(bound.args[0], *(_through(step, choice) for choice in bound.args[1:]))
    if isinstance(bound, Const) and math.isinf(bound.number) and step.name not in ("maximum", "minimum"):
        return bound
    operand = cast(bound, step.dtype)
    return cast(operand if step.name == "cast" else op(step.name, operand, *step.args[1:]), bound.dtype)


def _with_bias(bias: Value) -> Value:
    """A bound on the sum of this bias and any product."""
    unbounded = const(math.inf, bias.dtype)
    if isinstance(bias, Const):
        return const(bias.number / 2, bias.dtype) if bias.number <= MASKING_BIAS else unbounded
    if isinstance(bias, Op) and bias.name == "where":
        return where(bias.args[0], *map(_with_bias, bias.args[1:]))
    return where(bias <= MASKING_BIAS, bias * 0.5, unbounded)


def _keeps_order(value: Op) -> bool:
    """Whether the result never falls as the first operand rises."""
    last = value.args[-1]
    is_scaling = value.name in ("mul", "div") and isinstance(last, Const) and last.number > 0
    return is_scaling or value.name in ("cast", "sub", "maximum", "minimum")

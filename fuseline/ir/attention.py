"""What both back ends derive from attention's expressions."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from fuseline.ir.index import Index, is_linear
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import Rewriter, walk
from fuseline.ir.values import Attend, Const, Dot, IndexValue, Op, Value, cast, const, op, where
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


@dataclass(frozen=True)
class Visibility:
    """What is known of the scores before any product, so that masked blocks can be skipped.

    Each row sees only the keys from every one of `firsts` up to and including every one of `lasts`, which
    are affine in the row. There its scores are at most `ceiling`.
    """

    firsts: tuple[Index, ...]
    lasts: tuple[Index, ...]
    ceiling: Value | None


def visibility(nest: Nest) -> Visibility:
    row, (key,), bound = nest.outer[-2], nest.inner, _ceiling(nest.attends[0].score)
    if bound is None:
        return Visibility((), (), None)
    firsts: list[Index] = []
    lasts: list[Index] = []
    settled: dict[Value, Value] = {}
    for test, holds in _unless_masked(bound):
        visible = test.index if holds else test.index * -1 - 1
        step = visible.coefficient(key)
        if step in (1, -1) and is_linear(visible, row, key):
            (firsts if step == 1 else lasts).append(key.index - visible * step)
            settled[test] = const(holds, torch.bool)
    bound = Rewriter(done=settled).value(bound)
    return Visibility(tuple(firsts), tuple(lasts), None if isinstance(bound, Const) else bound)


def _unless_masked(value: Value, holds: bool = True) -> Iterator[tuple[IndexValue, bool]]:
    """The tests of position in a value, each with its outcome wherever the value does not mask.

    A bound masks where it is -inf, and a condition masks where it differs from `holds`.
    """
    if isinstance(value, IndexValue) and value.dtype == torch.bool:
        yield value, holds
    elif isinstance(value, Op) and value.name == "where" and value.dtype.is_floating_point:
        condition, *choices = value.args
        for taken, other in ((0, 1), (1, 0)):
            if choices[other] is const(-math.inf, value.dtype):
                yield from _unless_masked(condition, taken == 0)
                yield from _unless_masked(choices[taken])
    elif isinstance(value, Op) and value.name == "bit_not":
        yield from _unless_masked(value.args[0], not holds)
    elif isinstance(value, Op) and value.name == ("bit_and" if holds else "bit_or"):
        for operand in value.args:
            yield from _unless_masked(operand, holds)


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

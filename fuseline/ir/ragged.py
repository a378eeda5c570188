"""Ragged reductions: those whose terms lie in a range that comes from data, as in a bag of embeddings.

    sum(where(begin[i] <= j < end[i], x[j], 0) for j < n)

That is an ordinary `Reduce`. A back end that knows the form loops over the range alone.
"""

from typing import NamedTuple

import torch

from fuseline.ir.index import Axis, Index
from fuseline.ir.values import IndexValue, Op, Reduce, Value, neutral, where


class Bounds(NamedTuple):
    begin: Index
    end: Index

    def tests(self, axis: Axis) -> tuple[Value, Value]:
        return IndexValue(torch.bool, axis.index - self.begin), IndexValue(
            torch.bool, self.end - axis.index - 1
        )

    def around(self, axis: Axis, term: Value, nothing: Value) -> Value:
        """The body of a reduction over this range. Both bounds must be from 0 to the axis's extent."""
        has_begun, has_not_ended = self.tests(axis)
        return where(has_begun & has_not_ended, term, nothing)


def ragged_bounds(value: Value) -> Bounds | None:
    if not (isinstance(value, Reduce) and len(value.over) == 1):
        return None
    return range_of(value.body, value.over[0], neutral(value))


def range_of(body: Value, axis: Axis, nothing: Value) -> Bounds | None:
    """The bounds that this body is `around`, if any."""
    tests = body.args[0].operands if isinstance(body, Op) and body.name == "where" else ()
    if len(tests) != 2 or not all(
        isinstance(test, IndexValue) and test.dtype == torch.bool for test in tests
    ):
        return None
    bounds = Bounds(axis.index - tests[0].indices[0], tests[1].indices[0] + axis.index + 1)
    is_range = all(axis not in bound.axes and bound.within(axis.extent + 1) for bound in bounds)
    if not is_range or not any(bound.indirects for bound in bounds):
        return None
    return bounds if body is bounds.around(axis, body.operands[1], nothing) else None

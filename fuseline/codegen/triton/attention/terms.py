"""Questions about a nest with attention that several of its candidates ask."""

import math

import torch

from fuseline.codegen.triton.dots import narrowed, operands
from fuseline.ir import sizes
from fuseline.ir.attention import sums_of
from fuseline.ir.index import Axis, Index, Quotient, Remainder
from fuseline.ir.kernels import Nest, Store
from fuseline.ir.rewrite import walk
from fuseline.ir.scalar_ops import HALVES
from fuseline.ir.values import Attend, Dot, IndexValue, Load, Op, Value, cast, const


def store_to(element: Load, value: Value) -> Store:
    return Store(element.buffer, element.address, value, None)


def has_dot(value: Value) -> bool:
    return any(isinstance(node, Dot) for node in walk([value]))


def used_type(value: Value, nest: Nest) -> torch.dtype:
    """The half-precision type that the nest rounds a value to before any other use, or else its own type."""
    users = [user for user in (*nest.values, *nest.stores) if value in user.operands]  # type: ignore[attr-defined]
    return next((dtype for dtype in HALVES if users == [cast(value, dtype)]), value.dtype)


def summed_operand(attend: Attend, nest: Nest) -> Value:
    """The values of a sum. Its weights get their type, so they are narrow only if the result is too."""
    (narrow,) = narrowed(attend.value)
    return narrow if narrow.dtype == used_type(attend, nest) else attend.value


def key_operands(nest: Nest) -> list[tuple[Value, Axis]]:
    """The matrices that have one row for each key, with the axis along such a row."""
    keys = [(operands(dot)[1], dot.over[0]) for dot in nest.contracts]
    sums = (attend for attend in sums_of(nest) if not attend.is_statistic)
    return keys + [(summed_operand(attend, nest), nest.outer[-1]) for attend in sums]


def row_operands(nest: Nest) -> list[tuple[Value, Axis]]:
    """The matrices that have one row for each of the nest's, with the axis along such a row."""
    return [(operands(dot)[0], dot.over[0]) for dot in nest.contracts]


def unnormalized(attend: Attend) -> tuple[Value, list[Value]]:
    """The score as the forward pass had it, and the saved statistics that a gradient subtracts from it."""
    score, statistics = attend.score, []
    while attend.kind == "exp" and isinstance(score, Op) and score.name == "sub":
        score, statistic = score.args
        statistics.append(statistic)
    return score, statistics


def causal_test(attend: Attend) -> Index | None:
    """If the attention was called with `is_causal`, an index that is at least zero at the visible keys.

    Only that flag selects on the outside of a score. A mask is added, and attention that is written out
    has the kind "softmax".
    """
    match unnormalized(attend)[0]:
        case Op(name="where", args=(IndexValue(index=test), _, hidden)) if attend.kind != "softmax":
            is_diagonal = test.coefficient(attend.over[0]) in (1, -1)
            return test if is_diagonal and hidden is const(-math.inf, attend.dtype) else None
    return None


def with_head_groups(nest: Nest) -> Nest:
    """Splits each batch axis that an index divides, so that a group of heads is an axis of its own."""
    divisions = (atom for index in nest.indices for atom in index.atoms)
    for atom in (atom for atom in divisions if isinstance(atom, Quotient | Remainder)):
        for position, axis in enumerate(nest.outer[:-2]):
            groups = sizes.exact_quotient(axis.extent, atom.divisor) if atom.dividend is axis.index else None
            if groups is not None:
                high, low = Axis(f"{axis.name}h", groups), Axis(f"{axis.name}l", atom.divisor)
                outer = (*nest.outer[:position], high, low, *nest.outer[position + 1 :])
                moves = {axis: high.index * low.extent + low.index}
                return with_head_groups(nest.rewritten(outer, nest.inner, moves))
    return nest


def sharing_keys(nest: Nest) -> list[Axis]:
    """The batch axes along which the keys and values stay the same."""
    varying = {axis for operand, _ in key_operands(nest) for axis in operand.axes}
    return [axis for axis in nest.outer[:-2] if axis.extent != 1 and axis not in varying]

"""Grouped matrix products, in which offsets cut one dimension into a range for each matrix of a batch.

Rows in groups are written as the product of every row with every matrix, of which each row then takes its
own. `lowering/passes/unread_rows.py` leaves only those.
"""

from typing import Any

import torch

from fuseline.ir import sizes
from fuseline.ir.index import Axis, Index
from fuseline.ir.ragged import Bounds
from fuseline.ir.scalar_ops import INTEGERS
from fuseline.ir.values import Value, cast, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Tensor, require_same_type, widen
from fuseline.lowering.rules.indexing import checked
from fuseline.lowering.rules.matmul import product
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten


@lowers(aten._grouped_mm.default)
def grouped_product(
    builder: Builder,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> Value:
    if bias is not None or builder.dtype != a.dtype:
        raise CannotLower("it has a bias, or a result of another type")
    if offs is None:
        return product(builder, a, b)
    if a.rank == b.rank:
        return by_depth(builder, a, b, offs, builder.axes)
    if a.rank == 2:
        return by_rows(builder, a, b, offs, builder.axes)
    return by_rows(builder, transposed(b), transposed(a), offs, builder.axes[::-1])


def transposed(x: Tensor) -> Tensor:
    return Tensor((*x.axes[:-2], x.axes[-1], x.axes[-2]), x.value)


def by_rows(builder: Builder, a: Tensor, b: Tensor, ends: Tensor, axes: tuple[Axis, ...]) -> Value:
    """Each range of rows meets a matrix of its own. Eager leaves the rows past the last one unwritten."""
    _require_fitting(builder, a, b, ends, b.shape[0])
    (row, column), group, depth = axes, Axis("group", b.shape[0]), Axis("k", a.shape[-1])
    if depth.extent == 0:
        return const(0, builder.dtype)
    is_past = cast(ends.at([group]), torch.int64) <= index_value(row)
    last = group.extent - 1
    own = builder.reduce(
        "add", cast(is_past & (index_value(group) < index_value(last)), torch.int64), [group]
    )
    left, right = widen(a.at([row, depth])), widen(b.at([group, depth, column]))
    products = Tensor((group, row, column), builder.contract(left, right, (group, row, column), depth))
    is_covered = index_value(row) < cast(ends.at([Index(last, ())]), torch.int64)
    return where(is_covered, products.at([checked(own, group.extent), row, column]), 0)


def by_depth(builder: Builder, a: Tensor, b: Tensor, ends: Tensor, axes: tuple[Axis, ...]) -> Value:
    """Each matrix of the result is the product over its own range of the depth."""
    (group, row, column), depth = axes, Axis("k", a.shape[-1])
    _require_fitting(builder, a, b, ends, group.extent)
    if depth.extent == 0:
        return const(0, builder.dtype)
    before = group.index - 1
    limits = (where(index_value(group) > 0, ends.at([before], [before]), 0), ends.at([group]))
    clamped = (
        op("minimum", op("maximum", cast(end, torch.int64), 0), index_value(depth.extent)) for end in limits
    )
    bounds = Bounds(*(checked(builder.share(end), sizes.normal(depth.extent + 1)) for end in clamped))
    left, right = widen(a.at([row, depth])), widen(b.at([depth, column]))
    zero = const(0, left.dtype)
    return builder.contract(bounds.around(depth, left, zero), bounds.around(depth, right, zero), axes, depth)


def _require_fitting(builder: Builder, a: Tensor, b: Tensor, ends: Tensor, groups: sizes.Size) -> None:
    require_same_type(a, b)
    if not a.dtype.is_floating_point or ends.dtype not in INTEGERS or groups == 0:
        raise CannotLower("it takes floating-point matrices, and integer offsets")
    builder.require_shape([*ends.shape, a.shape[-1]], [groups, b.shape[-2]])

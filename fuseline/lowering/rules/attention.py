"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import contiguous
from fuseline.ir.index import Axis, Index, make_axes
from fuseline.ir.rewrite import Rewriter, at
from fuseline.ir.values import Attend, Dot, Value, at_least_zero, cast, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Operand, Tensor, require_same_type, widen
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten


@dataclass(frozen=True)
class _Scores:
    """The score of each query (`row`) and `key`, in each matrix of the `batch`."""

    batch: tuple[Axis, ...]
    row: Axis
    key: Axis
    value: Value
    scale: Value


def _element(builder: Builder, x: Tensor, batch: Sequence[Axis], *position: Axis) -> Value:
    """An element of an operand that is broadcast over the batch, or whose heads each serve several."""
    indices: list[Index] = []
    for axis, extent in zip(batch[len(batch) + 2 - x.rank :], x.shape[:-2], strict=True):
        share = 1 if extent == 1 else sizes.exact_quotient(axis.extent, extent)
        if share is None:
            raise CannotLower("the number of queries in a group is not fixed")
        indices.append(axis.index // share)
    return widen(x.at([*indices, *position]))


def _dot(builder: Builder, name: str, a: Tensor, b: Tensor, batch: Sequence[Axis], *sides: Axis) -> Value:
    depth = Axis(name, a.shape[-1])
    left, right = (_element(builder, x, batch, side, depth) for x, side in zip((a, b), sides, strict=True))
    return Dot(left.dtype, (depth,), left, right)


def _scores(
    builder: Builder,
    batch: Sequence[Axis],
    query: Tensor,
    keys: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: Operand | None,
) -> _Scores:
    row, key = Axis("query", query.shape[-2]), Axis("key", keys.shape[-2])
    builder.require_shape(keys.shape[-1:], query.shape[-1:])
    product = _dot(builder, "d0", query, keys, batch, row, key)
    width = query.shape[-1]
    if scale is None and not isinstance(width, int):
        factor = 1 / op("sqrt", index_value(width, product.dtype))
    else:
        factor = builder.element(1 / math.sqrt(width) if scale is None else scale, product.dtype)
    score = product if factor is const(1, product.dtype) else product * factor
    if mask is not None:
        axes = [*batch, row, key]
        builder.require_shape(mask.shape, [axis.extent for axis in axes], broadcasts=True)
        bias = mask.at(axes)
        score = where(bias, score, -math.inf) if bias.dtype == torch.bool else score + cast(bias, score.dtype)
    if is_causal:
        score = where(at_least_zero(row.index - key.index), score, -math.inf)
    return _Scores(tuple(batch), row, key, score, factor)


def _attend(builder: Builder, kind: str, axes: Sequence[Axis], over: Axis, *operands: Value) -> Value:
    """Adds a stage over the batch, row and column `axes`, as `Builder.contract` does."""
    own, bound = make_axes("i", (axis.extent for axis in axes)), make_axes("r", [over.extent])
    moves = {old: new.index for old, new in zip((*axes, over), own + bound, strict=True)}
    attend = Rewriter(moves, over=bound).value(Attend(operands[0].dtype, kind, (over,), *operands))
    buffer = contiguous(builder.fresh_name(), attend.dtype, [axis.extent for axis in own], builder.device)
    return at(builder.define(buffer, own, attend), own, [axis.index for axis in axes])


def _statistic(builder: Builder, kind: str, scores: _Scores) -> Value:
    one, axes = const(1, scores.value.dtype), (*scores.batch, scores.row, Axis("column", 1))
    return _attend(builder, kind, axes, scores.key, scores.value, one, one)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    builder: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: Operand | None = None,
) -> tuple[Tensor, Tensor]:
    require_same_type(query, key, value)
    if dropout_p or key.is_empty:
        raise CannotLower("PyTorch refuses these arguments")
    builder.require_shape(value.shape[-2:-1], key.shape[-2:-1])
    *batch, _, column = builder.axes
    scores = _scores(builder, batch, query, key, attn_mask, is_causal, scale)
    axes, one = (*batch, scores.row, column), const(1, scores.value.dtype)
    values = _element(builder, value, batch, scores.key, column)
    result = _attend(builder, "safe_softmax", axes, scores.key, scores.value, one, values)
    peak, total = (_statistic(builder, kind, scores) for kind in ("peak", "total"))
    return Tensor(axes, result), Tensor(axes[:-1], peak + op("log", where(op("eq", total, 0), 1, total)))

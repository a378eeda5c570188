"""Scaled dot-product attention, and its gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer
from fuseline.ir.index import Axis, Index
from fuseline.ir.rewrite import Rewriter, walk
from fuseline.ir.values import Attend, Dot, Value, at_least_zero, cast, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Tensor, require_same_type, widen
from fuseline.lowering.rules.attention_ops import ATTENTION, ATTENTION_BACKWARD, survival_scale
from fuseline.lowering.rules.random import bits_at, happens
from fuseline.lowering.rules.registry import lowers

aten = torch.ops.aten


@dataclass
class Attention:
    """The terms of one attention, as values over the `batch`, the `row` of queries and the `key`."""

    builder: Builder
    batch: Sequence[Axis]
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None = None
    seed: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    given_scale: Any = None

    def __post_init__(self) -> None:
        require_same_type(self.queries, self.keys, self.values)
        if self.keys.is_empty or (self.dropout_p and self.seed is None):
            raise CannotLower("PyTorch refuses these arguments")
        self.builder.require_shape(self.keys.shape[-1:], self.queries.shape[-1:])
        self.builder.require_shape(self.values.shape[-2:-1], self.keys.shape[-2:-1])
        self.row, self.key = Axis("query", self.queries.shape[-2]), Axis("key", self.keys.shape[-2])
        self.position = (*self.batch, self.row, self.key)
        self.dtype = widen(self.queries.value).dtype

    def element(self, x: Tensor, *position: Axis) -> Value:
        """Reads an operand, which may be broadcast over the batch or shared by a group of query heads."""
        indices: list[Index] = []
        for axis, extent in zip(self.batch[len(self.batch) + 2 - x.rank :], x.shape[:-2], strict=True):
            share = sizes.exact_quotient(axis.extent, extent)
            indices.append(axis.index * extent // axis.extent if share is None else axis.index // share)
        return widen(x.at([*indices, *position]))

    def dot(self, name: str, by_row: Tensor, by_key: Tensor) -> Value:
        depth = Axis(name, by_row.shape[-1])
        sides = self.element(by_row, self.row, depth), self.element(by_key, self.key, depth)
        return Dot(self.dtype, (depth,), *sides)

    def scaled(self, value: Value) -> Value:
        depth, scale = self.queries.shape[-1], self.given_scale
        if scale is None and not isinstance(depth, int):
            return value * (1 / op("sqrt", index_value(depth, self.dtype)))
        return value * self.builder.element(1 / math.sqrt(depth) if scale is None else scale, self.dtype)

    def score(self) -> Value:
        score = self.scaled(self.dot("d0", self.queries, self.keys))
        if self.mask is not None:
            self.builder.require_shape(self.mask.shape, self._shape, broadcasts=True)
            mask = self.mask.at(self.position)
            # Eager adds even a mask of booleans, so it does not hide a NaN.
            bias = where(mask, const(0, self.dtype), -math.inf) if mask.dtype == torch.bool else mask
            score = score + cast(bias, self.dtype)
        if self.is_causal:
            score = where(at_least_zero(self.row.index - self.key.index), score, -math.inf)
        return score

    def dropped(self, value: Value) -> Value:
        if self.seed is None:
            return value
        survives = happens(bits_at(self.builder, self.seed, self.position, self._shape), 1 - self.dropout_p)
        scale = const(survival_scale(self.dropout_p), self.dtype)
        return where(survives, scale if value is const(1, self.dtype) else value * scale, 0)

    def attend(
        self, kind: str, row: Axis, score: Value, factor: Value, x: Tensor | None, like: Buffer | None = None
    ) -> Tensor:
        """Adds a stage that sums the rows of `x`. Its own rows are the queries or, transposed, the keys."""
        over, column = self.key if row is self.row else self.row, Axis("column", x.shape[-1] if x else 1)
        value = self.element(x, over, column) if x else factor
        attend: Value = Attend(self.dtype, kind, (over,), score, factor, value)
        if row is self.key:
            dots = (node for node in walk([attend]) if isinstance(node, Dot))
            swapped: dict[Value, Value] = {dot: Dot(dot.dtype, dot.over, dot.right, dot.left) for dot in dots}
            attend = Rewriter(done=swapped).value(attend)
        axes = (*self.batch, row, column)
        return Tensor(axes, self.builder.stage(axes, (over,), attend, like))

    @property
    def _shape(self) -> list[sizes.Size]:
        return [axis.extent for axis in self.position]


@lowers(ATTENTION)
def attention(builder: Builder, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    terms = Attention(builder, builder.axes[:-2], *args[:8])
    score, one = terms.score(), const(1, terms.dtype)
    result = terms.attend("safe_softmax", terms.row, score, terms.dropped(one), terms.values)
    peak, total = (terms.attend(kind, terms.row, score, one, None).value for kind in ("peak", "total"))
    log_total = op("log", where(op("eq", total, 0), 1, total))
    return result, Tensor(result.axes[:-1], peak), Tensor(result.axes[:-1], log_total)


@lowers(ATTENTION_BACKWARD)
def attention_backward(
    builder: Builder, gradient: Tensor, result: Tensor, peak: Tensor, log_total: Tensor | None, *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    terms = Attention(builder, gradient.axes[:-2], *args)
    rows = (*terms.batch, terms.row)
    score = terms.score() - peak.at(rows)
    score = score if log_total is None else score - log_total.at(rows)
    # The gradient of softmax subtracts this weighted mean from the gradients of a row's weights.
    mean = builder.reduce("add", widen(gradient.value) * widen(result.at(gradient.axes)), gradient.axes[-1:])
    of_weights = terms.dropped(terms.dot("d1", gradient, terms.values))
    factor = terms.scaled(of_weights - Tensor(gradient.axes[:-1], mean).at(rows))
    # The gradients get their operands' layouts, so the projections' gradients read plain matrices.
    of_queries, of_keys, of_values = builder.results
    return (
        terms.attend("exp", terms.row, score, factor, terms.keys, of_queries),
        terms.attend("exp", terms.key, score, factor, terms.queries, of_keys),
        terms.attend("exp", terms.key, score, terms.dropped(const(1, terms.dtype)), gradient, of_values),
    )


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    builder: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: Any = None,
) -> tuple[Tensor, Tensor]:
    result, peak, log_total = attention(
        builder, query, key, value, attn_mask, None, dropout_p, is_causal, scale
    )
    return result, Tensor(peak.axes, peak.value + log_total.value)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def flash_attention_backward(
    builder: Builder, *args: Any, attn_mask: Tensor | None = None, scale: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    gradient, query, key, value, result, log_sum, dropout_p, is_causal = args
    for x in (key, value):
        builder.require_shape(x.shape[:-2], query.shape[:-2])
    arguments = (query, key, value, attn_mask, None, dropout_p, is_causal, scale)
    return attention_backward(builder, gradient, result, log_sum, None, *arguments)

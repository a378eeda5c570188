"""The two ops that `flex_attention` is written out around, in compiler/rewrites/flex_attention.py.

    before:  products = query @ key.T;  scores = f(products);  result = flex_attention(scores, mask, value)
    after:   result = attend(score=where(mask, f(dot(query, key)), -inf), value)

The PyTorch code below defines both ops on whole matrices of scores. Their rules compute each score in place
from the formulas of those matrices, which are then dropped unless something else reads them.
"""

import math
from collections.abc import Mapping

import torch

from fuseline.ir import sizes
from fuseline.ir.attention import conjuncts, key_bound
from fuseline.ir.index import ZERO, Axis
from fuseline.ir.rewrite import Rewriter, at, is_too_large, loads, walk
from fuseline.ir.values import Aggregate, Const, Dot, Op, Value, const, index_value, op, where
from fuseline.lowering.builder import Builder, CannotLower, Tensor
from fuseline.lowering.rules.attention import Attention
from fuseline.lowering.rules.attention_ops import empty_like
from fuseline.lowering.rules.registry import lowers
from fuseline.native.constants import ATTENTION_KEYS

# The mask is over the scores, and `products` is `query @ key.T` for each head of the queries.
_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor products, Tensor scores, Tensor mask"
_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define(f"flex_attention({_ARGUMENTS}) -> (Tensor, Tensor)")
# `of_weights` is `gradient @ value.T`. Each product's gradient is its weight times its element of `factors`.
_library.define(
    f"flex_attention_backward({_ARGUMENTS}, Tensor log_sum, Tensor gradient, Tensor of_weights,"
    " Tensor factors) -> (Tensor, Tensor, Tensor)"
)
FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD = (
    torch.ops.fuseline.flex_attention.default,
    torch.ops.fuseline.flex_attention_backward.default,
)


def by_query_head(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The keys or the values, repeated for each head of the queries, and in the type of `like`."""
    batch, heads = like.shape[:2]
    return x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2).to(like.dtype)


def _empty_results(*args: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The result, and the logarithm of each row's sum."""
    query, _, value, products = args[:4]
    return empty_like(query, (*query.shape[:-1], value.shape[-1])), products.new_empty(query.shape[:-1])


def _empty_gradients(*args: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Every head of the queries gets its own gradients, even where several share an operand."""
    return tuple(empty_like(x, (*args[0].shape[:2], *x.shape[2:])) for x in args[:3])


def _attention(*args: torch.Tensor) -> tuple[torch.Tensor, ...]:
    _, _, value, _, scores, mask = args
    scores = scores.where(mask, -math.inf)
    results = torch._safe_softmax(scores, -1) @ by_query_head(value, scores), scores.logsumexp(-1)
    return tuple(map(torch.Tensor.copy_, _empty_results(*args), results))


def _attention_backward(*args: torch.Tensor) -> tuple[torch.Tensor, ...]:
    query, key, _, _, scores, mask, log_sum, gradient, _, factors = args
    weights = (scores.where(mask, -math.inf) - log_sum[..., None]).exp()
    of_products = weights * factors.where(mask, 0)
    gradients = (
        of_products @ by_query_head(key, weights),
        of_products.mT @ query.to(weights.dtype),
        weights.mT @ gradient.to(weights.dtype),
    )
    return tuple(map(torch.Tensor.copy_, _empty_gradients(*args), gradients))


_library.impl("flex_attention", _attention, "CompositeExplicitAutograd")
_library.impl("flex_attention_backward", _attention_backward, "CompositeExplicitAutograd")
torch.library.register_fake(FLEX_ATTENTION, _empty_results, lib=_library)
torch.library.register_fake(FLEX_ATTENTION_BACKWARD, _empty_gradients, lib=_library)


@lowers(FLEX_ATTENTION)
def flex_attention(builder: Builder, *args: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value, products, scores, mask = args
    terms = Attention(builder, builder.axes[:2], query, key, value)
    dots = {products.at(terms.position): terms.dot("d0", query, key)}
    visible = _in_place(terms, mask, {})
    score = _masked(_in_place(terms, scores, dots), _with_spans(builder, visible, terms.key), *dots.values())
    one = const(1, terms.dtype)
    result = terms.attend("safe_softmax", terms.row, score, one, value)
    peak, total = (terms.attend(kind, terms.row, score, one, None).value for kind in ("peak", "total"))
    return result, Tensor(result.axes[:-1], where(op("eq", peak, math.inf), peak, peak + op("log", total)))


@lowers(FLEX_ATTENTION_BACKWARD)
def flex_attention_backward(builder: Builder, *args: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, products, scores, mask, log_sum, gradient, of_weights, factors = args
    terms = Attention(builder, builder.axes[:2], query, key, value)
    product = terms.dot("d0", query, key)
    dots = {
        products.at(terms.position): product,
        of_weights.at(terms.position): terms.dot("d1", gradient, value),
    }
    visible, score = _in_place(terms, mask, {}), _in_place(terms, scores, dots)
    factor = where(visible, _in_place(terms, factors, dots), 0)
    by_query, by_key = (
        _masked(score, _with_spans(builder, visible, over), product) - log_sum.at(terms.position[:-1])
        for over in (terms.key, terms.row)
    )
    of_queries, of_keys, of_values = builder.results
    return (
        terms.attend("exp", terms.row, by_query, factor, key, of_queries),
        terms.attend("exp", terms.key, by_key, factor, query, of_keys),
        terms.attend("exp", terms.key, by_key, const(1, terms.dtype), gradient, of_values),
    )


def _in_place(terms: Attention, matrix: Tensor, dots: Mapping[Value, Value]) -> Value:
    """An element of a matrix of the scores' shape, from the elementwise stages of that shape before it."""
    formulas = {
        buffer.name: (axes, value)
        for (axes, value, _), buffer in terms.builder.defined.items()
        if not isinstance(value, Aggregate)
    }
    sides = {terms.row.index, terms.key.index} - {ZERO}
    value = Rewriter(done=dict(dots)).value(matrix.at(terms.position))
    while True:
        operands = {operand for dot in dots.values() for operand in dot.operands}
        opened = {
            element: at(formula[1], formula[0], element.position)
            for element in loads([value])
            if (formula := formulas.get(element.buffer.name))
            and sides.issubset(element.position)
            and not element.guard
            and element not in walk(operands)
        }
        if not opened:
            return value
        with_dots = Rewriter(done=dict(dots))
        value = Rewriter(done={old: with_dots.value(new) for old, new in opened.items()}).value(value)
        if is_too_large(value):
            raise CannotLower("its score_mod or its mask_mod is too long")


def _with_spans(builder: Builder, visible: Value, over: Axis) -> Value:
    """The same mask, which also says where each row's visible keys start and end.

    Eager never reads the tables of a `BlockMask`, and they need not agree with its `mask_mod`. So these
    spans come from the mask itself, once for all the heads and samples that share it.
    """
    is_bounded = all(
        over not in test.axes or key_bound(test, holds, over) for test, holds in conjuncts(visible)
    )
    if is_bounded or sizes.at_most(over.extent, ATTENTION_KEYS):
        return visible
    position = index_value(over, torch.int32)
    first = builder.reduce("minimum", where(visible, position, index_value(over.extent, torch.int32)), [over])
    last = builder.reduce("maximum", where(visible, position, -1), [over])
    return visible & (first <= position) & (position <= last)


def _masked(score: Value, visible: Value, product: Value) -> Value:
    """The masked score, in a form that no back end takes for a feature of `scaled_dot_product_attention`.

    There an outer `where(test, score, -inf)` is `is_causal`, and an outer difference is a row's statistic.
    """
    if not any(isinstance(value, Dot) for value in walk([score])):  # the drivers expect a product
        score = where(op("abs", product) < 0, product, score)
    if not (isinstance(visible, Const) and visible.number):
        return Op(score.dtype, "where", (~visible, const(-math.inf, score.dtype), score))
    match score:
        case Op(name="sub", args=(first, second)):
            return first + -second
        case Op(name="where", args=(test, then, otherwise)) if otherwise is const(-math.inf, score.dtype):
            return where(~test, otherwise, then)
    return score

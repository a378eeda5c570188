"""Writes `flex_attention` and its gradient out as ordinary ops around one of ours.

    before:  result = flex_attention(query, key, value, score_mod, block_mask)
    after:   products = query @ key.T
             scores, mask = vmap(score_mod)(products * scale, b, h, i, j), vmap(mask_mod)(b, h, i, j)
             result = fuseline.flex_attention(query, key, value, products, scores, mask)

So the user's functions are lowered by the rules that lower all else. As in eager, they get scores of at
least float32 and positions of int64. Our op's rule then stores none of these matrices.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch.fx import Graph, GraphModule, Node

from fuseline.compiler.rewrites import splicing
from fuseline.lowering.rules.flex_attention import FLEX_ATTENTION, FLEX_ATTENTION_BACKWARD, by_query_head

_LN2 = math.log(2)  # PyTorch's ops give and take logarithms to the base 2
_BLOCK_MASK: dict[Any, int] = {flex_attention: 4, flex_attention_backward: 9}  # the position of that argument

Formula = Callable[..., Tensor]


def drop_block_tables(graph: Graph) -> None:
    """Only a block mask's `mask_mod` decides the result, so its tables need not be computed or saved."""
    for node in _calls(graph):
        block_mask: Any = node.args[_BLOCK_MASK[node.target]]
        node.update_arg(_BLOCK_MASK[node.target], (*[None] * (len(block_mask) - 1), block_mask[-1]))
        _erase_if_unread([table for table in block_mask[:-1] if isinstance(table, Node)])


def _erase_if_unread(nodes: list[Node]) -> None:
    """The same goes for all that they are computed from. A check of a tensor's type does not read it."""
    while nodes:
        node = nodes.pop()
        is_unread = all(user.target is torch.ops.aten._assert_tensor_metadata.default for user in node.users)
        if is_unread and node.op == "call_function" and not (node._erased or node.is_impure()):
            nodes += node.all_input_nodes
            for unread in [*node.users, node]:
                node.graph.erase_node(unread)


def write_out_flex_attention(module: GraphModule) -> None:
    """Rewrites the graph in place."""
    drop_block_tables(module.graph)
    for node in _calls(module.graph):
        args: Any = node.args
        at = _BLOCK_MASK[node.target]
        formula, tensor_count = (_forward, 3) if node.target is flex_attention else (_backward, 7)
        subgraphs = [*args[tensor_count:at], args[at][-1]]
        functions = [operator.attrgetter(subgraph.target)(module) for subgraph in subgraphs]
        node.args = (*args[:tensor_count], args[at + 1], *args[at + 3 :])  # the scale, and what is captured
        try:
            parts = splicing.trace_call(node, torch.func.functionalize(partial(formula, *functions)))
        except Exception:
            node.args = args  # PyTorch may now have to run the graph
            raise
        _flatten_results(node)
        splicing.splice(module, node, parts)
        for subgraph in dict.fromkeys(subgraphs):
            if not subgraph.users:
                module.graph.erase_node(subgraph)


def _calls(graph: Graph) -> list[Node]:
    return [node for op in _BLOCK_MASK for node in graph.find_nodes(op="call_function", target=op)]


def _flatten_results(node: Node) -> None:
    """The gradients of the captured tensors come as a tuple, after the other three."""
    for captured in [user for user in node.users if user.args[1] == 3]:
        for gradient in list(captured.users):
            gradient.args = (node, 3 + gradient.args[1])  # type: ignore[operator]
        node.graph.erase_node(captured)


def _forward(score_mod: Formula, mask_mod: Formula, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, scale, captured, captured_by_mask = args
    *operands, products = _with_products(query, key, value)
    scores = _scores(score_mod, scale, products, *captured)
    mask = _mapped(mask_mod, products, (), captured_by_mask)
    result, log_sum = FLEX_ATTENTION(*operands, products, scores, mask)
    return result.to(query.dtype), log_sum / _LN2, scores.where(mask, -math.inf).amax(-1) / _LN2


def _backward(score_mod: Formula, joint: GraphModule, mask_mod: Formula, *args: Any) -> tuple[Any, ...]:
    """`joint` gives the gradients of `score_mod`'s arguments. Those that it scatters cannot be mapped."""
    query, key, value, result, log_sum, gradient, of_log_sum, scale, captured, captured_by_mask = args
    *operands, products = _with_products(query, key, value)
    wanted: Any = joint.graph.output_node().args[0]
    learned = {at: x for at, x in enumerate(captured) if wanted[5 + at] is not None}

    def scores_of(learned: dict[int, Tensor]) -> Tensor:
        return _scores(score_mod, scale, products, *(learned.get(at, x) for at, x in enumerate(captured)))

    scores, pull_back = torch.func.vjp(scores_of, learned)  # type: ignore[misc]
    mask = _mapped(mask_mod, products, (), captured_by_mask)
    log_sum = (log_sum * _LN2).masked_fill(log_sum * _LN2 == -math.inf, 0)
    gradient = torch.zeros_like(result) if gradient is None else gradient
    wide = gradient.to(products.dtype)
    of_weights = wide @ by_query_head(value, products).mT
    # The gradient of softmax subtracts this weighted mean from the gradients of a row's weights.
    mean = (wide * result.to(wide.dtype)).sum(-1)
    centred = of_weights - (mean if of_log_sum is None else mean - of_log_sum / _LN2)[..., None]
    # A gradient is linear in the one that it comes from, so the kernel can multiply by the weights last.
    of_scores = _mapped(_of_score(joint), products, [products * scale], captured, [centred])
    saved = (log_sum, gradient, of_weights, of_scores.to(wide.dtype) * scale)
    gradients = FLEX_ATTENTION_BACKWARD(*operands, products, scores, mask, *saved)
    of_learned = pull_back((scores.where(mask, -math.inf) - log_sum[..., None]).exp() * centred)[0]
    return *map(_summed_over_heads, gradients, operands), *map(of_learned.get, range(len(captured)))


def _with_products(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """The operands in one type, and the products of the queries and the keys."""
    wide = query.to(torch.promote_types(query.dtype, torch.float32))
    if key.dtype != query.dtype or value.dtype != query.dtype:
        query, key, value = wide, key.to(wide.dtype), value.to(query.dtype).to(wide.dtype)
    return query, key, value, wide @ by_query_head(key, wide).mT


def _scores(score_mod: Formula, scale: float, products: Tensor, *captured: Any) -> Tensor:
    return _mapped(score_mod, products, [products * scale], captured).to(products.dtype)


def _mapped(
    function: Formula,
    like: Tensor,
    before: Sequence[Tensor],
    captured: Sequence[Any],
    after: Sequence[Tensor] = (),
) -> Tensor:
    """The function's value at each sample, head, query and key. Matrices come `before` and `after` those."""
    for mapped_dim in reversed(range(4)):
        dims = (0 if dim == mapped_dim else None for dim in range(4))
        function = torch.vmap(
            function, (*[0] * len(before), *dims, *[0] * len(after), *[None] * len(captured))
        )
    positions = (torch.arange(extent, device=like.device) for extent in like.shape)
    return function(*before, *positions, *after, *captured)


def _of_score(function: GraphModule) -> GraphModule:
    """The gradient of the score, before it is rounded to the type that PyTorch has traced it for."""
    graph = Graph()
    first: Any = graph.graph_copy(function.graph, {})[0]  # type: ignore[index]
    graph.output(first.args[0] if first.target is torch.ops.aten._to_copy.default else first)
    graph.eliminate_dead_code()
    return GraphModule(function, graph)


def _summed_over_heads(gradient: Tensor, operand: Tensor) -> Tensor:
    """Adds up the gradients of the heads and the samples that share an operand."""
    groups = gradient.unflatten(1, (operand.shape[1], -1))
    return groups.sum_to_size(*operand.shape[:2], 1, *operand.shape[2:])[:, :, 0]

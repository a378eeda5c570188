"""Finds each linear layer whose result goes only to a cross entropy, and hands both to `chunked_loss.py`.

    before:  loss = cross_entropy(linear(x, w)[:, :-1].float().flatten(0, 1), labels)
    after:   loss = chunked_loss.loss(x[:, :-1], w, labels), which stores no logits

Between the two there may be casts, slices and reshapes of the rows, and at last a move of the classes to
dimension 1.
"""

import inspect
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    StrictMinMaxConstraint,
    has_free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from fuseline.compiler.autograd import aliasing, chunked_loss
from fuseline.compiler.patches.python.nodes import name_of, tensor_of, tensors_in, write_count

LEAST_BYTES = 2**25  # smaller logits are not worth the further kernels
# Each chunk passes over the weight. That is cheap if it has half as many rows as features, or else this many.
AMPLE_CHUNK_ROWS = 256

_CASTS = ("contiguous", "float", "to")
_RESHAPES = ("view", "reshape", "flatten")
_TRANSPOSES = ("transpose", "permute", "movedim", "swapaxes")
_PRODUCTS = (torch.matmul, operator.matmul, torch.mm)
_AUTOCAST = (torch.amp._enter_autocast, torch.amp._exit_autocast)


@contextmanager
def chunked(captured: GraphModule) -> Iterator[None]:
    """Edits Dynamo's graph only meanwhile, as a second derivative needs the ops that the user wrote."""
    graph, swaps = captured.graph, []
    for loss in graph.find_nodes(op="call_function", target=F.cross_entropy):
        if arguments := _arguments(loss):
            with graph.inserting_after(loss):
                new = graph.call_function(chunked_loss.loss, kwargs=arguments)
            new.meta = dict(loss.meta)
            loss.replace_all_uses_with(new)
            swaps.append((loss, new))
    if swaps:
        captured.recompile()
    try:
        yield
    finally:
        for loss, new in swaps:
            new.replace_all_uses_with(loss)
            graph.erase_node(new)
            captured.recompile()


def _arguments(loss: Node) -> dict[str, Any] | None:
    """Those of `chunked_loss.loss`, if it can stand for this call and the layer before it."""
    call = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    call.apply_defaults()
    given, chain = call.arguments, _chain(call.arguments["input"])
    layer = chain[-1]
    is_linear = layer.target is F.linear
    if not (is_linear or layer.target in _PRODUCTS) or layer.kwargs:
        return None
    if (given["size_average"], given["reduce"]) != (None, None) or isinstance(given["label_smoothing"], Node):
        return None
    given_to_layer: Any = (*layer.args, None)
    x, weight, bias = given_to_layer[:3]
    values: list[Any] = [tensor_of(node) for node in (given["target"], weight, loss, *chain)]
    if any(value is None for value in values) or has_free_unbacked_symbols(values):
        return None
    labels, matrix, result, logits = *values[:3], values[-1]
    fits = (
        (matrix.dim(), labels.dtype) == (2, torch.int64)
        and all(_same(vector.shape, logits.shape[-1:]) for vector in tensors_in([bias, given["weight"]]))
        and not any(shares.requires_grad for shares in tensors_in([given["weight"]]))
        and logits.is_floating_point()
        and _keeps_rows(chain)
        and result.requires_grad == logits.requires_grad
        and logits.requires_grad == any(operand.requires_grad for operand in tensors_in(layer.args))
        and not _may_change_between(layer, loss)
    )
    if not (fits and _pays(labels.numel(), tensors_in([x])[0].shape[-1], logits, matrix.requires_grad)):
        return None
    return {
        **{"x": x, "weight": weight, "bias": bias, "labels": given["target"], "shares": given["weight"]},
        "is_transposed": not is_linear,
        "selections": [node.args[1] for node in reversed(chain) if node.target is operator.getitem],
        "dtypes": (logits.dtype, result.dtype),
        "ignored": given["ignore_index"],
        "reduction": given["reduction"],
        "smoothing": given["label_smoothing"],
    }


def _chain(scores: Node) -> list[Node]:
    """The loss's input, and what that was made from in turn. No slice may follow a reshape."""
    chain, allowed = [scores], {*_TRANSPOSES, *_RESHAPES, *_CASTS, "getitem"}
    while chain[-1].op != "placeholder" and (name := name_of(chain[-1].target)) in allowed:
        allowed -= {*_TRANSPOSES, *(_RESHAPES if name == "getitem" else ())}
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def _keeps_rows(chain: Sequence[Node]) -> bool:
    """Whether only the loss gets the logits, and it gets whole rows of them, unrounded and in their order."""
    scores, *earlier = values = tensors_in(chain)
    logits = values[-1]
    if name_of(chain[0].target) in _TRANSPOSES:
        moved = scores.movedim(min(1, scores.dim() - 1), -1)
        is_in_order = _same((*moved.shape, *moved.stride()), (*earlier[0].shape, *earlier[0].stride()))
    else:
        is_in_order, earlier = scores.dim() == 2, values
    return (
        is_in_order
        and all(_same(value.shape[-1:], logits.shape[-1:]) for value in earlier)
        and all(_takes_whole_rows(node) for node in chain if node.target is operator.getitem)
        and all(value.device == logits.device for value in values)
        and {value.dtype for value in values}
        <= {logits.dtype, torch.promote_types(logits.dtype, torch.float32)}
        and all(sum(not _is_size(user) for user in node.users) == 1 for node in chain)
        and not any(map(write_count, chain))
    )


def _takes_whole_rows(selection: Node) -> bool:
    source, index = selection.args
    items = index if isinstance(index, tuple) else (index,)
    return all(item is ... or type(item) in (int, slice) for item in items) and (
        items[-1:] == (slice(None),) or (... not in items and len(items) < tensors_in([source])[0].dim())
    )


def _may_change_between(layer: Node, loss: Node) -> bool:
    """Whether the mode of gradients, or an operand of the layer, may be another at the loss."""
    node = layer.next
    while node is not loss:
        is_harmless = node.op == "placeholder" or node.target in _AUTOCAST or _is_size(node)
        if not is_harmless and (tensor_of(node) is None or aliasing.written_by(node)):
            return True
        node = node.next
    return False


def _pays(rows: Any, features: Any, logits: Tensor, is_trained: bool) -> bool:
    """A trained weight's gradient is kept from the forward pass on, so it must be well under the logits."""
    features, classes = _first_value(features), _first_value(logits.shape[-1])
    least = max(
        -(-LEAST_BYTES // (max(classes, 1) * max(logits.itemsize, 4))),
        chunked_loss.CHUNKS * max(min(features // 2, AMPLE_CHUNK_ROWS), 1),
        2 * features * is_trained,
    )
    # This guards on a symbolic size, which Dynamo refuses if the user gave that size a range.
    return bool(classes and features and (_first_value(rows) if _has_range(rows) else rows) >= least)


def _has_range(size: Any) -> bool:
    inputs = () if isinstance(size, int) else size.node.shape_env.tracked_fakes or ()
    ranges = (getattr(given.symbolic_context, "constraint_sizes", None) or () for given in inputs)
    return any(isinstance(constraint, StrictMinMaxConstraint) for sizes in ranges for constraint in sizes)


def _first_value(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.SymInt | torch.Size)


def _same(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    return statically_known_true(sym_eq(tuple(sizes), tuple(others)))

"""Computes a linear layer and its cross entropy a few rows at a time, so that the logits are never stored.

    before:  loss = cross_entropy(linear(x, w), labels), which saves all log-probabilities
    after:   each chunk of rows adds to the loss and to the gradients of x and w,
             and the backward pass only scales those gradients

The loss is one number, so its gradient is a factor that can be applied last. No product is computed twice.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fuseline.compiler.autograd import aliasing
from fuseline.compiler.patches.python.nodes import name_of, tensor_of, write_count

aten = torch.ops.aten

CHUNKS = 8
LEAST_BYTES = 2**25  # smaller logits are not worth the further kernels
LEAST_ROWS_PER_FEATURE = 4  # each chunk passes over the weight's gradient, which must be the smaller

_RESHAPES = ("view", "reshape", "flatten", "contiguous", "float")
_UNREDUCED = 0  # as ATen numbers its reductions
_PLAIN = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


@contextmanager
def chunked(captured: GraphModule) -> Iterator[None]:
    """Edits Dynamo's graph only meanwhile, as a second derivative needs the ops that the user wrote."""
    graph, swaps = captured.graph, []
    for loss in graph.find_nodes(op="call_function", target=F.cross_entropy):
        if arguments := _arguments(loss):
            with graph.inserting_after(loss):
                new = graph.call_function(_loss, arguments)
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


def _arguments(loss: Node) -> tuple[Any, ...] | None:
    """Those of `_loss`, if it can stand for this call and the layer before it."""
    call = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    call.apply_defaults()
    given = call.arguments
    if any(given[name] != plain for name, plain in _PLAIN.items()) or given["reduction"] == "none":
        return None
    chain = [given["input"]]
    while name_of(chain[-1].target) in _RESHAPES and chain[-1].op != "placeholder":
        chain.append(chain[-1].all_input_nodes[0])
    layer = chain[-1]
    if layer.target is not F.linear or layer.kwargs or any(len(node.users) > 1 for node in chain):
        return None
    given_to_layer: Any = (*layer.args, None)
    x, weight, bias = given_to_layer[:3]
    operands = layer.all_input_nodes
    values: list[Any] = [tensor_of(node) for node in (given["target"], weight, loss, *chain, *operands)]
    if any(value is None for value in values) or free_symbols(values):
        return None
    labels, matrix, result, logits = values[:4]
    fits = (
        (logits.dim(), matrix.dim(), labels.dtype) == (2, 2, torch.int64)
        and logits.shape[1] == matrix.shape[0]
        and {value.dtype for value in values[1:]} == {torch.float32}
        and result.requires_grad == logits.requires_grad
        and logits.requires_grad == any(value.requires_grad for value in values[-len(operands) :])
        and not any(map(write_count, chain))
        and not _may_change_between(layer, loss)
    )
    pays = logits.nbytes >= LEAST_BYTES and len(logits) >= max(
        CHUNKS, LEAST_ROWS_PER_FEATURE * matrix.shape[-1]
    )
    return (
        (x, weight, bias, given["target"], given["ignore_index"], given["reduction"])
        if fits and pays
        else None
    )


def _may_change_between(layer: Node, loss: Node) -> bool:
    """Whether a mode, or an operand of the layer, may be another at the loss."""
    node = layer.next
    while node is not loss:
        if node.op != "placeholder" and (tensor_of(node) is None or aliasing.written_by(node)):
            return True
        node = node.next
    return False


def _loss(x: Tensor, weight: Tensor, bias: Any, labels: Tensor, ignored: int, reduction: str) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    needs = [
        torch.is_grad_enabled() and getattr(value, "requires_grad", False) for value in (x, weight, bias)
    ]
    return _Loss.apply(rows, weight, bias, labels, ignored, reduction == "mean", needs)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        labels: Tensor,
        ignored: int,
        is_mean: bool,
        needs: Any,
    ) -> Tensor:
        losses: list[Tensor] = []
        of_rows: list[Tensor] = []
        of_weight = of_bias = None
        for rows, wanted in zip(x.chunk(CHUNKS), labels.chunk(CHUNKS), strict=True):
            logits = aten.linear(_after(rows, *losses[-1:], *of_rows[-1:], of_weight, of_bias), weight, bias)
            loss, slopes = _loss_and_slopes(logits, wanted, ignored)
            losses.append(loss)
            if needs[0]:
                of_rows.append(slopes @ weight)
            if needs[1]:
                of_weight = slopes.T @ rows if of_weight is None else slopes.T @ rows + of_weight
            if needs[2]:
                of_bias = slopes.sum(0) if of_bias is None else slopes.sum(0) + of_bias
        count = (labels != ignored).sum() if is_mean else labels.new_ones(())
        ctx.save_for_backward(count, torch.cat(of_rows) if of_rows else None, of_weight, of_bias)
        return torch.stack(losses).sum() / count

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        count, *parts = ctx.saved_tensors
        scale = torch.where(count > 0, gradient / count, 0)
        return *(None if part is None else part * scale for part in parts), None, None, None, None


def _loss_and_slopes(logits: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """The sum of the rows' losses, and its gradient."""
    peak, counts = logits.amax(-1), labels != ignored
    weights = (logits - peak[:, None]).exp()
    total = weights.sum(-1)
    losses = peak + aten.nll_loss(logits, labels, None, _UNREDUCED, ignored) + total.log()
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    return losses.where(counts, 0).sum(), (weights * (1 / total)[:, None] - is_label.float()) * counts[
        :, None
    ]


def _after(x: Tensor, *earlier: Tensor | None) -> Tensor:
    """Multiplies by a 1 that depends on the earlier tensors, or fusion would compute all chunks at once."""
    elements = [tensor.flatten()[0] for tensor in earlier if tensor is not None]
    return x * torch.stack(elements).sum().isnan().float().clamp_min(1) if elements else x

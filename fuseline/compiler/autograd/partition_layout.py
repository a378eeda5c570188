"""Saves the images around convolutions with their channels innermost, as both passes' kernels want them.

    before:  the forward graph saves y
    after:   it saves y.permute(0, 2, 3, 1).contiguous(),
             and the backward graph permutes that back

Only the backward pass ever sees a saved intermediate, so it need not have eager's strides. On a GPU it
keeps them: convolutions run in cuDNN there, and a transposed copy would only add traffic.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fuseline.compiler.rewrites.editing import Editor
from fuseline.target import Target

aten = torch.ops.aten


def save_channels_last(forward: Graph, backward: Graph, results: int, target: Target) -> None:
    """Edits both graphs. The forward graph's outputs after the first `results` are what it saves."""
    output, images = forward.output_node(), _images(forward)
    outputs: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    inputs = {node.name: node for node in backward.find_nodes(op="placeholder")}
    first_op = next(node for node in backward.nodes if node.op != "placeholder")
    for at, node in enumerate(outputs):
        if at < results or node not in images or node in outputs[:results] or node.name not in inputs:
            continue
        if not (target.is_cpu(node.meta["val"].device) and node.meta["val"].is_contiguous()):
            continue
        positions = range(2, node.meta["val"].dim())
        outputs[at] = _reordered(Editor(node, output), node, [0, *positions, 1])
        saved, users = inputs[node.name], list(inputs[node.name].users)
        saved.meta = {**saved.meta, "val": outputs[at].meta["val"]}
        order = [0, positions[-1], *(dim - 1 for dim in positions)]
        restored = _reordered(Editor(saved, first_op), saved, order)
        for user in users:
            user.replace_input_with(saved, restored)
    output.args = (tuple(outputs),)


def _reordered(edit: Editor, tensor: Node, order: list[int]) -> Node:
    """A permuted copy, which fusion turns into a change of indices."""
    permuted = edit(aten.permute.default, tensor, order)
    return edit(aten.clone.default, permuted, memory_format=torch.contiguous_format)


def _images(graph: Graph) -> set[Node]:
    """The results of convolutions, and what follows from them and keeps their form."""
    ranks: dict[Node, int] = {}
    for node in graph.nodes:
        value = node.meta.get("val")
        if node.target is aten.convolution.default:
            ranks[node] = node.meta["val"].dim()
        elif node.target is operator.getitem or not getattr(node.target, "is_view", True):
            for rank in (ranks[operand] for operand in node.all_input_nodes if operand in ranks):
                if isinstance(value, tuple) or (isinstance(value, torch.Tensor) and value.dim() == rank):
                    ranks[node] = rank
    return {node for node in ranks if isinstance(node.meta["val"], torch.Tensor)}

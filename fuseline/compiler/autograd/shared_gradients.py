"""Gives each gradient that a backward graph returns memory of its own.

    before:  return g, g.view(6, 4)
    after:   return g, g.view(6, 4).clone()

Autograd keeps a dense gradient as a parameter's `.grad` without copying it. Clipping or accumulating one
would then change the other. It does copy a tensor that it gets twice.
"""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuseline.compiler.rewrites.editing import Editor
from fuseline.runtime.tensor_memory import storage_id


def separate(graph: Graph) -> None:
    output, kept = graph.output_node(), defaultdict[int, list[torch.Tensor]](list)
    for node in output.all_input_nodes:
        value: Any = node.meta.get("val")
        if (storage := storage_id(value)) is None or statically_known_true(_span(value) != value.numel()):
            continue
        if all(_ends_before(value, other) or _ends_before(other, value) for other in kept[storage]):
            kept[storage].append(value)
        else:
            output.replace_input_with(node, Editor(node, output)(torch.ops.aten.clone.default, node))


def _span(tensor: torch.Tensor) -> Any:
    """Unlike `elements_spanned`, it guards on no symbolic size."""
    return 1 + sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride(), strict=True))


def _ends_before(first: torch.Tensor, second: torch.Tensor) -> bool:
    end = (first.storage_offset() + _span(first)) * first.itemsize
    return statically_known_true(end <= second.storage_offset() * second.itemsize)

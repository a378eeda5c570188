"""Turns the question whether a checkpoint is recomputing into an input, which a CUDA graph can take too.

before:  flag = is_recomputing(x)
after:   flag is one more input,
         which each call appends
"""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from fuseline import recomputation


def to_inputs(module: GraphModule) -> list[torch.device]:
    """Edits an ATen graph, and gives the device of each new input."""
    graph, inputs = module.graph, dict[torch.device, Node]()
    for node in graph.find_nodes(op="call_function", target=recomputation.FLAG):
        if (device := node.meta["val"].device) not in inputs:
            with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
                inputs[device] = graph.placeholder(f"is_recomputing_{len(inputs)}")
            inputs[device].meta["val"] = node.meta["val"]
        node.replace_all_uses_with(inputs[device])
        graph.erase_node(node)
    if inputs:
        module.recompile()
    return list(inputs)


def values(devices: Sequence[torch.device]) -> list[torch.Tensor]:
    return [recomputation.flag(recomputation.is_under_way(), device) for device in devices]

"""Finds running statistics in the body of a loop or a branch. AOTAutograd would drop their update."""

from types import FunctionType

import torch
from torch.fx import GraphModule, Node

from fuseline.compiler.patches.python import nodes

_CONTROL = ("cond", "while_loop", "scan", "map_impl")


def hazard(captured: GraphModule) -> str | None:
    for module in _modules_in(captured):
        for node in module.graph.nodes:
            if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _CONTROL:
                names = (str(operand.target) for operand in node.all_input_nodes if operand.op == "get_attr")
                if any(are_updated_in(getattr(module, name)) for name in names):
                    return f"the body of a {node.target.name()} updates running statistics"
    return None


def are_updated_in(body: object) -> bool:
    return any(_updates(op) for part in _modules_in(body) for op in part.graph.nodes)


def _modules_in(root: object) -> list[GraphModule]:
    parts = root.modules() if isinstance(root, GraphModule) else ()
    return [part for part in parts if isinstance(part, GraphModule)]


def _updates(op: Node) -> bool:
    name = nodes.name_of(op.target).removesuffix(".default")
    if name not in ("batch_norm", "instance_norm"):
        return False
    at = 1 if isinstance(op.target, FunctionType) else 3  # the native functions take the weights first
    means = op.args[at] if at < len(op.args) else op.kwargs.get("running_mean")
    named = op.kwargs.get("training", op.kwargs.get("use_input_stats", name == "instance_norm"))
    return means is not None and bool(op.args[5] if len(op.args) > 5 else named)

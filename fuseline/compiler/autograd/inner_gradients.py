"""A traced `autograd.grad` sees neither the hooks nor the history of the graph's inputs.

A call in which those would matter runs in PyTorch.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fuseline.compiler.compiled_graph import in_pytorch
from fuseline.compiler.patches.python.nodes import nodes_in

_REASON = "autograd.grad asks for an input that has a hook, or from which another input was computed"


def calls_in(captured: GraphModule) -> list[Node]:
    return captured.graph.find_nodes(op="call_function", target=torch.autograd.grad)


def checked(run: Callable[..., Any], captured: GraphModule, strict: bool) -> Callable[..., Any]:
    positions = {node: at for at, node in enumerate(captured.graph.find_nodes(op="placeholder"))}
    asked, behind = set[Node](), set[Node]()
    for call in calls_in(captured):
        given = dict(zip(("outputs", "inputs"), call.args, strict=False)) | dict(call.kwargs)
        asked.update(nodes_in(given["inputs"]))
        behind.update(nodes_in(given["outputs"]))
    for node in reversed(captured.graph.nodes):
        if node in behind:
            behind.update(node.all_input_nodes)
    targets, sources = (
        [at for node, at in positions.items() if node in nodes and _needs_gradient(node)]
        for nodes in (asked, behind)
    )
    eager = cache(partial(in_pytorch, captured, _REASON, strict))

    def choose_and_run(*inputs: Any) -> Any:
        is_seen = _reaches_outside([inputs[at] for at in targets], [inputs[at] for at in sources])
        return (eager() if is_seen else run)(*inputs)

    return choose_and_run if targets else run


def _needs_gradient(node: Node) -> bool:
    return getattr(node.meta.get("example_value"), "requires_grad", False)


def _reaches_outside(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> bool:
    if any(target._backward_hooks or target.retains_grad for target in targets):
        return True
    computed = [x for x in sources if not x.is_leaf and any(target is not x for target in targets)]
    return bool(computed) and _leads_to(
        computed, {torch.autograd.graph.get_gradient_edge(x).node for x in targets}
    )


def _leads_to(tensors: Sequence[torch.Tensor], ends: Collection[Any]) -> bool:
    waiting: list[Any] = [x.grad_fn for x in tensors]
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node in ends:
                return True
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return False

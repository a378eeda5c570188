"""Questions about the nodes of the graph that Dynamo is building."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch.fx import GraphModule, Node, Proxy
from torch.fx.node import map_aggregate

from fuseline.compiler.patches.replacing import wrapped


def before_each_op(check: Callable[[OutputGraph, Any, Any, Any], None]) -> AbstractContextManager[None]:
    """Meanwhile `check` gets the graph, and the target, arguments and keywords of each node to be added."""

    def checking(
        create: Any, output: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any
    ) -> Any:
        check(output, target, args, kwargs)
        return create(output, kind, target, args, kwargs, *rest, **named)

    return wrapped(OutputGraph, "create_proxy", checking)


def before_compiling(check: Callable[[OutputGraph, list[Node]], None]) -> AbstractContextManager[None]:
    """Meanwhile `check` gets each finished graph, and its results."""

    def checking(compile_graph: Any, output: Any, tracer: Any, results: Any, root: Any) -> Any:
        check(output, nodes_in([result.as_proxy() for result in results]))
        return compile_graph(output, tracer, results, root)

    return wrapped(OutputGraph, "compile_and_call_fx_graph", checking)


def last_node(output: OutputGraph) -> Node | None:
    return next(iter(reversed(output.graph.nodes)), None)


def name_of(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def namespace_of(target: Any) -> str | None:
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0]
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None


def nodes_in(operands: Any) -> list[Node]:
    leaves: list[Any] = []
    map_aggregate(operands, leaves.append)
    return [
        leaf.node if isinstance(leaf, Proxy) else leaf for leaf in leaves if isinstance(leaf, Proxy | Node)
    ]


def tensor_of(node: Node) -> torch.Tensor | None:
    value = node.meta.get("example_value")
    return value if isinstance(value, torch.Tensor) else None


def tensors_in(operands: Any) -> list[torch.Tensor]:
    return [tensor for node in nodes_in(operands) if (tensor := tensor_of(node)) is not None]


def share_memory(first: Node, second: Node) -> bool:
    tensors = tensors_in([first, second])
    return len(tensors) == 2 and torch._C._is_alias_of(*tensors)  # type: ignore[attr-defined]


def write_count(node: Node) -> int:
    """How often the ops that were traced so far change the tensor in place."""
    tensor = tensor_of(node)
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def written_inputs(output: OutputGraph) -> list[Node]:
    """The input tensors that the ops which were traced so far may change."""
    subgraphs = [module.graph for module in output.nn_modules.values() if isinstance(module, GraphModule)]
    ops = (node for graph in (output.graph, *subgraphs) for node in graph.nodes if node.op.startswith("call"))
    unseen = {operand for op in ops if writes_unseen(op) for operand in op.all_input_nodes}
    inputs = (node for node in output.graph.find_nodes(op="placeholder") if tensor_of(node) is not None)
    return [node for node in inputs if write_count(node) or node in unseen]


def writes_unseen(op: Node) -> bool:
    """Version counters miss running statistics, and writes through `.data`."""
    name = name_of(op.target)
    if name in ("batch_norm", "instance_norm"):
        return any(argument is True for argument in (*op.args, *op.kwargs.values()))
    return name == "_get_data_attr"

"""Replaces a node of an ATen graph by the trace of a function that computes the same."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fuseline.compiler.rewrites.tracing import fake_mode_of, trace

aten = torch.ops.aten


def signature_of(node: Node) -> Hashable:
    """Nodes that have the same signature can share a trace."""
    return node.target, repr(map_arg((node.args, node.kwargs), _describe))


def trace_call(
    node: Node, function: Callable[..., Any], decompositions: Mapping[Any, Any] | None = None
) -> GraphModule:
    """Traces the function on the node's arguments."""

    def call(*values: Any) -> Any:
        remaining = iter(values)
        args, kwargs = map_arg((node.args, node.kwargs), lambda _: next(remaining))
        return function(*args, **kwargs)

    values = [operand.meta.get("val") for operand in _operands(node)]
    mode = detect_fake_mode(values)
    assert mode is not None and mode.shape_env is not None
    with fake_mode_of(values), mode.shape_env.ignore_fresh_unbacked_symbols():
        parts = trace(call, [_unshared(value) for value in values], decompositions)
    parts.graph.eliminate_dead_code()
    return parts


def results_of(parts: GraphModule) -> list[Any]:
    return tree_leaves(map_arg(parts.graph.output_node().args[0], lambda result: result.meta.get("val")))


def inlined(module: GraphModule, node: Node, parts: GraphModule) -> Any:
    """Copies the trace to before the node, and gives the nodes of its results."""
    graph, source = module.graph, _source(node)
    copies = dict(zip(parts.graph.find_nodes(op="placeholder"), _operands(node), strict=True))
    with graph.inserting_before(node):
        for part in parts.graph.nodes:
            if part.op in ("placeholder", "output"):
                continue
            copy = copies[part] = graph.node_copy(part, copies.__getitem__)
            copy.meta = {"val": part.meta.get("val"), **source, **_source(part)}
            if part.op == "get_attr":
                copy.target = f"{node.name}_{copy.name}"
                setattr(module, copy.target, getattr(parts, part.target))
    return map_arg(parts.graph.output_node().args[0], copies.__getitem__)


def splice(module: GraphModule, node: Node, parts: GraphModule) -> None:
    graph, source, results = module.graph, _source(node), inlined(module, node, parts)
    with graph.inserting_before(node):
        if isinstance(results, Node):
            replacements = {node: results}
        else:
            replacements = {user: results[user.args[1]] for user in node.users}
        for replaced, result in replacements.items():
            if result is not None:
                # The parts may lay the result out otherwise, or return an operand: this gives it
                # eager's strides and a storage of its own.
                result = graph.call_function(aten.clone.default, (result,))
                result.meta = {"val": replaced.meta["val"], **source}
            replaced.replace_all_uses_with(result)
    for replaced in dict.fromkeys([*replacements, node]):
        graph.erase_node(replaced)


def _source(node: Node) -> dict[str, Any]:
    """What ties a node to the user's call: its origin, or the tag that this will come from."""
    return {key: node.meta[key] for key in ("origin", "custom") if node.meta.get(key)}


def _unshared(value: Any) -> Any:
    """The tensor on a new storage. It keeps its offset, as lowering places views by relative offsets."""
    if not isinstance(value, torch.Tensor):
        return value
    memory = torch.empty(
        value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype, device=value.device
    )
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def agree(result: Any, expected: Any) -> bool:
    if isinstance(result, torch.Tensor) and isinstance(expected, torch.Tensor):
        return result.dtype == expected.dtype and statically_known_true(sym_eq(result.shape, expected.shape))
    return result is None and expected is None


def _operands(node: Node) -> list[Node]:
    """Unlike `all_input_nodes`, this keeps repeats, so that one trace serves both op(x, x) and op(x, y)."""
    operands: list[Node] = []
    map_arg((node.args, node.kwargs), operands.append)
    return operands


def _describe(node: Node) -> Any:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return value
    return value.dtype, value.device, value.shape, value.stride(), value.storage_offset()

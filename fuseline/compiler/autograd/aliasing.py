"""The writes through views that AOTAutograd gets wrong when it makes a graph functional.

Such a graph runs in PyTorch as Dynamo captured it, unless the view can be traced as another.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fuseline.compiler.autograd import custom_functions
from fuseline.compiler.patches.dynamo import scalar_indices
from fuseline.compiler.patches.python.nodes import share_memory, tensor_of
from fuseline.runtime.tensor_memory import storage_id

_IN_PLACE_OPERATORS = frozenset(
    getattr(operator, name)
    for name in (
        *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    )
)


def hazard(captured: GraphModule) -> str | None:
    """Why the graph would not mean the same without its writes in place."""
    seen = set()
    for node in captured.graph.nodes:
        for written in written_by(node):
            for view, base in views_behind(written):
                if view in seen:
                    break
                seen.add(view)
                if _cannot_be_undone(view, base):
                    return f"it writes through {_name(view)}, a view with gaps or repeats"
    if _is_output_written_later(captured):
        return "the backward of a custom function writes a tensor that the graph makes and returns"
    return scalar_indices.hazard(captured)


def _is_output_written_later(captured: GraphModule) -> bool:
    graph = captured.graph
    nodes = (node for body in custom_functions.backward_bodies(captured) for node in body.graph.nodes)
    written = {_storage(tensor) for node in nodes for tensor in written_by(node)} - {None}
    written -= set(map(_storage, graph.find_nodes(op="placeholder") if written else ()))
    return any(_storage(output) in written for output in graph.output_node().all_input_nodes)


def detach_stale_views(captured: GraphModule) -> None:
    """Autograd refuses to look at a view made under `no_grad` of a parameter that has since changed."""
    output = captured.graph.output_node()
    for node in output.all_input_nodes:
        try:
            getattr(node.meta.get("example_value"), "grad_fn", None)
        except RuntimeError:
            with captured.graph.inserting_before(output):
                detached = captured.graph.call_method("detach", (node,))
            detached.meta = node.meta | {"example_value": node.meta["example_value"].detach()}
            output.replace_input_with(node, detached)
            captured.recompile()


def copy_custom_views(captured: GraphModule) -> None:
    """Copies a custom function's result if that is a view, and the caller sees its memory by two ways.

    AOTAutograd would make such an output anew as a plain view, whose gradient would skip `backward`.
    Eager refuses to differentiate these views after a write to their memory, so a copy serves as well.
    """
    graph = captured.graph
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        value = tensor_of(node)
        if (
            value is None
            or not value._is_view()
            or node.args[0].target is not torch.ops.higher_order.autograd_function_apply
        ):
            continue
        outputs = [output for output in graph.output_node().all_input_nodes if share_memory(output, node)]
        is_input = any(share_memory(given, node) for given in graph.find_nodes(op="placeholder"))
        is_lost = len(outputs) > 1 or (is_input and outputs not in ([], [node]))
        if is_lost and value.requires_grad and last_write(node) is node:
            with graph.inserting_after(node):
                copy = graph.call_method("clone")
            node.replace_all_uses_with(copy)
            copy.args, copy.meta = (node,), dict(node.meta)
            captured.recompile()


def last_write(node: Node) -> Node:
    """The node after which this one's tensor keeps its elements."""
    last, storage = node, _storage(node)
    for later in node.graph.nodes:
        if later > node and any(_storage(written) == storage for written in written_by(later)):
            last = later
    return last


def written_by(node: Node) -> list[Node]:
    if node.op not in ("call_function", "call_method"):
        return []
    name, named = _name(node), _named_arguments(node)
    is_in_place = (
        node.target in _IN_PLACE_OPERATORS
        or node.target is scalar_indices.assign
        or (name.endswith("_") and not name.endswith("__"))
        or name.startswith("__i")
        or named.get("inplace")
    )
    written = [node.args[:1] if is_in_place else (), *map(named.get, ("out", "running_mean", "running_var"))]
    if named.get("max_norm") is not None:
        written.append(named.get("weight"))
    found: list[Node] = []
    torch.fx.node.map_arg(written, found.append)
    return found


def _named_arguments(node: Node) -> dict[str, Any]:
    """The arguments by name. For a Python function, that includes the arguments given by position."""
    code = getattr(node.target, "__code__", None)
    return (
        dict(zip(code.co_varnames[: code.co_argcount] if code else (), node.args, strict=False)) | node.kwargs
    )


def views_behind(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each step from a view back to the tensor that owns its memory."""
    while (storage := _storage(node)) is not None:
        base = next((operand for operand in node.all_input_nodes if _storage(operand) == storage), None)
        if base is None:
            return
        yield node, base
        node = base


def _cannot_be_undone(view: Node, base: Node) -> bool:
    made, source = view.meta.get("example_value"), base.meta.get("example_value")
    if not isinstance(made, torch.Tensor):
        return False
    if _name(view) == "unfold" and isinstance(source, torch.Tensor):
        settings = dict(zip(("dimension", "size", "step"), view.args[1:], strict=False)) | dict(view.kwargs)
        return bool(settings["size"] != settings["step"] or made.numel() != source.numel())
    repeats = any(guard_or_false(made.stride(at) == 0) and n != 1 for at, n in enumerate(made.shape))
    return repeats or _name(view) == "as_strided"


def _name(node: Node) -> str:
    target = getattr(node.target, "overloadpacket", node.target)
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def _storage(node: Node) -> int | None:
    """The storage of the node's tensor, or of the first of its tensors if it gives several."""
    value = node.meta.get("example_value")
    return storage_id(value[0] if isinstance(value, list | tuple) and value else value)

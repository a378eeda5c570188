"""Applies to a backward graph the autocast that is on where `backward()` is called.

The graph is traced with autocast off, whatever the forward pass had, since that is how eager usually runs it.
"""

from collections.abc import Collection
from contextlib import ExitStack

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fuseline.compiler.autograd import custom_functions
from fuseline.compiler.rewrites.editing import Editor, replace
from fuseline.compiler.rewrites.tracing import fake_mode_of
from fuseline.lowering.graph import DEVICE_TYPES

State = tuple[tuple[str, torch.dtype], ...]  # each kind of device that has autocast on, and its type

_TAG = "has_own_autocast"


def current_state() -> State:
    devices = filter(torch.is_autocast_enabled, DEVICE_TYPES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in devices)


def tag_own_regions(captured: GraphModule) -> None:
    """Notes the calls for which a custom function's `backward` sets autocast itself, as `custom_bwd` does."""
    for body in custom_functions.backward_bodies(captured):
        depth = 0
        for node in body.graph.nodes:
            depth += (node.target is torch.amp._enter_autocast) - (node.target is torch.amp._exit_autocast)
            if depth:
                node.meta["custom"] = {**(node.meta.get("custom") or {}), _TAG: True}


def apply_autocast(module: GraphModule, state: State, gradients: Collection[Node]) -> bool:
    """Rewrites the ops that compute `gradients`, in place. Returns whether that changed anything.

    What the graph recomputes of the forward pass keeps the types that it had there.
    """
    subjects = [node for node in module.graph.nodes if node in gradients and _is_subject(node)]
    with ExitStack() as stack:
        for device, dtype in state:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        types = {node: _autocast_type(node) for node in subjects}
    changes = {node: dtype for node, dtype in types.items() if dtype != node.meta["val"].dtype}
    for node, dtype in changes.items():
        _compute_in(dtype, node)
    module.recompile()
    return bool(changes)


def _is_subject(node: Node) -> bool:
    result = node.meta.get("val")
    return (
        isinstance(node.target, torch._ops.OpOverload)
        and isinstance(result, torch.Tensor)
        and result.device.type in DEVICE_TYPES
        and _TAG not in (node.meta.get("custom") or {})
        and torch._C._dispatch_has_kernel_for_dispatch_key(
            node.target.name(), f"Autocast{result.device.type.upper()}"
        )
    )


def _autocast_type(node: Node) -> torch.dtype:
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    with fake_mode_of([node.meta["val"]]), torch.no_grad():
        return node.target(*args, **kwargs).dtype  # type: ignore[operator]


def _compute_in(dtype: torch.dtype, node: Node) -> None:
    editor = Editor(node)

    def converted(operand: Node) -> Node:
        value = operand.meta["val"]
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return editor.cast(operand, dtype) if is_float else operand

    args, kwargs = map_arg((node.args, node.kwargs), converted)
    replace(node, editor.cast(editor(node.target, *args, **kwargs), node.meta["val"].dtype))

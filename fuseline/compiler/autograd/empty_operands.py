"""Finds the calls on empty tensors that tracing accepts and eager refuses, such as the maximum of nothing."""

import re
import warnings
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.types import py_sym_types
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

_OWN_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn")


def refusal(captured: GraphModule) -> str | None:
    """PyTorch's error for a call that makes something out of an empty tensor, or the reverse."""
    for node in filter(_is_doubtful, captured.graph.nodes):
        args, kwargs = torch.fx.node.map_arg(
            (node.args, node.kwargs), lambda operand: operand.meta.get("example_value")
        )
        try:
            with (
                _disable_current_modes(),
                torch.random.fork_rng([]),
                warnings.catch_warnings(action="ignore"),
            ):
                call = getattr(Interpreter(captured), node.op)
                result = call(node.target, *tree_map(_stand_in, (args, kwargs)))
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            return str(error)
        if _convolves_mixed_types(node) and result.dtype != node.meta["example_value"].dtype:
            return "tracing mistakes the type of a result of empty operands"
    return None


def _is_doubtful(node: Node) -> bool:
    operands, results = _tensors(*node.all_input_nodes), _tensors(node)
    if any(map(_is_empty, operands)):
        is_doubtful = _convolves_mixed_types(node) or not all(map(_is_empty, results))
    else:
        is_doubtful = bool(operands) and any(map(_is_empty, results))
    values = tree_leaves([operand.meta.get("example_value") for operand in node.all_input_nodes])
    return (
        is_doubtful
        and _is_pytorchs_own(node)
        and all(x.layout == torch.strided for x in operands)
        and not has_free_unbacked_symbols([x for x in values if isinstance(x, (torch.Tensor, *py_sym_types))])
    )


def _convolves_mixed_types(node: Node) -> bool:
    """Eager allows that of empty operands, and torch 2.11 then traces the result with the wrong type."""
    types = {operand.dtype for operand in _tensors(*node.all_input_nodes)}
    is_convolution = re.fullmatch(r"conv(_transpose)?\dd", getattr(node.target, "__name__", "")) is not None
    return is_convolution and len(types) > 1 and not torch._C._is_any_autocast_enabled()


def _is_pytorchs_own(node: Node) -> bool:
    """Only PyTorch's own functions are safe to try, since any other may have side effects."""
    if isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(node.target).startswith("aten.")
    module = getattr(node.target, "__module__", None) or ""
    return node.op == "call_method" or module in _OWN_MODULES


def _tensors(*nodes: Node) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("example_value") for node in nodes])
    return [value for value in values if isinstance(value, torch.Tensor) and not value.is_nested]


def _is_empty(tensor: torch.Tensor) -> bool:
    """A symbolic size that is 0 gets a guard."""
    return any(_stand_in(extent) == 0 and extent == 0 for extent in tensor.shape)


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.zeros(list(map(_stand_in, value.shape)), dtype=value.dtype, device=value.device)
    return value.node.hint if isinstance(value, py_sym_types) else value

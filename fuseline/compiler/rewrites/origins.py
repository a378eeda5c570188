"""Ties each ATen node to the call in the user's program that it derives from."""

import operator
import os
import re
from dataclasses import replace

import torch
from torch.fx import Graph, GraphModule, Node
from torch.types import py_sym_types

from fuseline.compiler import op_names
from fuseline.compiler.options import Options
from fuseline.compiler.rewrites.editing import named_arguments
from fuseline.ir.origin import Origin

_STACK_LINE = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def tag_calls(captured: GraphModule) -> None:
    """Notes each call of Dynamo's graph in `meta["custom"]`, which reaches its forward and backward ops."""
    for path, module in captured.named_modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if node.op in ("call_function", "call_method"):
                tag = Origin("", op_names.family(node.target), f"{path}.{node.name}".lstrip("."), _line(node))
                node.meta["custom"] = {**(node.meta.get("custom") or {}), "fuseline": tag}


def call_of(node: Node) -> Origin | None:
    return (node.meta.get("custom") or {}).get("fuseline")


def assign_origins(graph: Graph, options: Options) -> None:
    """Sets `meta["origin"]` on every node of an ATen graph, and `meta["denied"]` where options say so."""
    for node in graph.nodes:
        if node.target is operator.getitem:
            node.meta["origin"] = node.args[0].meta["origin"]
        elif node.target is torch.ops.aten.copy_.default:
            # It stores a mutated input, so it belongs to the call that computed the new value.
            source = node.args[1]
            node.meta["origin"] = replace(source.meta["origin"], op=str(node.target))
            if "denied" in source.meta:
                node.meta["denied"] = source.meta["denied"]
        else:
            call = call_of(node) or Origin("", op_names.family(node.target), f"aten.{node.name}")
            is_op = isinstance(node.target, torch._ops.OpOverload)
            node.meta["origin"] = replace(
                call, op=str(node.target) if is_op else op_names.family(node.target)
            )
            if is_op:
                _apply_op_lists(node, node.target, options)


def _apply_op_lists(node: Node, op: torch._ops.OpOverload, options: Options) -> None:
    origin = node.meta["origin"]
    if isinstance(node.meta.get("val"), py_sym_types):
        return
    if name := op_names.match(options.deny_ops, origin.call, op):
        node.meta["origin"] = replace(origin, call=name)
        node.meta["denied"] = "denied by deny_ops or FUSELINE_DENY_OPS"
    elif op_names.RANDOM in options.deny_ops and _draws(node, op):
        node.meta["denied"] = 'denied as "random" by deny_ops or FUSELINE_DENY_OPS'
    # A view computes nothing, so nobody thinks of allowing it.
    elif options.allow_ops and not op.is_view and not op_names.match(options.allow_ops, origin.call, op):
        node.meta["denied"] = "not allowed by allow_ops or FUSELINE_ALLOW_OPS"


def _draws(node: Node, op: torch._ops.OpOverload) -> bool:
    """Attention is tagged as random even without dropout."""
    return torch.Tag.nondeterministic_seeded in op.tags and named_arguments(node).get("dropout_p") != 0


def _line(node: Node) -> str:
    """The user's innermost line. A model of PyTorch's layers alone has only their `forward`."""
    for path, number in reversed(_STACK_LINE.findall(node.stack_trace or "")):
        if not path.startswith(_LIBRARIES):
            return f"{os.path.basename(path)}:{number}"
    for _, layer in reversed((node.meta.get("nn_module_stack") or {}).values()):
        if code := getattr(getattr(layer, "forward", None), "__code__", None):
            return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    return ""

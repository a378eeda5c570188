"""Replaces an op that has no lowering rule by PyTorch's decomposition of it, if that compiles whole.

Half a decomposition would be slower in PyTorch than the op itself. Working after AOTAutograd also
means that gradients always come from eager's formulas.
"""

import functools
import operator
import re
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.types import py_sym_types
from torch.utils._pytree import tree_leaves

from fuseline.compiler.rewrites import splicing
from fuseline.compiler.rewrites.formulas import own_decompositions
from fuseline.compiler.rewrites.scalar_checks import add_scalar_checks
from fuseline.lowering.graph import DEVICE_TYPES, has_rule

aten = torch.ops.aten

# PyTorch's own kernels for these are far faster than their parts.
_KEPT_WHOLE = re.compile(r"attention|convolution|conv\d|conv_|rnn|lstm|gru")
# In half precision, eager rounds these at steps where their parts do not.
_WHOLE_IF_NARROW = (aten.logspace, aten.linalg_cross)


def decompose(module: GraphModule) -> None:
    """Rewrites the graph in place. Its nodes must have origins."""
    add_scalar_checks(module.graph)
    traces: dict[Hashable, GraphModule | None] = {}
    for node in list(module.graph.nodes):
        if node.target is aten.view.dtype and not _must_stay_a_view(node):
            node.target = aten.view_copy.dtype
        if node.meta.get("denied") or not _is_candidate(node):
            continue
        signature = splicing.signature_of(node)
        if signature not in traces:
            traces[signature] = _trace_parts(node)
        if (parts := traces[signature]) is not None:
            splicing.splice(module, node, parts)


def _must_stay_a_view(view: Node) -> bool:
    """Whether anything could tell this view from a copy."""
    if not all(map(_is_ordinary, tree_leaves([view.meta["val"], view.all_input_nodes[0].meta["val"]]))):
        return True
    for user in view.users:
        op = user.target
        if not isinstance(op, OpOverload) or op._schema.is_mutable or "as_strided" in op.name():
            return True
        if (op.is_view or op is aten._unsafe_view.default) and _must_stay_a_view(user):
            return True
    return not view.meta["val"].is_contiguous()


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = decomposition_table | own_decompositions()
    return {op: function for op, function in table.items() if _may_decompose(op)}


def _may_decompose(op: Any) -> bool:
    return (
        isinstance(op, OpOverload)
        and not has_rule(op)
        and not _KEPT_WHOLE.search(op.name())
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not any(argument.alias_info for argument in (*op._schema.arguments, *op._schema.returns))
    )


def _is_candidate(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or has_rule(node.target):
        return False
    result = node.meta.get("val")
    if node.target.overloadpacket in _WHOLE_IF_NARROW and node.meta["val"].itemsize == 2:
        return False
    values = tree_leaves([result, *(operand.meta.get("val") for operand in node.all_input_nodes)])
    return (
        node.target in _decompositions()
        and (isinstance(result, torch.Tensor) or all(user.target is operator.getitem for user in node.users))
        and all(_is_ordinary(value) for value in values if isinstance(value, torch.Tensor))
    )


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether rules apply to the tensor: otherwise each part would run in PyTorch on its own."""
    return tensor.device.type in DEVICE_TYPES and tensor.layout == torch.strided and not tensor.is_complex()


def _trace_parts(node: Node) -> GraphModule | None:
    op = node.target
    assert isinstance(op, OpOverload)

    try:
        parts = splicing.trace_call(node, op, _decompositions())
    except Exception:  # decompositions refuse, in any way they like, the cases that they do not cover
        return None
    results, expected = splicing.results_of(parts), tree_leaves(node.meta["val"])
    agrees = len(results) == len(expected) and all(map(splicing.agree, results, expected))
    is_the_users_offset = op is aten.as_strided_copy.default  # which lowering places at run time
    return parts if agrees and (is_the_users_offset or all(map(_compiles, parts.graph.nodes))) else None


def _compiles(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        is_arithmetic = isinstance(node.meta.get("val"), py_sym_types)
        return node.op != "call_function" or op is operator.getitem or is_arithmetic or has_rule(op)
    # as_strided would depend on storage offsets, which may differ at run time.
    if op._schema.is_mutable or torch.Tag.data_dependent_output in op.tags or op is aten.as_strided.default:
        return False
    return has_rule(op) or isinstance(node.meta.get("val"), py_sym_types)

"""Reads from a backward graph which results each gradient and each saved tensor belongs to.

A *result* is a tensor that AOTAutograd's function returns: a written input, an output, or the base of
several outputs. A *tangent* is the gradient that the backward graph takes for a result.
The *mark* of an output is its position. An input that the graph writes counts as an output, with the mark
`~position`.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import _get_proxies
from torch.utils._pytree import tree_leaves

from fuseline.compiler.patches.python.nodes import write_count
from fuseline.compiler.torch_internals import spelled

Results = frozenset[int]

_TANGENT_NAME = re.compile(spelled("tangents", "_functorch/_aot_autograd/utils.py") + r"_\d+")
_MARK = "gradient_of_output"
_WITH_TANGENTS = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)


@contextmanager
def output_gradients_marked(captured: GraphModule) -> Iterator[None]:
    """Meanwhile the graph hooks its outputs, so that its backward graph shows the whole gradient of each."""
    graph, output = captured.graph, captured.graph.output_node()
    outputs = enumerate(tree_leaves(output.args))
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    visible: Any = {at: node for at, node in outputs if _is_differentiable(node) and node.op != "placeholder"}
    visible |= {~at: node for at, node in inputs if _is_differentiable(node) and write_count(node)}
    if len(visible) < 2:
        yield
        return
    with graph.inserting_before(output):
        marking = graph.call_function(_hook_outputs, (visible,))
    captured.recompile()
    try:
        yield
    finally:
        graph.erase_node(marking)
        captured.recompile()


def _is_differentiable(node: Any) -> bool:
    return isinstance(node, Node) and getattr(node.meta.get("example_value"), "requires_grad", False)


@torch.fx.node.has_side_effect
def _hook_outputs(outputs: Mapping[int, torch.Tensor]) -> None:
    for mark, output in outputs.items():
        if output.grad_fn is not None:
            output.register_hook(partial(_marked, mark))


def _marked(mark: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is not None:
        gradient = torch.ops.aten.alias(gradient)
        for proxy in _get_proxies(gradient):
            proxy.node.meta[_MARK] = mark
    return gradient


def marks(graph: Graph) -> dict[int, Node]:
    """The node that holds each output's whole gradient, by the output's mark."""
    aliases = graph.find_nodes(op="call_function", target=torch.ops.aten.alias.default)
    return {node.meta[_MARK]: node for node in aliases if _MARK in node.meta}


def result_marks(effects: Any) -> list[int]:
    """The mark of each result, up to the bases, which have none."""
    return [*(~at for at in effects.mutated_inp_runtime_indices), *range(len(effects.output_info))]


def tangents(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="placeholder") if _TANGENT_NAME.fullmatch(node.name)]


def saved_tensors(graph: Graph) -> list[Node]:
    inputs = graph.find_nodes(op="placeholder")
    return [node for node in inputs if has_tensors(node) and not _TANGENT_NAME.fullmatch(node.name)]


def following(sources: Collection[Node]) -> set[Node]:
    """The sources, and all tensors that are computed from them."""
    found = set(sources)
    for node in next(iter(sources)).graph.nodes if sources else ():
        if carries(node, found):
            found.add(node)
    return found


def carries(node: Node, gradients: set[Node]) -> bool:
    return node.op == "call_function" and has_tensors(node) and not gradients.isdisjoint(node.all_input_nodes)


def has_tensors(node: Node) -> bool:
    return any(isinstance(value, torch.Tensor) for value in tree_leaves(node.meta.get("val")))


def results_with_tangents(effects: Any) -> list[int]:
    """The positions of the results that have a tangent, from AOTAutograd's metadata."""
    written = (effects.input_info[at] for at in effects.mutated_inp_runtime_indices)
    flags = [info.mutates_data and info.requires_grad for info in written]
    flags += (
        info.output_type in _WITH_TANGENTS and getattr(info, "requires_grad_for_backward", info.requires_grad)
        for info in effects.output_info
    )
    return [at for at, flag in enumerate(flags + [True] * effects.num_intermediate_bases) if flag]


@dataclass(frozen=True)
class Flow:
    """Where the gradient of each result goes."""

    inputs: Mapping[Results, Sequence[int]]  # grouped by the results whose gradients reach them
    saved: Mapping[Results, Sequence[int]]  # grouped by the results whose gradients need them
    users: Mapping[int, Results]  # for each output, the other results that are computed from it
    readers: Mapping[int, frozenset[str]]  # for each result, the ops on its gradient that read saved tensors

    @staticmethod
    def of(graph: Graph, results: Sequence[int], result_marks: Sequence[int]) -> "Flow":
        everything, saved = frozenset(results), saved_tensors(graph)
        origins = _origins(graph, results)
        gradients: Any = graph.output_node().args[0]
        needs = dict(origins)
        for node in reversed(graph.nodes):
            if node not in needs:
                needed = (needs[user] for user in node.users)
                is_end = node.op == "output" or (node.op == "call_function" and not node.users)  # or a check
                needs[node] = everything if is_end else frozenset().union(*needed)
        from_saved = following(saved) - origins.keys()
        readers = [node for node in origins if not from_saved.isdisjoint(node.all_input_nodes)]
        nodes = marks(graph)
        users = {
            at: origins.get(nodes[mark], frozenset()) for at, mark in enumerate(result_marks) if mark in nodes
        }
        return Flow(
            _grouped([None if node is None else origins.get(node, everything) for node in gradients]),
            _grouped([needs[node] or everything for node in saved]),
            {output: others for output, found in users.items() if (others := found - {output})},
            {at: frozenset(node.name for node in readers if at in origins[node]) for at in results},
        )


def _origins(graph: Graph, results: Sequence[int]) -> dict[Node, Results]:
    """The results that each gradient comes from. The ops of one autograd node share theirs."""
    origins = {node: frozenset([at]) for node, at in zip(tangents(graph), results, strict=True)}
    gradients = following(origins)

    def autograd_node(node: Node) -> Any:
        return node if node.meta.get("is_gradient_acc") or _MARK in node.meta else node.meta.get("seq_nr")

    ops = (node for node in graph.nodes if node in gradients and node.op != "placeholder")
    for _, group in itertools.groupby(ops, autograd_node):
        members = list(group)
        found = (origins.get(operand, ()) for node in members for operand in node.all_input_nodes)
        origins |= dict.fromkeys(members, frozenset().union(*found))
    return origins


def _grouped(keys: Sequence[Results | None]) -> dict[Results, list[int]]:
    groups = defaultdict(list)
    for at, key in enumerate(keys):
        if key:
            groups[key].append(at)
    return dict(groups)

"""`tensor.data = value`, after which the views of the old memory must keep the old values.

In a graph they follow the tensor instead. So the assignment runs in Python if any of them is still used.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch._dynamo.source import AttrSource
from torch.fx import Node

from fuseline.compiler.patches.python import graph_breaks, nodes
from fuseline.compiler.patches.replacing import wrapped

_REASON = "`.data` is assigned while another tensor shares the memory"
_VIEWS = ("data", "T", "mT", "H", "mH", "real", "imag")


class _Assignment(NamedTuple):
    site: graph_breaks.Site
    tensor: Node
    previous: Node  # the graph's last node at the time
    old_views: list[Node]


@contextmanager
def checked() -> Iterator[None]:
    with (
        nodes.before_each_op(_noting_old_views),
        nodes.before_compiling(_checking_old_views),
        wrapped(AttrSource, "reconstruct", _checking_attributes),
    ):
        yield


def _noting_old_views(output: Any, target: Any, args: Any, kwargs: Any) -> None:
    if nodes.name_of(target) not in ("shallow_copy_data_", "set_") or len(nodes.tensors_in(args)) != 2:
        return
    site, (tensor, value) = graph_breaks.site_of(output), nodes.nodes_in(args)[:2]
    inputs, assignments = output.graph.find_nodes(op="placeholder"), _assignments(output)
    is_repeated = any(earlier.tensor is tensor for earlier in assignments)
    if is_repeated or any(nodes.share_memory(node, value) for node in inputs):
        graph_breaks.refuse(_REASON)
    views = [node for node in output.graph.nodes if node is not tensor and nodes.share_memory(node, tensor)]
    assignments.append(_Assignment(site, tensor, nodes.last_node(output) or tensor, views))


def _assignments(output: Any) -> list[_Assignment]:
    return vars(output).setdefault("data_assignments", [])


def _checking_old_views(output: Any, results: list[Node]) -> None:
    for site, tensor, previous, views in _assignments(output):
        later = [node for node in output.graph.nodes if node > previous and nodes.share_memory(node, tensor)]
        if any(
            nodes.write_count(node) for node in later if nodes.tensor_of(node) is not nodes.tensor_of(tensor)
        ):
            graph_breaks.trace_again_with_break(output, site, "`.data` is assigned and then written to")
        if any(view in results or any(user > previous for user in view.users) for view in views):
            graph_breaks.trace_again_with_break(output, site, _REASON)


def _checking_attributes(reconstruct: Any, source: Any, codegen: Any) -> None:
    """A view such as `tensor.data` is no result of the graph: Dynamo takes it again afterwards."""
    output = codegen.tx.output
    for site, _, _, views in _assignments(output):
        if views and source.member in _VIEWS:
            graph_breaks.trace_again_with_break(output, site, _REASON)
    reconstruct(source, codegen)

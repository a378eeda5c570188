"""`contiguous` and `reshape` copy only if they must, and at a size of 1 they often need not.

A size from data is traced as if it were not 1. So where a write could tell a copy from an alias, the plan
checks that it is not, and otherwise the frame runs in Python.
"""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef

from fuseline.compiler.patches.python import nodes

_COPY_IF_NEEDED = ("contiguous", "reshape", "reshape_as", "flatten", "ravel", "to")


def require_copies(captured: GraphModule) -> None:
    returned = {_storage(node) for node in captured.graph.output_node().all_input_nodes}
    untracked = {_storage(node) for node in captured.graph.nodes if nodes.writes_unseen(node)}
    for node in captured.graph.nodes:
        if _name(node) not in _COPY_IF_NEEDED or not node.all_input_nodes:
            continue
        pair = (node.all_input_nodes[0], node)
        source, copy = (part.meta.get("example_value", ()) for part in pair)
        if not (_has_storage(source) and _has_storage(copy) and has_free_unbacked_symbols(source)):
            continue
        storages = set(map(_storage, pair))
        may_be_told = source._version or copy._version or storages <= returned or storages & untracked
        if len(storages) > 1 and source.dtype == copy.dtype and may_be_told:
            for extent in filter(has_free_unbacked_symbols, source.shape):
                torch._check(extent != 1)


def _name(node: Node) -> str:
    """Without that of an overload."""
    return nodes.name_of(node.target).partition(".")[0]


def _storage(node: Node) -> StorageWeakRef | None:
    value: Any = node.meta.get("example_value")
    return StorageWeakRef(value.untyped_storage()) if _has_storage(value) else None


def _has_storage(value: Any) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided

"""Writes new ops in place of one node of an ATen graph."""

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fuseline.compiler.rewrites.tracing import fake_mode_of

_OF_THE_VALUE = ("val", "tensor_meta", "unbacked_bindings")


class Editor:
    """Inserts ops before `place`. They belong to the same call and the same checkpoint as `node`."""

    def __init__(self, node: Node, place: Node | None = None) -> None:
        self.node, self.place = node, place or node

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        values, options = map_arg((args, kwargs), lambda operand: operand.meta["val"])
        with (
            fake_mode_of(tree_leaves(self.node.meta["val"])),
            torch.no_grad(),
            torch._C._DisableAutocast(),
            enable_python_dispatcher(),
        ):
            value = target(*values, **options)
        with self.node.graph.inserting_before(self.place):
            new = self.node.graph.call_function(target, args, kwargs)
        new.meta = {key: entry for key, entry in self.node.meta.items() if key not in _OF_THE_VALUE}
        new.meta["val"] = value
        return new

    def shape(self, tensor: Node) -> list[Node | int]:
        return [
            extent if isinstance(extent, int) else self(torch.ops.aten.sym_size.int, tensor, dim)
            for dim, extent in enumerate(tensor.meta["val"].shape)
        ]

    def cast(self, tensor: Node, dtype: torch.dtype) -> Node:
        is_done = tensor.meta["val"].dtype == dtype
        return tensor if is_done else self(torch.ops.aten._to_copy.default, tensor, dtype=dtype)


def replace(old: Node, new: Node) -> None:
    """The new node takes the old one's strides, on which later views rely."""
    new.meta["val"] = old.meta["val"]
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def named_arguments(node: Node) -> dict[str, Any]:
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}

"""Corrects the strides of the views that a graph returns of an input that it writes.

With symbolic sizes AOTAutograd makes them anew with the strides of the input's new value, which need not be
the input's. Dynamo traced the write in place, so its strides are right.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fuseline.compiler.autograd import aliasing
from fuseline.ir import sizes
from fuseline.ir.sizes import Size


@dataclass(frozen=True)
class _View:
    output: int
    input: int
    strides: tuple[Size, ...]
    offset: Size  # relative to the input's offset, which no guard fixes


def corrected(run: Callable[..., Any], captured: GraphModule, written: Sequence[int]) -> Callable[..., Any]:
    inputs = captured.graph.find_nodes(op="placeholder")
    numbers = {at: value for at, value in enumerate(map(_value, inputs)) if isinstance(value, torch.SymInt)}
    symbols = {str(_size(number)): at for at, number in numbers.items()}
    positions = {inputs[at]: at for at in written}
    outputs: Any = captured.graph.output_node().args[0] if symbols else ()
    views = []
    for place, node in enumerate(outputs):
        # The owner is found through the graph. Inputs that share a storage now may not in the next call.
        owner = next((base for _, base in aliasing.views_behind(node) if base in positions), None)
        if owner is None or (view := _value(node)) is (base := _value(owner)) or view.dtype != base.dtype:
            continue
        offset = view.storage_offset() - base.storage_offset()
        if all(symbol.name in symbols for symbol in free_symbols([*view.stride(), offset])):
            views.append(_View(place, positions[owner], tuple(map(_size, view.stride())), _size(offset)))
    return partial(_run, run, views, symbols) if views else run


def _run(run: Callable[..., Any], views: Sequence[_View], symbols: Mapping[str, int], *inputs: Any) -> Any:
    outputs, values = list(run(*inputs)), {name: inputs[at] for name, at in symbols.items()}
    for view in views:
        made, base = outputs[view.output], inputs[view.input]
        strides = tuple(sizes.evaluate(stride, values) for stride in view.strides)
        offset = base.storage_offset() + sizes.evaluate(view.offset, values)
        if (made.stride(), made.storage_offset()) != (strides, offset):
            base = base if made.requires_grad else base.detach()
            outputs[view.output] = base.as_strided(made.shape, strides, offset)
    return outputs


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _size(size: int | torch.SymInt) -> Size:
    return size.node.expr if isinstance(size, torch.SymInt) else size

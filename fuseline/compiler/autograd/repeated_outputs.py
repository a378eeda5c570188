"""Gives autograd each output once. An op in place returns its operand, so two outputs may be one tensor."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.fx import GraphModule, Node


@contextmanager
def left_out(captured: GraphModule) -> Iterator[dict[int, int]]:
    """Meanwhile the graph returns None for each repeat. Yields where each repeat's tensor first stands."""
    output = captured.graph.output_node()
    outputs: Any = output.args[0]
    firsts, repeats = dict[int, int](), dict[int, int]()
    for at, node in enumerate(outputs):
        value = node.meta.get("example_value") if isinstance(node, Node) else None
        if getattr(value, "grad_fn", None) is not None and firsts.setdefault(id(value), at) != at:
            repeats[at] = firsts[id(value)]
    if not repeats:
        yield repeats
        return
    output.args = (tuple(None if at in repeats else node for at, node in enumerate(outputs)),)
    captured.recompile()
    try:
        yield repeats
    finally:
        output.args = (outputs,)
        captured.recompile()


def filled_in(run: Callable[..., Any], repeats: Mapping[int, int], *inputs: Any) -> list[Any]:
    outputs = run(*inputs)
    return [outputs[repeats.get(at, at)] for at in range(len(outputs))]

"""`register_hook` on a tensor that the caller gets, which runs in Python.

A traced hook is part of the backward graph. The caller's `retain_grad`, hooks and `autograd.grad` would see
the gradient before it, and a returned view's gradient could pass it by.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo.variables import TensorVariable
from torch.fx import Node

from fuseline.compiler.patches.python import graph_breaks, nodes
from fuseline.compiler.patches.replacing import wrapped

_REASON = "register_hook runs in Python if its tensor leaves the graph"


@contextmanager
def kept_outside() -> Iterator[None]:
    with wrapped(TensorVariable, "_method_register_hook", _noting), nodes.before_compiling(_check):
        yield


def _noting(register: Any, tensor: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    if not tensor.source:  # Dynamo hooks an input after the graph
        _hooked(tracer.output).append((graph_breaks.site_of(tracer.output), tensor.as_proxy().node))
    return register(tensor, tracer, *args, **kwargs)


def _hooked(output: Any) -> list[tuple[graph_breaks.Site, Node]]:
    return vars(output).setdefault("hooked_tensors", [])


def _check(output: Any, results: list[Node]) -> None:
    for site, tensor in _hooked(output):
        inputs = output.graph.find_nodes(op="placeholder")  # an op such as `float` may give its operand
        is_input = any(nodes.tensor_of(node) is nodes.tensor_of(tensor) for node in inputs)
        if is_input or any(nodes.share_memory(tensor, result) for result in results):
            graph_breaks.trace_again_with_break(output, site, _REASON)

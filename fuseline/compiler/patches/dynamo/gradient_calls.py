"""Lets Dynamo trace `autograd.grad(create_graph=True)`, so that a loss that holds a gradient is one graph.

Any other backward pass still breaks the graph. Tracing it would skip the hooks on parameters, such as DDP's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.variables import TorchInGraphFunctionVariable

from fuseline.compiler.patches.python import graph_breaks, nodes
from fuseline.compiler.patches.replacing import wrapped

_PARAMETERS = (
    *("outputs", "inputs", "grad_outputs", "retain_graph", "create_graph"),
    *("only_inputs", "allow_unused", "is_grads_batched"),
)


@contextmanager
def traced() -> Iterator[None]:
    if config.trace_autograd_ops:  # the user has asked for all of them
        yield
        return
    with (
        wrapped(TorchInGraphFunctionVariable, "call_function", _with_the_setting),
        nodes.before_each_op(_check),
    ):
        yield


def _with_the_setting(call: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The setting holds for this call alone. A traced `backward()` misses all that precedes the graph."""
    if function.value is not torch.autograd.grad:
        return call(function, *args, **kwargs)
    with config.patch(trace_autograd_ops=True):
        return call(function, *args, **kwargs)


def _check(output: Any, target: Any, args: Any, kwargs: Any) -> None:
    if target is not torch.autograd.grad:
        return
    given = dict(zip(_PARAMETERS, args, strict=False)) | dict(kwargs)
    # The last of several derivatives needs no graph of its own.
    follows_another = output.graph.find_nodes(op="call_function", target=target)
    if not (given.get("create_graph") is True or follows_another) or given.get("is_grads_batched"):
        graph_breaks.refuse("autograd.grad runs in Python if it is batched, or lacks create_graph=True")
    if not output.is_root_tracer():
        graph_breaks.refuse("autograd.grad runs in Python inside a checkpoint or a custom function")

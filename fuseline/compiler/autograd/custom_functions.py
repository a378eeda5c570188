"""The `backward` of a user's `autograd.Function`, as Dynamo captured it."""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule


def backward_bodies(captured: GraphModule) -> Iterator[GraphModule]:
    for path, module in captured.named_modules():
        if path.rpartition(".")[2].startswith("bwd_body"):
            yield module


def make_differentiable(captured: GraphModule) -> None:
    """Dynamo wraps each in `no_grad`, so `create_graph=True` would silently miss its ops."""
    for body in backward_bodies(captured):
        switches = body.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        if len(switches) > 1 and (switches[0].args, switches[-1].args) == ((False,), (True,)):
            body.graph.erase_node(switches[0])
            body.graph.erase_node(switches[-1])
            body.recompile()

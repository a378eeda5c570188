"""Tells a model that a checkpoint is running its forward pass again, inside the backward pass.

A checkpoint needs both runs to save the same tensors, so compiled code must be one graph for both. There
the answer is a tensor, which the compiler makes an input of the graph.
"""

import functools

import torch

_library = torch.library.Library("fuseline", "FRAGMENT")
_library.define("is_recomputing(Tensor like) -> Tensor")


def is_under_way() -> bool:
    return torch._C._current_graph_task_id() != -1


@functools.cache
def flag(value: bool, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.full((), value, device=device)


_library.impl("is_recomputing", lambda x: flag(is_under_way(), x.device).clone(), "CompositeExplicitAutograd")
torch.library.register_fake(
    "fuseline::is_recomputing", lambda like: like.new_empty((), dtype=torch.bool), lib=_library
)

FLAG = torch.ops.fuseline.is_recomputing.default

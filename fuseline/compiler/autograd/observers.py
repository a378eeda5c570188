"""Tells whether anyone looks at the gradient of an output: by a hook, `retain_grad` or `autograd.grad`."""

import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__


@dataclass
class Observer:
    tensor: Callable[[], Tensor | None]

    def is_watching(self, node: Any, keeps_graph: bool) -> bool:
        """Ask within a backward pass. `node` is the one that made the output."""
        tensor = self.tensor()
        if tensor is not None and not keeps_graph:
            self.tensor = weakref.ref(tensor)
        if getattr(node, "is_hooked", False):
            return True
        return (tensor is not None and (tensor.retains_grad or bool(tensor._backward_hooks))) or _is_asked(
            node
        )


def of_result(result: Tensor) -> Observer:
    """Its node notes hooks, so the tensor may die."""
    return Observer(weakref.ref(result))


def of_other(tensor: Tensor) -> Observer:
    """PyTorch's own nodes do not show their hooks, so the tensor is kept until the backward pass."""
    return Observer(lambda: tensor)


def note_hooks(function: Any) -> None:
    """Makes the nodes of an `autograd.Function` of ours set `is_hooked` when they get a hook."""

    def noting(register: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable
        def method(node: Any, *args: Any) -> Any:
            node.is_hooked = True
            return register(node, *args)

        return method

    nodes = function._backward_cls
    for name in ("_register_hook_dict", "register_prehook", "register_hook"):
        setattr(nodes, name, noting(getattr(nodes, name)))


def _is_asked(node: Any) -> bool:
    """Whether `autograd.grad` was called for the node's gradient. Only its caller's frame shows that."""
    if torch.autograd._is_checkpoint_valid():  # a plain `backward()`
        return False
    calls = [frame.f_locals.get("args") for frame in _frames() if frame.f_code is _ENGINE_CALL]
    return not calls or any(
        node is item or node is getattr(item, "grad_fn", None) for item in tree_leaves(calls)
    )


def _frames() -> Iterator[FrameType]:
    """Those of all threads, as a GPU's nodes do not run on the caller's."""
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            yield frame
            frame = frame.f_back

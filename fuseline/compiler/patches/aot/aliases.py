"""Corrects how AOTAutograd handles tensors that share memory, or whose own elements overlap."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fuseline.compiler.patches.ops import python_kernels
from fuseline.compiler.patches.replacing import replaced, wrapped
from fuseline.ir.buffers import nesting_order

_EXPAND = torch.ops.aten.expand.default


def inputs_taken_as_apart() -> AbstractContextManager[None]:
    """AOTAutograd would build on how the first call's inputs overlap, and never check it again.

    Instead, `autograd/overlapping_inputs.py` checks each call.
    """
    return replaced(runtime_wrappers, "compute_overlapping_inputs", lambda *_: set())


def with_contiguous_gradients() -> AbstractContextManager[None]:
    """Gives a contiguous gradient to an output whose elements overlap, such as the windows of `unfold`.

    AOTAutograd would copy the gradient into the output's own strides, where one window overwrites the next.
    """
    return wrapped(MemoryFormatMeta, "from_tensor", _layout_of_gradient)


def _layout_of_gradient(guess: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    layout = guess(*args, **kwargs)  # it has strides only if they are plain integers
    if layout.stride is not None and nesting_order(tuple(layout.size), tuple(layout.stride)) is None:
        return MemoryFormatMeta(memory_format=torch.contiguous_format)
    return layout


def without_idle_expansions() -> AbstractContextManager[None]:
    """A write through `expand` becomes `base + (new - base)`, which rounds, even if nothing is repeated."""
    return python_kernels.swapped({_EXPAND: _EXPAND.py_kernels | {DispatchKey.Autograd: _expanded}})


def _expanded(x: torch.Tensor, shape: Sequence[Any], **options: Any) -> torch.Tensor:
    added = len(shape) - x.dim()
    pairs = zip(shape, [1] * added + list(x.shape), strict=False)
    if added < 0 or not all(guard_or_false(new == -1) or guard_or_false(new == old) for new, old in pairs):
        return _EXPAND._op_dk(DispatchKey.Autograd, x, shape, **options)
    for _ in range(added):
        x = x.unsqueeze(0)
    return x if added else torch.ops.aten.alias(x)

"""Gives a contiguous gradient to an output whose elements overlap, such as the windows of `unfold`.

AOTAutograd would copy the gradient into the output's own strides, where one window overwrites the next.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta

from fuseline.compiler.patches.replacing import wrapped
from fuseline.ir.buffers import nesting_order


def with_contiguous_gradients() -> AbstractContextManager[None]:
    return wrapped(MemoryFormatMeta, "from_tensor", _layout_of_gradient)


def _layout_of_gradient(guess: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    layout = guess(*args, **kwargs)  # it has strides only if they are plain integers
    if layout.stride is not None and nesting_order(tuple(layout.size), tuple(layout.stride)) is None:
        return MemoryFormatMeta(memory_format=torch.contiguous_format)
    return layout

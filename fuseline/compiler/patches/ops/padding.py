"""Corrects how padding is traced.

Circular padding becomes concatenation, which a convolution reads through: PyTorch assigns slice after slice
of an empty tensor. The gradient of a mirrored or repeated edge keeps an image's layout, as it does in eager.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._prims_common import suggest_memory_format

from fuseline.compiler.patches.ops import python_kernels

aten = torch.ops.aten

_PAD = aten._pad_circular.default
_GRADIENTS = (aten.reflection_pad2d_backward.default, aten.replication_pad2d_backward.default)


def corrected() -> AbstractContextManager[None]:
    wanted = {op: op.py_kernels | {DispatchKey.Autograd: partial(_laid_out, op)} for op in _GRADIENTS}
    wanted[_PAD] = _PAD.py_kernels | {DispatchKey.CompositeImplicitAutograd: _padded}
    return python_kernels.swapped(wanted)


def _laid_out(op: Any, grad: torch.Tensor, x: torch.Tensor, padding: Sequence[int]) -> torch.Tensor:
    return op._op_dk(DispatchKey.Autograd, grad, x, padding).contiguous(
        memory_format=suggest_memory_format(x)
    )


def _padded(x: torch.Tensor, padding: Sequence[int]) -> torch.Tensor:
    if any(width < 0 for width in padding):
        return _PAD._op_dk(DispatchKey.CompositeImplicitAutograd, x, padding)
    for dim, before, after in zip(range(x.dim() - 1, -1, -1), padding[::2], padding[1::2], strict=False):
        x = torch.cat([x.narrow(dim, x.shape[dim] - before, before), x, x.narrow(dim, 0, after)], dim)
    return x.contiguous()

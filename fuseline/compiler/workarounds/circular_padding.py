"""Traces circular padding as concatenation, which a convolution reads through.

PyTorch assigns slice after slice of an empty tensor, and each assignment reads the one before.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch._C import DispatchKey

from fuseline.compiler.workarounds import python_kernels

_PAD = torch.ops.aten._pad_circular.default


def concatenated() -> AbstractContextManager[None]:
    return python_kernels.swapped({_PAD: _PAD.py_kernels | {DispatchKey.CompositeImplicitAutograd: _padded}})


def _padded(x: torch.Tensor, padding: Sequence[int]) -> torch.Tensor:
    if any(each < 0 for each in padding):
        return _PAD._op_dk(DispatchKey.CompositeImplicitAutograd, x, padding)
    for dim, before, after in zip(range(x.dim() - 1, -1, -1), padding[::2], padding[1::2], strict=False):
        x = torch.cat([x.narrow(dim, x.shape[dim] - before, before), x, x.narrow(dim, 0, after)], dim)
    return x.contiguous()

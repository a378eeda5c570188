"""Gives the system back the memory that `malloc` holds free."""

import ctypes
from collections.abc import Iterable

import torch

LARGE_WEIGHTS = 32 << 20  # bytes; beside less, the heap's holes are not worth the time

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def trim_beside(weights: Iterable[torch.Tensor]) -> None:
    """Loading, quantizing and packing large weights leave holes about as large, which stay resident."""
    if _malloc_trim and sum(weight.nbytes for weight in weights if weight.is_cpu) >= LARGE_WEIGHTS:
        _malloc_trim(ctypes.c_size_t(0))

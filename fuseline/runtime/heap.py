"""Tidies the heap around large weights: gives back its free memory, and puts the weights on huge pages."""

import ctypes
from collections import Counter
from collections.abc import Iterable

import torch

from fuseline.runtime.arena import HUGE_PAGE
from fuseline.runtime.tensor_memory import read_address

LARGE_WEIGHTS = 32 << 20  # bytes; beside less, the heap's holes are not worth the time
_MADV_COLLAPSE = 25  # of Linux 6.1. Older ones refuse it, and so do most mapped files.

_libc = ctypes.CDLL(None)
_malloc_trim = getattr(_libc, "malloc_trim", None)  # only glibc has it


def trim_beside(weights: Iterable[torch.Tensor]) -> None:
    """Loading, quantizing and packing large weights leave holes about as large, which stay resident."""
    if _malloc_trim and sum(weight.nbytes for weight in weights if weight.is_cpu) >= LARGE_WEIGHTS:
        _malloc_trim(ctypes.c_size_t(0))


def put_on_huge_pages(weights: Iterable[torch.Tensor]) -> None:
    """Weights stream from those a tenth faster. No address or byte changes, theirs or a neighbour's."""
    plain = (weight for weight in weights if type(weight) in (torch.Tensor, torch.nn.Parameter))
    dense = (x for x in plain if x.is_cpu and x.layout == torch.strided and x.is_contiguous())
    spans = {(read_address(weight), weight.nbytes) for weight in dense}
    if sum(size for _, size in spans) < LARGE_WEIGHTS:
        return
    filled = Counter[int]()
    for start, size in spans:
        for page in range(start - start % HUGE_PAGE, start + size, HUGE_PAGE):
            filled[page] += min(start + size, page + HUGE_PAGE) - max(start, page)
    for page, size in filled.items():
        if 3 * size >= 2 * HUGE_PAGE:  # the rest of it becomes resident too
            _libc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(HUGE_PAGE), _MADV_COLLAPSE)

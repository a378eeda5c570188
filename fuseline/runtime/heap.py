"""Tidies the heap around large weights: gives back its free memory, and puts the weights on huge pages."""

import ctypes
import mmap
import threading
from collections import Counter
from collections.abc import Iterable, Iterator

import torch

from fuseline.runtime.arena import HUGE_PAGE
from fuseline.runtime.tensor_memory import read_address

LARGE_WEIGHTS = 32 << 20  # bytes; beside less, the heap's holes are not worth the time
_MADV_COLLAPSE = 25  # of Linux 6.1. Older ones refuse it, and so do most mapped files.
_LOADERS = 4  # the most threads that transformers reads weights in
_HEAP, _BLOCK = 64 << 20, 1 << 20  # glibc's heaps for threads have the first size

_libc = ctypes.CDLL(None)
_malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))
_malloc_trim = getattr(_libc, "malloc_trim", None)  # only glibc has it


def trim_beside(weights: Iterable[torch.Tensor]) -> None:
    """Loading, quantizing and packing large weights leave holes about as large, which stay resident."""
    if _malloc_trim and _are_large(weight for weight in weights if weight.is_cpu):
        _malloc_trim(ctypes.c_size_t(0))


def trim_loaders_beside(weights: Iterable[torch.Tensor]) -> None:
    """`malloc_trim` leaves the free end of each other thread's heap, as of those that loaded the weights."""
    if _malloc_trim and _are_large(_dense(weights)):
        _clear_ends(_LOADERS)


def _clear_ends(heaps: int) -> None:
    """A new thread gets the heap of one that has ended. So it can take its end, and give the pages back."""

    def clear() -> None:
        blocks = [_malloc(_BLOCK) for _ in range(_HEAP // _BLOCK)]
        for block in filter(None, blocks):
            start = ctypes.c_void_p(block + -block % mmap.PAGESIZE)
            _libc.madvise(start, ctypes.c_size_t(_BLOCK - mmap.PAGESIZE), mmap.MADV_DONTNEED)
        for block in blocks:
            _libc.free(ctypes.c_void_p(block))
        _clear_ends(heaps - 1)  # while this thread still has its heap

    if heaps:
        (thread := threading.Thread(target=clear)).start()
        thread.join()


def put_on_huge_pages(weights: Iterable[torch.Tensor]) -> None:
    """Weights stream from those a tenth faster. No address or byte changes, theirs or a neighbour's."""
    spans = {(read_address(weight), weight.nbytes) for weight in _dense(weights)}
    if sum(size for _, size in spans) < LARGE_WEIGHTS:
        return
    filled = Counter[int]()
    for start, size in spans:
        for page in range(start - start % HUGE_PAGE, start + size, HUGE_PAGE):
            filled[page] += min(start + size, page + HUGE_PAGE) - max(start, page)
    for page, size in filled.items():
        if 3 * size >= 2 * HUGE_PAGE:  # the rest of it becomes resident too
            _libc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(HUGE_PAGE), _MADV_COLLAPSE)


def _are_large(weights: Iterable[torch.Tensor]) -> bool:
    return sum(weight.nbytes for weight in weights) >= LARGE_WEIGHTS


def _dense(weights: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    plain = (weight for weight in weights if type(weight) in (torch.Tensor, torch.nn.Parameter))
    return (x for x in plain if x.is_cpu and x.layout == torch.strided and x.is_contiguous())

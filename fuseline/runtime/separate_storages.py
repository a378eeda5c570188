"""Tells in one native call that the storages that a graph writes lie apart from its other inputs."""

import ctypes
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import chain
from typing import Any

import torch

from fuseline.runtime import runner

_WORD = 8
# From a tensor's Python object to its c10::TensorImpl, from there to its c10::StorageImpl, and in that to the
# address and the number of its bytes.
_OFFSETS = (object.__basicsize__, 2 * _WORD, 2 * _WORD, 6 * _WORD)

Span = tuple[int, int]  # the first address, and the end


def checker(
    places: Sequence[int], written: Collection[int], others: Sequence[Span]
) -> Callable[[tuple[Any, ...]], bool]:
    """A test of a call's inputs, of which those at `places` are tensors that have storages.

    The other spans are sorted, and each ends no sooner than the one before. False only means "perhaps not".
    """
    if not (_is_laid_out_so() and runner.is_available()):
        return lambda inputs: False
    tensors = chain.from_iterable((place, place in written) for place in places)
    words = [*_OFFSETS, len(places), len(others), *tensors, *chain.from_iterable(others)]
    return runner.function("are_separate", words, None)


@cache
def _is_laid_out_so() -> bool:
    def word(address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    to_tensor, to_storage, to_address, to_size = _OFFSETS
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        trial = torch.zeros(7, dtype=torch.int16, device="cpu")
        storage = trial.untyped_storage()
        return (
            word(id(trial) + to_tensor) == trial._cdata
            and word(trial._cdata + to_storage) == storage._cdata
            and word(storage._cdata + to_address) == storage.data_ptr()
            and word(storage._cdata + to_size) == storage.nbytes()
        )

"""Marks a storage so that PyTorch takes the mark off when anything asks for an address to write to.

PyTorch does that for copy-on-write storages, and `torch._lazy_clone` is the mark in torch 2.11. It will not
do in torch 2.14, where a storage that is resized under it can never be written again. There the mark is
a write hook that does nothing. Python has no way to set that hook, so this file writes to c10::StorageImpl
itself, once a trial has shown where its fields are. No element is ever copied or moved.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import UntypedStorage


class _Fields(ctypes.Structure):
    """The start of a c10::StorageImpl."""

    _fields_ = (
        ("counts_and_vtable", ctypes.c_uint64 * 2),
        ("data", ctypes.c_uint64),
        ("deleter", ctypes.c_uint64),
        ("context", ctypes.c_uint64),  # what the deleter is given
        ("device", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
        ("other_flags", ctypes.c_bool * 3),
        ("checks_writes", ctypes.c_bool),
        ("hook", ctypes.c_uint64),  # in versions that have one
    )


@dataclass(frozen=True)
class _Findings:
    is_laid_out_so: bool
    has_hook: bool
    do_nothing: int  # a native function of one pointer
    borrowers_deleter: int


def state_span(storage: UntypedStorage) -> tuple[int, int]:
    """The address and the number of the bytes that change with its mark, its memory and its size."""
    return storage._cdata + _Fields.data.offset, ctypes.sizeof(_Fields) - _Fields.data.offset


def state(storage: UntypedStorage) -> bytes:
    return ctypes.string_at(*state_span(storage))


def is_allocated(storage: UntypedStorage) -> bool:
    """Whether its memory came from one of PyTorch's allocators. It must not be copy-on-write."""
    fields = _fields(storage)
    return bool(fields.context == fields.data)


def is_borrowed(storage: UntypedStorage) -> bool:
    """Whether its memory is another object's, as after `torch.from_numpy`."""
    return bool(_fields(storage).deleter == _findings().borrowers_deleter)


def mark(storage: UntypedStorage) -> bytes | None:
    """Marks the storage and gives its new `state`, or None if it cannot be marked."""
    fields, findings = _fields(storage), _findings()
    if not findings.is_laid_out_so:
        return None
    if findings.has_hook:
        if fields.hook not in (0, findings.do_nothing):
            return None
        fields.hook, fields.checks_writes = findings.do_nothing, True
    elif fields.checks_writes:  # whoever made it copy-on-write may do so again after a write
        return None
    else:
        if not is_allocated(storage):
            _hand_over_deleter(storage)
        with _plainly():
            torch._lazy_clone(_tensor_on(storage))
    marked = _Fields.from_buffer_copy(fields)  # another thread may be writing already
    is_marked = marked.checks_writes and (marked.hook or not findings.has_hook)
    return bytes(marked)[_Fields.data.offset :] if is_marked else None


def unmarked_alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements, for a reader that would take the mark off. It does not keep them alive."""
    with _plainly():
        start, size = torch._C._data_address(tensor), tensor.untyped_storage().nbytes()  # type: ignore[attr-defined]
        storage = torch._C._construct_storage_from_data_pointer(start, tensor.device, size)
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _hand_over_deleter(storage: UntypedStorage) -> None:
    """`_lazy_clone` refuses mapped files, so it is left to a second storage to unmap this one."""
    storage._fuseline_owner = owner = UntypedStorage(0, device="cpu")  # type: ignore[attr-defined]
    fields, owners = _fields(storage), _fields(owner)
    owners.deleter, owners.context = fields.deleter, fields.context
    fields.deleter, fields.context = _findings().do_nothing, fields.data


def _fields(storage: UntypedStorage) -> _Fields:
    return _Fields.from_address(storage._cdata)


def _tensor_on(storage: UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@contextmanager
def _plainly() -> Iterator[None]:
    """Hides the ops inside from the caller's function and dispatch modes."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@cache
def _findings() -> _Findings:
    with _plainly():
        fields = _fields(trial := UntypedStorage(24, device="cpu"))
        before = _Fields.from_buffer_copy(fields)
        torch._lazy_clone(_tensor_on(trial))
        marked = _Fields.from_buffer_copy(fields)
        address = trial.data_ptr()
        unowned: Any = torch._C._construct_storage_from_data_pointer(0, torch.device("cpu"), 0)
        borrowed = torch.frombuffer(bytearray(1), dtype=torch.uint8).untyped_storage()
    is_laid_out_so = (
        (before.data, before.context, before.size) == (address, address, trial.nbytes())
        and (before.checks_writes, marked.checks_writes, fields.checks_writes) == (False, True, False)
        and before.deleter == fields.deleter != marked.deleter
    )
    has_hook = before.hook == fields.hook == 0 != marked.hook
    return _Findings(is_laid_out_so, has_hook, _fields(unowned).deleter, _fields(borrowed).deleter)

"""Checks in one comparison that a tensor has kept its shape, strides, type, device and storage.

All of those lie in its c10::TensorImpl. No field is interpreted: any byte that differs counts as a change.
A trial finds where the fields end, and shows that each kind of change is seen.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fuseline.runtime.checklist import Checklist

_WORD = 8
_CLASS = object.__basicsize__ - _WORD  # in a tensor's Python object, where its TensorImpl's address follows
_HEADER = 2 * _WORD  # the table of methods, and the counts of references
_LONGEST = 32 * _WORD
_MOST_DIMENSIONS = 5  # more sizes than these lie elsewhere


def is_checkable(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not value.is_nested
        and value.dim() <= _MOST_DIMENSIONS
        and torch._C._has_storage(value)
        and _length() is not None
    )


def expect_unchanged(checklist: Checklist, tensor: torch.Tensor) -> None:
    """It says nothing of the tensor's elements, or of where its storage keeps them."""
    if tensor.is_floating_point() or tensor.is_complex():
        checklist.expect_same_object(getattr, tensor, "requires_grad")
    checklist.expect_same_bytes(id(tensor) + _CLASS, 2 * _WORD)  # and so the TensorImpl is still alive
    checklist.expect_same_bytes(tensor._cdata + _HEADER, _length() or 0)


_CHANGES: tuple[Callable[[torch.Tensor], Any], ...] = (
    lambda x: x.as_strided_((2, 2, 2, 2, 1), x.stride()),
    lambda x: x.as_strided_(x.shape, (*x.stride()[:-1], 2)),
    lambda x: x.as_strided_(x.shape, x.stride(), 1),
    lambda x: x.set_(x.untyped_storage().clone(), 0, x.shape, x.stride()),
    lambda x: setattr(x, "data", x.view(torch.int32)),
    lambda x: torch._C._set_neg(x, True),
)


@cache
def _length() -> int | None:
    """The bytes from the header to the end of the last field, which is the set of dispatch keys."""

    def new_trial() -> torch.Tensor:
        return torch.zeros(64, dtype=torch.float32, device="cpu")[:32].view(2, 2, 2, 2, 2).detach()

    def fields(tensor: torch.Tensor, length: int) -> bytes:
        return ctypes.string_at(tensor._cdata + _HEADER, length)

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        trial = new_trial()
        if tuple((ctypes.c_uint64 * 2).from_address(id(trial) + _CLASS)) != (id(torch.Tensor), trial._cdata):
            return None
        keys = torch._C._dispatch_keys(trial).raw_repr()
        offsets = range(_HEADER, _LONGEST, _WORD)
        end = next(
            (at for at in offsets if ctypes.c_uint64.from_address(trial._cdata + at).value == keys), None
        )
        if end is None:
            return None
        length = end + _WORD - _HEADER
        for change in _CHANGES:
            before = fields(trial := new_trial(), length)
            change(trial)
            if fields(trial, length) == before:
                return None
    return length

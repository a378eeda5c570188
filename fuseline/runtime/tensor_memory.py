"""Where a tensor's elements lie."""

from collections.abc import Callable
from typing import Any

import torch


def storage_id(value: Any) -> int | None:
    """The same for tensors that share a storage, fake ones too. None for whatever has no storage."""
    has_storage = isinstance(value, torch.Tensor) and torch._C._has_storage(value)
    return value.untyped_storage()._cdata if has_storage else None


def elements_spanned(tensor: torch.Tensor) -> int:
    """From its first element to its last, with the gaps. It must not be empty."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride(), strict=True))


def _address_by_parts(tensor: torch.Tensor) -> int:
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


# As `data_ptr`, but that counts as a write to a frozen weight. Torch 2.11 has no method for it.
read_address: Callable[[torch.Tensor], int] = getattr(
    torch._C.TensorBase, "const_data_ptr", _address_by_parts
)

"""Where a tensor's elements lie."""

from collections.abc import Callable
from typing import Any

import torch


def storage_id(value: Any) -> int | None:
    """A number that is equal for tensors that share a storage, fake ones too. None if there is no storage."""
    has_storage = isinstance(value, torch.Tensor) and torch._C._has_storage(value)
    return value.untyped_storage()._cdata if has_storage else None


def elements_spanned(tensor: torch.Tensor) -> int:
    """The number of elements from a tensor's first to its last, gaps included. It must not be empty."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride(), strict=True))


def _address_by_parts(tensor: torch.Tensor) -> int:
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


# Like `data_ptr`, which would count as a write to a frozen weight. Torch 2.11 has no method for this.
read_address: Callable[[torch.Tensor], int] = getattr(
    torch._C.TensorBase, "const_data_ptr", _address_by_parts
)

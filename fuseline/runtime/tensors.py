"""Allocates tensors, and makes those that others provide fit what kernels were built for."""

from collections.abc import Sequence

import torch

from fuseline.errors import Error

# As `torch.empty_strided`, in a third of the time. It lies in PyTorch's extension, and needs no Dynamo.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]  # noqa: TID251


def conform(
    result: torch.Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """An op's result in the layout that tracing predicted."""
    if (result.shape, result.stride(), result.dtype) == (shape, strides, dtype):
        return result
    if result.shape != shape:
        raise Error(f"an op gave shape {tuple(result.shape)}, but its fake implementation promised {shape}")
    matters = [dim for dim, extent in enumerate(shape) if extent > 1 and 0 not in shape]
    if result.dtype == dtype and all(result.stride(dim) == strides[dim] for dim in matters):
        return result
    return torch.empty_strided(shape, strides, dtype=dtype, device=result.device).copy_(result)


def with_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd makes tensors of zeros that have no memory at all."""
    if not tensor._is_zerotensor():
        return tensor
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    ).zero_()

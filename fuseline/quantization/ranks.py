"""Scales of tensors that may be spread over several processes, as DTensors."""

from typing import Any

from torch import Tensor


def whole(x: Any) -> Tensor:
    """Gathers a distributed tensor into a plain one."""
    return x.full_tensor() if _is_distributed(x) else x


def reduced(x: Any) -> Tensor:
    """Finishes a reduction over an axis that is sharded."""
    if not _is_distributed(x):
        return x
    from torch.distributed.tensor import Replicate

    return x.redistribute(placements=[Replicate() if place.is_partial() else place for place in x.placements])


def store(buffer: Any, value: Tensor) -> None:
    """Copies the value into a buffer that is plain or replicated."""
    (buffer.to_local() if _is_distributed(buffer) else buffer).copy_(whole(value))


def _is_distributed(x: Tensor) -> bool:
    return type(x) is not Tensor and hasattr(x, "placements")  # importing DTensor takes most of a second

"""Scales of tensors that may be spread over several processes, as DTensors."""

from typing import Any

from torch import Tensor


def whole(x: Any) -> Tensor:
    """All of it, as a plain tensor."""
    return x.full_tensor() if _is_distributed(x) else x


def reduced(x: Any) -> Tensor:
    """Finishes a reduction over an axis that is sharded."""
    if not _is_distributed(x):
        return x
    from torch.distributed.tensor import Replicate

    return x.redistribute(placements=[Replicate() if each.is_partial() else each for each in x.placements])


def store(buffer: Any, value: Tensor) -> None:
    """Into a buffer that is plain or replicated."""
    (buffer.to_local() if _is_distributed(buffer) else buffer).copy_(whole(value))


def _is_distributed(x: Tensor) -> bool:
    return type(x) is not Tensor and hasattr(x, "placements")  # importing DTensor takes most of a second

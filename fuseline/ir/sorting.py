"""What a `Sort` means, in PyTorch's own kernels."""

import torch


def sort(keys: torch.Tensor, positions: torch.Tensor, method: str, descending: bool) -> None:
    """Writes the first positions of each sorted row."""
    count, keys = positions.shape[-1], keys[None]  # a lone row of integers may take another algorithm
    if method == "last":
        found = keys.kthvalue(count, keepdim=True).indices
    elif method.endswith("top"):
        found = keys.topk(count, largest=descending, sorted=method == "top").indices
    else:
        found = keys.argsort(stable=method == "stable", dim=-1, descending=descending)[..., :count]
    positions.copy_(found[0])

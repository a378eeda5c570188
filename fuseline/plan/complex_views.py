"""The two calls with which a plan passes between complex tensors and the real pairs that kernels see."""

import torch

_REAL = {dtype: dtype.to_real() for dtype in (torch.complex32, torch.complex64, torch.complex128)}
_COMPLEX = {real: dtype for dtype, real in _REAL.items()}


def as_pairs(numbers: torch.Tensor) -> torch.Tensor:
    """A view, unless the tensor is lazily conjugated. A gradient may be, and no guard sees that."""
    return (numbers.resolve_conj() if numbers.is_conj() else numbers).unsqueeze(-1).view(_REAL[numbers.dtype])


def as_complex(pairs: torch.Tensor) -> torch.Tensor:
    """It has their memory, but to autograd it is no view."""
    return pairs.view(_COMPLEX[pairs.dtype]).squeeze(-1).detach()


COMPLEX_VIEWS = (as_pairs, as_complex)

"""PyTorch's own kernels, as the ops that a `LibraryCall` names.

An op takes strided tensors and keyword options. It writes to some of those tensors, or returns a
sequence of new ones. It must also work on CPU tensors, which is how it is tested.
"""

from collections.abc import Callable, Sequence

import torch

from fuseline.ir.sorting import sort
from fuseline.runtime.triton.attention import attention, attention_backward
from fuseline.runtime.triton.executor import Unsuitable


def matmul(
    left: torch.Tensor, right: torch.Tensor, addend: torch.Tensor | None, result: torch.Tensor
) -> None:
    """`result = left @ right + addend`. Autocast leaves calls with `out` alone."""
    multiply = torch.mm if left.dim() == 2 else torch.bmm
    if left.dtype == torch.int8:
        _unless_refused(torch._int_mm, left, right, out=result)
    elif left.dtype != result.dtype:
        if left.is_cuda:
            _unless_refused(multiply, left, right, out_dtype=result.dtype, out=result)
        else:  # only cuBLAS gives the float32 sums of half-precision matrices
            multiply(left.to(result.dtype), right.to(result.dtype), out=result)
    elif addend is None:
        multiply(left, right, out=result)
    elif left.dim() == 3:
        torch.baddbmm(addend, left, right, out=result)
    else:  # cuBLAS adds a bias itself only if it is given as a vector
        is_bias = addend.stride(0) == 0 or len(addend) == 1
        torch.addmm(addend[0] if is_bias else addend, left, right, out=result)


def _unless_refused(function: Callable[..., object], *args: object, **kwargs: object) -> None:
    """For the products that only some GPUs and some builds of PyTorch have."""
    try:
        function(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Unsuitable(str(error)) from error


OPS: dict[str, Callable[..., Sequence[torch.Tensor] | None]] = {
    "matmul": matmul,
    "attention": attention,
    "attention_backward": attention_backward,
    "sort": sort,
}

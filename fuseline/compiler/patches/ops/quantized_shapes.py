"""The shapes and types of quantization ops' results, where PyTorch's tracing lacks them or has them wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from fuseline.compiler.patches.ops import python_kernels

aten = torch.ops.aten


@contextmanager
def corrected() -> Iterator[None]:
    kernels: dict[OpOverload, Callable[..., Any]] = {
        aten.fake_quantize_per_tensor_affine_cachemask.default: _value_and_mask,
        aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _value_and_mask,
        aten.fake_quantize_per_channel_affine_cachemask.default: _value_and_mask,
    }
    if hasattr(torch.ops.quantized_decomposed, "choose_qparams_per_token"):  # once its library is imported
        kernels[torch.ops.quantized_decomposed.choose_qparams_per_token.default] = _two_for_each_token
    wanted = {op: op.py_kernels | {DispatchKey.Meta: kernel} for op, kernel in kernels.items()}
    backward = aten.fake_quantize_per_channel_affine_cachemask_backward.default  # it wants constant sizes
    wanted[backward] = backward.py_kernels | {DispatchKey.CompositeImplicitAutograd: torch.mul}
    with python_kernels.swapped(wanted):
        yield


def _value_and_mask(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def _two_for_each_token(x: torch.Tensor, _: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch promises float64 and int64, and gives floats like its operand."""
    shape, dtype = (*x.shape[:-1], 1), torch.float32 if x.dtype == torch.float16 else x.dtype
    return x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)

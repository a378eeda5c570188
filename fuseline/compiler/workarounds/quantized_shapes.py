"""The shapes and types of quantization ops' results, where PyTorch's tracing lacks them or has them wrong."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

aten = torch.ops.aten


@contextmanager
def corrected() -> Iterator[None]:
    """Swaps the ops' Python kernels, which only tracing uses, and tracing holds Dynamo's lock."""
    kernels: dict[OpOverload, Callable[..., Any]] = {
        aten.fake_quantize_per_tensor_affine_cachemask.default: _value_and_mask,
        aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _value_and_mask,
        aten.fake_quantize_per_channel_affine_cachemask.default: _value_and_mask,
    }
    if hasattr(torch.ops.quantized_decomposed, "choose_qparams_per_token"):  # once its library is imported
        kernels[torch.ops.quantized_decomposed.choose_qparams_per_token.default] = _two_for_each_token
    with ExitStack() as stack:
        for op, kernel in kernels.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(patch.dict(op.py_kernels, {DispatchKey.Meta: kernel}))
            op._dispatch_cache.clear()
        yield


def _value_and_mask(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def _two_for_each_token(x: torch.Tensor, _: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch promises float64 and int64, and gives floats like its operand."""
    shape, dtype = (*x.shape[:-1], 1), torch.float32 if x.dtype == torch.float16 else x.dtype
    return x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)

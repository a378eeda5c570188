"""Turns a saved model's inputs into contiguous NumPy arrays, and its outputs into what the caller expects.

NumPy has no bfloat16. A library sees its bits as int16, and a caller with arrays sees float32.
"""

import sys
from typing import Any

import numpy as np

from fuseline.errors import Error


def storage_type(dtype: str) -> np.dtype[Any]:
    return np.dtype("int16" if dtype == "bfloat16" else dtype)


def is_tensor(value: Any) -> bool:
    """PyTorch has been imported by whoever has a tensor."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_input(value: Any, name: str, dtype: str) -> np.ndarray:
    if is_tensor(value):
        array = _from_tensor(value, name, dtype)
    elif not isinstance(value, np.ndarray | np.generic):
        raise Error(f"{name} must be a NumPy array or a tensor, not {type(value).__name__}.")
    elif dtype == "bfloat16" and value.dtype.name == "float32":
        array = _rounded_to_bfloat16(np.asarray(value, np.float32))
    elif value.dtype.name == dtype:
        array = np.asarray(value).view(np.int16) if dtype == "bfloat16" else np.asarray(value)
    else:
        wanted = "float32 or bfloat16" if dtype == "bfloat16" else dtype
        raise Error(f"{name} must be {wanted}, not {value.dtype.name}.")
    # The view matters where two of NumPy's types are equal, as `long` and `longlong` are.
    return np.require(array, storage_type(dtype), ["C", "A"]).view(storage_type(dtype))


def as_array(output: np.ndarray, dtype: str) -> np.ndarray:
    if dtype != "bfloat16":
        return output
    return np.asarray(output.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def as_tensor(output: np.ndarray, dtype: str) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(output)
    return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor


def _from_tensor(tensor: Any, name: str, dtype: str) -> np.ndarray:
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout != torch.strided:
        kind = tensor.layout if tensor.is_cpu else f"on {tensor.device}"
        raise Error(f"{name} is {kind}, but a saved model takes ordinary tensors on the CPU.")
    if (found := str(tensor.dtype).removeprefix("torch.")) != dtype:
        raise Error(f"{name} must be {dtype}, not {found}.")
    return (tensor.detach().view(torch.int16) if dtype == "bfloat16" else tensor).numpy(force=True)


def _rounded_to_bfloat16(array: np.ndarray) -> np.ndarray:
    """To the nearest, with ties to even, as PyTorch rounds."""
    bits = array.view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(array), 0x7FC0, rounded).astype(np.uint16).view(np.int16)

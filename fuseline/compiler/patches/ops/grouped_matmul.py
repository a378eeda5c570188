"""Traces `grouped_mm` in float32, which eager takes and tracing refuses."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import _meta_registrations

from fuseline.compiler.patches.replacing import wrapped


def in_any_type() -> AbstractContextManager[None]:
    return wrapped(_meta_registrations, "_meta_grouped_mm_common", _checked_as_bfloat16)


def _checked_as_bfloat16(meta: Any, a: torch.Tensor, b: torch.Tensor, *args: Any, **options: Any) -> Any:
    is_plain = not args and options["scale_a"] is None and options["out_dtype"] in (None, a.dtype)
    if not is_plain or a.dtype != b.dtype or a.dtype not in (torch.float32, torch.float16):
        return meta(a, b, *args, **options)
    meta(_stand_in(a), _stand_in(b), **options | {"out_dtype": None})
    return _meta_registrations._create_grouped_mm_output_tensor(a, b, options["offs"], a.dtype)


def _stand_in(x: torch.Tensor) -> torch.Tensor:
    """Its rows lie as many bytes apart, as their alignment is checked."""
    strides = [stride if stride == 1 else stride * (x.itemsize // 2) for stride in x.stride()]
    return x.new_empty_strided(x.shape, strides, dtype=torch.bfloat16)

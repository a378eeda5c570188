"""Keeps PyTorch's choice among its own convolution kernels from narrowing the sizes of an exported model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from fuseline.compiler.patches.replacing import wrapped


def unguarded() -> AbstractContextManager[None]:
    """Tracing asks which kernel eager would take, only to learn its layout, which no saved model shows."""
    return wrapped(torch._C, "_select_conv_backend", _choose)


def _choose(choose: Any, *args: Any, **kwargs: Any) -> Any:
    image = args[0] if args else kwargs["input"]
    environment = image.fake_mode.shape_env if isinstance(image, FakeTensor) else None
    with environment.suppress_guards() if environment else nullcontext():
        return choose(*args, **kwargs)

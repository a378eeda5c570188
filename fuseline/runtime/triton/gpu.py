"""A GPU as a place to run Triton kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import triton
import triton.testing
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from fuseline.errors import Error
from fuseline.runtime.triton.build import Variant, build
from fuseline.runtime.triton.executor import Launch

_ALREADY_CURRENT = nullcontext()


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.index = device.index
        self.name = torch.cuda.get_device_name(device)
        self._stream_of = triton.runtime.driver.active.get_current_stream

    def current(self) -> AbstractContextManager[Any]:
        return (
            _ALREADY_CURRENT if torch.cuda.current_device() == self.index else torch.cuda.device(self.index)
        )

    def stream(self) -> int:
        return self._stream_of(self.index)

    def bind(self, variant: Variant, programs: int) -> Launch:
        try:
            binary = _binary(variant, self.index)
            run = binary.run  # loads it, which gives it its `function`
        except OutOfResources:
            raise
        except Exception as error:
            # Earlier kernels have run, so it is too late to leave the graph to PyTorch.
            raise Error(
                f"Triton cannot build or load {variant.name}: {error}\n"
                "deny_ops runs chosen ops in PyTorch, and FUSELINE_DISABLE=1 everything."
            ) from error
        # The launcher that Triton's JIT ends with, without the JIT's look at every argument or its hooks.
        setup = (binary.function, binary.packed_metadata, None, None, None)
        constants = tuple(variant.constants.values())
        return lambda stream, arguments: run(programs, 1, 1, stream, *setup, *arguments, *constants)

    def can_time(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def time(self, work: Callable[[], None]) -> float:
        return triton.testing.do_bench(work, warmup=2, rep=10, return_mode="median")


@cache
def _binary(variant: Variant, device_index: int) -> CompiledKernel:
    """For the current device. Each device loads a copy of its own."""
    return build(variant, triton.runtime.driver.active.get_current_target())

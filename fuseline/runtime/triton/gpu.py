"""A GPU as a place to run Triton kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.testing
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from fuseline.errors import Error
from fuseline.runtime.triton.build import Variant, build, build_all
from fuseline.runtime.triton.executor import Launcher

_ALREADY_CURRENT = nullcontext()
_binaries: dict[tuple[Variant, int], CompiledKernel] = {}  # each device loads a copy of its own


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

    def build_ahead(self, variants: Sequence[Variant]) -> None:
        missing = [variant for variant in dict.fromkeys(variants) if (variant, self.index) not in _binaries]
        built = build_all(missing, triton.runtime.driver.active.get_current_target())
        for variant, binary in built.items():
            # Another thread may have bound its own copy since, and Triton unloads a binary that is dropped.
            _binaries.setdefault((variant, self.index), binary)

    def bind(self, variant: Variant) -> Launcher:
        try:
            binary = _loaded(variant, self.index)
        except OutOfResources:
            raise
        except Exception as error:
            # Earlier kernels have run, so it is too late to leave the graph to PyTorch.
            raise Error(
                f"Triton cannot build or load {variant.name}: {error}\n"
                "deny_ops runs chosen ops in PyTorch, and FUSELINE_DISABLE=1 everything."
            ) from error
        # This is the launcher that Triton's JIT ends with. We skip the JIT's look at every argument.
        run, setup = binary.run, (binary.function, binary.packed_metadata, None, None, None)
        constants = tuple(variant.constants.values())
        return lambda programs, stream, arguments: run(programs, 1, 1, stream, *setup, *arguments, *constants)

    def can_time(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def time(self, work: Callable[[], None]) -> float:
        return triton.testing.do_bench(work, warmup=2, rep=10, return_mode="median")


def _loaded(variant: Variant, device_index: int) -> CompiledKernel:
    """A binary on the current device.

    Triton raises only the first time that a binary fails to load, and after that when it is launched.
    So a binary that has failed is dropped.
    """
    key = variant, device_index
    if (binary := _binaries.get(key)) is None:
        binary = build(variant, triton.runtime.driver.active.get_current_target())
    try:
        _ = binary.run
    except BaseException:
        _binaries.pop(key, None)
        raise
    return _binaries.setdefault(key, binary)

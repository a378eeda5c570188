"""Writes the file of a saved model's weights: each tensor that a kernel reads, as that kernel reads it."""

import ctypes
import hashlib
from collections.abc import Sequence
from typing import BinaryIO

import torch

from fuseline.plan.program import Program
from fuseline.runtime import launch
from fuseline.runtime.arena import ArenaPool
from fuseline.runtime.tensor_memory import elements_spanned, read_address

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


class WeightFile:
    """Equal bytes are stored once, whichever variants and kinds of CPU share them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}  # by checksum
        self._arenas = ArenaPool()
        self._launches: dict[str, launch.Launch] = {}
        self._pending = bytearray(_ALIGNMENT)  # an empty file cannot be mapped

    @property
    def checksums(self) -> bytes:
        return b"".join(self._offsets)

    def add(self, program: Program, weights: Sequence[torch.Tensor]) -> dict[str, int]:
        """The offset of each buffer of the program that is the same in every call."""
        plan = program.plan
        tensors = {given.name: weight for given, weight in zip(plan.inputs, weights, strict=False)}
        tensors |= {
            name: value for name, value in program.constants.items() if isinstance(value, torch.Tensor)
        }
        prepared = {
            given.name: step
            for given, step in zip(reversed(plan.inputs), reversed(program.preparations), strict=False)
        }
        offsets = {}
        # In the order of use, so that a call reads the file from its start to its end.
        for name in dict.fromkeys(
            name for run in plan.runs for kernel in run.kernels for name in kernel.buffers
        ):
            if preparation := prepared.get(name):
                if preparation.key not in self._launches:
                    self._launches[preparation.key] = launch.load(preparation.program, self._arenas)
                offsets[name] = self._write(
                    *self._launches[preparation.key](*(weights[at] for at in preparation.weights))
                )
            elif name in tensors:
                offsets[name] = self._write(tensors[name])
        return offsets

    def finish(self) -> int:
        """Gives the file's size."""
        self._file.write(self._pending)
        return self._file.tell()

    def _write(self, tensor: torch.Tensor) -> int:
        size = elements_spanned(tensor) * tensor.itemsize if tensor.numel() else 0
        data = memoryview((ctypes.c_char * size).from_address(read_address(tensor)) if size else b"")
        if (checksum := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[checksum] = self._file.tell() + len(self._pending)
            for start in range(0, size, _HUGE_PAGE):
                self._append(data[start : start + _HUGE_PAGE])
            self._append(bytes(-size % _ALIGNMENT))
        return self._offsets[checksum]

    def _append(self, data: bytes | memoryview) -> None:
        """Linux caches a file in pieces no larger than its writes, and only whole huge pages map as such."""
        self._pending += data
        if len(self._pending) >= _HUGE_PAGE:
            self._file.write(self._pending[:_HUGE_PAGE])
            del self._pending[:_HUGE_PAGE]

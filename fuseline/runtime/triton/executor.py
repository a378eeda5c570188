"""What launching needs from a GPU, or from the interpreter in its place."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from fuseline.runtime.triton.build import Variant

Launch = Callable[[int, Sequence[int]], None]  # takes the stream, and the addresses and sizes


class Executor(Protocol):
    name: str  # executors of one name have the same fastest kernels

    def current(self) -> AbstractContextManager[Any]:
        """Inside this, the other methods may be called."""

    def stream(self) -> int: ...

    def bind(self, variant: Variant, programs: int) -> Launch:
        """Raises Triton's OutOfResources if the device is too small for the variant."""

    def can_time(self) -> bool: ...

    def time(self, work: Callable[[], None]) -> float: ...

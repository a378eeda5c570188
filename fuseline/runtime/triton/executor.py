"""What launching needs from a GPU, or from the interpreter in its place."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from fuseline.runtime.triton.build import Variant

Launcher = Callable[[int, int, Sequence[int]], None]  # takes the programs, the stream and the arguments


class Unsuitable(Exception):
    """A library op raises this if PyTorch has no kernel for its arguments. The candidate is skipped."""


class Executor(Protocol):
    name: str  # executors of one name have the same fastest kernels

    def current(self) -> AbstractContextManager[Any]:
        """The other methods may be called only inside this context."""

    def stream(self) -> int: ...

    def build_ahead(self, variants: Sequence[Variant]) -> None:
        """Builds them in parallel. Errors are left for `bind` to raise."""

    def bind(self, variant: Variant) -> Launcher:
        """Raises Triton's OutOfResources if the device is too small for the variant."""

    def can_time(self) -> bool: ...

    def time(self, work: Callable[[], None]) -> float: ...

"""Keeps what Dynamo sets for the whole process, while it traces, away from eager code in other threads."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fuseline.compiler.patches.replacing import replaced


class _InThisThread:
    """A flag that is true only in the thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread


class _NeverRewound:
    """The default generator, but for the `set_state` with which Dynamo undoes the draws during a trace.

    Tracing draws nothing, so those are other threads' draws, which would then come again.
    """

    def __init__(self) -> None:
        self._is_tracing = _InThisThread()

    def set_state(self, state: torch.Tensor) -> Any:
        return None if self._is_tracing else torch.default_generator.set_state(state)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.default_generator, name)


@contextmanager
def undisturbed() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(replaced(torch.random, "default_generator", _NeverRewound()))
        if hasattr(torch.compiler, "_compile_session_context"):  # torch 2.11 does not raise the flag
            stack.enter_context(replaced(torch.compiler, "_compile_session_context", _compiling_here))
        yield


def _compiling_here() -> Any:
    """Libraries, PyTorch's layers among them, take other paths while `is_compiling()` is true."""
    return replaced(torch.compiler, "_is_compiling_flag", _InThisThread())

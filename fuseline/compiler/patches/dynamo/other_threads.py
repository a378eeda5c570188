"""Keeps what Dynamo sets for the whole process, while it traces, away from eager code in other threads."""

import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo import convert_frame

from fuseline.compiler.patches.replacing import replaced

# Dynamo rewinds Python's generator too: torch 2.11 in this decorator, later releases from C++.
_REWINDS_IN_PYTHON = "setstate" in convert_frame.preserve_global_state(print).__code__.co_names
_PYTHONS_SET_STATE = random.setstate
_rewinding: set[int] = set()  # the threads that have just compiled a frame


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


def generator_not_rewound() -> AbstractContextManager[None]:
    return replaced(torch.random, "default_generator", _NeverRewound())


@contextmanager
def random_not_rewound() -> Iterator[None]:
    with ExitStack() as stack:
        if _REWINDS_IN_PYTHON:
            stand_in = SimpleNamespace(getstate=random.getstate, setstate=lambda state: None)
            stack.enter_context(replaced(convert_frame, "random", stand_in))
        else:
            stack.callback(_skip_next_rewind)
        yield


def not_told_of_compiling() -> AbstractContextManager[None]:
    return replaced(torch.compiler, "_compile_session_context", _compiling_here)


def _skip_next_rewind() -> None:
    """Dynamo calls `random.setstate` as soon as the frame's compilation returns."""
    _rewinding.add(threading.get_ident())
    random.setstate = _set_state


def _set_state(state: Any) -> None:
    if threading.get_ident() not in _rewinding:
        return _PYTHONS_SET_STATE(state)
    _rewinding.remove(threading.get_ident())
    if not _rewinding:
        random.setstate = _PYTHONS_SET_STATE


def _compiling_here() -> Any:
    """Libraries, PyTorch's layers among them, take other paths while `is_compiling()` is true."""
    return replaced(torch.compiler, "_is_compiling_flag", _InThisThread())

"""Many small facts about Python objects and memory, checked again in one pass of native code."""

import ctypes
from collections.abc import Callable
from typing import Any

from fuseline.runtime import runner


class Checklist:
    """Answers are checked in their order and before any memory, so each may rely on those before it."""

    def __init__(self) -> None:
        self._answers: list[tuple[Callable[..., Any], tuple[Any, ...], Any, bool]] = []
        self._memory: list[tuple[int, bytes]] = []
        self._kept: list[Any] = []

    def expect_object(self, expected: Any, function: Callable[..., Any], *arguments: Any) -> None:
        """The function, of at most two arguments, must give this very object and not raise."""
        self._answers.append((function, arguments, expected, False))

    def expect_same_object(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.expect_object(function(*arguments), function, *arguments)

    def expect_same_number(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._answers.append((function, arguments, function(*arguments), True))

    def expect_bytes(self, address: int, expected: bytes, *kept: Any) -> None:
        """The memory must be readable whenever all that was expected before it holds, and `kept` is alive."""
        self._kept += kept
        self._memory.append((address, expected))

    def expect_same_bytes(self, address: int, count: int) -> None:
        self.expect_bytes(address, ctypes.string_at(address, count))

    def checker(self) -> Callable[..., bool]:
        """Tells whether all still holds, whatever its arguments. It keeps the expected objects alive."""
        if not runner.is_available():
            return self._holds
        saved = b"".join(expected for _, expected in self._memory)
        at = ctypes.cast(ctypes.c_char_p(saved), ctypes.c_void_p).value or 0
        words = [len(self._answers), len(self._memory)]
        for function, arguments, expected, is_number in self._answers:
            first, second, *_ = (*map(id, arguments), 0, 0)
            words += [id(function), first, second, *((0, expected) if is_number else (id(expected), 0))]
        for address, expected in self._memory:
            words += [address, at, len(expected)]
            at += len(expected)
        return runner.function("check_list", words, (self._answers, self._kept, saved))

    def _holds(self, *_: object) -> bool:
        try:
            for function, arguments, expected, is_number in self._answers:
                found = function(*arguments)
                if found != expected if is_number else found is not expected:
                    return False
        except Exception:
            return False
        return all(ctypes.string_at(address, len(expected)) == expected for address, expected in self._memory)

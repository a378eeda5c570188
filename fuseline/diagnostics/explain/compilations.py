"""Notes why each compilation happened and where its time went, for `explain` to tell later."""

import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fuseline import progress
from fuseline.diagnostics.explain.reasons import in_plain_words
from fuseline.diagnostics.explain.recorder import off_the_clock
from fuseline.diagnostics.report.records import Compilation
from fuseline.runtime.build import libraries

_current: ContextVar[tuple[Compilation, str] | None] = ContextVar("fuseline_compilation", default=None)


class Versions:
    """The compiled versions that one model has of one code object."""

    def __init__(self) -> None:
        self.made: list[Compilation] = []
        self._guards: list[weakref.ref[Any]] = []

    def next(self, code: str, variables: Mapping[str, Any]) -> Compilation:
        """Starts a compilation. Its reason lists the first guard that fails in each version, latest first."""
        reasons = dict.fromkeys(_first_failure(guards(), variables) for guards in reversed(self._guards))
        return Compilation(code, "; ".join(reasons) or None, self.made)

    def add(self, compilation: Compilation, guards: Any) -> None:
        self.made.append(compilation)
        self._guards.append(weakref.ref(guards))


def _first_failure(guards: Any, variables: Mapping[str, Any]) -> str:
    is_in_use = guards is not None and guards.cache_entry is not None
    failed = guards.check_verbose(variables).verbose_code_parts if is_in_use else ()
    if not failed:
        return "an earlier version was dropped"
    # All conditions on symbolic sizes are one guard, which lists each of them, whichever has failed.
    scope = {**(guards.closure_vars or {}), **(guards.global_scope or {}), "L": variables}
    doubtful = failed if len(failed) > 1 else ()
    return in_plain_words(next((part for part in doubtful if _is_false(part, scope)), failed[0]))


def _is_false(condition: str, scope: dict[str, Any]) -> bool:
    try:
        return not eval(condition, scope)  # as Dynamo's own guards do
    except Exception:  # it is a message, not code
        return False


def current() -> Compilation | None:
    return found[0] if (found := _current.get()) else None


@contextmanager
def recorded(compilation: Compilation, first_step: str) -> Iterator[None]:
    """Times a compilation. One that starts inside another becomes part of the outer one."""
    token = _current.set(_current.get() or (compilation, ""))
    try:
        with (
            off_the_clock(),
            libraries.interruptible(),
            progress.step(f"compiling {compilation.code}"),
            step(first_step),
        ):
            yield
    finally:
        _current.reset(token)


@contextmanager
def step(name: str) -> Iterator[None]:
    """Times a step of the current compilation. That time is subtracted from the enclosing step."""
    if (found := _current.get()) is None:
        yield
        return
    compilation, outer = found
    compilation.seconds.setdefault(name, 0)
    token, start = _current.set((compilation, name)), time.perf_counter()
    try:
        with progress.step(name):
            yield
    finally:
        _current.reset(token)
        seconds = time.perf_counter() - start
        compilation.seconds[name] += seconds
        if outer:
            compilation.seconds[outer] -= seconds

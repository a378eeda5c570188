"""Guards in Python that remember what they last saw, so that checking it again is quick."""

import _thread
import gc
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from fuseline.runtime import runner

Variables = Mapping[str, Any]
QuickCheck = Callable[[Variables], bool]

alive: weakref.WeakSet["Shortcut"] = weakref.WeakSet()


class Shortcut:
    """Runs after the other guards of a version, so it may assume that they hold."""

    def __init__(self, manager: Any, claim: str) -> None:
        self.remembered: QuickCheck | None = None
        self.has_passed = False  # whoever wants to know that it has just run may reset this
        manager.root.add_epilogue_lambda_guard(self._guard, [claim], None)
        alive.add(self)
        runner.is_available()  # checklists need it, and a guard must not wait for a compiler

    def passes(self, variables: Variables) -> bool:
        """The whole check. It may set `remembered` to a quick check that passes only if this would."""
        raise NotImplementedError

    def forget(self, _: object = None) -> None:
        self.remembered = None

    def _guard(self, variables: Variables) -> bool:
        try:
            quick = self.remembered
            self.has_passed = passed = (quick is not None and quick(variables)) or self.passes(variables)
            return passed
        except KeyboardInterrupt:  # Dynamo would swallow it, so it comes again once the guards are done
            threading.Timer(0.01, _thread.interrupt_main).start()
            return False


def _before_collection(phase: str, info: Mapping[str, int]) -> None:
    """The collector cannot see into Dynamo's guards, so what they remember would never be freed."""
    if phase == "start" and info["generation"] == 2:
        for shortcut in list(alive):
            shortcut.forget()


gc.callbacks.append(_before_collection)

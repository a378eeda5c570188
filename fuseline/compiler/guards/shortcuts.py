"""Guards in Python that remember what they last saw, so that checking it again is quick."""

import _thread
import gc
import threading
import weakref
from collections.abc import Mapping
from typing import Any

Variables = Mapping[str, Any]

alive: weakref.WeakSet["Shortcut"] = weakref.WeakSet()


class Shortcut:
    """Runs after the other guards of a version, so it may assume that they hold."""

    def __init__(self, manager: Any, claim: str) -> None:
        self._known: Any = None
        manager.root.add_epilogue_lambda_guard(self._guard, [claim], None)
        alive.add(self)

    def passes(self, variables: Variables) -> bool:
        raise NotImplementedError

    def forget(self, _: object = None) -> None:
        self._known = None

    def _guard(self, variables: Variables) -> bool:
        try:
            return self.passes(variables)
        except KeyboardInterrupt:  # Dynamo would swallow it, so it comes again once the guards are done
            threading.Timer(0.01, _thread.interrupt_main).start()
            return False


def _before_collection(phase: str, info: Mapping[str, int]) -> None:
    """The collector cannot see into Dynamo's guards, so what they remember would never be freed."""
    if phase == "start" and info["generation"] == 2:
        for shortcut in list(alive):
            shortcut.forget()


gc.callbacks.append(_before_collection)

"""Drops, in a forked child, each compiled version whose guards another thread was checking at the fork.

Dynamo locks the guards meanwhile, and that thread does not exist in the child to unlock them.
"""

import os
import threading
import weakref
from typing import Any

from torch._dynamo.guards import DeletedGuardManagerWrapper

_SECONDS_TO_LOCK = 0.5  # the lock has no test. A free one that is given up on only costs a compilation

managers: weakref.WeakSet[Any] = weakref.WeakSet()
_at_risk: list[Any] = []


def _before_fork() -> None:
    _at_risk[:] = managers if threading.active_count() > 1 else ()


def _in_child() -> None:
    for manager in _at_risk:
        if manager.cache_entry is not None and _is_locked(manager):
            reason = DeletedGuardManagerWrapper("another thread was using it at a fork")
            manager.extra_state.invalidate(manager.cache_entry, reason)
    _at_risk.clear()


def _is_locked(manager: Any) -> bool:
    trial = threading.Thread(target=manager.root.check, args=({},), daemon=True)
    trial.start()
    trial.join(_SECONDS_TO_LOCK)
    return trial.is_alive()


os.register_at_fork(before=_before_fork, after_in_parent=_at_risk.clear, after_in_child=_in_child)

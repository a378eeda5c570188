"""What must happen before a fork, for the child has only the thread that forked."""

import ctypes
import os
from typing import Any

import torch  # noqa: F401  (it loads the OpenMP runtime)

_OMP_PAUSE_SOFT = 1


def wait_for(lock: Any) -> None:
    """Makes forks wait until a lock is free. They take first the lock that was given here last."""
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def _dismiss_team() -> None:
    """A child would wait for ever on its parent's OpenMP threads. Each starts new ones when it needs them."""
    ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_dismiss_team)

"""What must happen before a fork, for the child has only the thread that forked."""

import os
from typing import Any

from fuseline.runtime import openmp


def wait_for(lock: Any) -> None:
    """Makes forks wait until a lock is free. A fork takes the locks in the reverse order of these calls."""
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


# A child would wait for ever on its parent's OpenMP threads, also on those that only eager code has started.
# So this is needed from the import on: the child may be the first to compile.
os.register_at_fork(before=openmp.dismiss_threads)

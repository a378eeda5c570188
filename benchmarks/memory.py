"""The peak memory of one call, as the growth of the process's resident set."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

M_MMAP_THRESHOLD = -3


def return_freed_pages() -> None:
    """Makes malloc give freed memory back at once, so that the resident set follows what is allocated."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)


def peak_megabytes(call: Callable[[], object]) -> float:
    """Fuseline keeps its arenas between calls. They are dropped first, so that they count."""
    from fuseline.runtime.arena import ArenaPool

    for pool in (value for value in gc.get_objects() if type(value) is ArenaPool):
        pool._idle.clear()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _kilobytes("VmRSS")
    call()
    return (_kilobytes("VmHWM") - before) / 1024


def _kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

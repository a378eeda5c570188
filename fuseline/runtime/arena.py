"""The memory for a call's intermediate results."""

import contextlib
import ctypes
import mmap

HUGE_PAGE = 2 << 20


class Arena:
    def __init__(self, size: int) -> None:
        self.size = size
        self._memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):  # the kernel may have no huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.address = start + -start % HUGE_PAGE


class ArenaPool:
    """Lends each running call an arena of its own. The graphs of one model share a pool."""

    def __init__(self) -> None:
        self._idle: list[Arena] = []
        self.give_back = self._idle.append

    def take(self, size: int) -> Arena:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Arena(size)
        # Room to spare costs only addresses, and saves growing again at each longer sequence.
        return arena if arena.size >= size else Arena(size + size // 2)

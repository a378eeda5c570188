"""The memory for a call's intermediate results."""

import contextlib
import ctypes
import mmap

HUGE_PAGE = 2 << 20


class Arena:
    """`size` bytes that are all used, then `sparse_size` of which a call may touch little.

    A huge page takes all its memory at the first touch, so only those that get filled are asked for.
    """

    def __init__(self, size: int, sparse_size: int = 0) -> None:
        self.size, self.sparse_size = size + -size % mmap.PAGESIZE, sparse_size
        total = self.size + sparse_size + HUGE_PAGE
        self._memory = mmap.mmap(-1, total, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._offset = -start % HUGE_PAGE
        self.address = start + self._offset
        self.sparse_address = self.address + self.size
        with contextlib.suppress(OSError):  # the kernel may have no huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE, self._offset, self.size)

    def shed(self, needed: int) -> None:
        """Gives the system back the huge pages past what is needed."""
        if (start := needed + -needed % HUGE_PAGE) < self.size:
            self._memory.madvise(mmap.MADV_DONTNEED, self._offset + start, self.size - start)


class ArenaPool:
    """Lends each running call an arena of its own. The graphs of one model share a pool."""

    def __init__(self) -> None:
        self._idle: list[Arena] = []
        self.give_back = self._idle.append

    def take(self, size: int, sparse_size: int) -> Arena:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Arena(size, sparse_size)
        if arena.size >= size and arena.sparse_size >= sparse_size:
            return arena
        return Arena(_grown(arena.size, size), _grown(arena.sparse_size, sparse_size))


def _grown(size: int, needed: int) -> int:
    """Room to spare costs only addresses, and saves growing again at each longer sequence."""
    return size if size >= needed else needed + needed // 2

"""The memory for a call's intermediate results."""

import contextlib
import ctypes
import mmap

from fuseline.errors import OutOfMemoryError
from fuseline.native.constants import ARENA_PATIENCE, ARENA_SPARE_BYTES

HUGE_PAGE = 2 << 20
NOT_SHED = 32 << 20  # glibc keeps as much of eager's, since to fault it in again can take longer than a step


class Arena:
    """`size` bytes that are all used, then `sparse_size` of which a call may touch little.

    A huge page takes all its memory at the first touch, so only those that get filled are asked for.
    """

    def __init__(self, size: int, sparse_size: int = 0) -> None:
        self.size, self.sparse_size = size + -size % mmap.PAGESIZE, sparse_size
        total = self.size + sparse_size + HUGE_PAGE
        self.calls_unneeded = 0
        try:
            self._memory = mmap.mmap(-1, total, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError.of(total) from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._offset = -start % HUGE_PAGE
        self.address = start + self._offset
        self.sparse_address = self.address + self.size
        with contextlib.suppress(OSError):  # the kernel may have no huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE, self._offset, self.size)

    def shed(self, needed: int) -> None:
        """Gives the system back the huge pages far past what is needed."""
        if (start := needed + -needed % HUGE_PAGE + NOT_SHED) < self.size:
            self._memory.madvise(mmap.MADV_DONTNEED, self._offset + start, self.size - start)


class ArenaPool:
    """Lends each running call an arena of its own. The graphs of one model share a pool.

    A call does not need an arena that lies idle, or one that is far too large for it.
    """

    def __init__(self) -> None:
        self._idle: list[Arena] = []
        self.give_back = self._idle.append

    def take(self, size: int, sparse_size: int) -> Arena:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Arena(size, sparse_size)
        if self._idle:
            self._pass_over_idle()
        if arena.size < size or arena.sparse_size < sparse_size:
            roomy = _grown(arena.size, size), _grown(arena.sparse_size, sparse_size)
            del arena  # its memory may be what the next one needs
            try:
                return Arena(*roomy)
            except OutOfMemoryError:
                self._idle.clear()
        elif arena.size + arena.sparse_size <= 3 * (size + sparse_size) + ARENA_SPARE_BYTES:
            arena.calls_unneeded = 0
            return arena
        elif arena.calls_unneeded < ARENA_PATIENCE:
            arena.calls_unneeded += 1
            return arena
        return Arena(size, sparse_size)

    def _pass_over_idle(self) -> None:
        for arena in self._idle.copy():
            arena.calls_unneeded += 1
            if arena.calls_unneeded > ARENA_PATIENCE:
                with contextlib.suppress(ValueError):  # another thread has just taken it
                    self._idle.remove(arena)


def _grown(size: int, needed: int) -> int:
    """Room to spare costs only addresses, and saves growing again at each longer sequence."""
    return size if size >= needed else needed + needed // 2

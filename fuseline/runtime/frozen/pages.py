"""Asks Linux whether memory has been written, which is far quicker than reading it for a checksum.

From release 6.7, a userfaultfd can write-protect pages asynchronously: a write goes through at once, and only
lifts the protection. The PAGEMAP_SCAN request lists the pages that have lost it.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from io import FileIO

from fuseline.runtime.frozen import checksum
from fuseline.runtime.frozen.checksum import Span

# The names are those of linux/userfaultfd.h and linux/fs.h.
_SYS_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_UFFD_API, _USER_MODE_ONLY, _FEATURE_WP_UNPOPULATED, _FEATURE_WP_ASYNC = 0xAA, 1, 1 << 13, 1 << 15
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_PAGEMAP_SCAN, _SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2

_found_region = (ctypes.c_uint64 * 3)()  # the scan needs room for one, which nobody reads


@dataclass(frozen=True)
class Protection:
    """Stands for some memory as it was when it was protected. The caller must know that it is alive."""

    scans: tuple[bytes, ...]  # a request for each run of whole pages
    edges: tuple[Span, ...]  # these share their pages with other memory
    edge_checksums: bytes

    @staticmethod
    def of(span: Span) -> "Protection | None":
        """None if the system refuses. It hides past writes from any earlier protection of this memory."""
        start, end = span[0], sum(span)
        first = min(start + -start % mmap.PAGESIZE, end)
        last = max(end - end % mmap.PAGESIZE, first)
        if last > first and not _protect(first, last - first):
            return None
        edges = (start, first - start), (last, end - last)
        return Protection((_scan(first, last),) if last > first else (), edges, checksum.of(edges))

    @staticmethod
    def joined(parts: Sequence["Protection"]) -> "Protection":
        return Protection(
            tuple(scan for part in parts for scan in part.scans),
            tuple(edge for part in parts for edge in part.edges),
            b"".join(part.edge_checksums for part in parts),
        )

    def holds(self) -> bool:
        try:
            is_written = any(fcntl.ioctl(_pagemap(), _PAGEMAP_SCAN, bytearray(scan)) for scan in self.scans)
        except OSError:  # a forked child inherits no protection
            return False
        return not is_written and checksum.of(self.edges) == self.edge_checksums


def _protect(start: int, size: int) -> bool:
    try:
        fcntl.ioctl(_faults(), _UFFDIO_REGISTER, struct.pack("4Q", start, size, _REGISTER_MODE_WP, 0))
        fcntl.ioctl(_faults(), _UFFDIO_WRITEPROTECT, struct.pack("3Q", start, size, _WRITEPROTECT_MODE_WP))
        return not fcntl.ioctl(_pagemap(), _PAGEMAP_SCAN, bytearray(_scan(start, start + size)))
    except OSError:  # an older kernel, or a sandbox
        return False


def _scan(start: int, end: int) -> bytes:
    """A `pm_scan_arg` that stops at the first written page."""
    results = ctypes.addressof(_found_region), 1, 1
    categories = 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
    return struct.pack("12Q", 96, _SCAN_CHECK_WPASYNC, start, end, 0, *results, *categories)


@cache
def _faults() -> FileIO:
    call = _SYS_USERFAULTFD.get(platform.machine(), -1)
    if (descriptor := ctypes.CDLL(None).syscall(call, os.O_CLOEXEC | _USER_MODE_ONLY)) < 0:
        raise OSError("userfaultfd is not allowed")
    faults, features = FileIO(descriptor), _FEATURE_WP_UNPOPULATED | _FEATURE_WP_ASYNC
    fcntl.ioctl(faults, _UFFDIO_API, struct.pack("3Q", _UFFD_API, features, 0))
    return faults


@cache
def _pagemap() -> FileIO:
    return FileIO("/proc/self/pagemap")


def _forget_parents_files() -> None:
    """They would go on referring to the parent's memory."""
    for opened in (_faults, _pagemap):
        if opened.cache_info().currsize:
            opened().close()
        opened.cache_clear()


os.register_at_fork(after_in_child=_forget_parents_files)

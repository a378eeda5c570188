"""Loads a shared object from its bytes.

It is loaded from a private copy, which holds just the bytes that were checked, whatever happens to the cache.
"""

import ctypes
import os
import tempfile
from pathlib import Path

from fuseline.runtime.build import cache

_CLOSE_ON_EXEC = 1


def load(data: bytes, entry: Path) -> ctypes.CDLL:
    """Hardened machines forbid running code from some places, so several are tried."""
    failures = []
    for way in (_from_temporary_folder, _from_memory, _from_cache_folder):
        try:
            return way(data, entry)
        except OSError as error:
            failures.append(str(error))
    advice = "If the temporary folder is mounted noexec, point TMPDIR at one that is not."
    raise OSError("\n".join([f"a kernel cannot be loaded. {advice}", *failures]))


def _from_temporary_folder(data: bytes, entry: Path, folder: Path | None = None) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix=f"fuseline-{entry.stem}-", suffix=".so", dir=folder) as copy:
        copy.write(data)
        copy.flush()
        return ctypes.CDLL(copy.name)


def _from_memory(data: bytes, entry: Path) -> ctypes.CDLL:
    # Some builds of Python have no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(
        f"fuseline-{entry.stem}".encode(), _CLOSE_ON_EXEC
    )
    if descriptor < 0:
        raise OSError(f"memfd_create: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb") as copy:
        copy.write(data)
        copy.flush()
        # A descriptor's number is soon used again, and for a path that it knows the dynamic linker gives the
        # old library. So the path spells out the bits of the key, in steps that lead nowhere.
        detour = "".join("./" if bit == "1" else "/" for bit in f"{int(entry.stem, 16):b}")
        return ctypes.CDLL(f"/proc/self/fd/{detour}{descriptor}")


def _from_cache_folder(data: bytes, entry: Path) -> ctypes.CDLL:
    if reason := cache.objection(entry.parents[1]) or cache.objection(entry.parent):
        raise OSError(reason)
    return _from_temporary_folder(data, entry, entry.parent)

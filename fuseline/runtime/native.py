"""Sources to loaded libraries: from memory, else from disk, else built, several at a time."""

import ctypes
import logging
import os
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from fuseline.runtime import cache
from fuseline.runtime.toolchain import Toolchain

log = logging.getLogger("fuseline.timing")


class _Libraries:
    def __init__(self) -> None:
        self.loaded: dict[Path, Future[ctypes.CDLL]] = {}
        self.start_threads()

    def start_threads(self) -> None:
        """Also after a fork, which keeps the libraries but neither the threads nor their work."""
        self.lock = threading.Lock()
        self.builders = ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="fuseline")
        self.loaded = {entry: library for entry, library in self.loaded.items() if library.done()}


_libraries = _Libraries()
os.register_at_fork(after_in_child=_libraries.start_threads)


def library(source: str, headers: str, toolchain: Toolchain) -> Future[ctypes.CDLL]:
    """Starts on a source, unless that has been done."""
    key = cache.digest(source, toolchain.fingerprint)
    entry = cache.path("kernels", key)
    with _libraries.lock:
        known = _libraries.loaded.get(entry)
        if known is None or (known.done() and known.exception()):
            known = _libraries.loaded[entry] = _libraries.builders.submit(
                _load, key, source, headers, toolchain
            )
        return known


def _load(key: str, source: str, headers: str, toolchain: Toolchain) -> ctypes.CDLL:
    data = cache.read("kernels", key)
    if data is None:
        start = time.perf_counter()
        data = toolchain.build(source, headers)
        log.info("built %s in %.2f s", key, time.perf_counter() - start)
        cache.write("kernels", key, data)
    # A private copy holds just the bytes that were checked, whatever happens to the cache later.
    with tempfile.NamedTemporaryFile(prefix=f"fuseline-{key}-", suffix=".so") as copy:
        copy.write(data)
        copy.flush()
        return ctypes.CDLL(copy.name)

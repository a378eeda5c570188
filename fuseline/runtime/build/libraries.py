"""Turns sources into loaded libraries. Those that are not cached are built, several at a time."""

import ctypes
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fuseline import progress
from fuseline.runtime.build import cache, loader
from fuseline.runtime.build.toolchain import Toolchain

log = logging.getLogger("fuseline.timing")

_MOST_BUILDERS = 16  # a container may see many more cores than it may use


@dataclass(frozen=True)
class Library:
    source: str
    toolchain: Toolchain
    entry: Path  # in the cache

    def result(self) -> ctypes.CDLL:
        with interruptible(), progress.step(_builders.status):
            while True:
                with suppress(CancelledError):  # by an earlier Ctrl-C, or one that another thread got
                    return _builders.start(self).result()


def library(source: str, toolchain: Toolchain) -> Library:
    """Starts building or loading a source in the background, unless that has been done."""
    entry = cache.path("kernels", cache.digest(source, toolchain.fingerprint))
    _builders.start(wanted := Library(source, toolchain, entry))
    return wanted


def builder_count() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_BUILDERS)


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C inside this also ends the builds. Whatever is wanted again is started again."""
    try:
        yield
    except KeyboardInterrupt:
        _builders.cancel()
        raise


class _Builders:
    """Threads that exist only while there is work.

    Unlike an executor's, they still start once the main thread has ended, as it may in a server.
    """

    def __init__(self) -> None:
        self._started: dict[Path, Future[ctypes.CDLL]] = {}
        self.reset()

    def reset(self) -> None:
        """A forked child calls this too: it keeps the libraries, but neither the threads nor their work."""
        self._lock, self._stop, self._threads = threading.Lock(), threading.Event(), 0
        self._waiting: deque[tuple[Library, Future[ctypes.CDLL], threading.Event]] = deque()
        self._started = {entry: future for entry, future in self._started.items() if future.done()}

    def start(self, wanted: Library) -> Future[ctypes.CDLL]:
        with self._lock:
            if (future := self._started.get(wanted.entry)) and (not future.done() or not future.exception()):
                return future
            future = Future()
            self._waiting.append((wanted, future, self._stop))
            self._started[wanted.entry] = future
            if self._threads < builder_count():
                threading.Thread(target=self._work, name="fuseline", daemon=False).start()
                self._threads += 1
            return future

    def cancel(self) -> None:
        with self._lock:
            self._stop.set()
            self._stop = threading.Event()

    def status(self) -> str:
        return f"building kernels, {len(self._waiting) + self._threads} to go"

    def _work(self) -> None:
        while job := self._next():
            wanted, future, stop = job
            try:
                future.set_result(_load(wanted, stop))
            except Exception as error:
                future.set_exception(error)

    def _next(self) -> tuple[Library, Future[ctypes.CDLL], threading.Event] | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._threads -= 1
            return None


_builders = _Builders()
os.register_at_fork(after_in_child=_builders.reset)


def _load(wanted: Library, stop: threading.Event) -> ctypes.CDLL:
    def build() -> bytes:
        start = time.perf_counter()
        data = wanted.toolchain.build(wanted.source, stop)
        log.info("built %s in %.2f s", wanted.entry.stem, time.perf_counter() - start)
        return data

    return loader.load(cache.produce(wanted.entry, build, stop), wanted.entry)

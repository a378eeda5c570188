"""The disk cache. An entry is written atomically and ends with a checksum, so a damaged one is a miss.

Entries are code that will run, so nothing is read that another user could have written. The cache only
saves time: whatever is wrong with its folder is one warning.
"""

import fcntl
import hashlib
import logging
import os
import re
import stat
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fuseline.errors import Error

log = logging.getLogger("fuseline.cache")

_CHECKSUM_BYTES = 32
_ENTRY, _UNFINISHED = ".fuseline", ".fuseline-tmp"
_OWN_NAME = re.compile(r"[0-9a-f]{40}\w*\.fuseline(-tmp)?")  # the folder may hold the user's files too
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?")
_DEFAULT_LIMIT = "1 GB"
_SLACK = 0.1  # the share of the limit that a process may write before it measures the cache again
_PATIENCE = 60  # seconds to wait for another process's result; it may have been suspended

_room: dict[tuple[Path, int], float] = {}  # the bytes that may still be written, by folder and limit
_warned: dict[Path, object] = {}


class File(NamedTuple):
    last_use: float
    size: int
    kind: str
    path: str


def folder() -> Path:
    chosen = os.path.expanduser(os.environ.get("FUSELINE_CACHE_DIR", "").strip())
    home = os.environ.get("XDG_CACHE_HOME", "").strip() or os.path.expanduser("~/.cache")
    return (Path(chosen) if chosen else Path(home, "fuseline")).absolute()


def limit() -> int:
    """The most bytes that the cache may hold."""
    text = os.environ.get("FUSELINE_CACHE_LIMIT", "").strip() or _DEFAULT_LIMIT
    if not (size := _SIZE.fullmatch(text.lower())):
        raise Error(f"FUSELINE_CACHE_LIMIT must be a size, such as 500MB or 2GiB, not {text!r}.")
    number, prefix, binary = size.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def digest(*parts: str) -> str:
    """A key for these parts, which also changes with Fuseline's own code."""
    return hashlib.sha256(repr((_own_code(), parts)).encode()).hexdigest()[:40]


def path(kind: str, key: str) -> Path:
    return folder() / kind / f"{key}{_ENTRY}"


def read(kind: str, key: str) -> bytes | None:
    return _read(path(kind, key))


def write(kind: str, key: str, data: bytes) -> None:
    _write(path(kind, key), data)


def produce(entry: Path, make: Callable[[], bytes], stop: threading.Event | None = None) -> bytes:
    """Reads an entry, or makes and writes it. If several processes want it at once, only one makes it."""
    if (data := _read(entry)) is None:
        with _turn_at(entry, stop or threading.Event()):
            if not entry.exists() or (data := _read(entry)) is None:
                _write(entry, data := make())
    return data


def files() -> list[File]:
    """The entries and the unfinished files of killed processes, least recently used first."""
    found = []
    for kind in _listing(folder()):
        for file in _listing(kind.path) if kind.is_dir(follow_symlinks=False) else ():
            if _OWN_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):  # another process has evicted it
                    status = file.stat()
                    found.append(File(status.st_mtime, status.st_size, kind.name, file.path))
    return sorted(found)


def shrink(size: float) -> None:
    """Deletes the least recently used files until the rest take less than `size` bytes."""
    present = files()
    total = sum(file.size for file in present)
    for file in present:
        if total < size:
            break
        Path(file.path).unlink(missing_ok=True)
        total -= file.size


def objection(place: Path) -> str | None:
    """Why what lies in a folder cannot be trusted."""
    try:
        status = place.stat()
    except OSError:
        return None
    if not _is_ours(status):
        return f"{place} belongs to another user"
    return f"other users can write to {place}, which `chmod go-w` would mend" if _is_open(status) else None


def _read(entry: Path) -> bytes | None:
    stored = b""
    if _is_trusted(entry):
        with suppress(OSError), entry.open("rb") as file:
            status = os.fstat(file.fileno())  # the folder may have been open to others at some time
            stored = file.read() if _is_ours(status) and not _is_open(status) else b""
            os.utime(file.fileno())
    data, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    is_whole = checksum == _checksum(entry, data)
    log.info("%s %s: %s", entry.parent.name, entry.stem, "found" if is_whole else "missing")
    return data if is_whole else None


def _write(entry: Path, data: bytes) -> None:
    try:
        if not _prepare(entry):
            return
        descriptor, staged = tempfile.mkstemp(_UNFINISHED, entry.stem, entry.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data + _checksum(entry, data))
            with suppress(FileNotFoundError):  # the cache has just been cleared
                os.replace(staged, entry)
        finally:
            Path(staged).unlink(missing_ok=True)
        _keep_to_limit(len(data) + _CHECKSUM_BYTES)
    except OSError as error:
        _warn_once(entry, f"cannot write its cache in {entry.parents[1]}: {error.strerror}")


def _keep_to_limit(written: int) -> None:
    most = limit()
    key = folder(), most
    _room[key] = _room.get(key, 0) - written
    if _room[key] < 0:
        shrink(most * (1 - _SLACK))
        _room[key] = most * _SLACK


@contextmanager
def _turn_at(entry: Path, stop: threading.Event) -> Iterator[None]:
    """Locks an entry if it can. The lock ends with its process, and no forked child inherits it."""
    lock, deadline = entry.with_suffix(_UNFINISHED), time.monotonic() + _PATIENCE
    with ExitStack() as cleanup:
        with suppress(OSError):
            if _prepare(entry):
                descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT, 0o600)
                cleanup.callback(os.close, descriptor)
                cleanup.callback(_remove, lock)
                while not _try_to_lock(descriptor) and time.monotonic() < deadline and not stop.wait(0.05):
                    pass
        yield


def _try_to_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _remove(file: Path) -> None:
    with suppress(OSError):
        file.unlink()


def _prepare(entry: Path) -> bool:
    """Makes the folders for an entry, and says whether they may be used."""
    entry.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
    if is_trusted := _is_trusted(entry):
        entry.parent.mkdir(mode=0o700, exist_ok=True)
    return is_trusted


def _is_trusted(entry: Path) -> bool:
    if reason := objection(entry.parents[1]) or objection(entry.parent):
        _warn_once(entry, f"does not use its cache, because {reason}")
    return not reason


def _is_ours(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0)


def _is_open(status: os.stat_result) -> bool:
    return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _warn_once(entry: Path, problem: str) -> None:
    if _warned.setdefault(entry.parents[1], mine := object()) is mine:  # atomic, for threads that build
        advice = "Each process compiles anew; FUSELINE_CACHE_DIR names another folder."
        warnings.warn(f"Fuseline {problem}. {advice}", stacklevel=1)


def _listing(place: Path | str) -> list[os.DirEntry[str]]:
    with suppress(OSError):
        return list(os.scandir(place))
    return []


def _checksum(entry: Path, data: bytes) -> bytes:
    return hashlib.sha256(entry.stem.encode() + data).digest()


@cache
def _own_code() -> str:
    paths = (file for file in Path(__file__).parents[2].rglob("*") if file.suffix in (".py", ".h", ".cpp"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(paths))).hexdigest()

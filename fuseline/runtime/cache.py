"""The disk cache. An entry is written atomically and ends with a checksum, so a damaged one is a miss."""

import hashlib
import logging
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path

import platformdirs

log = logging.getLogger("fuseline.cache")

_CHECKSUM_BYTES = 32


def folder() -> Path:
    chosen = os.environ.get("FUSELINE_CACHE_DIR", "").strip()
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("fuseline")


def digest(*parts: str) -> str:
    """A key for these parts, which also changes with Fuseline's own code."""
    return hashlib.sha256(repr((_own_code(), parts)).encode()).hexdigest()[:40]


def path(kind: str, key: str) -> Path:
    return folder() / kind / key


def read(kind: str, key: str) -> bytes | None:
    try:
        entry = path(kind, key).read_bytes()
    except OSError:
        entry = b""
    data, checksum = entry[:-_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
    is_whole = checksum == _checksum(key, data)
    log.info("%s %s: %s", kind, key, "found" if is_whole else "missing")
    return data if is_whole else None


def write(kind: str, key: str, data: bytes) -> None:
    """Stores an entry. A cache that cannot be written only costs time, so that is a warning."""
    target = path(kind, key)
    try:
        for each in (folder(), target.parent):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as staging:
            staged = Path(staging) / key
            staged.write_bytes(data + _checksum(key, data))
            staged.replace(target)
    except OSError as error:
        warnings.warn(f"Fuseline cannot write its cache in {folder()}: {error.strerror}", stacklevel=1)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


@cache
def _own_code() -> str:
    files = (each for each in Path(__file__).parents[1].rglob("*") if each.suffix in (".py", ".h", ".cpp"))
    return hashlib.sha256(b"".join(each.read_bytes() for each in sorted(files))).hexdigest()

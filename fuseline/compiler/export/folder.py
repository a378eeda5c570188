"""Puts a new export into its folder so that the folder holds a whole model at every moment."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fuseline.errors import Error
from fuseline.runtime.saved import manifest
from fuseline.target import CPUS

_STAGING = ".fuseline-export-"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Gives an empty folder for the files. If all are written, they replace those of an earlier export."""
    earlier, is_new = _files_of_earlier_export(folder), not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _tidied(folder), tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as name:
            yield (staged := Path(name))
            # The plan goes last: until then it names the earlier files, which are all still there.
            files = sorted(staged.iterdir(), key=lambda path: path.name == manifest.NAME)
            for path in files:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            for path in files:
                path.replace(folder / path.name)
        for old in earlier.difference(path.name for path in files):
            (folder / old).unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot write the saved model to {folder}: {error.strerror}.") from error
    finally:
        if is_new:
            with suppress(OSError):  # it is empty only after a failure
                folder.rmdir()


@contextmanager
def _tidied(folder: Path) -> Iterator[None]:
    """If no other export is writing there, it removes what killed ones have left."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):  # another export has the lock, or the file system has none
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for left in folder.glob(f"{_STAGING}*"):
                shutil.rmtree(left, ignore_errors=True)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def write_manifest(staged: Path, described: manifest.Manifest) -> None:
    sizes = {path.name: path.stat().st_size for path in sorted(staged.iterdir())}
    entries = (
        f"{json.dumps(key)}: {json.dumps(value)}" for key, value in {**described, "files": sizes}.items()
    )
    (staged / manifest.NAME).write_text("{" + ",\n ".join(entries) + "}\n", "utf-8")


def _files_of_earlier_export(folder: Path) -> set[str]:
    present = [name for name in (manifest.NAME, manifest.HEADER) if os.path.lexists(folder / name)]
    if not present:
        return set()
    try:
        described = manifest.read(folder)
    except Error as error:
        raise Error(
            f"Exporting would overwrite {folder / present[0]}: remove it, or use another folder. {error}"
        ) from None
    identity = described["id"]
    libraries = (manifest.library_name(cpu, identity) for cpu in described["cpus"] if cpu in CPUS)
    return {manifest.weights_name(identity), *libraries}

"""`fuseline cache info` and `fuseline cache clear`."""

import os
from collections.abc import Sequence

from fuseline.diagnostics.report.wording import scaled
from fuseline.errors import Error
from fuseline.runtime.build import cache


def info() -> str:
    files = cache.files()
    rows = {"folder": f"{cache.folder()}", "limit": scaled(cache.limit(), "B")}
    for kind in sorted({file.kind for file in files}):
        rows[kind] = _amount([file for file in files if file.kind == kind])
    rows["total"] = _amount(files)
    if reason := problem():
        rows["problem"] = reason
    return "\n".join(f"{name:<9} {text}" for name, text in rows.items())


def clear() -> str:
    files = cache.files()
    try:
        cache.shrink(0)
    except OSError as error:
        raise Error(f"Cannot delete {error.filename}: {error.strerror}.") from error
    return f"Deleted {_amount(files)}, from {cache.folder()}"


def summary() -> str:
    return f"{cache.folder()}: {_amount(cache.files())} of {scaled(cache.limit(), 'B')}"


def problem() -> str | None:
    """Why nothing new would be kept."""
    folder = cache.folder()
    places = (folder, *{folder / file.kind for file in cache.files()})
    nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    if reason := next(filter(None, map(cache.objection, places)), None):
        return reason
    return None if nearest.is_dir() and os.access(nearest, os.W_OK) else f"{nearest} is not a writable folder"


def _amount(files: Sequence[cache.File]) -> str:
    noun = "entry" if len(files) == 1 else "entries"
    return f"{len(files)} {noun}, {scaled(sum(file.size for file in files), 'B')}"

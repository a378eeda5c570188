"""The folder of a saved model, and its `plan.json`. docs/deploying.md describes the format."""

import json
import os
import re
from pathlib import Path
from typing import Any

from fuseline.errors import Error

FORMAT = 1  # as FUSELINE_FORMAT in native/saved/fuseline.h, which is copied into each folder
NAME, HEADER = "plan.json", "fuseline.h"

Manifest = dict[str, Any]

_KEYS = (
    "id",
    "cpus",
    "files",
    "sizes",
    "variants",
    "inputs",
    "outputs",
    "parameters",
    "is_ordered",
    "result",
)


def folder_of(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise Error(f"A saved model's folder must be a path, not {given!r}.")
    return Path(given).expanduser().absolute()


def read(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise Error(f"{folder} is not a saved model: cannot read {NAME}: {error.strerror}.") from None
    except ValueError as error:
        raise Error(f"{path} is damaged: {error}.") from None
    if not isinstance(manifest, dict) or not isinstance(version := manifest.get("format"), int):
        raise Error(f"{path} was not written by fuseline.export.")
    if version > FORMAT:
        raise Error(f"{folder} was saved in format {version}, by a newer Fuseline: upgrade to load it.")
    if not all(key in manifest for key in _KEYS) or not re.fullmatch("[0-9a-f]+", str(manifest["id"])):
        raise Error(f"{path} is damaged, or was not written by fuseline.export.")
    return manifest


def library_name(cpu: str, identity: str) -> str:
    """Each export has names of its own, as the dynamic linker would give an old library for an old name."""
    return f"{cpu}-{identity}.so"


def weights_name(identity: str) -> str:
    return f"weights-{identity}.bin"


def whole_file(folder: Path, manifest: Manifest, name: str) -> Path:
    """A library that is cut short would crash the dynamic linker."""
    path, expected = folder / name, manifest["files"].get(name)
    if not path.is_file():
        raise Error(f"{path} is missing: copy the whole folder, or export the model again.")
    if (size := path.stat().st_size) != expected:
        raise Error(f"{path} is damaged: it has {size} bytes, not {expected}. Copy or export it again.")
    return path

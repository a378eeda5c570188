"""Makes it loud when a release of PyTorch lacks a private name that Fuseline relies on.

A missing attribute or import raises by itself, and `relied_on` words that error. A string that we compare
with one of PyTorch's would just stop matching, so `spelled` looks it up in PyTorch's source.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from fuseline.errors import Error

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
MISSING = (AttributeError, ImportError, KeyError)  # what asking for a name that is gone raises

_OUR_FOLDER = Path(__file__).parents[1]


def misfit(what: str, problem: object) -> Error:
    return Error(
        f"Fuseline's {what} does not fit torch {torch.__version__}: {problem}. "
        "Install a release of torch that this Fuseline supports, or set FUSELINE_DISABLE=1."
    )


@contextmanager
def relied_on() -> Iterator[None]:
    """Put this around the import of our modules that use PyTorch's internals. It names the one that fails."""
    try:
        yield
    except MISSING as error:
        files = (Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__))
        ours = [file.relative_to(_OUR_FOLDER) for file in files if file.is_relative_to(_OUR_FOLDER)]
        raise misfit(str(ours[-1]), error) from error


def spelled(name: str, file: str, context: str = '"{}"') -> str:
    """Gives `name`, once it has been found within `context` in a file of PyTorch's."""
    if context.format(name) not in _source(file):
        raise misfit(f"match on {name!r}", f"torch/{file} no longer has that name")
    return name


def guard_kinds(*names: str) -> tuple[str, ...]:
    """Gives `names`, once each has been found among the kinds of Dynamo's guards."""
    return tuple(spelled(name, "_dynamo/guards.py", "def {}(") for name in names)


@cache
def _source(file: str) -> str:
    with suppress(FileNotFoundError):
        return (Path(torch.__file__).parent / file).read_text("utf-8")
    return ""

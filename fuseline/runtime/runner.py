"""The native runner, as Python functions (see native/runner/python.cpp)."""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from fuseline.errors import Error
from fuseline.plan import encoding
from fuseline.runtime import host, openmp
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain

_SOURCE = f'{encoding.declarations()}#include "runner/python.cpp"\n'
_Maker = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object)


class _Table(bytes):
    """Words that hold the addresses of objects, which it keeps alive."""

    objects: Any


def start_build() -> libraries.Library:
    return libraries.library(_SOURCE, Toolchain.of(host.cpu()))


def function(name: str, words: Iterable[int], objects: Any) -> Callable[..., Any]:
    """One of the runner's functions, for a table that refers to these objects."""
    table = _Table(array("q", words))
    table.objects = objects
    return load()(name.encode(), table)


def step(name: str, reads: Sequence[tuple[int, int, Any, Any]], code: Iterable[int]) -> Callable[..., int]:
    """A function of a call's values and frame. Each read is as `read_values` in python.cpp describes it."""
    words = [len(reads)]
    for slot, position, reader, replacer in reads:
        words += [slot, position, id(reader), id(replacer) if replacer else 0]
    return function(name, [*words, *code], reads)


@cache
def load() -> Any:
    library = start_build().result()
    openmp.connect(library)
    return _Maker(("fuseline_function", library))


@cache
def is_available() -> bool:
    """A machine that runs only Triton's kernels may have no C++ compiler."""
    try:
        load()
    except (Error, OSError):
        return False
    return True

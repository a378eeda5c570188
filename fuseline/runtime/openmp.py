"""The OpenMP runtime whose threads run the kernels: PyTorch's own, so that there is only one pool.

Only some builds of PyTorch put theirs in the global scope, so the runner is handed the functions' addresses.
"""

import ctypes
import os
import sys
from contextlib import suppress

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # as in runner/python.cpp
_SPARE = "libgomp.so.1"  # comes with g++, and serves a PyTorch that has no OpenMP
_PAUSE_SOFT = 1


def connect(runner: ctypes.CDLL) -> None:
    """Gives the runner its threads. If there is no runtime at all, kernels stay on the calling thread."""
    if runtime := _find(may_load=True):
        addresses = (ctypes.c_void_p * len(_FUNCTIONS)).in_dll(runner, "fuseline_threads")
        addresses[:] = [ctypes.cast(runtime[name], ctypes.c_void_p).value for name in _FUNCTIONS]


def dismiss_threads() -> None:
    """Ends the calling thread's team. The next parallel region starts a new one."""
    if "torch" in sys.modules and (pause := getattr(_find(may_load=False), "omp_pause_resource_all", None)):
        pause(_PAUSE_SOFT)


def _pytorch_scopes() -> tuple[str | None, ...]:
    """As the dynamic linker searches for PyTorch: the global scope, with LD_PRELOAD, then its libraries."""
    return None, getattr(sys.modules.get("torch._C"), "__file__", None)


def _find(may_load: bool) -> ctypes.CDLL | None:
    for name in (*_pytorch_scopes(), _SPARE):
        with suppress(OSError):
            library = ctypes.CDLL(name, os.RTLD_LOCAL if may_load else os.RTLD_NOLOAD)
            if all(hasattr(library, function) for function in _FUNCTIONS):
                return library
    return None

"""The OpenMP runtime whose threads run the kernels: PyTorch's own, so that there is only one pool.

Only some builds of PyTorch put theirs in the global scope, so the runner is handed the functions' addresses.
"""

import ctypes
import os
from contextlib import suppress

import torch

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # as in runner/runner.cpp
# In the order in which the dynamic linker searches on PyTorch's behalf: the global scope, which holds
# whatever LD_PRELOAD names, and then PyTorch's libraries with all that they need.
_PYTORCH_SCOPES = (None, torch._C.__file__)
_SPARE = "libgomp.so.1"  # comes with g++, and serves a PyTorch that has no OpenMP
_PAUSE_SOFT = 1


def connect(runner: ctypes.CDLL) -> None:
    """Gives the runner its threads. If there is no runtime at all, kernels stay on the calling thread."""
    if runtime := _find(may_load=True):
        addresses = (ctypes.c_void_p * len(_FUNCTIONS)).in_dll(runner, "fuseline_threads")
        addresses[:] = [ctypes.cast(runtime[name], ctypes.c_void_p).value for name in _FUNCTIONS]


def dismiss_threads() -> None:
    """Ends the calling thread's team. The next parallel region starts a new one."""
    if pause := getattr(_find(may_load=False), "omp_pause_resource_all", None):
        pause(_PAUSE_SOFT)


def _find(may_load: bool) -> ctypes.CDLL | None:
    for name in (*_PYTORCH_SCOPES, _SPARE):
        with suppress(OSError):
            library = ctypes.CDLL(name, os.RTLD_LOCAL if may_load else os.RTLD_NOLOAD)
            if all(hasattr(library, function) for function in _FUNCTIONS):
                return library
    return None

"""Swaps the kernels that ops have in Python. Only tracing uses them, and tracing holds Dynamo's lock."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch._C import DispatchKey
from torch._ops import OpOverload

from fuseline.compiler.patches.replacing import replaced

Kernels = Mapping[DispatchKey, Callable[..., Any]]


@contextmanager
def swapped(wanted: Mapping[OpOverload, Kernels]) -> Iterator[None]:
    """Gives each op exactly these Python kernels, until the context ends."""
    with ExitStack() as stack:
        for op, kernels in wanted.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(replaced(op, "py_kernels", dict(kernels)))
            op._dispatch_cache.clear()
        yield

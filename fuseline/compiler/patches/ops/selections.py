"""Corrects what tracing believes of some ops whose result has a size that comes from data."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_impls import op_implementations_dict as fake_kernels

aten = torch.ops.aten


def bounded_after_broadcasting() -> AbstractContextManager[None]:
    """`masked_select` may give more elements than its operand has."""
    return _wrapped(aten.masked_select.default, _broadcasting)


@contextmanager
def unique_slices_as_in_eager() -> Iterator[None]:
    with (
        _wrapped(aten.unique_dim.default, _by_slices),
        _wrapped(aten.unique_consecutive.default, _consecutive),
    ):
        yield


def _broadcasting(kernel: Any, mode: Any, op: Any, x: torch.Tensor, mask: torch.Tensor) -> Any:
    return kernel(mode, op, x.new_empty(torch.broadcast_shapes(x.shape, mask.shape)), mask)


def _consecutive(kernel: Any, mode: Any, op: Any, x: torch.Tensor, *options: Any) -> Any:
    """Tracing forgets that a dimension may be counted from the end."""
    *flags, dim = (*options, *(False, False, None)[len(options) :])
    if dim is None or x.dim() == 0:
        return kernel(mode, op, x, *options)
    return _slices_outermost(kernel(mode, op, x, *flags, dim % x.dim()), dim)


def _by_slices(kernel: Any, mode: Any, op: Any, x: torch.Tensor, dim: int, *options: Any) -> Any:
    return _slices_outermost(kernel(mode, op, x, dim, *options), dim)


def _slices_outermost(results: Any, dim: int) -> Any:
    values, *others = results
    return values.new_empty(values.movedim(dim, 0).shape).movedim(0, dim), *others


@contextmanager
def _wrapped(op: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    original = fake_kernels[op]
    fake_kernels[op] = partial(wrapper, original)
    try:
        yield
    finally:
        fake_kernels[op] = original

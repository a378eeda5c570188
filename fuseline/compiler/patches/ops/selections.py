"""Corrects what tracing believes of some ops that select elements, most of them by data."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_impls import op_implementations_dict as fake_kernels
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fuseline.compiler.patches.replacing import wrapped_entry

aten = torch.ops.aten
_wrapped = partial(wrapped_entry, fake_kernels)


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


@contextmanager
def typed_as_in_eager() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_wrapped(aten.bincount.default, _weighted))
        for op in (aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default):
            stack.enter_context(_wrapped(op, _with_integer_counts))
        yield


def index_checked() -> AbstractContextManager[None]:
    return _wrapped(aten.select.int, _within_bounds)


def _within_bounds(kernel: Any, mode: Any, op: Any, x: torch.Tensor, dim: int, index: Any) -> Any:
    if x.dim() and (guard_or_false(index >= x.shape[dim]) or guard_or_false(index < -x.shape[dim])):
        raise IndexError(f"select(): index {index} out of range for tensor of size {list(x.shape)}")
    return kernel(mode, op, x, dim, index)


def _weighted(kernel: Any, mode: Any, op: Any, x: torch.Tensor, weights: Any = None, *rest: Any) -> Any:
    counts = kernel(mode, op, x, weights, *rest)
    if weights is None or isinstance(counts.shape[0], int):  # of no numbers, eager gives integers
        return counts
    return counts.new_empty(
        counts.shape, dtype=torch.float32 if weights.dtype == torch.float32 else torch.float64
    )


def _with_integer_counts(kernel: Any, *args: Any) -> Any:
    values, *others = kernel(*args)
    return values, *(other.new_empty(other.shape, dtype=torch.int64) for other in others)


def _broadcasting(kernel: Any, mode: Any, op: Any, x: torch.Tensor, mask: torch.Tensor) -> Any:
    return kernel(mode, op, x.new_empty(torch.broadcast_shapes(x.shape, mask.shape)), mask)


def _consecutive(kernel: Any, mode: Any, op: Any, x: torch.Tensor, *options: Any) -> Any:
    """Tracing forgets that a dimension may be counted from the end."""
    flags, dim = options[:2], next(iter(options[2:]), None)
    if dim is None or x.dim() == 0:
        return kernel(mode, op, x, *options)
    return _slices_outermost(kernel(mode, op, x, *flags, dim % x.dim()), dim)


def _by_slices(kernel: Any, mode: Any, op: Any, x: torch.Tensor, dim: int, *options: Any) -> Any:
    return _slices_outermost(kernel(mode, op, x, dim, *options), dim)


def _slices_outermost(results: Any, dim: int) -> Any:
    values, *others = results
    return values.new_empty(values.movedim(dim, 0).shape).movedim(0, dim), *others

"""Buffers, and the two directions between an element's coordinates and its address."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from fuseline.ir import sizes
from fuseline.ir.index import ZERO, Index, combine, recombine
from fuseline.ir.node import Node
from fuseline.ir.sizes import Size


class Buffer(Node):
    """A named array with one writer. Strides and addresses count elements."""

    name: str
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    device: torch.device

    @cached_property
    def span(self) -> Size:
        """The elements from the first to the last, gaps included."""
        return _span(self.shape, self.strides)

    @property
    def estimated_bytes(self) -> int:
        return sizes.estimate(self.span) * self.dtype.itemsize

    @cached_property
    def flat(self) -> "Buffer":
        """The same memory, indexed by address."""
        return Buffer(self.name, self.dtype, (self.span,), (1,), self.device)

    def renamed(self, name: str) -> "Buffer":
        return Buffer(name, self.dtype, self.shape, self.strides, self.device)

    def address(self, indices: Sequence[Index]) -> Index:
        return _address(tuple(indices), self.strides)


@dataclass(frozen=True)
class View:
    """A tensor that lies in a buffer's memory, as PyTorch sees it."""

    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @staticmethod
    def of(buffer: Buffer) -> "View":
        return View(buffer, buffer.shape, buffer.strides)

    def address(self, indices: Sequence[Index]) -> Index:
        return _address(tuple(indices), self.strides) + self.offset


def contiguous(name: str, dtype: torch.dtype, shape: Sequence[Size], device: torch.device) -> Buffer:
    strides = tuple(sizes.product(shape[dim + 1 :]) for dim in range(len(shape)))
    return Buffer(name, dtype, tuple(shape), strides, device)


@lru_cache(maxsize=1 << 12)
def nesting_order(shape: tuple[Size, ...], strides: tuple[Size, ...]) -> tuple[int, ...] | None:
    """The dimensions longer than 1, outermost first, if each provably steps over all that follow it.

    In such a layout no two elements share an address.
    """
    dims = [dim for dim, extent in enumerate(shape) if extent != 1]
    dims.sort(key=lambda dim: -sizes.estimate(strides[dim]))
    for at, dim in enumerate(dims):
        inner = dims[at + 1 :]
        reach = _span(tuple(shape[inside] for inside in inner), tuple(strides[inside] for inside in inner))
        if not sizes.at_most(reach, strides[dim]):
            return None
    return tuple(dims)


@lru_cache(maxsize=1 << 14)
def coordinates(address: Index, shape: tuple[Size, ...], strides: tuple[Size, ...]) -> tuple[Index, ...]:
    """The element at an address, in a layout that has a `nesting_order`."""
    order = nesting_order(shape, strides)
    assert order is not None
    found = [ZERO] * len(shape)
    for dim in order:
        found[dim], address = address // strides[dim], address % strides[dim]
    return tuple(found)


@lru_cache(maxsize=1 << 14)
def _address(indices: tuple[Index, ...], strides: tuple[Size, ...]) -> Index:
    return recombine(combine(zip(indices, strides, strict=True)))


@lru_cache(maxsize=1 << 12)
def _span(shape: tuple[Size, ...], strides: tuple[Size, ...]) -> Size:
    if 0 in shape:
        return 0
    return sizes.normal(1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)))

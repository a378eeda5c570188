"""Triton kernels as plain data. A formula is Python over a kernel's symbols and `ceil_div`."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Tiling:
    """One way to launch a function."""

    blocks: tuple[tuple[str, int], ...]  # the lengths of a tile, by the names of their arguments
    programs: str  # a formula
    warps: int
    stages: int = 1
    condition: str = "True"  # a formula: whether it suits the sizes


@dataclass(frozen=True)
class Function:
    name: str
    tilings: tuple[Tiling, ...]
    has_precision: bool = False  # whether it multiplies float32 matrices


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    written: str | None  # a formula: the phase writes only below this many elements


@dataclass(frozen=True)
class Matrix:
    pointer: int  # past the kernel's own, a temporary one
    layout: str  # a formula for the arguments of `as_strided`


@dataclass(frozen=True)
class Product:
    """`result = left @ right + addend`."""

    left: Matrix
    right: Matrix
    addend: Matrix | None
    result: Matrix


@dataclass(frozen=True)
class Library:
    """A phase as calls of PyTorch's matmul. With an epilogue, each fills a temporary that it then reads."""

    products: tuple[Product, ...]
    epilogue: Phase | None


@dataclass(frozen=True)
class Phase:
    """One step of a kernel. Where several ways to take it suit the sizes, tuning decides."""

    pointers: tuple[Pointer, ...]
    functions: tuple[Function, ...]
    reach: str  # a formula: no index is larger than this
    library: Library | None


@dataclass(frozen=True)
class Module:
    """The code of one kernel."""

    source: str
    symbols: tuple[str, ...]
    phases: tuple[Phase, ...]


@dataclass(frozen=True)
class Run:
    """Kernels that follow each other on one device. The launcher passes their addresses, then their sizes."""

    device: torch.device
    kernels: tuple[tuple[Module, tuple[int, ...]], ...]  # with the slots of each one's pointers and symbols

"""Triton kernels as plain data.

A kernel is a sequence of phases. A phase has one or more candidates that compute the same thing, and
tuning picks among them. A candidate is a short sequence of launches and library calls.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from fuseline.plan.expressions import Expression

Condition = tuple[Expression, ...]  # it holds if none of the expressions is negative

FIRST_ROW = "first_row"  # the symbol that a `RowLoop` defines


@dataclass(frozen=True)
class Tiling:
    """One way to launch a function."""

    blocks: tuple[tuple[str, int], ...]  # the lengths of a tile, by the names of their arguments
    programs: Expression
    warps: int
    stages: int = 1
    condition: Condition = ()


@dataclass(frozen=True)
class Function:
    name: str
    tilings: tuple[Tiling, ...]
    has_precision: bool = False  # whether it multiplies float32 matrices


@dataclass(frozen=True)
class Launch:
    """Launches the first tiling, of any of the functions, whose condition holds."""

    functions: tuple[Function, ...]
    pointers: tuple[str, ...]  # the parameters and temporaries that the functions take
    reach: Expression  # no index or size is larger than this
    takes_first_row: bool = False  # after the kernel's symbols


@dataclass(frozen=True)
class View:
    """A strided tensor that lies in a parameter or a temporary. All numbers count elements."""

    pointer: str
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    offset: Expression


@dataclass(frozen=True)
class LibraryCall:
    """Calls one of the `OPS` in `runtime/triton/library.py`, which wrap PyTorch's own kernels."""

    op: str
    arguments: tuple[View | None, ...]  # the op may read or write them
    options: tuple[tuple[str, bool | int | float | str | None], ...] = ()  # its keyword arguments
    results: tuple[View, ...] = ()  # where the tensors that it returns go


@dataclass(frozen=True)
class RowLoop:
    """Runs its steps for each tile of rows. The last tile ends with the rows, so it may overlap another."""

    rows: Expression
    tile_rows: Expression
    steps: tuple[Launch | LibraryCall, ...]


Step = Launch | LibraryCall | RowLoop


def without_loops(steps: Iterable[Step]) -> Iterator[Launch | LibraryCall]:
    """Each launch and each call, once."""
    for step in steps:
        yield from step.steps if isinstance(step, RowLoop) else [step]


@dataclass(frozen=True)
class Temporary:
    name: str
    dtype: torch.dtype
    elements: Expression


@dataclass(frozen=True)
class Candidate:
    name: str  # unique in its phase
    steps: tuple[Step, ...]
    temporaries: tuple[Temporary, ...] = ()  # they live only while the steps run, and start uninitialized
    condition: Condition = ()

    @property
    def calls_library(self) -> bool:
        return any(isinstance(step, LibraryCall) for step in without_loops(self.steps))


@dataclass(frozen=True)
class Phase:
    name: str
    candidates: tuple[Candidate, ...]  # where nothing can be timed, the first that suits the sizes runs
    written: tuple[tuple[str, Expression], ...]  # it writes only below this element of these parameters


@dataclass(frozen=True)
class Module:
    """The code of one kernel."""

    source: str
    parameters: tuple[tuple[str, torch.dtype], ...]
    symbols: tuple[str, ...]
    phases: tuple[Phase, ...]
    has_precision: bool  # whether any of its functions has
    allows_tf32: bool  # even if PyTorch's setting does not


@dataclass(frozen=True)
class Run:
    """Kernels that follow each other on one device. The launcher passes their addresses, then their sizes."""

    device: torch.device
    kernels: tuple[tuple[Module, tuple[int, ...]], ...]  # with the slots of each one's pointers and symbols

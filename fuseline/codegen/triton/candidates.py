"""The pieces that a phase's candidates are made of: launches, temporaries and strided views."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from fuseline.codegen.triton.loops import emit_loops
from fuseline.codegen.triton.reach import nest_reach
from fuseline.codegen.triton.tiling import plan
from fuseline.ir import sizes
from fuseline.ir.buffers import Buffer, contiguous
from fuseline.ir.index import Axis, Index, flat_index, volume
from fuseline.ir.kernels import Body, Nest, Store
from fuseline.ir.sizes import Size, expression
from fuseline.ir.values import Load, Value
from fuseline.plan.expressions import replaced
from fuseline.plan.triton import (
    FIRST_ROW,
    Candidate,
    Function,
    Launch,
    LibraryCall,
    RowLoop,
    Step,
    Temporary,
    View,
    without_loops,
)
from fuseline.target import Gpu

_IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fuseline.runtime.triton import helpers as fl
from fuseline.runtime.triton.helpers import ceil_div
"""


class Writer:
    """Collects the Triton functions of one kernel.

    A function takes the buffers that its nest touches, then the kernel's symbols, then the first row of
    its tile if it is in a `RowLoop`, then the constants that are fixed when it is built.
    """

    def __init__(self, body: Body, gpu: Gpu, deterministic: bool) -> None:
        self.body, self.gpu, self.deterministic = body, gpu, deterministic
        self.has_precision = False
        self._temporaries: list[Buffer] = []
        self._parts = [_IMPORTS]

    @property
    def source(self) -> str:
        return "\n\n".join(self._parts)

    def temporary(self, role: str, dtype: torch.dtype, elements: Size) -> Buffer:
        """A flat buffer. Each candidate that mentions it allocates it."""
        name = f"{role}{len(self._temporaries)}"
        self._temporaries.append(contiguous(name, dtype, [elements], self.body.parameters[0].device))
        return self._temporaries[-1]

    def table(self, role: str, dtype: torch.dtype, axes: Sequence[Axis]) -> Load:
        """The element of a new temporary that is contiguous over the axes."""
        return Load(dtype, self.temporary(role, dtype, volume(axes)), (flat_index(axes),), ())

    def launch(self, functions: Sequence[tuple[Function, Sequence[str]]], nest: Nest) -> Launch:
        """Defines functions from the lines of their bodies. The nest says which elements they touch."""
        touched = {load.buffer.name for load in nest.loads} | {store.buffer.name for store in nest.stores}
        buffers = (*self.body.parameters, *self._temporaries)
        pointers = tuple(buffer.name for buffer in buffers if buffer.name in touched)
        takes_first_row = FIRST_ROW in nest.symbols
        symbols = [*self.body.symbols, *[FIRST_ROW] * takes_first_row]
        for function, lines in functions:
            self.has_precision |= function.has_precision
            fixed = [name for name, _ in function.tilings[0].blocks]
            fixed += ["INDEX", *(["PRECISION"] if function.has_precision else [])]
            arguments = [*pointers, *symbols, *(f"{name}: tl.constexpr" for name in fixed)]
            head = f"@triton.jit\ndef {function.name}({', '.join(arguments)}):"
            self._parts.append("\n    ".join([head, *lines]) + "\n")
        reach = expression(nest_reach(nest))
        return Launch(tuple(function for function, _ in functions), pointers, reach, takes_first_row)

    def loops(self, name: str, nest: Nest) -> Launch:
        """Launches a nest that has no matrix product."""
        planned = plan(nest, self.deterministic, self.gpu)
        return self.launch(emit_loops(name, planned), planned.nest)

    def pointwise(self, name: str, axes: Sequence[Axis], stores: Sequence[Store]) -> Launch:
        return self.loops(name, Nest(tuple(axis for axis in axes if axis.extent != 1), (), (), tuple(stores)))

    def staged(self, name: str, value: Value, axes: Sequence[Axis]) -> tuple[Launch, Load]:
        """A prologue that writes a value to a temporary, and the load that reads it back."""
        element = self.table("staged", value.dtype, axes)
        return self.pointwise(name, axes, [Store(element.buffer, element.address, value, None)]), element

    def row_loop(self, rows: Size, tile_rows: Size, steps: Sequence[Step]) -> list[Step]:
        """The steps, which write only temporaries, for each tile of rows. Shared prologues run only once."""
        parameters = {buffer.name for buffer in self.body.parameters}
        before: list[Step] = []
        inside: list[Launch | LibraryCall] = []
        for step in without_loops(steps):
            if isinstance(step, LibraryCall):
                inside.append(step)
            elif not step.takes_first_row and len(set(step.pointers) - parameters) == 1:
                before.append(step)  # it reads no temporary
            else:  # one variant serves every tile, so its indices must have room for the last
                inside.append(replace(step, reach=replaced(step.reach, {FIRST_ROW: expression(rows)})))
        return [*before, RowLoop(expression(rows), expression(tile_rows), tuple(inside))]

    def candidate(self, name: str, steps: Sequence[Step], condition: Sequence[Size] = ()) -> Candidate:
        """The candidate suits the sizes at which nothing in `condition` is negative."""
        mentioned = {pointer for step in without_loops(steps) for pointer in _pointers(step)}
        temporaries = tuple(
            Temporary(buffer.name, buffer.dtype, expression(buffer.span))
            for buffer in self._temporaries
            if buffer.name in mentioned
        )
        return Candidate(name, tuple(steps), temporaries, tuple(map(expression, condition)))

    def per_tiling(
        self, launch: Launch, *, label: str = "", before: Sequence[Step] = (), after: Sequence[Step] = ()
    ) -> list[Candidate]:
        """One candidate for each tiling of a launch, so that tuning compares them."""
        candidates = []
        for function in launch.functions:
            for tiling in function.tilings:
                name = " ".join([label, *(f"{block}={length}" for block, length in tiling.blocks)]).strip()
                only = replace(function, tilings=(replace(tiling, condition=()),))
                candidate = self.candidate(name, [*before, replace(launch, functions=(only,)), *after])
                candidates.append(replace(candidate, condition=tiling.condition))
        return candidates


def is_strided(value: Value) -> bool:
    """Whether the value is an element of a tensor that `view` can describe."""
    return (
        isinstance(value, Load)
        and not value.guard
        and value.address.is_affine
        and all(sizes.at_most(0, stride) for _, stride in value.address.terms)
    )


def view(buffer: Buffer, address: Index, axes: Sequence[Axis]) -> View:
    """The tensor, with one dimension for each axis, whose elements lie at an affine address."""
    strides = (
        volume(axes[dim + 1 :]) if axis.extent == 1 else address.coefficient(axis)
        for dim, axis in enumerate(axes)
    )
    shape = tuple(expression(axis.extent) for axis in axes)
    return View(buffer.name, shape, tuple(map(expression, strides)), expression(address.offset))


def _pointers(step: Launch | LibraryCall) -> Iterator[str]:
    if isinstance(step, Launch):
        yield from step.pointers
    else:
        yield from (tensor.pointer for tensor in (*step.arguments, *step.results) if tensor)

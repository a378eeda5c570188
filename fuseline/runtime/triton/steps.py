"""Turns a choice into a function that runs it. Only a little arithmetic is left for each new set of sizes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from fuseline.plan.expressions import Expression, Symbols, evaluate
from fuseline.plan.triton import FIRST_ROW, Launch, LibraryCall, Module, RowLoop, View
from fuseline.runtime.arguments import picker
from fuseline.runtime.tensor_memory import read_address
from fuseline.runtime.triton.executor import Executor, Launcher
from fuseline.runtime.triton.library import OPS
from fuseline.runtime.triton.variants import Choice

# It takes the stream, a kernel's addresses and sizes, and for each address the tensor that it lies in.
Step = Callable[[int, Any, Any], None]
Pick = Callable[[Sequence[Any]], Sequence[Any]]
_Maker = Callable[[Symbols], Step]
_Layout = tuple[list[int], list[int], int]  # the arguments of `as_strided`


class Loaded:
    """A choice whose variants are on the device. Raises Triton's OutOfResources if one does not fit."""

    def __init__(self, executor: Executor, module: Module, choice: Choice) -> None:
        self.condition, self.temporaries = choice.condition, choice.candidate.temporaries
        self.calls_library = choice.candidate.calls_library
        # The temporaries' addresses and tensors are put in front of the kernel's own.
        dtypes = {temporary.name: temporary.dtype for temporary in self.temporaries} | dict(module.parameters)
        slots = {name: slot for slot, name in enumerate(dtypes)}
        sizes = range(len(slots), len(slots) + len(module.symbols))
        launches = zip(choice.variants, choice.programs, strict=True)

        def maker(step: Launch | LibraryCall | RowLoop) -> _Maker:
            if isinstance(step, RowLoop):
                return partial(_loop_step, step, list(map(maker, step.steps)))
            if isinstance(step, LibraryCall):
                return _Library(step, slots, dtypes, len(self.temporaries)).step
            variant, programs = next(launches)
            arguments_of = picker([*(slots[pointer] for pointer in step.pointers), *sizes])
            return partial(_launch_step, executor.bind(variant), programs, arguments_of, step.takes_first_row)

        self.makers = list(map(maker, choice.candidate.steps))

    def step(self, symbols: Symbols) -> Step:
        if len(self.makers) == 1 and not self.temporaries:
            return self.makers[0](symbols)
        steps = [make(symbols) for make in self.makers]
        wanted = [(evaluate(temporary.elements, symbols), temporary.dtype) for temporary in self.temporaries]

        def run(stream: int, arguments: Sequence[int], owners: Sequence[torch.Tensor]) -> None:
            tensors = [allocate(owners[0], elements, dtype) for elements, dtype in wanted]
            arguments = [*map(torch.Tensor.data_ptr, tensors), *arguments]
            tensors += owners
            for step in steps:
                step(stream, arguments, tensors)

        return run


def allocate(like: torch.Tensor, elements: int, dtype: torch.dtype) -> torch.Tensor:
    """PyTorch's allocator reuses the memory only in the order of the stream, also in a CUDA graph."""
    return like.new_empty(elements, dtype=dtype)


def _launch_step(
    launcher: Launcher, programs: Expression, arguments_of: Pick, takes_first_row: bool, symbols: Symbols
) -> Step:
    count = evaluate(programs, symbols)
    if takes_first_row:
        first = symbols[FIRST_ROW]
        return lambda stream, arguments, owners: launcher(count, stream, (*arguments_of(arguments), first))
    return lambda stream, arguments, owners: launcher(count, stream, arguments_of(arguments))


def _loop_step(loop: RowLoop, makers: Sequence[_Maker], symbols: Symbols) -> Step:
    rows, tile_rows = evaluate(loop.rows, symbols), evaluate(loop.tile_rows, symbols)
    firsts = [*range(0, rows - tile_rows, tile_rows), rows - tile_rows]
    steps = [make({**symbols, FIRST_ROW: first}) for first in firsts for make in makers]

    def run(stream: int, arguments: Sequence[int], owners: Sequence[torch.Tensor]) -> None:
        for step in steps:
            step(stream, arguments, owners)

    return run


class _Library:
    def __init__(
        self, call: LibraryCall, slots: Mapping[str, int], dtypes: Mapping[str, torch.dtype], temporaries: int
    ) -> None:
        self.call, self.op = call, partial(OPS[call.op], **dict(call.options))
        self.slots, self.dtypes, self.temporaries = slots, dtypes, temporaries

    def step(self, symbols: Symbols) -> Step:
        operands = [view and self._place(view, symbols) for view in self.call.arguments]
        results = [self._place(view, symbols) for view in self.call.results]

        def run(stream: int, arguments: list[int], owners: list[torch.Tensor]) -> None:
            returned = self.op(*[place and _tensor(*place, arguments, owners) for place in operands])
            for tensor, (slot, dtype, layout) in zip(returned or (), results, strict=True):
                if slot < self.temporaries and _can_replace(tensor, owners[slot], layout):
                    owners[slot], arguments[slot] = tensor, tensor.data_ptr()
                else:
                    _tensor(slot, dtype, layout, arguments, owners).copy_(tensor)

        return run

    def _place(self, view: View, symbols: Symbols) -> tuple[int, torch.dtype, _Layout]:
        shape = [evaluate(extent, symbols) for extent in view.shape]
        strides = [evaluate(stride, symbols) for stride in view.strides]
        return (
            self.slots[view.pointer],
            self.dtypes[view.pointer],
            (shape, strides, evaluate(view.offset, symbols)),
        )


def _tensor(
    slot: int, dtype: torch.dtype, layout: _Layout, addresses: Sequence[int], owners: Sequence[torch.Tensor]
) -> torch.Tensor:
    owner = owners[slot] if owners[slot].dtype == dtype else owners[slot].view(dtype)
    shape, strides, offset = layout
    start = owner.storage_offset() + (addresses[slot] - read_address(owner)) // dtype.itemsize
    return owner.as_strided(shape, strides, start + offset)


def _can_replace(tensor: torch.Tensor, temporary: torch.Tensor, layout: _Layout) -> bool:
    """Whether a returned tensor is laid out as the whole temporary is, so that it need not be copied."""
    shape, strides, offset = layout
    return (
        (tensor.dtype, tensor.numel(), list(tensor.shape)) == (temporary.dtype, temporary.numel(), shape)
        and offset == tensor.data_ptr() % 16 == 0
        and all(extent == 1 or a == b for extent, a, b in zip(shape, strides, tensor.stride(), strict=True))
    )

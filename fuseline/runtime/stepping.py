"""Runs a program one kernel at a time, for whoever times or checks each."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch

from fuseline.runtime.program import Phase, Program
from fuseline.runtime.triton.program import Run


@dataclass(frozen=True)
class Step:
    """A kernel that is ready to be launched. Its addresses hold only while `Around` has it."""

    kernel: int  # a position among the program's kernels
    launch: Callable[[], None]
    arguments: tuple[int, ...]  # the address of each of its body's parameters, then the value of each symbol
    owners: Sequence[torch.Tensor] = ()  # for Triton, the tensor that each address lies in

    def memory(self, parameter: int, dtype: torch.dtype, elements: int) -> torch.Tensor:
        """A parameter as a flat tensor, without a copy."""
        address, size = self.arguments[parameter], elements * dtype.itemsize
        if not size:
            return torch.empty(0, dtype=dtype, device=self.owners[0].device if self.owners else "cpu")
        if not self.owners:
            return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
        storage = self.owners[parameter].untyped_storage()
        offset = (address - storage.data_ptr()) // dtype.itemsize
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, (elements,), (1,))


Around = Callable[[Step], None]  # must launch the step
_Frames = list[tuple[Phase, bytes, tuple[int, ...]]]


def native_run(
    run: Sequence[Phase], frame_of: Callable[[Sequence[Phase]], Callable[..., bytes]]
) -> Callable[..., _Frames]:
    """Packs a frame for each kernel, where the launcher expects one for the whole run."""
    kernels = [list(phases) for _, phases in groupby(run, lambda phase: phase.kernel)]
    framers = [(phases[0], frame_of(phases)) for phases in kernels]
    return lambda threads, base, scratch, *slots: [
        (phase, frame(threads, base, scratch, *slots), tuple(slots[at] for at in phase.slots))
        for phase, frame in framers
    ]


def run_frames(
    run_kernels: Callable[[bytes], int], around: Around, raise_fault: Callable[[int], None], frames: _Frames
) -> None:
    def launch(frame: bytes) -> None:
        if faults := run_kernels(frame):
            raise_fault(faults)

    for phase, frame, arguments in frames:
        around(Step(phase.kernel, partial(launch, frame), arguments))


def triton_runs(
    program: Program, runner: Callable[[Run], Callable[..., None]], around: Around
) -> Iterator[Callable[..., None]]:
    native = {phase.kernel for run in program.runs for phase in run}
    positions = (at for at in range(len(program.kernels)) if at not in native)
    for run in program.triton_runs:
        kernels = [(next(positions), runner(Run(run.device, (each,))), each[1]) for each in run.kernels]
        yield partial(_run_triton, kernels, around)


def _run_triton(
    kernels: Sequence[Any],
    around: Around,
    addresses: tuple[int, ...],
    sizes: tuple[int, ...],
    owners: Sequence[torch.Tensor],
) -> None:
    slots = addresses + sizes
    for position, runner, places in kernels:
        launch, arguments = partial(runner, addresses, sizes, owners), tuple(slots[at] for at in places)
        around(Step(position, launch, arguments, [owners[at] for at in places if at < len(owners)]))

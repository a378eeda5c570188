"""Runs a program one kernel at a time, for whoever times or names each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from fuseline.plan.program import Phase, Program
from fuseline.plan.triton import Run


@dataclass(frozen=True)
class Step:
    """A kernel that is ready to be launched. It may be launched only while `Around` has it."""

    kernel: int  # a position among the program's kernels
    launch: Callable[[], None]


Around = Callable[[Step], None]  # must launch the step
_Frames = list[tuple[int, bytes]]  # each with the position of its kernel


def native_run(
    run: Sequence[Phase], frame_of: Callable[[Sequence[Phase]], Callable[..., bytes]]
) -> Callable[..., _Frames]:
    """Packs a frame for each kernel, where the launcher expects one for the whole run."""
    framers = [(at, frame_of(list(phases))) for at, phases in groupby(run, lambda phase: phase.kernel)]
    return lambda *words: [(at, frame(*words)) for at, frame in framers]


def run_frames(
    run_kernels: Callable[[bytes], int], around: Around, raise_fault: Callable[[int], None], frames: _Frames
) -> None:
    def launch(frame: bytes) -> None:
        if faults := run_kernels(frame):
            raise_fault(faults)

    for at, frame in frames:
        around(Step(at, partial(launch, frame)))


def triton_runs(
    program: Program, runner: Callable[[Run], Callable[..., None]], around: Around
) -> Iterator[Callable[..., None]]:
    native = {phase.kernel for run in program.runs for phase in run}
    positions = (at for at in range(len(program.kernels)) if at not in native)
    for run in program.triton_runs:
        kernels = [(next(positions), runner(Run(run.device, (each,)))) for each in run.kernels]
        yield partial(_run_triton, kernels, around)


def _run_triton(kernels: Sequence[tuple[int, Callable[..., None]]], around: Around, *arguments: Any) -> None:
    for at, runner in kernels:
        around(Step(at, partial(runner, *arguments)))

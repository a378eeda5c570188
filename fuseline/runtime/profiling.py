"""Shows each kernel by name in `torch.profiler`."""

from collections.abc import Callable

from torch._C._profiler import _RecordFunctionFast

from fuseline.plan.plan import Call, Run, nested
from fuseline.plan.program import Program
from fuseline.runtime.launch import Around


def is_unnamed(program: Program) -> bool:
    """The profiler itself names what runs on a GPU, also in a CUDA graph."""
    return any(run.device == "cpu" for run in program.plan.runs)


def naming(program: Program) -> Around:
    names: list[str | None] = []  # PyTorch's ops name themselves
    for step in nested(program.plan.steps):
        if isinstance(step, Run):
            names += (f"fuseline::{kernel.name}" for kernel in step.kernels)
        elif isinstance(step, Call):
            names.append(None)

    def launch_by_name(at: int, launch: Callable[[], None]) -> None:
        if (name := names[at]) is None:
            return launch()
        with _RecordFunctionFast(name):
            return launch()

    return launch_by_name

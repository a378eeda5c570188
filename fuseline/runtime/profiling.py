"""Shows each kernel by name in `torch.profiler`."""

from torch._C._profiler import _RecordFunctionFast

from fuseline.plan.program import Program
from fuseline.runtime.stepping import Around, Step


def is_unnamed(program: Program) -> bool:
    """The profiler itself names what runs on a GPU, also in a CUDA graph."""
    return bool(program.runs) or any(run.device.type == "cpu" for run in program.triton_runs)


def naming(program: Program) -> Around:
    names = [f"fuseline::{each.name}" for each in program.kernels]

    def launch_by_name(step: Step) -> None:
        with _RecordFunctionFast(names[step.kernel]):
            step.launch()

    return launch_by_name

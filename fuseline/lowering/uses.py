"""Who reads each buffer of a graph, and which buffers are visible outside its kernels."""

from collections import defaultdict

from fuseline.ir.control import Control, controls, leaves
from fuseline.ir.rewrite import can_fault
from fuseline.ir.stages import Call, Define, Graph, Scatter, Stage, references
from fuseline.ir.values import Load

Use = tuple[Define | Scatter, Load]


def uses_of(graph: Graph) -> dict[str, list[Use]]:
    """The loads of each buffer, with the stage that each is in."""
    uses: dict[str, list[Use]] = defaultdict(list)
    for stage in graph.stages:
        for load in () if isinstance(stage, Call) else stage.loads:
            uses[load.buffer.name].append((stage, load))  # type: ignore[arg-type]
    return uses


def seen_outside_kernels(graph: Graph) -> set[str]:
    """The buffers that PyTorch, the caller, a loop or a branch gets."""
    calls = (stage for stage in graph.stages if isinstance(stage, Call))
    return {*references(graph.signature.outputs), *(name for call in calls for name in call.reads)}


def seen_by_pytorch(graph: Graph) -> set[str]:
    """The buffers that PyTorch or the caller gets, also inside bodies."""
    calls = (stage for stage in leaves(graph.stages) if isinstance(stage, Call))
    return {*references(graph.signature.outputs), *(name for call in calls for name in call.reads)}


def taken_over(graph: Graph) -> set[str]:
    """The buffers whose memory a later stage writes to."""
    bases = {stage.base.name for stage in graph.stages if isinstance(stage, Scatter)}
    return bases | {start.name for control in controls(graph.stages) for start in control.starts.values()}


def overwrites_input(stage: Stage, graph: Graph) -> bool:
    return isinstance(stage, Scatter) and stage.base in graph.signature.inputs


def may_raise(stage: Stage) -> bool:
    """Whether some values of its operands make it raise. On a GPU a kernel's check ends the process."""
    if isinstance(stage, Control):
        return any(may_raise(step) for body in stage.bodies for step in body.steps)
    if isinstance(stage, Call):
        return stage.has_effects or (stage.reason is not None and "convolution" not in stage.origin.op)
    is_indirect = isinstance(stage, Scatter) and any(index.indirects for index in stage.position)
    return stage.buffer.device.type == "cpu" and (is_indirect or can_fault([stage.value]))

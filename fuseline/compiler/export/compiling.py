"""Compiles a trace for each kind of CPU, through AOTAutograd and the pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, tracing
from torch.utils._python_dispatch import _disable_current_modes

from fuseline.compiler.autograd import aot
from fuseline.compiler.export.shapes import Shapes, extent_of
from fuseline.compiler.export.tracing import OPTIONS, Trace
from fuseline.compiler.patches import catalog
from fuseline.compiler.patches.loops import running_statistics
from fuseline.compiler.pipeline import Role
from fuseline.compiler.rewrites import origins
from fuseline.errors import Unsupported
from fuseline.lowering.rules.random import SEEDS
from fuseline.plan import expressions
from fuseline.plan.complex_views import COMPLEX_VIEWS
from fuseline.plan.expressions import Expression, Operation
from fuseline.plan.plan import Call, nested
from fuseline.plan.program import Program, resolved
from fuseline.runtime import host
from fuseline.target import Cpu, Target

_REASONS: dict[Any, str] = {
    SEEDS: "it draws random numbers; is the model in training mode?",
    **dict.fromkeys(
        COMPLEX_VIEWS, "it needs Python to view a complex tensor; hold its `view_as_real` instead"
    ),
}


def compile_trace(
    trace: Trace, input_names: Sequence[str], targets: Sequence[Target]
) -> tuple[fx.GraphModule, dict[Cpu, Program]]:
    """The graph of ATen ops as it was lowered, and its programs."""
    if reason := running_statistics.hazard(trace.graph):
        raise Unsupported(f"Cannot export the model, as {reason}. Is it in training mode?")
    count, here = len(trace.weights), host.target()
    lowered, programs = list[fx.GraphModule](), dict[Cpu, Program]()

    def compile_inference(module: fx.GraphModule, _: Sequence[Any]) -> Any:
        lowered.append(module)
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            written = [*trace.weights, *input_names][
                module.graph.find_nodes(op="placeholder").index(node.args[0])
            ]
            raise Unsupported(f"Cannot export a model that changes {written}. Is it in training mode?")
        role = Role(frozen=tuple(range(count)), prepares_on=here)
        with _disable_current_modes(), no_python_dispatcher(), torch._C._DisableAutocast():
            for target in targets:
                program = aot.program_of(module, OPTIONS, target, role)
                _refuse_calls(program)
                programs[target.cpu] = _reading_sizes(program, count, trace.shapes)
        return module.forward

    origins.tag_calls(trace.graph)
    with trace.fake_mode:  # each on a storage of its own, or tied weights would be merged into one input
        weights = [
            torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype)
            for weight in trace.weights.values()
        ]
    others = [node.meta["val"] for node in trace.graph.graph.find_nodes(op="placeholder")[count:]]
    with (
        compile_lock,
        torch.no_grad(),
        catalog.applied(catalog.AOT | catalog.EXPORT, options=OPTIONS, target=here, decisions=[]),
        tracing(TracingContext(trace.fake_mode)),
    ):
        aot_module_simplified(
            trace.graph,
            [*weights, *others],
            fw_compiler=compile_inference,  # type: ignore[arg-type]
            keep_inference_input_mutations=True,
        )
    return lowered[0], programs


def _refuse_calls(program: Program) -> None:
    if program.plan.measures:
        raise Unsupported(
            "Cannot export the model, as it has a size that comes from data, as after `nonzero`."
        )
    calls = [step.function for step in nested(program.plan.steps) if isinstance(step, Call)]
    if not calls:
        return
    reasons = {fallback.op: fallback.reason for fallback in program.fallbacks}
    for name in calls if not reasons else ():
        reason = _REASONS.get(resolved(program.constants[name]), "it needs Python")
        reasons.setdefault(name.partition("#")[0], reason)
    lines = "".join(f"\n  {op}: {reason}" for op, reason in reasons.items())
    raise Unsupported(f"Cannot export the model, as this would have to run in PyTorch:{lines}")


def _reading_sizes(program: Program, weight_count: int, shapes: Shapes) -> Program:
    """The program with its sizes in terms of the shapes of contiguous inputs, which is all that C passes."""
    plan, reads = program.plan, dict[Expression, Expression]()
    given = [declared.name for declared in plan.inputs[weight_count:]]
    for at, (name, shape) in enumerate(zip(given, shapes.extents, strict=False)):
        extents = [extent_of(at, dim) for dim in range(len(shape))]
        reads[Operation("storage_offset", (name,))] = 0
        for dim, extent in enumerate(extents):
            reads[Operation("size", (name, dim))] = extent
            reads[Operation("stride", (name, dim))] = expressions.product(extents[dim + 1 :])
    for name, symbol in zip(given[len(shapes.extents) :], shapes.symbols.values(), strict=False):
        reads[Operation("value", (name,))] = symbol.formula
    reads |= {Operation("storage_offset", (weight.name,)): 0 for weight in plan.inputs[:weight_count]}
    sizes = {name: expressions.replaced(size, reads) for name, size in plan.sizes.items()}
    assumptions = tuple(expressions.replaced(assumption, reads) for assumption in plan.assumptions)
    return replace(program, plan=replace(plan, sizes=sizes, assumptions=assumptions))

"""The compiler proper: an ATen graph to stages, kernels, source and a program."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fuseline.codegen import cpp, triton
from fuseline.codegen.launcher import emit_launcher
from fuseline.codegen.replay import plan_replay
from fuseline.compiler import logs
from fuseline.diagnostics.explain.step_graphs import outline
from fuseline.errors import Error
from fuseline.ir.kernels import Kernel, Schedule
from fuseline.ir.printer import body_text, graph_text
from fuseline.ir.stages import Call, Graph
from fuseline.ir.verifier import verify_body, verify_graph
from fuseline.lowering.graph import lower
from fuseline.lowering.passes.attention import find_attention
from fuseline.lowering.passes.constant_folding import Hoisted, hoist
from fuseline.lowering.passes.cpu.direct_convolution import reduce_shallow_convolutions
from fuseline.lowering.passes.cpu.filters import transpose_filters
from fuseline.lowering.passes.cpu.packing import pack_weights
from fuseline.lowering.passes.cpu.winograd import use_winograd
from fuseline.lowering.passes.early_quantization import narrow_early
from fuseline.lowering.passes.inlining import inline, prune
from fuseline.lowering.passes.integer_products import sum_as_integers
from fuseline.lowering.passes.layout import choose_layouts
from fuseline.lowering.passes.projections import join_projections
from fuseline.lowering.passes.result_layout import store_as_read
from fuseline.lowering.passes.scale_folding import fold_scales
from fuseline.lowering.passes.transposes import copy_across_grain
from fuseline.lowering.passes.updates import update_in_place
from fuseline.lowering.schedule.scheduling import schedule
from fuseline.plan.program import Fallback, KernelReport, OpName, Phase, Preparation, Program
from fuseline.plan.triton import Run
from fuseline.runtime.build import libraries, toolchain

ir_log, code_log, timing_log = map(logs.logger, ("ir", "code", "timing"))


@dataclass(frozen=True)
class Role:
    """What a graph is for."""

    frozen: tuple[int, ...] = ()  # the positions of the inputs that are the same in every call
    is_training: bool = False
    takes_over: bool = False  # see `Signature`
    watch: Callable[[Graph, Schedule], Schedule] | None = None  # adds the checks of verify=True


@logs.timed("lowering and fusion")
def compile_graph(
    graph: fx.Graph,
    constants: Mapping[str, Any],
    disabled_fusions: frozenset[str],
    target: str | None,
    role: Role,
) -> Program:
    start = time.perf_counter()
    unfused = lower(graph, constants, role.frozen)
    stages = prune(unfused)
    may_tally = role.is_training and target != "triton" and not torch.are_deterministic_algorithms_enabled()
    # Triton's kernels run several times while they are tuned, and a check needs each result apart.
    saves_memory = target != "triton" and not role.watch
    signature = replace(
        stages.signature, takes_over=role.takes_over, may_tally=may_tally, saves_memory=saves_memory
    )
    stages = replace(stages, signature=signature)
    stages, hoisted = hoist(optimize(stages, disabled_fusions, target))
    preparations = _preparations(hoisted, target)
    kernels = to_kernels(stages, disabled_fusions)
    kernels = role.watch(stages, kernels) if role.watch else kernels
    outlined = outline(kernels, unfused)
    program = replace(to_program(kernels, target), preparations=preparations, outline=outlined)
    timing_log.info(
        "lowered %d ops to %d kernels in %.2f s",
        len(graph.nodes),
        len(program.kernels),
        time.perf_counter() - start,
    )
    return program


def optimize(stages: Graph, disabled_fusions: frozenset[str], target: str | None) -> Graph:
    is_native = target != "triton"  # those passes only touch stages on the CPU
    stages = find_attention(stages, disabled_fusions)
    stages = prune(sum_as_integers(stages))
    stages = prune(narrow_early(stages))
    stages = join_projections(stages, disabled_fusions)
    stages = choose_layouts(stages)
    stages = prune(inline(stages, disabled_fusions))
    stages = update_in_place(stages)
    stages = prune(fold_scales(stages))
    if is_native:
        stages = reduce_shallow_convolutions(stages)
    stages = store_as_read(stages, disabled_fusions)
    stages = copy_across_grain(stages)
    if is_native:
        vector_bytes, _ = toolchain.INSTRUCTION_SETS[toolchain.instruction_set()]
        stages = use_winograd(stages)
        stages = transpose_filters(stages)
        stages = prune(pack_weights(stages, vector_bytes))
    return stages


def to_kernels(stages: Graph, disabled_fusions: frozenset[str]) -> Schedule:
    verify_graph(stages)
    if ir_log.isEnabledFor(logging.INFO):
        ir_log.info("%s", graph_text(stages))
    kernels = schedule(stages, disabled_fusions)
    for body in {step.body for step in kernels.steps if isinstance(step, Kernel)}:
        verify_body(body)
    return kernels


@logs.timed("code generation")
def to_program(kernels: Schedule, target: str | None) -> Program:
    launched = [step for step in kernels.steps if isinstance(step, Kernel)]
    sources = {kernel: _started(kernel) for kernel in launched if not _is_triton(kernel, target)}
    deterministic = torch.are_deterministic_algorithms_enabled()
    modules = {
        kernel: triton.emit(kernel.body, kernel.name, deterministic)
        for kernel in launched
        if kernel not in sources
    }
    launcher = emit_launcher(
        kernels,
        [each for source in sources.values() for each in source.scratch_bytes],
        list(dict.fromkeys(kernel.device for kernel in modules)),
    )
    triton_runs = tuple(
        Run(run[0][0].device, tuple((modules[kernel], slots) for kernel, slots in run))
        for run in launcher.triton_runs
    )
    positions = {kernel: at for at, kernel in enumerate(launched)}
    runs = tuple(
        tuple(
            Phase(sources[kernel].text, function, library, slots, positions[kernel])
            for kernel, slots in run
            for function, library in zip(sources[kernel].functions, sources[kernel].libraries, strict=True)
        )
        for run in launcher.runs
    )
    reports = tuple(
        _report(kernel, "//", sources[kernel].text)
        if kernel in sources
        else _report(kernel, "#", modules[kernel].source)
        for kernel in launched
    )
    for report in reports:
        ir_log.info("%s", report.ir)
        code_log.info("%s", report.source)
    code_log.info("%s", launcher.source)
    constants = {name: _picklable(each) for name, each in launcher.constants.items()}
    calls = (step for step in kernels.steps if isinstance(step, Call))
    return Program(
        launcher.source,
        constants,
        runs,
        cpp.RUNNER,
        str(cpp.HEADERS),
        triton_runs,
        plan_replay(kernels),
        reports,
        _fallbacks(calls),
    )


def _preparations(hoisted: Iterable[Hoisted], target: str | None) -> tuple[Preparation, ...]:
    """Equal layers share one program."""
    programs: dict[str, Program] = {}
    preparations = []
    for each in hoisted:
        if each.key not in programs:
            stages = prune(inline(each.graph, frozenset()))
            programs[each.key] = to_program(to_kernels(stages, frozenset()), target)
        preparations.append(Preparation(programs[each.key], each.weights, each.key))
    return tuple(preparations)


def _is_triton(kernel: Kernel, target: str | None) -> bool:
    if target == "cpp" and kernel.device.type != "cpu":
        raise Error(f'target="cpp" cannot compute on {kernel.device}: leave target out, or move the tensors.')
    return target == "triton" or kernel.device.type != "cpu"


def _started(kernel: Kernel) -> cpp.Source:
    """A kernel's source, with its build under way."""
    tools = toolchain.host()
    source = cpp.emit(kernel.body, tools.vector_bytes)
    for each in filter(None, (*source.libraries, cpp.RUNNER, source.text)):  # the longest first
        libraries.library(each, str(cpp.HEADERS), tools)
    return source


def _report(kernel: Kernel, comment: str, source: str) -> KernelReport:
    ops = tuple(origin.op for origin in kernel.origins)
    return KernelReport(
        kernel.name,
        ops,
        body_text(kernel.name, kernel.body),
        _heading(kernel, comment) + source,
    )


def _heading(kernel: Kernel, comment: str) -> str:
    """For users to read. It is not compiled, so that equal kernels still build once."""
    lines = [
        kernel.name,
        *dict.fromkeys(f"  {origin.op}  {origin.line}".rstrip() for origin in kernel.origins),
    ]
    # A line break or a backslash in a file's name would end the comment, or extend it.
    return "".join(f"{comment} {line.encode('unicode_escape').decode().rstrip(chr(92))}\n" for line in lines)


def _fallbacks(calls: Iterable[Call]) -> tuple[Fallback, ...]:
    """One for each op, except that all that derives from a denied call counts once, under its name."""
    found = {
        (call.origin.site, call.origin.call) if call.denied else call: Fallback(
            call.origin.call if call.denied else call.origin.op, call.reason
        )
        for call in calls
        if call.reason is not None
    }
    return tuple(found.values())


def _picklable(constant: Any) -> Any:
    if not hasattr(constant, "overloadpacket"):
        return constant
    return OpName(constant.namespace, *constant.__name__.split("."))

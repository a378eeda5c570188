"""The compiler proper: an ATen graph to stages, kernels, source and a program."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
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
from fuseline.lowering.passes.constant_folding import FoldedConstant, fold_constants
from fuseline.lowering.passes.cpu.direct_convolution import use_direct_convolution
from fuseline.lowering.passes.cpu.filters import transpose_filters
from fuseline.lowering.passes.cpu.packing import pack_weights
from fuseline.lowering.passes.cpu.winograd import use_winograd
from fuseline.lowering.passes.early_quantization import quantize_early
from fuseline.lowering.passes.inlining import inline, prune
from fuseline.lowering.passes.integer_products import sum_as_integers
from fuseline.lowering.passes.layout import choose_layouts
from fuseline.lowering.passes.projections import join_projections
from fuseline.lowering.passes.result_layout import store_as_read
from fuseline.lowering.passes.scale_folding import fold_scales
from fuseline.lowering.passes.transposes import transpose_strided_operands
from fuseline.lowering.passes.updates import update_in_place
from fuseline.lowering.schedule.policy import Policy
from fuseline.lowering.schedule.scheduling import schedule
from fuseline.plan.program import Fallback, KernelReport, OpName, Phase, Preparation, Program
from fuseline.plan.triton import Run
from fuseline.runtime.build import libraries
from fuseline.runtime.build.toolchain import Toolchain
from fuseline.target import Target

passes_log, ir_log, code_log, timing_log = map(logs.logger, ("passes", "ir", "code", "timing"))

Pass = Callable[[Graph], Graph]


@dataclass(frozen=True)
class Role:
    """What a graph is for."""

    frozen: tuple[int, ...] = ()  # the positions of the inputs that are the same in every call
    is_training: bool = False
    takes_over: bool = False  # see `Signature`
    first_saved: int | None = None  # see `Replay`
    watch: Callable[[Graph, Schedule], Schedule] | None = None  # adds the checks of verify=True


@logs.timed("lowering and fusion")
def compile_graph(
    graph: fx.Graph,
    constants: Mapping[str, Any],
    disabled_fusions: frozenset[str],
    target: Target,
    role: Role,
) -> Program:
    start = time.perf_counter()
    unfused = lower(graph, constants, target, role.frozen)
    stages = prune(replace(unfused, signature=replace(unfused.signature, takes_over=role.takes_over)))
    stages, folded = fold_constants(optimize(stages, target, disabled_fusions))
    policy = Policy(
        target,
        disabled_fusions,
        reorders_sums=role.is_training and not torch.are_deterministic_algorithms_enabled(),
        reuses_memory=not role.watch,  # a check needs each result apart
    )
    preparations = _preparations(folded, target)
    kernels = to_kernels(stages, policy)
    kernels = role.watch(stages, kernels) if role.watch else kernels
    outlined = outline(kernels, unfused)
    program = replace(to_program(kernels, target), preparations=preparations, outline=outlined)
    if program.replay:
        program = replace(program, replay=replace(program.replay, first_saved=role.first_saved))
    timing_log.info(
        "lowered %d ops to %d kernels in %.2f s",
        len(graph.nodes),
        len(program.kernels),
        time.perf_counter() - start,
    )
    return program


def passes(target: Target, disabled: frozenset[str]) -> list[Pass]:
    """The passes from stages to stages, in their order. Stages that nothing needs are dropped after each."""
    on_any_target: list[Pass] = [
        # These four match the stages as the rules wrote them, so they come before inlining merges any.
        # Attention is first, so that no other pass takes its two products for ordinary ones.
        partial(find_attention, disabled=disabled),
        sum_as_integers,
        # An integer product reads 8-bit codes, and only now is it known which tensors end as codes.
        quantize_early,
        # It joins the projections that feed what `find_attention` found.
        partial(join_projections, target=target, disabled=disabled),
        # Inlining weighs a value by the loops that would compute it, and those follow the layouts.
        choose_layouts,
        partial(inline, target=target, disabled=disabled),
        # After inlining, the readers of an input's old elements are final.
        update_in_place,
        # After inlining, batch norm is one formula on a product, whose scale can move into the weights.
        fold_scales,
    ]
    # It turns some convolutions into reductions, which changes how their operands are best laid out.
    direct_convolution: list[Pass] = [use_direct_convolution]
    copies: list[Pass] = [
        # These add copies on purpose, which inlining would have removed again.
        partial(store_as_read, disabled=disabled),
        transpose_strided_operands,
    ]
    for_cpu_drivers: list[Pass] = [
        # Winograd's algorithm reads filters in a layout of its own, so it chooses before they are packed.
        use_winograd,
        transpose_filters,
        # It is last because no other pass can read a packed operand.
        partial(pack_weights, target=target),
    ]
    if target.back_end == "triton":
        return [*on_any_target, *copies]
    return [*on_any_target, *direct_convolution, *copies, *for_cpu_drivers]


def optimize(stages: Graph, target: Target, disabled: frozenset[str] = frozenset()) -> Graph:
    """With FUSELINE_LOG=passes, it verifies and prints the IR after each pass that changes it."""
    for run in passes(target, disabled):
        before, stages = stages, prune(run(stages))
        if passes_log.isEnabledFor(logging.INFO) and stages.stages != before.stages:
            passes_log.info("after %s:\n%s", getattr(run, "func", run).__name__, graph_text(stages))
            verify_graph(stages)
    return stages


def to_kernels(stages: Graph, policy: Policy) -> Schedule:
    verify_graph(stages)
    if ir_log.isEnabledFor(logging.INFO):
        ir_log.info("%s", graph_text(stages))
    kernels = schedule(stages, policy)
    for body in {step.body for step in kernels.steps if isinstance(step, Kernel)}:
        verify_body(body)
    return kernels


@logs.timed("code generation")
def to_program(kernels: Schedule, target: Target) -> Program:
    launched = [step for step in kernels.steps if isinstance(step, Kernel)]
    sources = {kernel: _started(kernel, target) for kernel in launched if not _is_triton(kernel, target)}
    deterministic = torch.are_deterministic_algorithms_enabled()
    modules = {
        kernel: triton.emit(kernel.body, kernel.name, deterministic, target.gpu)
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
        target.cpu,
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


def _preparations(folded: Iterable[FoldedConstant], target: Target) -> tuple[Preparation, ...]:
    """Equal layers share one program."""
    programs: dict[str, Program] = {}
    preparations = []
    for each in folded:
        if each.key not in programs:
            stages = prune(inline(each.graph, target, frozenset()))
            programs[each.key] = to_program(to_kernels(stages, Policy(target)), target)
        preparations.append(Preparation(programs[each.key], each.weights, each.key))
    return tuple(preparations)


def _is_triton(kernel: Kernel, target: Target) -> bool:
    if target.back_end == "cpp" and kernel.device.type != "cpu":
        raise Error(f'target="cpp" cannot compute on {kernel.device}: leave target out, or move the tensors.')
    return not target.is_cpu(kernel.device)


def _started(kernel: Kernel, target: Target) -> cpp.Source:
    """A kernel's source, with its build under way."""
    tools = Toolchain.of(target.cpu)
    source = cpp.emit(kernel.body, target.cpu.vector_bytes)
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

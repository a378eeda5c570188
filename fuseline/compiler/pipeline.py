"""The compiler proper: an ATen graph to stages, kernels, source and a program.

    lower           each op becomes stages by its rule in lowering/rules/
    optimize        the `passes` below, from lowering/passes/
    fold_constants  what follows from frozen weights alone leaves the graph, as preparations
    to_kernels      lowering/schedule/ fuses and orders the stages, and gives them memory
    to_program      codegen/ writes each kernel's source, and the schedule becomes a plan

The graph comes from capture/ or export/, which trace under the changes to PyTorch in patches/, and has been
through the passes over ATen graphs in rewrites/. A format of weights is declared in ir/formats.py, chosen and
packed in lowering/passes/cpu/packing.py, described by codegen/cpp/matmul.py, and read by native/gemm/.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from fuseline.compiler import logs
from fuseline.compiler.programs import to_program
from fuseline.diagnostics.explain.step_graphs import step_graph
from fuseline.ir.control import leaves
from fuseline.ir.kernels import Kernel, Schedule
from fuseline.ir.printer import graph_text
from fuseline.ir.stages import Graph
from fuseline.ir.verifier import verify_body, verify_graph
from fuseline.lowering.data_sizes import require_keys
from fuseline.lowering.graph import lower
from fuseline.lowering.passes.attention import find_attention
from fuseline.lowering.passes.chosen_matrices import read_chosen_matrices_in_place
from fuseline.lowering.passes.constant_folding import FoldedConstant, fold_constants
from fuseline.lowering.passes.cpu.direct_convolution import use_direct_convolution
from fuseline.lowering.passes.cpu.filters import transpose_filters
from fuseline.lowering.passes.cpu.large_weights import leave_large_weights
from fuseline.lowering.passes.cpu.long_products import split_long_products
from fuseline.lowering.passes.cpu.lookups import transpose_lookup_tables
from fuseline.lowering.passes.cpu.narrow_weights import stream_narrow_weights
from fuseline.lowering.passes.cpu.packing import pack_weights
from fuseline.lowering.passes.cpu.pairs import multiply_in_pairs
from fuseline.lowering.passes.cpu.planes import keep_planes
from fuseline.lowering.passes.cpu.rounded_attention import round_attention
from fuseline.lowering.passes.cpu.rounding import round_operands
from fuseline.lowering.passes.cpu.small_products import multiply_small_matrices
from fuseline.lowering.passes.cpu.winograd import use_winograd
from fuseline.lowering.passes.early_quantization import quantize_early
from fuseline.lowering.passes.inlining import inline, prune
from fuseline.lowering.passes.integer_products import sum_as_integers
from fuseline.lowering.passes.layout import choose_layouts
from fuseline.lowering.passes.loop_bodies import optimize_bodies
from fuseline.lowering.passes.projections import join_projections
from fuseline.lowering.passes.result_layout import store_as_read
from fuseline.lowering.passes.scale_folding import fold_scales
from fuseline.lowering.passes.scatter_chains import chain_scatters
from fuseline.lowering.passes.transposes import transpose_strided_operands
from fuseline.lowering.passes.unread_rows import skip_unread_rows
from fuseline.lowering.passes.updates import update_in_place
from fuseline.lowering.schedule.complex_tensors import drop_complex_views
from fuseline.lowering.schedule.policy import Policy
from fuseline.lowering.schedule.scheduling import schedule
from fuseline.plan.program import Preparation, Program
from fuseline.target import Target

passes_log, ir_log, timing_log = map(logs.logger, ("passes", "ir", "timing"))

Pass = Callable[[Graph], Graph]


@dataclass(frozen=True)
class Role:
    """What a graph is for."""

    frozen: tuple[int, ...] = ()  # the positions of the inputs that are the same in every call
    is_training: bool = False
    takes_over: bool = False  # see `Signature`
    first_saved: int | None = None  # see `Replay`
    prepares_on: Target | None = None  # for a saved model, the machine that packs its weights now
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
    if not role.prepares_on:  # a saved model stores only the packed copy
        stages = leave_large_weights(stages, target)
    optimized = optimize(stages, target, disabled_fusions)
    stages, folded = fold_constants(optimized)
    _log_pass(fold_constants, optimized, stages)
    policy = Policy(
        target,
        disabled_fusions,
        reorders_sums=role.is_training and not torch.are_deterministic_algorithms_enabled(),
        reuses_memory=not role.watch,  # a check needs each result apart
    )
    preparations = _preparations(folded, role.prepares_on or target)
    kernels = to_kernels(stages, policy)
    kernels = role.watch(stages, kernels) if role.watch else kernels
    kernels = drop_complex_views(kernels, target)
    described = step_graph(kernels, unfused)
    program = to_program(kernels, target, role.prepares_on is None)
    program = replace(program, preparations=preparations, step_graph=described)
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
    return [
        # These four match the stages as the rules wrote them, so they come before inlining merges any.
        # Attention is first, so that no other pass takes its two products for ordinary ones.
        partial(find_attention, disabled=disabled),
        sum_as_integers,
        # An integer product reads 8-bit codes, and only now is it known which tensors end as codes.
        quantize_early,
        # It follows `find_attention`, and changes no stage.
        require_keys,
        # It joins the projections that feed what `find_attention` found.
        partial(join_projections, target=target, disabled=disabled),
        # It exempts some convolutions from the layouts that the next pass chooses.
        partial(keep_planes, target=target),
        # Inlining weighs a value by the loops that would compute it, and those follow the layouts.
        partial(choose_layouts, target=target),
        partial(inline, target=target, disabled=disabled),
        # After inlining, the readers of an input's old elements are final.
        update_in_place,
        # It leaves the copies that the pass above looks for.
        chain_scatters,
        # After inlining, batch norm is one formula on a product, whose scale can move into the weights.
        fold_scales,
        # These two turn some products into reductions, which changes how their operands are best laid out.
        partial(use_direct_convolution, target=target),
        partial(multiply_small_matrices, target=target),
        # These three add copies on purpose, which inlining would have removed again.
        partial(store_as_read, disabled=disabled),
        partial(transpose_lookup_tables, target=target),
        partial(transpose_strided_operands, target=target),
        # Winograd's algorithm reads filters in a layout of its own, so it chooses before they are packed.
        partial(use_winograd, target=target),
        # Its chunks are plain matrix products, so it follows the passes that look for convolutions.
        partial(split_long_products, target=target),
        # It takes what Winograd's algorithm leaves, and its filters need no transposed copy.
        partial(multiply_in_pairs, target=target),
        partial(transpose_filters, target=target),
        # Its reductions must read their codes as they lie, so it follows the passes that add copies.
        partial(stream_narrow_weights, target=target),
        # It marks the products inside attention, which no earlier pass need know of.
        partial(round_attention, target=target),
        # These two come late, because none of the passes above can read a packed operand.
        partial(round_operands, target=target),
        pack := partial(pack_weights, target=target),
        # These two put indices from data into a product's operands, where no pass above expects them.
        skip_unread_rows,
        read_chosen_matrices_in_place,
        # What it moves out of a body has been through all these passes there.
        partial(optimize_bodies, optimize=partial(optimize, target=target, disabled=disabled), pack=pack),
    ]


def optimize(stages: Graph, target: Target, disabled: frozenset[str] = frozenset()) -> Graph:
    for run in passes(target, disabled):
        before, stages = stages, prune(run(stages))
        _log_pass(run, before, stages)
    return stages


def _log_pass(run: Callable[..., Any], before: Graph, after: Graph) -> None:
    """With FUSELINE_LOG=passes, the IR is printed and verified after each pass that changes it."""
    if passes_log.isEnabledFor(logging.INFO) and after.stages != before.stages:
        passes_log.info("after %s:\n%s", getattr(run, "func", run).__name__, graph_text(after))
        verify_graph(after)


def to_kernels(stages: Graph, policy: Policy) -> Schedule:
    verify_graph(stages)
    if ir_log.isEnabledFor(logging.INFO):
        ir_log.info("%s", graph_text(stages))
    kernels = schedule(stages, policy)
    for body in {step.body for step in leaves(kernels.steps) if isinstance(step, Kernel)}:
        verify_body(body)
    return kernels


def _preparations(folded: Iterable[FoldedConstant], target: Target) -> tuple[Preparation, ...]:
    """Equal layers share one program."""
    programs: dict[str, Program] = {}
    preparations = []
    for constant in folded:
        if constant.key not in programs:
            stages = prune(inline(constant.graph, target, frozenset()))
            programs[constant.key] = to_program(to_kernels(stages, Policy(target)), target)
        preparations.append(Preparation(programs[constant.key], constant.weights, constant.key))
    return tuple(preparations)

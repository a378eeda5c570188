"""From Dynamo's graph, through AOTAutograd's functional ATen graphs, to programs.

AOTAutograd gets no decompositions: `decompose` applies them afterwards, where they help.
"""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import TorchDynamoException
from torch._functorch import config
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.schemas import MutationType
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from fuseline import recomputation
from fuseline.compiler import logs, op_names, pipeline
from fuseline.compiler.autograd import (
    aliasing,
    backward_autocast,
    custom_functions,
    empty_operands,
    gradient_flow,
    inner_gradients,
    linear_loss,
    nodes,
    output_views,
    recomputation_flags,
    repeated_layers,
    repeated_outputs,
    returned_views,
)
from fuseline.compiler.autograd.backward import Backward
from fuseline.compiler.autograd.partition import partition
from fuseline.compiler.autograd.randomness import seed_random_ops
from fuseline.compiler.autograd.rerun import Rerun
from fuseline.compiler.compiled_graph import CompiledGraph, after_fault, in_pytorch
from fuseline.compiler.guards import overridden_kernels
from fuseline.compiler.options import Options
from fuseline.compiler.patches import catalog
from fuseline.compiler.patches.loops import running_statistics
from fuseline.compiler.pipeline import Role
from fuseline.compiler.programs import to_program
from fuseline.compiler.rewrites import origins
from fuseline.compiler.rewrites.complex_numbers import split_complex_numbers
from fuseline.compiler.rewrites.custom_lowering import apply_lowerings
from fuseline.compiler.rewrites.decompose import decompose
from fuseline.compiler.rewrites.flex_attention import write_out_flex_attention
from fuseline.compiler.rewrites.user_passes import run_passes
from fuseline.diagnostics.explain import compilations
from fuseline.diagnostics.report.records import Compilation
from fuseline.diagnostics.verify.checks import Verifier
from fuseline.errors import Error
from fuseline.lowering.graph import attributes_of
from fuseline.plan.program import Program
from fuseline.runtime.tensor_memory import storage_id
from fuseline.target import Target

Load = Callable[[Program], CompiledGraph]


@dataclass(frozen=True)
class Bare:
    """An inference graph that is called without AOTAutograd's wrappers."""

    program: Program
    mutated: tuple[int, ...]


@dataclass(frozen=True)
class Lowered:
    wrapped: Callable[..., Any]  # with AOTAutograd's handling of gradients, mutations and aliases
    bare: tuple[Bare, CompiledGraph] | None  # the same without those wrappers, if it needs none
    mutated: tuple[int, ...]  # the inputs that it is known to write


def lower(
    captured: GraphModule,
    example_inputs: Sequence[Any],
    weights: Sequence[int],
    options: Options,
    target: Target,
    load: Load,
    is_plain: bool,
) -> Lowered:
    """Compiles Dynamo's graph. An inference graph freezes the inputs at `weights`, unless it writes them.

    `is_plain` says that the graph's text tells all that it does, so that equal parts of it do the same.
    """
    if reason := aliasing.hazard(captured) or running_statistics.hazard(captured):
        return Lowered(in_pytorch(captured, reason, options.strict), None, ())
    if reason := empty_operands.refusal(captured):  # PyTorch's own error says more than `strict` would
        return Lowered(in_pytorch(captured, reason, strict=False), None, ())
    aliasing.detach_stale_views(captured)
    aliasing.copy_custom_views(captured)
    custom_functions.make_differentiable(captured)
    backward_autocast.tag_own_regions(captured)
    bare, mutated, hazard, effects, halves = None, None, None, None, list[GraphModule]()
    has_plain_tensors, parents = _has_plain_tensors(captured), output_views.parents(captured)
    modes = torch.is_grad_enabled(), backward_autocast.current_state()

    def compile_frozen(module: GraphModule, mutated: Sequence[int]) -> tuple[Program | None, CompiledGraph]:
        storages = list(map(storage_id, example_inputs))
        written = {storages[at] for at in mutated}
        frozen = tuple(at for at in weights if storages[at] not in written)
        return _compile_aten(module, options, target, load, Role(frozen))

    def compile_inference(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        nonlocal bare, mutated, effects
        effects = TracingContext.get().fw_metadata
        mutated, flags = _mutated_inputs(module, len(example_inputs)), recomputation_flags.to_inputs(module)
        if mutated is None:
            return _boxed(_compile_aten(module, options, target, load, Role())[1], flags)
        program, graph = compile_frozen(module, mutated)
        if program and has_plain_tensors and not flags and _needs_no_wrappers():
            bare = Bare(program, mutated), graph
        return _boxed(graph, flags)

    def compile_forward(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        nonlocal mutated
        mutated, flags = _written_inputs(len(example_inputs)), recomputation_flags.to_inputs(module)
        metadata = TracingContext.get().fw_metadata
        role = Role(is_training=True, first_saved=metadata.num_forward if metadata else None)
        return _boxed(_compile_aten(module, options, target, load, role)[1], flags)

    def compile_backward(module: GraphModule) -> Callable[..., Any]:
        takes_over = not options.cuda_graphs  # a replay reads all its inputs at once
        flags = recomputation_flags.to_inputs(module)
        with compilations.recorded(Compilation("a backward pass"), "AOTAutograd"):
            program, graph = _compile_aten(
                module, options, target, load, Role(is_training=True, takes_over=takes_over)
            )
        return _boxed(graph, flags, takes_list=takes_over and program is not None)

    def split(joint: GraphModule, inputs: Any, **layout: Any) -> Any:
        graphs = partition(joint, inputs, options=options, target=target, **layout)
        halves[:] = [GraphModule(half, copy.deepcopy(half.graph)) for half in graphs]  # lowering edits them
        return graphs

    def take_node(function: Any) -> Callable[..., Any]:
        nonlocal hazard
        forward, backward = halves
        output_views.correct_detached(function.metadata)
        hazard = nodes.hazard(function, backward)
        rerun = Rerun(captured, example_inputs, forward, function.metadata, modes, options.strict)
        return nodes.applier(function, backward, rerun, parents, has_plain_tensors)

    values = tree_leaves([node.meta.get("example_value") for node in captured.graph.nodes])
    may_vary = torch.Tensor | torch.SymInt | torch.SymFloat
    is_symbolic = any(free_symbols(value) for value in values if isinstance(value, may_vary))
    is_plain = is_plain and not captured.graph.find_nodes(op="call_function", target=recomputation.FLAG)
    with (
        # Guards added when backward() first runs would come too late for Dynamo to check.
        config.patch(force_non_lazy_backward_lowering=is_symbolic),
        config.patch(backward_pass_autocast="off"),
        catalog.applied(catalog.AOT | catalog.TRAINING, options=options, target=target, take_node=take_node),
        linear_loss.chunked(captured)
        if has_plain_tensors and _may_regroup(captured, options)
        else nullcontext(),
        repeated_outputs.left_out(captured) as repeats,
        gradient_flow.output_gradients_marked(captured) if has_plain_tensors else nullcontext(),
        logs.timed("AOTAutograd"),
    ):
        if is_plain and has_plain_tensors and (traced := repeated_layers.trace(captured, example_inputs)):
            program, graph = compile_frozen(traced.module, traced.mutated)
            bare = (Bare(program, traced.mutated), graph) if program else None
            return Lowered(partial(without_modes, graph.run), bare, traced.mutated)
        wrapped = aot_module_simplified(
            captured,
            example_inputs,
            fw_compiler=compile_forward,  # type: ignore[arg-type]
            bw_compiler=torch.compiler.disable(
                lambda module, _: Backward(module, compile_backward, is_lazy=not is_symbolic)
            ),
            inference_compiler=compile_inference,  # type: ignore[arg-type]
            partition_fn=split,
            keep_inference_input_mutations=True,
        )
    if hazard:
        return Lowered(in_pytorch(captured, hazard, options.strict), None, ())
    run = partial(nodes.with_own_views, wrapped) if halves else wrapped
    if effects and has_plain_tensors and (views := output_views.by_base(effects, parents, (), ())):
        run = partial(output_views.remade, run, views, effects.num_mutated_inp_runtime_indices)
    if mutated and has_plain_tensors:
        run = returned_views.corrected(run, captured, mutated)
    if repeats:
        run = partial(repeated_outputs.filled_in, run, repeats)
    if inner_gradients.calls_in(captured):
        run, bare = inner_gradients.checked(run, captured, options.strict), None
    return Lowered(run, bare, mutated or ())


def without_modes(run: Callable[..., Any], *inputs: Any) -> Any:
    """Keeps autograd and autocast away from the ops of an inference graph that run in PyTorch."""
    with torch.no_grad(), torch._C._DisableAutocast():
        return run(*inputs)


def _compile_aten(
    module: GraphModule, options: Options, target: Target, load: Load, role: Role
) -> tuple[Program | None, CompiledGraph]:
    # A backward graph may get here from any thread, outside Dynamo. Lowering makes real tensors.
    with compile_lock, _disable_current_modes(), no_python_dispatcher(), torch._C._DisableAutocast():
        module = run_passes(module, options.passes)
        try:
            program = program_of(module, options, target, role)
            return program, load(program)
        except (Error, TorchDynamoException):
            raise
        except Exception as fault:
            module.recompile()
            return None, after_fault(module, fault, options.strict)


def program_of(module: GraphModule, options: Options, target: Target, role: Role) -> Program:
    for part in _with_subgraphs(module):
        write_out_flex_attention(part)
        origins.assign_origins(part.graph, options)
        overridden_kernels.leave_to_pytorch(part.graph)
        seed_random_ops(part.graph.nodes)
    if options.verify:
        role = replace(role, watch=Verifier(module, target, to_program).watch)
    with logs.timed("decomposition"):
        for part in _with_subgraphs(module):
            apply_lowerings(part)
            split_complex_numbers(part)
            decompose(part)
    if logs.logger("graph").isEnabledFor(logging.INFO):
        logs.logger("graph").info("%s", module.print_readable(print_output=False, include_stride=True))
    return pipeline.compile_graph(module.graph, attributes_of(module), options.disable_fusions, target, role)


def _with_subgraphs(module: GraphModule) -> Iterator[GraphModule]:
    """Each graph comes before its subgraphs, so that the caller may give it new ones."""
    yield module
    for attribute in attributes_of(module).values():
        if isinstance(attribute, GraphModule):
            _LazyGraphModule.force_recompile(attribute)  # if PyTorch runs it, then as it was traced
            yield from _with_subgraphs(attribute)


def _boxed(
    graph: CompiledGraph, flags: Sequence[torch.device], takes_list: bool = False
) -> Callable[..., Any]:
    """AOTAutograd's calling convention. Dynamo is still on when a compiled function calls backward()."""
    run = torch.compiler.disable(graph.run)

    def call(inputs: list[Any]) -> Any:
        if flags:
            inputs += recomputation_flags.values(flags)
        return run(inputs) if takes_list else run(*inputs)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _may_regroup(captured: GraphModule, options: Options) -> bool:
    """Not if an option speaks of the user's own ops, or if the graph takes a derivative itself."""
    names_ops = options.allow_ops or options.deny_ops - {op_names.RANDOM} or options.passes
    return not (names_ops or "row_tiles" in options.disable_fusions or inner_gradients.calls_in(captured))


def _has_plain_tensors(captured: GraphModule) -> bool:
    """Whether no input or output is of a tensor subclass, which AOTAutograd would take apart."""
    graph = captured.graph
    nodes = (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)
    values = (node.meta.get("example_value") for node in nodes)
    return all(type(value) in (FakeTensor, torch.SymInt) for value in values)


def _mutated_inputs(module: GraphModule, count: int) -> tuple[int, ...] | None:
    """The inputs that the ATen graph writes, or None if its inputs are not just those of Dynamo's graph."""
    descriptions = [node.meta.get("desc") for node in module.graph.find_nodes(op="placeholder")]
    return _written_inputs(count) if descriptions == [PlainAOTInput(at) for at in range(count)] else None


def _written_inputs(count: int) -> tuple[int, ...] | None:
    effects = TracingContext.get().fw_metadata
    if effects is None or len(effects.input_info) != count:
        return None
    kinds = (info.mutation_type for info in effects.input_info)
    return tuple(at for at, kind in enumerate(kinds) if kind != MutationType.NOT_MUTATED)


def _needs_no_wrappers() -> bool:
    """Whether AOTAutograd's wrappers would do nothing for the current graph but raise version counters."""
    effects = TracingContext.get().fw_metadata
    return (
        effects is not None and repeated_layers.has_only_writes(effects) and not effects.num_outputs_aliased
    )

"""The back end that Dynamo calls with each graph that it has captured."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import TorchDynamoException, exceptions_allowed_to_be_fallback
from torch.fx import GraphModule

from fuseline.compiler import logs
from fuseline.compiler.autograd import aot
from fuseline.compiler.autograd.overlapping_inputs import OverlapCheck, sizes_in_layouts
from fuseline.compiler.capture import conditional_copies, early_builds, freezing, graph_cache
from fuseline.compiler.capture.graph_cache import StoredGraph
from fuseline.compiler.capture.inference import InferenceGraph
from fuseline.compiler.compiled_graph import CompiledGraph, after_fault, in_pytorch, raising
from fuseline.compiler.guards import overridden_kernels
from fuseline.compiler.guards.callees import Callees, calls_in
from fuseline.compiler.options import Options
from fuseline.compiler.patches.dynamo import data_sizes, lasting
from fuseline.compiler.patches.loops import capture as loops
from fuseline.compiler.patches.python.failed_graphs import undoing_writes
from fuseline.compiler.rewrites import origins
from fuseline.errors import Error
from fuseline.plan.program import Program
from fuseline.runtime import forks, heap, host, launch
from fuseline.runtime.arena import ArenaPool
from fuseline.runtime.binding import Binding, Tensors
from fuseline.runtime.build import cache
from fuseline.runtime.frozen import prepared
from fuseline.runtime.launch import Around, Launch
from fuseline.target import Target

# With these a back end tells Dynamo to trace again, or to break the graph.
_DYNAMO_SIGNALS = (TorchDynamoException, *exceptions_allowed_to_be_fallback)

forks.wait_for(compile_lock)  # or the child would have a trace that never ends


class Backend:
    """Compiles the graphs of one `compile()`, which share their arenas and their prepared weights."""

    def __init__(self, options: Options, weights: prepared.Store) -> None:
        logs.configure()
        cache.limit()  # refuses a misspelt one now, not at some later write
        self.options = options.with_environment()
        self.weights = weights
        self._arenas = ArenaPool()
        self._graphs: weakref.WeakSet[CompiledGraph] = weakref.WeakSet()

    def __call__(self, captured: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            self._free_arenas_with_model(example_inputs)
            return self._compile(captured, example_inputs)
        except Error as error:
            return raising(error)
        except _DYNAMO_SIGNALS:
            raise
        except Exception as fault:
            if data_sizes.can_trace_without() or loops.can_unroll():
                raise
            return after_fault(undoing_writes(captured), fault, self.options.strict).run

    def release(self) -> None:
        """Frees the memory. A graph that runs after this, such as a pending backward, loads again."""
        self.weights.clear()
        self._free_arenas()

    def _free_arenas(self) -> None:
        self._arenas = ArenaPool()
        for graph in list(self._graphs):
            graph.unload()

    def _free_arenas_with_model(self, inputs: Sequence[Any]) -> None:
        """A compiled class or function outlives its models, as does a graph of torch.compile."""
        weight = next((value for value in inputs if type(value) is torch.nn.Parameter), None)
        if weight is not None and torch._C._has_storage(weight):
            free = weakref.WeakMethod(self._free_arenas)
            weakref.finalize(weight.untyped_storage(), _call_if_alive, free).atexit = False

    def _compile(self, captured: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        origins.tag_calls(captured)
        conditional_copies.require_copies(captured)
        weights = freezing.weights_of(captured, example_inputs) if self.options.freeze else ()
        callees = Callees.of(calls_in(captured))
        callees.guard()
        overridden_kernels.guard()
        target = self._target(_devices(captured))
        key = graph_cache.key_of(captured, callees, self.options, target, weights)
        sizes = sizes_in_layouts(captured)
        if key and (bare := graph_cache.find(key)):
            graph = self._load(bare.program)
        else:
            early_builds.start_for_graph(captured, target)
            lowered = aot.lower(
                captured, example_inputs, weights, self.options, target, self._load, bool(key)
            )
            if not lowered.bare:
                overlaps = self._overlap_check(captured, example_inputs, lowered.mutated, sizes)
                return overlaps.around(lowered.wrapped, {})
            bare, graph = lowered.bare
            key = key if key and graph_cache.store(key, bare) else None
        stored = StoredGraph.of(key, captured, target, sizes) if key else None
        return self._inference(captured, example_inputs, bare, graph, sizes, stored).as_function()

    def _target(self, devices: Iterable[torch.device]) -> Target:
        target = host.target(self.options.target, devices, self.options.precision)
        # Only there does strictness change a program, so elsewhere both settings share one in the cache.
        return replace(target, may_fall_back=target.cpu.has_bfloat16_tiles and not self.options.strict)

    def find(
        self, stored: StoredGraph, examples: Sequence[Any]
    ) -> tuple[Callable[[], InferenceGraph], Callees]:
        """For a frame from the cache: a function that loads its graph, and what that graph calls."""
        devices = [value.device for value in examples if isinstance(value, torch.Tensor)]
        bare, callees = stored.read(self._target(devices))

        def load() -> InferenceGraph:
            self._free_arenas_with_model(examples)
            return self._inference(
                None, examples, bare, self._load(bare.program), stored.sizes_in_layouts, stored
            )

        return load, callees

    def _inference(
        self,
        captured: GraphModule | None,
        examples: Sequence[Any],
        bare: aot.Bare,
        graph: CompiledGraph,
        sizes: Sequence[int],
        stored: StoredGraph | None,
    ) -> InferenceGraph:
        bind, frozen = partial(self._bind, bare.program, graph), bare.program.prepared_weights
        if self.options.freeze:
            tensors = {at: value for at, value in enumerate(examples) if isinstance(value, torch.Tensor)}
            heap.trim_beside(tensors.values())
            # Matrices of codes or halves may be read where they lie. Others are packed, or are tables.
            unprepared = map(tensors.__getitem__, tensors.keys() - {*frozen, *bare.mutated})
            heap.put_on_huge_pages(x for x in unprepared if x.dtype not in (torch.float32, torch.float64))
        overlaps = self._overlap_check(captured, examples, bare.mutated, sizes)
        return InferenceGraph(graph, bind, examples, bare.mutated, frozen, overlaps, stored)

    def _overlap_check(
        self,
        captured: GraphModule | None,
        examples: Sequence[Any],
        written: Sequence[int],
        sizes: Sequence[int],
    ) -> OverlapCheck:
        return OverlapCheck(
            examples, written, sizes, partial(in_pytorch, captured, strict=self.options.strict)
        )

    @logs.timed("building and loading")
    def _load(self, program: Program) -> CompiledGraph:
        def load(program: Program, around: Around | None) -> Launch:
            run = launch.load(program, self._arenas, self.options.cuda_graphs, around)
            return preparer.supply(run) if (preparer := self._preparer(program)) else run

        programs = (program, *(preparation.program for preparation in program.preparations))
        fallbacks = [fallback for part in programs for fallback in part.fallbacks]
        graph = CompiledGraph.of(program, load, fallbacks, self.options.strict)
        self._graphs.add(graph)
        return graph

    def _bind(
        self, program: Program, graph: CompiledGraph, tensors: Tensors, wrap: Callable[[Launch], Launch]
    ) -> Binding | None:
        """None if the program needs all its inputs in each call."""
        if self.options.cuda_graphs or not tensors.keys() >= set(program.prepared_weights):
            return None

        def load(bound: Tensors) -> Launch:
            return wrap(launch.load(program, self._arenas, bound=bound))

        graph.bindings.add(binding := Binding(program.plan, tensors, self._preparer(program), load))
        return binding

    def _preparer(self, program: Program) -> prepared.Preparer | None:
        if not program.preparations:
            return None
        return prepared.Preparer(self.weights, program, lambda part: launch.load(part, self._arenas))


def _call_if_alive(method: weakref.WeakMethod[Callable[[], None]]) -> None:
    if alive := method():
        alive()


# The collector calls these at any time, also in the middle of another model's compiled call.
lasting.never_capture_within(Backend.release)
lasting.never_capture_within(_call_if_alive)


def _devices(captured: GraphModule) -> list[torch.device]:
    values = (node.meta.get("example_value") for node in captured.graph.nodes)
    return [value.device for value in values if isinstance(value, torch.Tensor)]

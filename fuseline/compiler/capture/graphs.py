"""The back end that Dynamo calls with each graph that it has captured."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import TorchDynamoException, exceptions_allowed_to_be_fallback
from torch.fx import GraphModule

from fuseline.compiler import logs
from fuseline.compiler.autograd import aot
from fuseline.compiler.autograd.overlapping_inputs import unless_overlapping
from fuseline.compiler.capture import early_builds, freezing, graph_cache
from fuseline.compiler.compiled_graph import CompiledGraph, after_fault, raising
from fuseline.compiler.guards import overridden_kernels
from fuseline.compiler.guards.callees import Callees
from fuseline.compiler.options import Options
from fuseline.compiler.patches.python.failed_graphs import undoing_writes
from fuseline.compiler.rewrites import origins
from fuseline.errors import Error
from fuseline.plan.program import Program
from fuseline.runtime import forks, host, launch
from fuseline.runtime.arena import ArenaPool
from fuseline.runtime.build import cache
from fuseline.runtime.frozen import prepared
from fuseline.runtime.launch import Around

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
        weight = next((each for each in inputs if type(each) is torch.nn.Parameter), None)
        if weight is not None and torch._C._has_storage(weight):
            free = weakref.WeakMethod(self._free_arenas)
            weakref.finalize(weight.untyped_storage(), lambda: (alive := free()) and alive()).atexit = False

    def _compile(self, captured: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        origins.tag_calls(captured)
        weights = freezing.weights_of(captured, example_inputs) if self.options.freeze else ()
        callees = Callees.of(captured)
        callees.guard()
        overridden_kernels.guard()
        target = host.target(self.options.target, _devices(captured))
        key = graph_cache.key_of(captured, callees, self.options, target, weights)
        if key and (bare := graph_cache.find(key)):
            run, mutated = _unwrapped(self._load(bare.program), bare.mutated, example_inputs), bare.mutated
        else:
            early_builds.start_for_graph(captured, target)
            lowered = aot.lower(captured, example_inputs, weights, self.options, target, self._load)
            run, mutated = lowered.wrapped, lowered.mutated
            if lowered.bare:
                bare, graph = lowered.bare
                run = _unwrapped(graph, mutated, example_inputs)
                if key:
                    graph_cache.store(key, bare)
        return unless_overlapping(run, captured, example_inputs, mutated, self.options.strict)

    @logs.timed("building and loading")
    def _load(self, program: Program) -> CompiledGraph:
        def load(main: Program, around: Around | None) -> Callable[..., Any]:
            def load_one(each: Program) -> Callable[..., Any]:
                if each is not main:
                    return launch.load(each, self._arenas)
                return launch.load(main, self._arenas, self.options.cuda_graphs, around)

            return self.weights.supply(main, load_one)

        preparing = (each for preparation in program.preparations for each in preparation.program.fallbacks)
        fallbacks = (*program.fallbacks, *preparing)
        graph = CompiledGraph.of(program, load, fallbacks, self.options.strict)
        self._graphs.add(graph)
        return graph


def _devices(captured: GraphModule) -> list[torch.device]:
    values = (node.meta.get("example_value") for node in captured.graph.nodes)
    return [value.device for value in values if isinstance(value, torch.Tensor)]


def _unwrapped(graph: CompiledGraph, mutated: Sequence[int], inputs: Sequence[Any]) -> Callable[..., Any]:
    """The little that a bare graph needs of AOTAutograd's wrappers."""
    run = _as_inference(graph.run, inputs)

    def count_and_run(*inputs: Any) -> Any:
        torch.autograd.graph.increment_version([inputs[at] for at in mutated])
        return run(*inputs)

    return count_and_run if mutated else run


def _as_inference(run: Callable[..., Any], example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Keeps autograd and autocast, where they are on, away from the ops that run in PyTorch.

    Dynamo guards on both, so what holds now holds at each call.
    """
    tensors = (value for value in example_inputs if isinstance(value, torch.Tensor))
    records_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return partial(_run_plainly, run) if records_gradients or torch._C._is_any_autocast_enabled() else run


def _run_plainly(run: Callable[..., Any], *inputs: Any) -> Any:
    with torch.no_grad(), torch._C._DisableAutocast():
        return run(*inputs)

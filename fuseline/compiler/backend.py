"""The back end that Dynamo calls with each graph that it has captured."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException, exceptions_allowed_to_be_fallback
from torch.fx import GraphModule

from fuseline.compiler import aot, gaps, graph_cache, logs, origins, pipeline
from fuseline.compiler.compiled_graph import CompiledGraph, after_fault, raising
from fuseline.compiler.options import Options, is_disabled, parse_choices
from fuseline.errors import Error
from fuseline.runtime import launch
from fuseline.runtime.arena import ArenaPool
from fuseline.runtime.program import Program

_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# With these a back end tells Dynamo to trace again, or to break the graph.
_DYNAMO_SIGNALS = (TorchDynamoException, *exceptions_allowed_to_be_fallback)


class Backend:
    """Compiles the graphs of one `compile()`, which share their arenas."""

    def __init__(self, options: Options) -> None:
        logs.configure()
        self.options = options.with_environment()
        self._arenas = ArenaPool()
        self._graphs: weakref.WeakSet[CompiledGraph] = weakref.WeakSet()

    def __call__(self, captured: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            return self._compile(captured, example_inputs)
        except Error as error:
            return raising(error)
        except _DYNAMO_SIGNALS:
            raise
        except Exception as fault:
            return after_fault(captured, fault, self.options.strict).run

    def release(self) -> None:
        """Frees the arenas. A graph that runs after this, such as a pending backward, loads again."""
        self._arenas = ArenaPool()
        for graph in list(self._graphs):
            graph.launch = None

    def _compile(self, captured: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        origins.tag_calls(captured)
        key = graph_cache.key_of(captured, self.options)
        if key and (program := graph_cache.find(key)):
            return _as_inference(self._load(program).run, example_inputs)
        lowered = aot.lower(captured, example_inputs, self.options, self._load)
        if lowered.bare is None:
            return lowered.wrapped
        program, graph = lowered.bare
        if key:
            graph_cache.store(key, program)
        return _as_inference(graph.run, example_inputs)

    def _load(self, program: Program) -> CompiledGraph:
        def load() -> Callable[..., Any]:
            return launch.load(program, self._arenas, self.options.cuda_graphs)

        graph = CompiledGraph(load, program.kernels, program.fallbacks, self.options.strict, launch=load())
        self._graphs.add(graph)
        return graph


def dynamo_backend(
    captured: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The entry point of `torch.compile(model, backend="fuseline")`."""
    try:
        parse_choices("mode", _MODES, "torch.compile", mode)
        if misplaced := {"dynamic", "fullgraph"}.intersection(options or ()):
            raise Error(f"Pass {min(misplaced)} to torch.compile itself, not in its options.")
        backend = Backend(Options.parse(**{"cuda_graphs": mode == "reduce-overhead", **(options or {})}))
        if is_disabled():
            return captured
    except Error as error:
        return raising(error)
    pipeline.warm_up(backend.options.target)
    compiled = backend(captured, example_inputs)
    # Without a hand in the capture, only the break that ends this graph can be seen.
    reason: Any = getattr(captured, "compile_subgraph_reason", None)
    if reason is not None and reason.graph_break:
        return CompiledGraph(lambda: compiled, (), (gaps.describe_break(reason),), backend.options.strict).run
    return compiled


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

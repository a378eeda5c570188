"""Runs an inference graph without AOTAutograd's wrappers, on all its inputs or bound to a model's tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fuseline.compiler.autograd.aot import without_modes
from fuseline.compiler.autograd.overlapping_inputs import OverlapCheck
from fuseline.compiler.capture.graph_cache import StoredGraph
from fuseline.compiler.compiled_graph import CompiledGraph
from fuseline.runtime.binding import Binding, Tensors
from fuseline.runtime.launch import Launch

Bind = Callable[[Tensors, Callable[[Launch], Launch]], Binding | None]


class InferenceGraph:
    def __init__(
        self,
        graph: CompiledGraph,
        bind: Bind,
        examples: Sequence[Any],
        written: Sequence[int],
        frozen: Sequence[int],
        overlaps: OverlapCheck,
        stored: StoredGraph | None,
    ) -> None:
        self.stored = stored
        self.written, self.frozen = frozenset(written), frozenset(frozen)
        self._graph, self._bind, self._overlaps, self._count = graph, bind, overlaps, len(examples)
        # Dynamo guards on both modes, so what holds now holds at each call.
        tensors = (value for value in examples if isinstance(value, torch.Tensor))
        records_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        self._has_modes = records_gradients or torch._C._is_any_autocast_enabled()
        self.run = self._wrapped(graph.run, {})

    def as_function(self) -> Launch:
        """For Dynamo to call. The attribute lets `patches/dynamo/model_shortcut.py` find this object."""

        def run_graph(*inputs: Any) -> Any:
            return self.run(*inputs)

        run_graph.fuseline_graph = self  # type: ignore[attr-defined]
        return run_graph

    def bind(self, tensors: Tensors) -> Launch:
        """Gives a function of the other inputs. It may be called only while `Binding` allows."""
        graph, run = self._graph, self.run
        binding = self._bind(tensors, partial(self._wrapped, bound=tensors))

        def run_bound(*others: Any) -> Any:
            if binding is not None and graph.runs_plainly():
                return binding.launcher()(*others)
            return run(*self._merged(tensors, others))

        return run_bound

    def _merged(self, tensors: Tensors, others: Sequence[Any]) -> list[Any]:
        rest = iter(others)
        return [tensors[at] if at in tensors else next(rest) for at in range(self._count)]

    def _wrapped(self, launch: Launch, bound: Tensors) -> Launch:
        """Adds the little that the graph needs of AOTAutograd's wrappers."""
        passed = [at for at in range(self._count) if at not in bound]
        if self._has_modes:
            launch = partial(without_modes, launch)
        if self.written:
            launch = partial(_counting_writes, launch, [passed.index(at) for at in self.written])
        return self._overlaps.around(launch, bound)


def _counting_writes(launch: Launch, written: Sequence[int], *inputs: Any) -> Any:
    torch.autograd.graph.increment_version([inputs[at] for at in written])
    return launch(*inputs)

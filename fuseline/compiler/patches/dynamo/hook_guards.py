"""Drops the guards on hooks that could not change a result. Each submodule has six, which is half of all."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch.fx import GraphModule

from fuseline.compiler.patches.replacing import wrapped

# These only say how to call the hooks in another table.
_NOTES_ON = {
    "_forward_hooks_with_kwargs": "_forward_hooks",
    "_forward_pre_hooks_with_kwargs": "_forward_pre_hooks",
}
_BACKWARD = ("_backward_hooks", "_backward_pre_hooks")


def idle_ones_dropped() -> AbstractContextManager[None]:
    """Dynamo's `guard_filter_fn` could do this too, but then it builds all the guards twice."""
    return wrapped(OutputGraph, "call_user_compiler", _compile_without_them)


def _compile_without_them(compile_graph: Any, output: Any, captured: GraphModule, *rest: Any) -> Any:
    _drop_idle(output.guards, captured)
    return compile_graph(output, captured, *rest)


def _drop_idle(guards: Any, captured: GraphModule) -> None:
    empty = {
        guard.originating_source: guard
        for guard in guards
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    }
    # The mode that the call starts in is guarded, and any change of it is a node.
    graphs = (module.graph for module in captured.modules() if isinstance(module, GraphModule))
    may_record = torch.is_grad_enabled() or any(
        getattr(node.target, "__name__", "") in ("_set_grad_enabled", "_enter_inference_mode")
        for graph in graphs
        for node in graph.nodes
    )
    for source, guard in empty.items():
        assert isinstance(source, AttrSource)
        is_note = source.member in _NOTES_ON and AttrSource(source.base, _NOTES_ON[source.member]) in empty
        if is_note or (source.member in _BACKWARD and not may_record):
            guards.inner.discard(guard)

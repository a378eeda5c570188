"""Runs the user's own passes on an ATen graph."""

from collections.abc import Sequence

from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.traceback import preserve_node_meta

from fuseline.compiler.options import GraphPass
from fuseline.compiler.rewrites.tracing import fake_mode_of, trace
from fuseline.errors import Error


def run_passes(module: GraphModule, passes: Sequence[GraphPass]) -> GraphModule:
    for graph_pass in passes:
        try:
            module = _run_pass(module, graph_pass)
        except Exception as error:
            # Not a fallback: running the graph without the pass could give another answer.
            name = getattr(graph_pass, "__name__", type(graph_pass).__name__)
            raise Error(f"The pass {name} failed: {type(error).__name__}: {error}") from error
    return module


def _run_pass(module: GraphModule, graph_pass: GraphPass) -> GraphModule:
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    result = graph_pass(module)
    if isinstance(result, PassResult):
        result = result.graph_module
    if not isinstance(result, GraphModule | None):
        raise TypeError(f"a pass must return a GraphModule or None, not {type(result).__name__}")
    edited = module if result is None else result
    edited.graph.lint()
    # Tracing again renews every meta["val"], and turns whatever the pass inserted into ATen ops.
    with fake_mode_of(inputs), preserve_node_meta():
        return trace(PropagateUnbackedSymInts(edited).run, inputs)

"""The back end of `torch.compile(model, backend="fuseline")`. The package's entry point names this module."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from fuseline.compiler.capture import graph_breaks
from fuseline.compiler.capture.graphs import Backend
from fuseline.compiler.compiled_graph import CompiledGraph, raising
from fuseline.compiler.options import Options, is_disabled, parse_choices, warn_of_unknown_variables
from fuseline.compiler.patches import catalog
from fuseline.compiler.patches.dynamo import lasting
from fuseline.diagnostics.explain import compilations
from fuseline.diagnostics.report.records import Compilation
from fuseline.errors import Error
from fuseline.runtime.frozen import prepared

_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# torch.compile does not say which graphs belong to one model.
_torch_compile_weights = prepared.Store()


def dynamo_backend(
    captured: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The entry point of `torch.compile(model, backend="fuseline")`."""
    warn_of_unknown_variables()
    try:
        parse_choices("mode", _MODES, "torch.compile", mode)
        if misplaced := {"dynamic", "fullgraph"}.intersection(options or ()):
            raise Error(f"Pass {min(misplaced)} to torch.compile itself, not in its options.")
        parsed = Options.parse(**{"cuda_graphs": mode == "reduce-overhead", **(options or {})})
        backend = Backend(parsed, _torch_compile_weights)
        if is_disabled():
            return captured
    except Error as error:
        return raising(error)
    with compilations.recorded(Compilation("a graph of torch.compile"), "AOTAutograd"):
        compiled = backend(captured, example_inputs)
    # Without a hand in the capture, only the break that ends this graph can be seen.
    reason: Any = getattr(captured, "compile_subgraph_reason", None)
    if reason is not None and reason.graph_break:
        return CompiledGraph(
            lambda: compiled, (graph_breaks.describe_break(reason),), backend.options.strict
        ).run
    return compiled


lasting.trace_within(partial(catalog.applied, catalog.DYNAMO), dynamo_backend)

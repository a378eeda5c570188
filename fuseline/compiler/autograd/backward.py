"""Compiles as much of a backward graph as one pass needs.

Eager never visits what only an unused output leads to: a weight there gets no gradient rather than zeros,
and a NaN there reaches nothing. So there is a backward graph for each set of outputs that have gradients,
and for each `Request`.
"""

import copy
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fuseline.compiler.autograd import backward_autocast, gradient_flow, shared_gradients
from fuseline.compiler.autograd.gradient_flow import carries, following
from fuseline.compiler.rewrites.editing import Editor, replace

aten = torch.ops.aten
Boxed = Callable[[list[Any]], Any]

_running = threading.local()  # its `job` passes through AOTAutograd's function to the backward graph


@dataclass(frozen=True)
class Request:
    """Which gradients to compute. By default they are those of all inputs."""

    inputs: frozenset[int] | None = None
    output: int | None = None  # a mark: only that output's gradient, from its uses inside the graph
    # The outputs whose gradient from inside has been handed to autograd, each with the tangent that it comes
    # back in. A view has none, as its gradient comes back in that of its base.
    cuts: frozenset[tuple[int, int | None]] = frozenset()


@dataclass(frozen=True, eq=False)
class Version:
    run: Boxed
    taken: Sequence[int]  # which of the whole graph's inputs it takes
    zeros: Sequence[torch.Tensor]  # examples of the zeros that it takes after those
    saved: frozenset[int]  # which of the saved tensors it reads
    ops: frozenset[str]


@dataclass
class Job:
    """One run of a backward graph."""

    request: Request = Request()
    fetch: Callable[[Version], dict[int, torch.Tensor]] | None = None  # if the saved tensors come later
    autocast: backward_autocast.State = field(default_factory=backward_autocast.current_state)
    output_gradient: torch.Tensor | None = None

    def run(self, function: Any, context: Any, gradients: list[Any]) -> Any:
        """Calls the `backward` of AOTAutograd's function. It empties `gradients`, to free them sooner."""
        _running.job = self
        try:
            if getattr(function, "boxed_grads_call", False):
                return function.backward(context, gradients)
            return function.backward(context, *gradients)
        finally:
            _running.job = None


class Backward:
    """Compiles a version of the graph for each request, set of missing gradients and autocast."""

    _boxed_call = True  # AOTAutograd's calling convention

    def __init__(self, module: GraphModule, compile: Callable[[GraphModule], Boxed], is_lazy: bool) -> None:
        self._module, self._compile, self._context = module, compile, TracingContext.try_get()
        positions = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._examples = [node.meta.get("val") for node in positions]
        self._tangents = [positions[node] for node in gradient_flow.tangents(module.graph)]
        self._saved = [positions[node] for node in gradient_flow.saved_tensors(module.graph)]
        self._count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
        self._versions: dict[tuple[Any, ...], Version] = {}
        if not is_lazy:
            self._version(Request(), (), ())

    @torch.compiler.disable
    def __call__(self, inputs: list[Any]) -> Any:
        job = getattr(_running, "job", None) or Job()
        missing = tuple(at for at in self._tangents if inputs[at] is None)
        version = self._version(job.request, missing, job.autocast)
        if job.fetch:
            self._fill_in(inputs, job.fetch(version))
        inputs[:] = [inputs[at] for at in version.taken] + [self._zeros(x, inputs) for x in version.zeros]
        with torch._C._DisableAutocast():  # the graph has its casts, also for the ops that run in PyTorch
            gradients = version.run(inputs)
        if job.request.output is None:
            return gradients
        (job.output_gradient,) = gradients
        return [None] * self._count

    def _fill_in(self, inputs: list[Any], saved: dict[int, torch.Tensor]) -> None:
        for at, tensor in saved.items():
            inputs[self._saved[at]] = tensor

    def _version(
        self, request: Request, missing: tuple[int, ...], autocast: backward_autocast.State
    ) -> Version:
        if known := self._versions.get(key := (request, missing, autocast)):
            return known
        module = GraphModule(self._module, copy.deepcopy(self._module.graph))
        graph = module.graph
        inputs = graph.find_nodes(op="placeholder")
        with tracing(self._context):
            absent = [*_apply_request(graph, request), *(inputs[at] for at in missing)]
            zeros = _skip_unreached(graph, absent) if absent else []
            if absent or request != Request():
                graph.eliminate_dead_code()
                for node in inputs:
                    if not node.users and gradient_flow.has_tensors(node):
                        graph.erase_node(node)
            shared_gradients.separate(graph)
            module.recompile()
            gradients = following(gradient_flow.tangents(graph))
            if autocast and not backward_autocast.apply_autocast(module, autocast, gradients):
                return self._versions.setdefault(key, self._version(request, missing, ()))
            left = set(graph.nodes)
            taken = [at for at, node in enumerate(inputs) if node in left]
            saved = frozenset(at for at, place in enumerate(self._saved) if inputs[place].users)
            ops = frozenset(node.name for node in left)
            return self._versions.setdefault(key, Version(self._compile(module), taken, zeros, saved, ops))

    def _zeros(self, like: torch.Tensor, inputs: Sequence[Any]) -> torch.Tensor:
        """Zeros in place of a missing gradient. Its symbolic sizes are among the graph's inputs."""
        pairs = zip(self._examples, inputs, strict=True)
        known = {example.node.expr: value for example, value in pairs if isinstance(example, torch.SymInt)}
        shape, strides = (
            [size if isinstance(size, int) else int(size.node.expr.xreplace(known)) for size in sizes]
            for sizes in (like.shape, like.stride())
        )
        return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device).zero_()


def _apply_request(graph: Graph, request: Request) -> list[Node]:
    """Removes the marks and the unwanted outputs. It gives the gradients that go another way now."""
    marks, tangents, output = gradient_flow.marks(graph), gradient_flow.tangents(graph), graph.output_node()
    gradients: Any = output.args[0]
    if request.output is not None:
        output.args = ([marks[request.output]],)
    elif request.inputs is not None:
        output.args = ([node if at in request.inputs else None for at, node in enumerate(gradients)],)
    cuts, diverted = dict(request.cuts), []
    for at, mark in marks.items():
        if at not in cuts:
            mark.replace_all_uses_with(mark.all_input_nodes[0])
            graph.erase_node(mark)
        elif (tangent := cuts[at]) is None:
            diverted.append(mark)
        else:
            _replace_by_copy(mark, tangents[tangent])
    return diverted


def _skip_unreached(graph: Graph, absent: Collection[Node]) -> list[torch.Tensor]:
    """Drops the ops that eager would skip for lack of a gradient.

    Their readers get None, or zeros from a new input. It gives an example of each such input.
    """
    skipped = set(absent)
    reached = set(gradient_flow.tangents(graph)) - skipped
    for node in graph.nodes:
        if node not in skipped and carries(node, reached):
            reached.add(node)
    # The ops of one autograd node run together, on zeros for the gradients that it did not get.
    visited = {node.meta.get("seq_nr") for node in reached if not node.meta.get("is_gradient_acc")}
    for node in graph.nodes:
        is_visited = not node.meta.get("is_gradient_acc") and node.meta.get("seq_nr") in visited
        if node not in reached and not is_visited and carries(node, skipped):
            skipped.add(node)
    output, zeros = graph.output_node(), []
    output.args = map_arg(output.args, lambda node: None if node in skipped else node)
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        terms = [term for term in node.args if term not in skipped]
        if node.meta.get("is_gradient_acc") and node not in skipped and len(terms) == 1:
            _replace_by_copy(node, terms[0])
    for node in [other for other in graph.nodes if other in skipped]:
        if readers := [reader for reader in node.users if reader not in skipped]:
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                stand_in = graph.placeholder(f"zeros_for_{node.name}")
            with node.meta["val"].fake_mode:
                stand_in.meta["val"] = torch.empty_like(node.meta["val"])
            zeros.append(stand_in.meta["val"])
            for reader in readers:
                reader.replace_input_with(node, stand_in)
    return zeros


def _replace_by_copy(node: Node, source: Any) -> None:
    """A copy has the strides that the node's readers expect, and fusion removes it."""
    clone = Editor(node)(aten.clone.default, source)
    clone.meta["is_gradient_acc"] = True  # it belongs to no autograd node
    replace(node, clone)

"""The autograd nodes of one call of a compiled graph.

A graph with one differentiable result is one node. With several, autograd must see how they depend on the
inputs and on each other. For `features = body(x); logits = head(features)` it sees:

    _Result(logits) --> _Gate --> _Result(features) --> _Inputs(x, the body's weights)
          |--------------------------------------------------^
          '--> _Inputs(the head's weights)

A `_Result` only notes its gradient, and the first `_Inputs` to run computes all gradients in one program.
If someone looks at the gradient of `features`, its `_Gate` computes the head's share of that, for autograd to
deliver. The saved tensors lie in `Holder`s, so that each lasts until no result can need it any more.
"""

import copy
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import Function
from torch.fx import Graph, GraphModule

from fuseline.compiler.autograd import gradient_flow, observers, output_views
from fuseline.compiler.autograd.backward import Job, Request, Version
from fuseline.compiler.autograd.gradient_flow import Flow, Results
from fuseline.compiler.autograd.output_views import Base, View
from fuseline.compiler.autograd.rerun import Holder, Rerun, Start, is_needed

_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_will_run = torch._C._will_engine_execute_node

# These bypass AOTAutograd's wrapper: the `inputs`, which it may detach, and the `views`, which it makes anew.
_made = threading.local()


def applier(
    function: Any, backward: GraphModule, rerun: Rerun, parents: Mapping[int, int], is_plain: bool
) -> Callable[..., Any]:
    """What to call in place of `function.apply`. `is_plain` says that the graph has no tensor subclasses."""
    results, graph = gradient_flow.results_with_tangents(function.metadata), backward.graph
    if is_plain and not _has_effects(graph) and len(results) == len(gradient_flow.tangents(graph)):
        flow = Flow.of(graph, results, gradient_flow.result_marks(function.metadata))
        views = output_views.by_base(function.metadata, parents, flow.users, results)
        if views or len(results) > 1:
            return _Split(function, flow, results, views, rerun).apply
    return _single_node(function, rerun, takes_none=is_plain)


def hazard(function: Any, backward: GraphModule) -> str | None:
    """Several results may need several backward programs in one pass, and each would repeat a side effect."""
    ops = [node.target for node in backward.graph.nodes if node.op == "call_function"]
    writes = any(
        op is torch.ops.aten.copy_.default or op is torch.ops.higher_order.with_effects for op in ops
    )
    if writes and sum(info.requires_grad for info in function.metadata.output_info) > 1:
        return "its backward pass has side effects, and several of its results have gradients"
    return None


def _has_effects(graph: Graph) -> bool:
    """Checks do not count, as they may run any number of times."""
    ops: Any = (node.target for node in graph.nodes if node.op == "call_function" and node.is_impure(False))
    return not all(
        isinstance(op, OpOverload) and not (op._schema.returns or op._schema.is_mutable) for op in ops
    )


def with_own_views(run: Callable[..., Any], *inputs: Any) -> Any:
    """Returns the views that have a `_Gate` in place of those that AOTAutograd's wrapper makes."""
    _made.inputs = inputs
    try:
        outputs = run(*inputs)
    finally:
        _made.inputs, views = None, vars(_made).pop("views", None)
    return [views.get(at, output) for at, output in enumerate(outputs)] if views else outputs


def _single_node(function: Any, rerun: Rerun, takes_none: bool) -> Callable[..., Any]:
    is_boxed = getattr(function, "boxed_grads_call", False)

    class CompiledGraph(function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            ctx.set_materialize_grads(not takes_none)
            with torch.enable_grad():
                ctx.start = rerun.start(inputs)
            return function.forward(ctx, *inputs)

        @staticmethod
        @torch.compiler.disable
        def backward(ctx: Any, *boxed: Any) -> Any:
            gradients = boxed[0] if is_boxed else list(boxed)
            if is_needed(gradients):
                return tuple(rerun.gradients(ctx.start, dict(enumerate(gradients))))
            if not _keeps_graph():
                ctx.start = None
            return Job().run(function, ctx, gradients)

    return CompiledGraph.apply


class _Context:
    """Stands in for the `ctx` of AOTAutograd's function."""

    saved_tensors: Sequence[Any]

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Only the results with a tangent get a node."""

    def maybe_clear_saved_tensors(self) -> None:
        """The holders are cleared one by one."""


class _Copied:
    """Takes the place of an input's new value once that is copied in. AOTAutograd's own copy does nothing."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        return args[0]


class _Split:
    """A graph whose results each get a node."""

    def __init__(
        self,
        function: Any,
        flow: Flow,
        results: Sequence[int],
        views: Mapping[Base, list[View]],
        rerun: Rerun,
    ) -> None:
        self.function, self.flow, self.rerun, self.effects = function, flow, rerun, function.metadata
        self.first_output = self.effects.num_mutated_inp_runtime_indices
        self.marks = gradient_flow.result_marks(self.effects)
        self.tangents = {result: at for at, result in enumerate(results)}
        self.views = views
        made = {view.result for family in views.values() for view in family}
        gated = [output for output in flow.users if output in self.tangents or output in made]
        sources = {at: [output for output in gated if at in flow.users[output]] for at in results}
        self.sources = dict(
            sorted(sources.items(), key=lambda item: len(item[1]))
        )  # a result follows its own
        self._spent: dict[Version, Results] = {}

    def spent_by(self, version: Version) -> Results:
        """The results that eager could not differentiate after it, unless the graph is retained."""
        if (spent := self._spent.get(version)) is None:
            readers = self.flow.readers.items()
            spent = self._spent[version] = frozenset(at for at, ops in readers if ops & version.ops)
        return spent

    def apply(self, *inputs: Any) -> Any:
        start, context, given = self.rerun.start(inputs), _Context(), _made.inputs
        with torch.no_grad():
            values = list(self.function.forward(context, *inputs))
        self._detach_shared(values, {*map(id, inputs), *map(id, context.saved_tensors)})
        call = _Call(self, context, len(values))
        device = values[next(iter(self.sources))].device if self.sources else torch.device("cpu")
        holders = call.hold_saved()
        links = {
            users: _Inputs.apply(call, users, device, *[inputs[at] for at in group])
            for users, group in self.flow.inputs.items()
        }
        gates: dict[int, Tensor] = {}
        views: dict[int, Tensor] = {}

        def add_views(kind: str, position: int, base: Tensor) -> None:
            for view in self.views.get((kind, position), ()):
                at, parent = view.result, None if view.parent is None else views[self.marks[view.parent]]
                made = views[self.marks[at]] = view.made(base, parent, values[at].alias)
                if at in self.flow.users:
                    gates[at] = _Gate.apply(call, at, observers.of_other(made), made)

        for kind, position in self.views:
            if kind == "input":
                add_views(kind, position, given[position])
        for at, sources in self.sources.items():
            own_gates = {source: gates[source] for source in sources if source in gates}
            edges = [*own_gates.values(), *(link for users, link in links.items() if at in users)]
            kept = _Kept(start, own_gates, [holder for users, holder in holders.items() if at in users])
            edges = edges or [torch.empty(0, requires_grad=True)]
            values[at] = result = _Result.apply(call, at, kept, [values[at]], *edges)
            is_used, is_input = at in self.flow.users, at < self.first_output
            if is_input and (is_used or ("result", at) in self.views) and self._may_write(at, given):
                written, values[at] = given[~self.marks[at]].copy_(result), _Copied()
                if is_used:
                    gates[at] = _Gate.apply(call, at, observers.of_other(written), written)
                add_views("result", at, written)
                continue
            if is_used:
                gates[at] = _Gate.apply(call, at, observers.of_result(result), result)
            if not is_input:
                add_views("result", at, result)
        _made.views = views
        return values

    def _may_write(self, result: int, inputs: Sequence[Any]) -> bool:
        """Whether we can copy an input's new value in ourselves, so that gates lead to it and its views."""
        if not torch._C._is_torch_function_enabled():
            return False
        info, tensor = self.effects.input_info[~self.marks[result]], inputs[~self.marks[result]]
        return not info.mutates_metadata and not (tensor.is_leaf and tensor.requires_grad)

    def _detach_shared(self, values: list[Any], taken: set[int]) -> None:
        """Autograd attaches a node to the very object, so that must not be an input or be saved.

        A view would seem to need a gradient once its base has a node.
        """
        for at, value in enumerate(values):
            if isinstance(value, Tensor):
                if id(value) in taken or (
                    at not in self.tangents and (value.requires_grad or value._is_view())
                ):
                    values[at] = value.detach()
                taken.add(id(value))


@dataclass
class _Kept:
    """What the node of a result keeps alive."""

    start: Start | None
    gates: Mapping[int, Tensor]
    holders: Sequence[Holder]


class _Call:
    """What the nodes of one call share. It keeps none of them alive, and none of the saved tensors."""

    def __init__(self, split: _Split, context: _Context, count: int) -> None:
        self.split, self.context, self.count = split, context, count
        self.results: dict[int, weakref.ref[Any]] = {}
        self.groups: dict[Results, weakref.ref[Any]] = {}
        self.holders: dict[Results, weakref.ref[Holder]] = {}
        self.spent: set[int] = set()
        self._passes: weakref.WeakValueDictionary[int, _Pass] | None = None

    def hold_saved(self) -> dict[Results, Holder]:
        saved = self.context.saved_tensors
        self.context.saved_tensors = [None] * len(saved)
        holders = {}
        for users, group in self.split.flow.saved.items():
            # The context itself keeps those that a custom function stored without `save_for_backward`.
            if tensors := {at: saved[at] for at in group if at < len(saved)}:
                holders[users] = Holder(tensors)
                self.holders[users] = weakref.ref(holders[users])
        return holders

    def current_pass(self) -> "_Pass":
        if self._passes is None:
            self._passes = weakref.WeakValueDictionary()
        if (found := self._passes.get(task := torch._C._current_graph_task_id())) is None:
            found = self._passes[task] = _Pass(self)
            # Autograd owns the callback, so the pass lasts as long as autograd's, also if that fails.
            torch.autograd.Variable._execution_engine.queue_callback(found.end)
        return found

    def release(self, spent: set[int], used: set[int]) -> None:
        self.spent |= spent
        for at in (*spent, *used):
            if (node := self.results[at]()) is not None:
                node.kept.start = None
        for users, reference in self.holders.items():
            if (holder := reference()) and all(at in self.spent or not self.results[at]() for at in users):
                holder.clear()


@dataclass(eq=False)
class _Pass:
    """One call's part in one run of autograd's engine."""

    call: _Call
    arrived: set[int] = field(default_factory=set)
    tangents: dict[int, Tensor] = field(default_factory=dict)
    cuts: set[int] = field(default_factory=set)
    saved: dict[int, Tensor] = field(default_factory=dict)  # a checkpoint lets each be unpacked only once
    start: Start | None = None
    gates: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[Results, list[Any]] = field(default_factory=dict)  # of each group of inputs
    spent: set[int] = field(default_factory=set)
    used: set[int] = field(default_factory=set)

    def end(self) -> None:
        """What was saved is freed only now, as a later program of the pass may read more than an earlier."""
        if self.used:
            self.call.release(self.spent, self.used)
        self.tangents, self.saved, self.start, self.used = {}, {}, None, set()

    def take(self, result: int, tangent: Tensor | None, kept: _Kept) -> None:
        self.arrived.add(result)
        if tangent is not None:
            self.tangents[result], self.start = tangent, self.start or kept.start
            self.gates |= kept.gates

    def gradient_of_output(self, output: int) -> Tensor | None:
        """The share that comes from its uses inside the graph. Autograd then takes that to the output."""
        split, gradient = self.call.split, None
        if split.flow.users[output].isdisjoint(self.tangents):
            pass
        elif is_needed(self.tangents.values()):
            (gradient,) = self._rerun(self.cuts | {output}, output)
        else:
            job = Job(Request(output=split.marks[output], cuts=self._cuts()))
            self._run(job, is_last=False)
            gradient = job.output_gradient
        self.cuts.add(output)
        return gradient

    def gradients_of_inputs(self, users: Results) -> list[Any]:
        if users not in self.gradients:
            self._compute_inputs(users)
        gradients, self.gradients[users] = self.gradients[users], []
        return gradients

    def _compute_inputs(self, asking: Results) -> None:
        """Serves each group that is ready. That is all of them, unless another thread has a result's node."""
        call, groups = self.call, self.call.split.flow.inputs
        awaited = {at for at, node in call.results.items() if at not in self.arrived and _runs(node)}
        waiting = [
            users for users, node in call.groups.items() if users not in self.gradients and _runs(node)
        ]
        ready = {asking, *(users for users in waiting if users.isdisjoint(awaited))}
        unwanted = [users for users in groups if users not in ready and not users.isdisjoint(self.tangents)]
        found: Any = None
        if all(users.isdisjoint(self.tangents) for users in ready):
            pass
        elif is_needed(self.tangents.values()):
            found = self._rerun(self.cuts, None)
        else:
            wanted = frozenset(at for users in ready for at in groups[users]) if unwanted else None
            found = self._run(Job(Request(wanted, cuts=self._cuts())), is_last=ready.issuperset(waiting))
        for users in ready:
            self.gradients[users] = [found and found[at] for at in groups[users]]

    def _cuts(self) -> frozenset[tuple[int, int | None]]:
        split = self.call.split
        return frozenset((split.marks[output], split.tangents.get(output)) for output in self.cuts)

    def _run(self, job: Job, is_last: bool) -> Any:
        call = self.call
        job.fetch = partial(self._fetch, is_last)
        gradients = [self.tangents.get(at) for at in range(call.count)]
        return job.run(call.split.function, copy.copy(call.context), gradients)

    def _fetch(self, is_last: bool, version: Version) -> dict[int, Tensor]:
        """The saved tensors that it reads. The last program of a pass gets the only references to them."""
        call, saved = self.call, self.saved
        for users, reference in call.holders.items():
            group = call.split.flow.saved[users]
            if group[0] not in saved and not version.saved.isdisjoint(group) and (holder := reference()):
                saved |= holder.unpack()
        if not _keeps_graph():
            self.spent |= call.split.spent_by(version)
            self.used.update(self.tangents)
        if is_last:
            self.end()
        return saved

    def _rerun(self, cuts: set[int], output: int | None) -> Sequence[Any]:
        gates = {at: gate for at, gate in self.gates.items() if at in cuts}
        return self.call.split.rerun.gradients(self.start, self.tangents, gates, output)


def _runs(reference: weakref.ref[Any]) -> bool:
    return (node := reference()) is not None and _will_run(node)


class _Result(Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, position: int, kept: _Kept, value: list[Tensor], *edges: Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.position, ctx.kept, ctx.count = call, position, kept, 4 + len(edges)
        call.results[position] = weakref.ref(ctx)
        return value.pop()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, tangent: Tensor | None) -> Any:
        ctx.call.current_pass().take(ctx.position, tangent, ctx.kept)
        return (None,) * ctx.count


def _saved_for(node: Any) -> tuple[Tensor, ...]:
    """Tools that measure or draw a graph ask its nodes for their `saved_tensors`."""
    return tuple(tensor for holder in node.kept.holders for tensor in holder.unpack().values())


observers.note_hooks(_Result)
_Result._backward_cls.saved_tensors = property(_saved_for)


class _Gate(Function):
    """It has its output's shape, so that a second derivative can pass through it to that output."""

    @staticmethod
    def forward(ctx: Any, call: _Call, position: int, observer: observers.Observer, output: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.position, ctx.observer = call, position, observer
        return output.new_empty_strided(output.shape, (0,) * output.dim())

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if ctx.observer.is_watching(ctx.next_functions[0][0], _keeps_graph()):
            inner = ctx.call.current_pass().gradient_of_output(ctx.position)
            if inner is not None:
                gradient = inner if gradient is None else gradient + inner
        return None, None, None, gradient


class _Inputs(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, users: Results, device: torch.device, *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.users = call, users
        call.groups[users] = weakref.ref(ctx)
        return torch.empty(0, device=device)  # so that autograd runs the node on that device's stream

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, _: None) -> Any:
        return None, None, None, *ctx.call.current_pass().gradients_of_inputs(ctx.users)

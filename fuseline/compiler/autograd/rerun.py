"""Gradients that a compiled backward graph cannot give: differentiable ones, and batches of them.

For those, Dynamo's graph runs again in PyTorch, from the same inputs and with the same random numbers, and
autograd differentiates that.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch._aot_autograd.schemas import OutputType
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import Function
from torch.fx import GraphModule, Interpreter, Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from fuseline import recomputation
from fuseline.compiler.autograd import aliasing, backward_autocast, gradient_flow
from fuseline.compiler.autograd.partition import BATCH_NORMS
from fuseline.compiler.autograd.redraw import Draws, States
from fuseline.compiler.compiled_graph import CompiledGraph
from fuseline.compiler.rewrites import origins
from fuseline.compiler.rewrites.editing import named_arguments
from fuseline.errors import SecondDerivativeError
from fuseline.lowering.graph import DEVICE_TYPES
from fuseline.lowering.rules.attention_ops import ATTENTION
from fuseline.plan.program import Fallback

_FALLBACK = Fallback(
    "a backward pass",
    "create_graph=True or a batch of gradients runs the graph again in PyTorch, for a second derivative or "
    "for vmap; to compile it, call autograd.grad inside the compiled function",
)
_BATCHING = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))


def is_needed(gradients: Iterable[Tensor | None]) -> bool:
    """Ask within a backward pass."""
    return (
        torch.is_grad_enabled()
        or _functorch.peek_interpreter_stack() is not None
        or any(x is not None and _functorch.is_legacy_batchedtensor(x) for x in gradients)
    )


class Holder:
    """Saves tensors as a node does, with hooks and version checks, but autograd never runs or frees it."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self._keys = list(tensors)
        self._owner = _Saving.apply(list(tensors.values()), torch.empty(0, requires_grad=True))

    def unpack(self) -> dict[int, Tensor]:
        return dict(zip(self._keys, self._owner.grad_fn.saved_tensors, strict=True))

    def clear(self) -> None:
        """Call it within a backward pass. It does nothing if that retains the graph."""
        self._owner.grad_fn.maybe_clear_saved_tensors()


class _Saving(Function):
    @staticmethod
    def forward(ctx: Any, tensors: list[Tensor], anchor: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(anchor)


@dataclass
class Start:
    """What one call began with."""

    inputs: list[Any]
    watched: list[Tensor]  # the inputs that must not change
    versions: list[int]
    packed: Holder | None  # the activations among the inputs, if a hook wants to pack what is saved
    generators: States
    is_recomputing: bool


class Rerun:
    def __init__(
        self,
        captured: GraphModule,
        examples: Sequence[Any],
        forward: GraphModule,
        effects: Any,
        modes: tuple[bool, backward_autocast.State],
        strict: bool,
    ) -> None:
        """`modes` says whether the graph starts with gradients on, and with which autocast."""
        self._captured, self._effects, self._draws = captured, effects, Draws(forward.graph)
        self._modes = modes
        self._has_attention = bool(forward.graph.find_nodes(op="call_function", target=ATTENTION))
        self._graph = CompiledGraph(lambda: self._gradients, (_FALLBACK,), strict)
        infos = enumerate(effects.input_info)
        self._written = {at for at, info in infos if info.mutates_data or info.mutates_metadata}
        read = [at for at in _read_inputs(forward, len(examples)) if isinstance(examples[at], Tensor)]
        self._copied = [at for at in read if at in self._written]
        self._watched = [at for at in read if at not in self._written and not examples[at].is_inference()]
        kinds = ((at, x) for at, x in enumerate(examples) if type(x) in (Tensor, FakeTensor))
        self._activations = [
            at for at, x in kinds if x.is_floating_point() and x.layout == torch.strided and not x.is_nested
        ]

    def start(self, given: Sequence[Any]) -> Start:
        inputs, counted, packed = list(given), list(given), None
        for at in self._activations:
            # After `x += model(x)`, x leads to the node, so the node must not hold x itself.
            inputs[at] = counted[at] = (x := given[at]).detach()
            if x.requires_grad:
                inputs[at] = torch.ops.aten._unsafe_view.default(x, x.shape)
        for at in self._copied:
            inputs[at] = given[at].clone()
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            if activations := {at: inputs[at] for at in self._activations if not given[at].is_leaf}:
                packed = Holder(activations)
            for at in activations:
                inputs[at] = counted[at] = None
        watched = [counted[at] for at in self._watched if counted[at] is not None]
        versions = [x._version for x in watched]
        return Start(inputs, watched, versions, packed, self._draws.states(), recomputation.is_under_way())

    def gradients(
        self,
        start: Start | None,
        tangents: Mapping[int, Tensor | None],
        gates: Mapping[int, Tensor] | None = None,
        output: int | None = None,
    ) -> Sequence[Tensor | None]:
        """The gradient of each input, or else the gradient of `output` from its uses inside the graph.

        The uses of an output that has a gate pass their gradient to that gate, and not on to the inputs.
        """
        if start is None:
            raise RuntimeError("Trying to backward through the graph a second time: pass retain_graph=True.")
        if [x._version for x in start.watched] != start.versions:
            raise SecondDerivativeError(
                "An input of compiled code was modified by an inplace operation after the call, so this "
                "backward pass cannot run that code again. Pass a copy of the input."
            )
        return self._graph.run(start, tangents, gates or {}, output)

    def _gradients(
        self, start: Start, tangents: Mapping[int, Any], gates: Mapping[int, Tensor], output: int | None
    ) -> Sequence[Tensor | None]:
        marks = gradient_flow.result_marks(self._effects)
        with self._as_at(start):
            given = dict(enumerate(start.inputs)) | (start.packed.unpack() if start.packed else {})
            # Autograd stops at these views, so it runs neither the inputs' hooks nor their own nodes.
            inputs = [x.view_as(x) if getattr(x, "requires_grad", False) else x for x in given.values()]
            copies = [x.clone() if at in self._written else x for at, x in enumerate(inputs)]
            runner = _Runner(self._captured, start, {marks[at]: x for at, x in gates.items()})
            with self._draws.repeated(start.generators, lambda: runner.sites[-1]):
                results = self._results(copies, runner)
        pairs = [
            (results[at], x) for at, x in tangents.items() if x is not None and results[at].requires_grad
        ]
        sources = inputs if output is None else [runner.spliced[marks[output]]]
        wanted = {at: x for at, x in enumerate(sources) if getattr(x, "requires_grad", False)}
        if not pairs:
            return [None] * len(sources)
        found = torch.autograd.grad(
            [result for result, _ in pairs],
            list(wanted.values()),
            [x if x.shape == result.shape else x.reshape(result.shape) for result, x in pairs],
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        return list(map(dict(zip(wanted, found, strict=True)).get, range(len(sources))))

    def _results(self, inputs: Sequence[Any], runner: "_Runner") -> list[Any]:
        """What AOTAutograd's function returns: the written inputs, the outputs, and the bases of views."""
        outputs = runner.outputs(inputs)
        bases = (
            runner.base_of(output)
            for output, info in zip(outputs, self._effects.output_info, strict=True)
            if info.output_type is OutputType.alias_of_intermediate_save_as_output
        )
        return [*(inputs[at] for at in self._effects.mutated_inp_runtime_indices), *outputs, *bases]

    @contextmanager
    def _as_at(self, start: Start) -> Iterator[None]:
        has_gradients, autocast = self._modes[0], dict(self._modes[1])
        with ExitStack() as stack:
            stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_BATCHING))
            stack.enter_context(torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack())
            stack.enter_context(torch.set_grad_enabled(has_gradients))
            for device in DEVICE_TYPES:
                if device in autocast or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, autocast.get(device), device in autocast))
            if self._has_attention:  # PyTorch's fused kernels have no second derivative
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield


class _Runner(Interpreter):
    """Runs Dynamo's graph. Once an output with a gate has its last value, its uses get a stand-in."""

    def __init__(self, module: GraphModule, start: Start, gates: Mapping[int, Tensor]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.sites: list[str | None] = [None]  # the call that is running, in a cell that subgraphs share
        self.spliced: dict[int, Tensor] = {}
        self._start, self._gates, self._originals = start, gates, dict[int, Tensor]()
        inputs = module.graph.find_nodes(op="placeholder")
        self._outputs = [*tree_leaves(module.graph.output_node().args), *reversed(inputs)]  # by mark
        self._last_writes = {at: aliasing.last_write(self._outputs[at]) for at in gates}

    def outputs(self, inputs: Sequence[Any]) -> list[Any]:
        return [self._originals.get(at, output) for at, output in enumerate(self.run(*inputs))]

    def base_of(self, view: Tensor) -> Tensor:
        """It looks through the stand-ins."""
        base = view if view._base is None else view._base
        originals = (self._originals[at] for at, stand_in in self.spliced.items() if stand_in is base)
        return next(map(self.base_of, originals), base)

    def run_node(self, node: Node) -> Any:
        self.sites[-1] = call.site if (call := origins.call_of(node)) else None
        self.env[node] = super().run_node(node)
        for at in (at for at, last in self._last_writes.items() if last is node):
            original = self._originals[at] = self.env[self._outputs[at]]
            with torch.enable_grad():
                self.spliced[at] = _Spliced.apply([original], self._gates[at])
            self.env |= {other: self.spliced[at] for other, value in self.env.items() if value is original}
        return self.env[node]

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is recomputation.FLAG:
            return recomputation.flag(self._start.is_recomputing, args[0].device)
        if target is torch.ops.higher_order.tag_activation_checkpoint:  # it would draw its numbers again
            inner = _Runner(args[0], self._start, {})
            inner.sites = self.sites
            return inner.run(*args[1:])
        return super().call_function(target, args, kwargs)


class _Spliced(Function):
    @staticmethod
    def forward(ctx: Any, value: list[Tensor], gate: Tensor) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient


def _read_inputs(forward: GraphModule, count: int) -> list[int]:
    """The inputs that the results depend on. Running statistics and counters are usually only updated."""
    inputs = forward.graph.find_nodes(op="placeholder")
    if len(inputs) != count:  # subclasses or effects
        return list(range(count))
    needed = {forward.graph.output_node()}
    for node in reversed(forward.graph.nodes):
        if node in needed and node.target in BATCH_NORMS and (given := named_arguments(node))["training"]:
            needed |= {given["input"], given["weight"], given["bias"]}
        elif node in needed:
            needed.update(node.all_input_nodes)
    return [at for at, node in enumerate(inputs) if node in needed]

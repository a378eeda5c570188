"""Makes the one autograd node of a compiled graph behave like eager's many.

Eager never visits what only an unused output leads to: a weight there gets no gradient rather than zeros,
and a NaN there reaches nothing. So there is a backward graph for each set of outputs that have gradients.
"""

import copy
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fuseline.compiler.autograd import backward_autocast
from fuseline.compiler.rewrites.editing import Editor
from fuseline.compiler.torch_internals import spelled
from fuseline.errors import SecondDerivativeError

Boxed = Callable[[list[Any]], Any]

_FUNCTION = spelled("CompiledFunction", "_functorch/_aot_autograd/runtime_wrappers.py", "class {}(")
_NODE_NAME = f"{_FUNCTION}Backward"
_GRADIENT_NAME = re.compile(spelled("tangents", "_functorch/_aot_autograd/utils.py") + r"_\d+")

_running = threading.local()  # what the hook of a node tells the backward graph that runs next


def run_forward(run: Callable[..., Any], takes_none: bool, *inputs: Any) -> Any:
    """Calls AOTAutograd's function, and prepares the node that it leaves behind."""
    first = torch.autograd._get_sequence_nr()
    results = run(*inputs)
    for node in set(_nodes_behind((*results, *inputs))):
        if node.name() == _NODE_NAME and node._sequence_nr() >= first:
            node.register_prehook(_before_backward)
            node.set_materialize_grads(not takes_none)
    return results


class Backward:
    """Compiles a version of the graph for each set of missing gradients and each autocast that it meets."""

    _boxed_call = True  # AOTAutograd's calling convention

    def __init__(self, module: GraphModule, compile: Callable[[GraphModule], Boxed], is_lazy: bool) -> None:
        self._module, self._compile, self._context = module, compile, TracingContext.try_get()
        self._examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._gradients = [at for at, _ in _gradient_inputs(module)]
        self._versions: dict[tuple[tuple[int, ...], backward_autocast.State], Boxed] = {}
        if not is_lazy:
            self._version((), ())

    @torch.compiler.disable
    def __call__(self, inputs: list[Any]) -> Any:
        missing = tuple(at for at in self._gradients if inputs[at] is None)
        for at in missing:
            inputs[at] = self._zeros(self._examples[at], inputs)
        autocast = vars(_running).pop("autocast", ())
        with torch._C._DisableAutocast():  # the graph has its casts, also for the ops that run in PyTorch
            return self._version(missing, autocast)(inputs)

    def _version(self, missing: tuple[int, ...], autocast: backward_autocast.State) -> Boxed:
        if known := self._versions.get((missing, autocast)):
            return known
        module = GraphModule(self._module, copy.deepcopy(self._module.graph))
        with tracing(self._context):
            if missing:
                _skip_unreached(module, missing)
            gradients = _following([node for _, node in _gradient_inputs(module)])
            is_unchanged = autocast and not backward_autocast.apply_autocast(module, autocast, gradients)
            run = self._version(missing, ()) if is_unchanged else self._compile(module)
            return self._versions.setdefault((missing, autocast), run)

    def _zeros(self, like: torch.Tensor, inputs: Sequence[Any]) -> torch.Tensor:
        """Zeros in place of a missing gradient. Its symbolic sizes are among the graph's inputs."""
        pairs = zip(self._examples, inputs, strict=True)
        known = {example.node.expr: value for example, value in pairs if isinstance(example, torch.SymInt)}
        shape = [
            extent if isinstance(extent, int) else int(extent.node.expr.xreplace(known))
            for extent in like.shape
        ]
        return torch.zeros(shape, dtype=like.dtype, device=like.device)


def _skip_unreached(module: GraphModule, missing: Collection[int]) -> None:
    """Drops the ops that eager would skip for lack of a gradient. Their readers get None or zeros."""
    graph, gradients = module.graph, dict(_gradient_inputs(module))
    reached = _following([node for at, node in gradients.items() if at not in missing])
    # The ops of one autograd node run together, on zeros for the gradients that it did not get.
    visited = {node.meta.get("seq_nr") for node in reached if not node.meta.get("is_gradient_acc")}
    skipped = {gradients[at] for at in missing}
    for node in graph.nodes:
        is_visited = not node.meta.get("is_gradient_acc") and node.meta.get("seq_nr") in visited
        if node not in reached and not is_visited and _carries(node, skipped):
            skipped.add(node)
    output = graph.output_node()
    output.args = map_arg(output.args, lambda node: None if node in skipped else node)
    for node in [other for other in graph.nodes if other in skipped]:
        for user in [reader for reader in node.users if reader not in skipped and _has_tensors(reader)]:
            user.replace_input_with(node, Editor(node, user)(torch.ops.aten.zeros_like.default, node))
    graph.eliminate_dead_code()
    module.recompile()


def _following(sources: Collection[Node]) -> set[Node]:
    found = set(sources)
    for node in next(iter(sources)).graph.nodes if sources else ():
        if _carries(node, found):
            found.add(node)
    return found


def _carries(node: Node, gradients: set[Node]) -> bool:
    return (
        node.op == "call_function" and _has_tensors(node) and not gradients.isdisjoint(node.all_input_nodes)
    )


def _has_tensors(node: Node) -> bool:
    return any(isinstance(value, torch.Tensor) for value in tree_leaves(node.meta.get("val")))


def _gradient_inputs(module: GraphModule) -> Iterator[tuple[int, Node]]:
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    return ((at, node) for at, node in inputs if _GRADIENT_NAME.fullmatch(node.name))


def _nodes_behind(values: Sequence[Any]) -> Iterator[Any]:
    """The autograd nodes that made these values. For an input that was written, a copy's node is skipped."""
    for value in values:
        if isinstance(value, torch.Tensor) and value.requires_grad and not value.is_leaf:
            node: Any = (value if value._base is None else value._base).grad_fn
            if node is not None and node.name().endswith(("CopyBackwards", "CopySlices")):
                node = node.next_functions[1][0]
            if node is not None:
                yield node


@torch.compiler.disable
def _before_backward(gradients: Any) -> None:
    # AOTAutograd's own refusal is skipped by `autograd.grad` for the inputs that were not saved.
    if torch.is_grad_enabled():
        raise SecondDerivativeError(
            "Compiled code has no second derivative (double backward), which create_graph=True asks for. "
            "Call the original module or function for this pass."
        )
    _running.autocast = backward_autocast.current_state()  # AOTAutograd may switch it off next

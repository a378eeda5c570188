"""One step of a scan and its gradients, as one graph from which any part can be computed."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.utils import materialize_as_graph
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.node import map_arg

from fuseline.lowering.rules.scans import cut

aten = torch.ops.aten


class Step:
    """The graph takes the carries, the rows and the other operands, and then a *tangent* for each result."""

    def __init__(self, body: Any, firsts: Sequence[Tensor], sequences: Sequence[Tensor], others: Any) -> None:
        self.lengths = count, _, _ = len(firsts), len(sequences), len(others)
        with disable_proxy_modes_tracing():
            inputs = [*map(_like, firsts), *(_like(rows, 1) for rows in sequences), *others]
            results = body(*inputs)
            # A gradient may take some steps to reach a carry.
            while late := [at for at in range(count) if results[at].requires_grad > inputs[at].requires_grad]:
                for at in late:
                    inputs[at].requires_grad_()
                results = body(*inputs)
            varying = [at for at, value in enumerate(inputs) if has_gradient(value)]
            differentiable = [at for at, result in enumerate(results) if has_gradient(result)]
            examples = (*inputs, *(_like(results[at]).detach() for at in differentiable))
            self.module = _traced(partial(_with_gradients, body, varying, differentiable), examples)
        graph: Any = self.module.graph
        self.inputs, tangents = cut(graph.find_nodes(op="placeholder"), len(inputs))
        self.results, gradients = cut(graph.output_node().args[0], len(results))
        # By the position of a result, and of an input.
        self.tangents: dict[int, Node] = dict(zip(differentiable, tangents, strict=True))
        self.gradients = {at: node for at, node in zip(varying, gradients, strict=True) if node}
        self.saved = self._saved()
        used = set(needed(self.gradients.values(), self.saved))
        self.read_again = [at for at in range(count, len(inputs)) if self.inputs[at] in used]

    def _saved(self) -> list[Node]:
        """The tensors that the gradients need from each step. Views and invariants are computed again."""
        carries, rows, _ = cut(self.inputs, *self.lengths[:2])
        draws = [node for node in self.module.graph.nodes if is_random(node)]
        stepwise, forward = {*carries, *rows, *draws}, set(needed([*self.results, *draws], ()))
        for node in self.module.graph.nodes:
            if not stepwise.isdisjoint(node.all_input_nodes):
                stepwise.add(node)
            if node.target is operator.getitem and node.args[0] in forward:
                forward.add(node)
        kept = {node for node in (stepwise & forward).union(carries).difference(rows) if _owns_a_tensor(node)}
        return [node for node in needed(self.gradients.values(), kept) if node in kept]

    def forward(self, *inputs: Any) -> list[Any]:
        """The results, and then what is saved."""
        checks = [node for node in self.module.graph.nodes if node.op == "call_function" and node.is_impure()]
        wanted = [*self.results, *self.saved]
        values = self.evaluate([*wanted, *checks], dict(zip(self.inputs, inputs, strict=True)))
        return [node and copied(values[node]) for node in wanted]

    def evaluate(
        self,
        wanted: Sequence[Any],
        known: Mapping[Node, Any],
        as_operand: Callable[[Node, Node, Any], Any] = lambda user, operand, value: value,
    ) -> dict[Node, Any]:
        values = dict(known)
        for node in needed(wanted, known):
            if node.op == "get_attr":
                values[node] = operator.attrgetter(str(node.target))(self.module)
            elif node not in values:
                given = {source: as_operand(node, source, values[source]) for source in node.all_input_nodes}
                args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return values

    def delays(self, given: Iterable[int]) -> dict[Node, float]:
        """For each node that is linear in the tangents: how many steps from the end no gradient reaches it.

        Only the results at `given` have one from outside. Eager does not differentiate what no gradient
        reaches, where a zero would make a NaN of an infinity.
        """
        delays = dict.fromkeys(self.tangents.values(), math.inf) | {self.tangents[at]: 0 for at in given}
        for _ in range(self.lengths[0] + 1):
            for node in self.module.graph.nodes:
                found = [delays[source] for source in node.all_input_nodes if source in delays]
                if found and isinstance(node.meta.get("val"), Tensor | tuple | list):
                    delays[node] = min(found)
            for at, tangent in self.tangents.items():
                if at < self.lengths[0] and at in self.gradients:
                    delays[tangent] = min(delays[tangent], delays.get(self.gradients[at], 0) + 1)
        return delays


def _with_gradients(body: Any, varying: Sequence[int], differentiable: Sequence[int], *values: Any) -> Any:
    inputs, tangents = cut(values, len(values) - len(differentiable))
    results = body(*inputs)
    ends, sources = [results[at] for at in differentiable], [inputs[at] for at in varying]
    found = torch.autograd.grad(ends, sources, tangents, allow_unused=True) if ends else [None] * len(sources)
    return [*results, *found]


def _traced(function: Any, examples: tuple[Any, ...]) -> GraphModule:
    """Without writes, and right for operands in any layout."""
    module = materialize_as_graph(function, examples, force_enable_grad=True)
    if any(map(_writes, module.graph.nodes)):
        detached = tuple(x.detach() if isinstance(x, Tensor) else x for x in examples)
        module = materialize_as_graph(torch.func.functionalize(module), detached)
    for node in module.graph.nodes:
        if _writes(node):
            raise NotImplementedError("a scan that needs gradients writes to an operand")
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    return module


def needed(wanted: Iterable[Any], known: Iterable[Node]) -> list[Node]:
    """The nodes that lead from the known ones to the wanted ones, in their order."""
    found, waiting, ends = set[Node](), list(filter(None, wanted)), set(known)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if node in ends else node.all_input_nodes
    return sorted(found)


def has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def copied(x: Tensor) -> Tensor:
    """`scan` demands that each result is a tensor of its own."""
    return x.clone(memory_format=torch.contiguous_format)


def _owns_a_tensor(node: Any) -> bool:
    op = node.args[0].target if node.target is operator.getitem else node.target
    return isinstance(node.meta.get("val"), Tensor) and not getattr(op, "is_view", False)


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _like(x: Tensor, dropped_dims: int = 0) -> Tensor:
    return torch.empty(x.shape[dropped_dims:], dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

"""The gradient of a `scan`, as a second scan that runs backwards.

    forward:   h = tanh(h @ w + x[t])                      stacks each h
    backward:  d = dh * (1 - h[t] ** 2);  dh = d @ w.T     stacks each d
    then:      dw = all h.T @ all d                        one product for all steps

PyTorch's own formula stacks a copy of each weight for each step, and adds to its gradient in each.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.utils import materialize_as_graph
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.node import map_arg

from fuseline.compiler.patches.ops import python_kernels
from fuseline.lowering.rules.recurrence_ops import cut, refuse_second_derivative

aten = torch.ops.aten

# The sum of their results over all steps is their result for the sums of their operands.
_LINEAR = (
    *(aten.add.Tensor, aten.cat.default, aten.t.default, aten.transpose.int, aten.permute.default),
    *(aten.reshape.default, aten.slice.Tensor, aten.slice_backward.default, aten.select_backward.default),
)


def by_a_second_scan() -> AbstractContextManager[None]:
    kernels = {DispatchKey.Autograd: partial(_scan, scan_op.py_kernels[DispatchKey.Autograd])}
    return python_kernels.swapped({scan_op: scan_op.py_kernels | kernels})  # type: ignore[dict-item]


def _scan(original: Any, body: Any, firsts: Any, sequences: Any, others: Any, **options: Any) -> Any:
    operands = [*firsts, *sequences, *others]
    if options or not (torch.is_grad_enabled() and any(map(_has_gradient, operands)) and is_fake(firsts[0])):
        return original(body, firsts, sequences, others, **options)
    return _Scan.apply(_Step(body, firsts, sequences, others), *operands)


class _Step:
    """One step and its gradients as one graph, which takes the step's inputs and its results' gradients."""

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
            self.varying = [at for at, value in enumerate(inputs) if _has_gradient(value)]
            self.differentiable = [at for at, result in enumerate(results) if _has_gradient(result)]
            tangents = [_like(results[at]).detach() for at in self.differentiable]
            self.module = _traced(partial(self._with_gradients, body), (*inputs, *tangents))
        graph = self.module.graph
        self.inputs, self.tangents = cut(graph.find_nodes(op="placeholder"), len(inputs))
        self.results, gradients = cut(graph.output_node().args[0], len(results))  # type: ignore[arg-type]
        self.gradients = {at: node for at, node in zip(self.varying, gradients, strict=True) if node}
        self.saved = self._saved()

    def _with_gradients(self, body: Any, *values: Any) -> list[Any]:
        inputs, tangents = cut(values, sum(self.lengths))
        results = body(*inputs)
        ends, sources = [results[at] for at in self.differentiable], [inputs[at] for at in self.varying]
        found = (
            torch.autograd.grad(ends, sources, tangents, allow_unused=True) if ends else [None] * len(sources)
        )
        return [*results, *found]

    def _saved(self) -> list[Node]:
        """The tensors that the gradients need from each step. Views and invariants are computed again."""
        carries, rows, _ = cut(self.inputs, *self.lengths[:2])
        draws = [node for node in self.module.graph.nodes if _is_random(node)]
        stepwise, forward = {*carries, *rows, *draws}, set(_needed([*self.results, *draws], ()))
        for node in self.module.graph.nodes:
            if not stepwise.isdisjoint(node.all_input_nodes):
                stepwise.add(node)
            if node.target is operator.getitem and node.args[0] in forward:
                forward.add(node)
        kept = {node for node in (stepwise & forward).union(carries).difference(rows) if _owns_a_tensor(node)}
        return [node for node in _needed(self.gradients.values(), kept) if node in kept]

    def evaluate(self, wanted: Sequence[Any], known: Mapping[Node, Any]) -> list[Any]:
        """Each result is a tensor of its own, as `scan` demands."""
        values = dict(known)
        for node in _needed(wanted, known):
            if node.op == "get_attr":
                values[node] = operator.attrgetter(str(node.target))(self.module)
            elif node not in values:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return [node and _copy(values[node]) for node in wanted]

    def forward(self, *inputs: Any) -> list[Any]:
        checks = [node for node in self.module.graph.nodes if node.op == "call_function" and node.is_impure()]
        wanted = [*self.results, *self.saved]
        return self.evaluate([*wanted, *checks], dict(zip(self.inputs, inputs, strict=True)))[: len(wanted)]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, *operands: Any) -> Any:
        firsts, sequences, others = cut(operands, *step.lengths[:2])
        results, stacks = cut(
            scan_op(step.forward, [*map(_copy, firsts)], sequences, others), len(step.results)
        )
        ctx.save_for_backward(*stacks, *sequences, *(x if isinstance(x, Tensor) else None for x in others))
        ctx.step, ctx.sizes = step, [None if isinstance(x, Tensor) else x for x in others]
        ctx.mark_non_differentiable(
            *(x for at, x in enumerate(results) if x is not None and at not in step.differentiable)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        refuse_second_derivative()
        step: _Step = ctx.step
        count, length, _ = step.lengths
        stacks, tensors = cut(ctx.saved_tensors, len(step.saved) + length)
        others = [size if x is None else x for x, size in zip(tensors, ctx.sizes, strict=True)]
        carried = [at for at in step.differentiable if at < count]
        by_row = {at: node for at, node in step.gradients.items() if count <= at < count + length}
        summed = {at: node for at, node in step.gradients.items() if at >= count + length}
        terms = list(dict.fromkeys(term for node in summed.values() for term in _terms(node)))
        sums = [term for term in terms if not _is_thin_product(term)]
        # A carry that no step gives a gradient may have one at its start.
        starts = {at: node for at, node in step.gradients.items() if at < count and at not in carried}
        factors = (_untransposed(factor) for term in terms if term not in sums for factor in term.args)
        stacked = list(dict.fromkeys([*by_row.values(), *starts.values(), *factors]))
        of_carries, of_rows = cut(step.tangents, len(carried))
        inputs: list[Any] = [*of_carries, *[None] * len(sums), *of_rows, *step.saved, *step.inputs[count:]]

        def backward_step(*values: Any) -> list[Tensor]:
            wanted = [*map(step.gradients.get, carried), *sums, *stacked]
            found = step.evaluate(wanted, dict(zip(inputs, values[1:], strict=True)))
            earlier, added, rows = cut(found, len(carried), len(sums))
            earlier = [
                torch.zeros_like(old) if new is None else new
                for new, old in zip(earlier, values[1:], strict=False)
            ]
            return [values[0].clone(), *earlier, *map(torch.add, added, values[1 + len(carried) :]), *rows]

        zeros = [
            torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in (term.meta["val"] for term in sums)
        ]
        firsts = [
            stacks[-1].new_zeros(()),
            *(_copy(given[at]) for at in carried),
            *zeros,
        ]  # PyTorch wants one
        sequences = [
            rows.flip(0) for rows in (*(given[at] for at in step.differentiable if at >= count), *stacks)
        ]
        _, lasts, totals, found = cut(
            scan_op(backward_step, firsts, sequences, others), 1, len(carried), len(sums)
        )
        known, rows = (
            dict(zip(sums, totals, strict=True)),
            {node: x.flip(0) for node, x in zip(stacked, found, strict=True)},
        )
        gradients = dict(zip(carried, lasts, strict=True)) | {at: rows[node] for at, node in by_row.items()}
        gradients |= {at: rows[node][0] for at, node in starts.items()}
        gradients |= {at: _total(node, known, rows) for at, node in summed.items()}
        return None, *(
            gradients.get(at) if needs else None for at, needs in enumerate(ctx.needs_input_grad[1:])
        )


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


def _needed(wanted: Iterable[Any], known: Iterable[Node]) -> list[Node]:
    """The nodes that lead from the known ones to the wanted ones, in their order."""
    found, waiting, ends = set[Node](), list(filter(None, wanted)), set(known)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if node in ends else node.all_input_nodes
    return sorted(found)


def _terms(node: Node) -> list[Node]:
    """The nodes whose sums over all steps give this one's."""
    return (
        [term for source in node.all_input_nodes for term in _terms(source)] if _is_linear(node) else [node]
    )


def _total(node: Any, sums: Mapping[Node, Tensor], rows: Mapping[Node, Tensor]) -> Tensor:
    if _is_linear(node):
        return node.target(*map_arg(node.args, lambda source: _total(source, sums, rows)), **node.kwargs)
    if node in sums:
        return sums[node]
    left, right = (rows[x] if x is _untransposed(x) else rows[_untransposed(x)].mT for x in node.args)
    return left.mT.flatten(0, 1).mT @ right.flatten(0, 1)


def _is_linear(node: Node) -> bool:
    operands = [source.meta.get("val") for source in node.all_input_nodes]
    has_constant_term = node.target is aten.add.Tensor and not isinstance(node.args[1], Node)
    return node.target in _LINEAR and not has_constant_term and all(isinstance(x, Tensor) for x in operands)


def _is_thin_product(node: Any) -> bool:
    """Whether its factors take less memory than it does. No guard is needed for that."""
    if node.target is not aten.mm.default:
        return False
    extents = (*node.args[0].meta["val"].shape, node.meta["val"].shape[1])
    rows, depth, columns = (
        extent if isinstance(extent, int) else extent.node.hint or 1 for extent in extents
    )
    return depth * (rows + columns) <= 4 * rows * columns


def _untransposed(node: Any) -> Node:
    return node.args[0] if node.target is aten.t.default else node


def _owns_a_tensor(node: Any) -> bool:
    op = node.args[0].target if node.target is operator.getitem else node.target
    return isinstance(node.meta.get("val"), Tensor) and not getattr(op, "is_view", False)


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _like(x: Tensor, dropped_dims: int = 0) -> Tensor:
    return torch.empty(x.shape[dropped_dims:], dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)


def _copy(x: Any) -> Any:
    return x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x

"""The gradient of a `scan`, as a second scan that runs backwards.

    forward:   h = tanh(h @ w + x[t])                      stacks each h
    backward:  d = dh * (1 - h[t] ** 2);  dh = d @ w.T     stacks each d
    then:      dw = all h.T @ all d                        one product for all steps

PyTorch's own formula stacks a copy of each weight for each step, and adds to its gradient in each.
"""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._higher_order_ops.scan import scan_op
from torch._subclasses.fake_tensor import is_fake
from torch.fx import Node
from torch.fx.node import map_arg

from fuseline.compiler.patches.loops import running_statistics
from fuseline.compiler.patches.loops.steps import Step, copied, has_gradient
from fuseline.compiler.patches.ops import python_kernels
from fuseline.lowering.rules.scans import cut, refuse_second_derivative

aten = torch.ops.aten

# The sum of their results over all steps is their result for the sums of their operands.
_LINEAR = (
    *(aten.add.Tensor, aten.cat.default, aten.t.default, aten.transpose.int, aten.permute.default),
    *(aten.reshape.default, aten.slice.Tensor, aten.slice_backward.default, aten.select_backward.default),
)
_STACKED_FACTORS = 4  # a product's factors are stacked unless they are so many times as large as it is


def by_a_second_scan() -> AbstractContextManager[None]:
    kernels = {DispatchKey.Autograd: partial(_scan, scan_op.py_kernels[DispatchKey.Autograd])}
    return python_kernels.swapped({scan_op: scan_op.py_kernels | kernels})  # type: ignore[dict-item]


def _scan(original: Any, body: Any, firsts: Any, sequences: Any, others: Any, **options: Any) -> Any:
    operands = [*firsts, *sequences, *others]
    is_wanted = torch.is_grad_enabled() and any(map(has_gradient, operands)) and is_fake(firsts[0])
    if options or not is_wanted or running_statistics.are_updated_in(body):
        return original(body, firsts, sequences, others, **options)
    return _Scan.apply(Step(body, firsts, sequences, others), *operands)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *operands: Any) -> Any:
        firsts, sequences, others = cut(operands, *step.lengths[:2])
        found = scan_op(step.forward, list(map(copied, firsts)), sequences, others)
        results, stacks = cut(found, len(step.results))
        tensors = {at: operands[at] for at in step.read_again if isinstance(operands[at], Tensor)}
        ctx.save_for_backward(*stacks, *tensors.values())
        ctx.step, ctx.saved_nodes = step, [*step.saved, *(step.inputs[at] for at in tensors)]
        ctx.sizes = {
            node: x for node, x in zip(step.inputs, operands, strict=True) if not isinstance(x, Tensor)
        }
        ctx.steps = sequences[0].shape[0]
        ctx.mark_non_differentiable(
            *(x for at, x in enumerate(results) if x is not None and at not in step.tangents)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        refuse_second_derivative()
        present = {at: given[at] for at in ctx.step.tangents if given[at] is not None}
        saved = dict(zip(ctx.saved_nodes, ctx.saved_tensors, strict=True)) | ctx.sizes
        found = _Backward(ctx.step, present).run(saved, ctx.steps) if present else {}
        return None, *(found.get(at) if needs else None for at, needs in enumerate(ctx.needs_input_grad[1:]))


class _Backward:
    def __init__(self, step: Step, given: Mapping[int, Tensor]) -> None:
        self.step, self.given, self.delays = step, given, step.delays(given)
        count, length, _ = step.lengths
        reached = {at: node for at, node in step.gradients.items() if self._delay(node) < math.inf}
        self.carried = {at: node for at, node in step.tangents.items() if at < count}
        # These are stacked: those of the rows, and of a carry that only has a gradient at its start.
        self.by_row = {
            at: node for at, node in reached.items() if at < count + length and at not in self.carried
        }
        self.summed = {at: node for at, node in reached.items() if at >= count + length}
        terms = dict.fromkeys(term for node in self.summed.values() for term in _terms(node))
        self.sums = [term for term in terms if not _is_thin_product(term)]
        factors = (self._factors(term) for term in terms if term not in self.sums)
        rows = ((node, self._delay(node)) for node in self.by_row.values())
        self.stacked = list(dict.fromkeys([*rows, *(factor for pair in factors for factor in pair)]))

    def run(self, saved: Mapping[Node, Any], steps: Any) -> dict[int, Tensor]:
        """Gives the gradients, by the position of their operand."""
        step, count = self.step, self.step.lengths[0]
        invariant = set(step.inputs[count + step.lengths[1] :])
        others = {node: value for node, value in saved.items() if node in invariant}
        sequences = {node: rows for node, rows in saved.items() if node not in invariant}
        sequences |= {step.tangents[at]: rows for at, rows in self.given.items() if at >= count}
        firsts = [
            copied(self.given[at]) if at in self.given else _zeros(node) for at, node in self.carried.items()
        ]
        turns = torch.arange(steps, device=next(iter(self.given.values())).device)
        found = scan_op(
            partial(self._step, [*sequences, *others]),
            [turns.new_zeros(()), *firsts, *map(_zeros, self.sums)],  # PyTorch wants at least one
            [turns, *(rows.flip(0) for rows in sequences.values())],
            list(others.values()),
        )
        _, lasts, totals, stacks = cut(found, 1, len(firsts), len(self.sums))
        sums = dict(zip(self.sums, totals, strict=True))
        rows = {key: stack.flip(0) for key, stack in zip(self.stacked, stacks, strict=True)}
        gradients = {at: last for at, last in zip(self.carried, lasts, strict=True) if self._next_tangent(at)}
        for at, node in self.by_row.items():
            gradients[at] = rows[node, self._delay(node)][0 if at < count else slice(None)]
        return gradients | {at: self._total(node, sums, rows) for at, node in self.summed.items()}

    def _step(self, inputs: list[Node], *values: Any) -> list[Tensor]:
        (unused,), tangents, sums, (turn,), rest = cut(values, 1, len(self.carried), len(self.sums), 1)
        known = {node: _zeros(node) for node in self.step.tangents.values()}
        known |= dict(zip([*self.carried.values(), *inputs], [*tangents, *rest], strict=True))

        def masked(value: Any, delay: float) -> Any:
            if not delay or not isinstance(value, Tensor):
                return value
            return (
                torch.zeros_like(value)
                if delay == math.inf
                else value.where(turn >= delay, value.new_zeros(()))
            )

        def as_operand(user: Node, operand: Node, value: Any) -> Any:
            is_later = self._delay(operand) > self._delay(user) and operand.op != "placeholder"
            return masked(value, self._delay(operand)) if is_later else value

        nexts = list(map(self._next_tangent, self.carried))
        found = self.step.evaluate(
            [*nexts, *self.sums, *(node for node, _ in self.stacked)], known, as_operand
        )
        earlier = (
            masked(found[node], self._delay(node)) if node else torch.zeros_like(tangent)
            for node, tangent in zip(nexts, tangents, strict=True)
        )
        totals = (
            total + masked(found[node], self._delay(node))
            for node, total in zip(self.sums, sums, strict=True)
        )
        rows = (masked(found[node], delay) for node, delay in self.stacked)
        return list(map(copied, (unused, *earlier, *totals, *rows)))

    def _delay(self, node: Node) -> float:
        return self.delays.get(node, 0)

    def _next_tangent(self, at: int) -> Node | None:
        node = self.step.gradients.get(at)
        return node if node and self._delay(node) < math.inf else None

    def _factors(self, product: Any) -> list[tuple[Node, float]]:
        """Both count only in the steps that the product does."""
        return [(_untransposed(factor), self._delay(product)) for factor in product.args]

    def _total(self, node: Any, sums: Mapping[Node, Tensor], rows: Mapping[Any, Tensor]) -> Any:
        if _is_linear(node):
            return node.target(*map_arg(node.args, lambda term: self._total(term, sums, rows)), **node.kwargs)
        if node in sums:
            return sums[node]
        pairs = zip(node.args, self._factors(node), strict=True)
        left, right = (rows[key] if factor is key[0] else rows[key].mT for factor, key in pairs)
        return left.mT.flatten(0, 1).mT @ right.flatten(0, 1)


def _terms(node: Node) -> list[Node]:
    """The nodes whose sums over all steps give this one's."""
    if not _is_linear(node):
        return [node]
    return [term for source in node.all_input_nodes for term in _terms(source)]


def _is_linear(node: Node) -> bool:
    operands = [source.meta.get("val") for source in node.all_input_nodes]
    has_constant_term = node.target is aten.add.Tensor and not isinstance(node.args[1], Node)
    return node.target in _LINEAR and not has_constant_term and all(isinstance(x, Tensor) for x in operands)


def _is_thin_product(node: Any) -> bool:
    """It goes by this call's sizes. Either answer is right, so it needs no guard."""
    if node.target is not aten.mm.default:
        return False
    extents = (*node.args[0].meta["val"].shape, node.meta["val"].shape[1])
    rows, depth, columns = (size if isinstance(size, int) else size.node.hint or 1 for size in extents)
    return depth * (rows + columns) <= _STACKED_FACTORS * rows * columns


def _untransposed(node: Any) -> Node:
    return node.args[0] if node.target is aten.t.default else node


def _zeros(node: Node) -> Tensor:
    example = node.meta["val"]
    return torch.zeros(example.shape, dtype=example.dtype, device=example.device)

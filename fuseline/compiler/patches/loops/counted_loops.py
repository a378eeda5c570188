"""Differentiates a `while_loop` as a `scan`, after a run without gradients has counted its steps.

The count is a size from data, so the values that the gradient needs get the room of just so many steps.
A loop that takes no step fails the check on it, and its frame runs in Python.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.utils import materialize_as_graph
from torch._higher_order_ops.while_loop import while_loop_op
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule

from fuseline.compiler.patches.loops.steps import has_gradient, is_random
from fuseline.compiler.patches.ops import python_kernels


def as_scans() -> AbstractContextManager[None]:
    kernels = while_loop_op.py_kernels
    own = {DispatchKey.Autograd: partial(_while_loop, kernels[DispatchKey.Autograd])}
    return python_kernels.swapped({while_loop_op: kernels | own})  # type: ignore[dict-item]


def _while_loop(original: Any, test: Any, step: Any, firsts: Any, others: Any, **options: Any) -> Any:
    operands = (*firsts, *others)
    is_traced = all(isinstance(first, Tensor) and is_fake(first) for first in firsts)
    if options or not (is_traced and torch.is_grad_enabled() and any(map(has_gradient, operands))):
        return original(test, step, firsts, others, **options)
    detached: Any = tuple(x.detach() if isinstance(x, Tensor) else x for x in operands)
    if not _is_repeatable(materialize_as_graph(step, detached)):
        return original(test, step, firsts, others)
    count, *_ = while_loop_op(
        lambda _, *inputs: test(*inputs),
        lambda count, *inputs: (count + 1, *step(*inputs)),
        (firsts[0].new_zeros(1, dtype=torch.int64), *detached[: len(firsts)]),
        detached[len(firsts) :],
    )
    turns = torch.repeat_interleave(count)
    torch._check(turns.shape[0] > 0)
    return tuple(scan_op(partial(_without_turn, step, len(firsts)), list(firsts), [turns], others))


def _is_repeatable(step: GraphModule) -> bool:
    """Whether a second run gives the same, and does nothing twice. A custom op does not say."""
    nodes = (node for part in step.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)
    return not any(
        is_random(node) or (isinstance(node.target, OpOverload) and node.target.namespace != "aten")
        for node in nodes
    )


def _without_turn(step: Any, carries: int, *inputs: Any) -> list[Tensor]:
    return list(step(*inputs[:carries], *inputs[carries + 1 :]))

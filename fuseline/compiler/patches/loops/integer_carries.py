"""Gives a `while_loop` a tensor in the place of each Python integer that it carries.

before:  while 2 * i < n:  x = x * (0.1 * i);  i = i + 1      i is a symbol that only Python could hold
after:   the same on a tensor of no dimensions, with Python's promotion
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._higher_order_ops.while_loop import while_loop_op
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.types import py_sym_types

from fuseline.compiler.patches.loops import rows
from fuseline.compiler.patches.loops.attempts import NotALoopError
from fuseline.compiler.patches.replacing import replaced, wrapped


def as_tensors() -> AbstractContextManager[None]:
    return wrapped(type(while_loop_op), "__call__", _while_loop)


@dataclass(frozen=True)
class _Number:
    tensor: Tensor


def _while_loop(call: Any, op: Any, test: Any, step: Any, firsts: Any, others: Any, **options: Any) -> Any:
    tensors = [x for x in (*firsts, *others) if isinstance(x, Tensor)]
    mode = detect_fake_mode(tensors)
    are_numbers = [not isinstance(first, Tensor) for first in firsts]
    is_plain = not options and not has_free_unbacked_symbols(list(others))
    if not (mode and tensors and any(are_numbers) and is_plain and all(map(_suits, (test, step)))):
        return call(op, test, step, firsts, others, **options)
    as_tensor = partial(_as_tensor, tensors[0].device)

    def run(module: GraphModule, *inputs: Any) -> Any:
        pairs = zip(inputs, [*are_numbers, *[False] * len(others)], strict=True)
        results = _OnTensors(module).run(*(_Number(x) if is_number else x for x, is_number in pairs))
        return tuple(map(as_tensor, results)) if module is step else as_tensor(results).bool()

    lasts = call(op, partial(run, test), partial(run, step), tuple(map(as_tensor, firsts)), others)
    with replaced(mode, "allow_scalar_outputs", True):
        return tuple(
            last.item() if is_number else last for last, is_number in zip(lasts, are_numbers, strict=True)
        )


def _as_tensor(device: torch.device, value: Any) -> Tensor:
    if isinstance(value, Tensor | _Number):
        return value if isinstance(value, Tensor) else value.tensor.clone()
    return torch.full((), value, dtype=torch.int64, device=device)


class _OnTensors(Interpreter):
    def run_node(self, node: Node) -> Any:
        if node.op in ("placeholder", "output") or not any(map(_is_carried, node.all_input_nodes)):
            return super().run_node(node)
        given, _ = self.fetch_args_kwargs_from_env(node)
        args: Any = torch.fx.node.map_aggregate(given, lambda x: x.tensor if isinstance(x, _Number) else x)
        if _is_carried(node):
            return _Number(rows.arithmetic(*_as_arithmetic(node), *args))
        return rows.with_number(node.target.__name__, isinstance(given[0], _Number), *args)  # type: ignore[union-attr]


def _suits(module: Any) -> bool:
    """Whether it only computes with the integers."""
    if not isinstance(module, GraphModule) or not all(map(_is_understood, module.graph.nodes)):
        return False
    users = (node for node in module.graph.nodes if any(map(_is_carried, node.all_input_nodes)))
    try:
        return all(_as_arithmetic(node) if _is_carried(node) else _takes_a_tensor(node) for node in users)
    except NotALoopError:
        return False


def _takes_a_tensor(node: Node) -> bool:
    if node.op == "output":
        return True
    return not node.kwargs and node.target in rows.ON_TENSORS and isinstance(rows.example(node), Tensor)


def _as_arithmetic(node: Node) -> tuple[str, bool]:
    return rows.at_each_step(node, list(map(_is_carried, node.args)))


def _is_carried(operand: Any) -> bool:
    """Whether it is a number that follows from a carried one."""
    value = rows.example(operand)
    return isinstance(operand, Node) and isinstance(value, py_sym_types) and has_free_unbacked_symbols(value)


def _is_understood(node: Node) -> bool:
    """Whether it has a value, and reads no number from data."""
    is_read = (
        _is_carried(node) and node.op != "placeholder" and not any(map(_is_carried, node.all_input_nodes))
    )
    return node.op == "output" or ("example_value" in node.meta and not is_read)

"""What the formulas that are written with `scan` have in common."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
Step = Callable[..., list[Tensor]]
Scan = Callable[[Step, Tensors, Tensors, Tensors], Tensors]  # as `torch.ops.higher_order.scan`


def cut(values: Iterable[Any], *lengths: int) -> list[list[Any]]:
    """Parts of these lengths, and the rest."""
    rest = iter(values)
    return [*([next(rest) for _ in range(length)] for length in lengths), list(rest)]


def scan_in_python(step: Step, firsts: Tensors, sequences: Tensors, others: Tensors) -> Tensors:
    carries, rows = firsts, []
    for row in zip(*sequences, strict=True):
        carries, results = cut(step(*carries, *row, *others), len(firsts))
        rows.append(results)
    return [*carries, *map(torch.stack, zip(*rows, strict=True))]


def scan_for_shapes(step: Step, firsts: Tensors, sequences: Tensors, others: Tensors) -> Tensors:
    rows = (sequence.new_empty(sequence.shape[1:]) for sequence in sequences)
    carries, results = cut(step(*firsts, *rows, *others), len(firsts))
    stacks = (result.new_empty((sequences[0].shape[0], *result.shape)) for result in results)
    return [*(carry.new_empty(carry.shape) for carry in carries), *stacks]


def refuse_second_derivative() -> None:
    """For a backward pass whose saved tensors autograd cannot see into. Its graph then runs in PyTorch."""
    if torch.is_grad_enabled():
        raise NotImplementedError("a second derivative of a loop cannot be traced")

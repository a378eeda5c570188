"""What one step of an optimizer works on."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuseline.lowering.optimizers import Formula

SCALAR_STATE = ("step", "eta", "mu", "mu_product")  # these have one number for a whole parameter

Group = dict[str, Any]
Member = tuple[Tensor, Tensor, dict[str, Any]]  # a gradient, its parameter, and that one's state
Changes = list[Callable[[], Any]]  # to the optimizer's state, made only once the step has been taken


class Batch(NamedTuple):
    """Parameters that take the same formula with the same numbers."""

    formula: Formula
    numbers: Sequence[float]
    rows: Sequence[Sequence[Tensor]]  # each has a gradient, its parameter, and that one's state


def members_of(optimizer: Any, group: Group) -> list[Member]:
    """The parameters that have a gradient. A new one gets eager's first state, in the parameter's layout."""
    states = optimizer.state
    members = [(gradient, x, states[x]) for x in group["params"] if (gradient := x.grad) is not None]
    if new := [(parameter, state) for _, parameter, state in members if not state]:
        lists = len(inspect.signature(optimizer._init_group).parameters) - 1
        optimizer._init_group(group, *([] for _ in range(lists)))
    for parameter, state in new:
        for name, tensor in elements_of(state).items():
            if tensor.shape == parameter.shape and tensor.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter).copy_(tensor)
    return members


def elements_of(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The part of a parameter's state that has a number for each element."""
    return {name: x for name, x in state.items() if isinstance(x, Tensor) and name not in SCALAR_STATE}

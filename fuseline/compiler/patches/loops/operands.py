"""Lets the operands of a loop or a branch share memory, as two rows of one tensor do.

PyTorch refuses that, though it is harmless unless the body writes to one of them. They may even be one
tensor, as after `h = c = torch.zeros(n)`.
"""

import importlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._higher_order_ops import utils
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuseline.compiler.patches.replacing import wrapped


def may_alias() -> AbstractContextManager[None]:
    return wrapped(utils, "potential_input_alias_or_mutation", _aliases_and_writes)


def traced_apart() -> AbstractContextManager[None]:
    """PyTorch traces a step on the first carries, and keeps what holds only for them.

    It would read two that are one tensor from one input, and take an expanded one to stay expanded.
    """
    return wrapped(importlib.import_module("torch._higher_order_ops.scan"), "reenter_make_fx", _tracer)


def _tracer(tracer_of: Any, *args: Any, **kwargs: Any) -> Any:
    trace = tracer_of(*args, **kwargs)
    return lambda *operands: trace(*(_apart(x) if isinstance(x, torch.Tensor) else x for x in operands))


def _apart(x: torch.Tensor) -> torch.Tensor:
    is_expanded = any(statically_known_true(stride == 0) for stride in x.stride())
    return x.clone(memory_format=torch.contiguous_format) if is_expanded else x.view_as(x)


def _aliases_and_writes(find: Any, *args: Any, **kwargs: Any) -> Any:
    (among_inputs, *others), written = find(*args, **kwargs)
    return (among_inputs if written else {}, *others), written

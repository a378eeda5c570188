"""Lets the operands of a loop or a branch share memory, as two rows of one tensor do.

PyTorch refuses that, though it is harmless unless the body writes to one of them. They may even be one
tensor, as after `h = c = torch.zeros(n)`.
"""

import importlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._higher_order_ops import utils

from fuseline.compiler.patches.replacing import wrapped


def may_alias() -> AbstractContextManager[None]:
    return wrapped(utils, "potential_input_alias_or_mutation", _aliases_and_writes)


def traced_apart() -> AbstractContextManager[None]:
    """`make_fx` knows a tensor by its identity, so it would read two operands of a step from one input."""
    return wrapped(importlib.import_module("torch._higher_order_ops.scan"), "reenter_make_fx", _tracer)


def _tracer(tracer_of: Any, *args: Any, **kwargs: Any) -> Any:
    trace = tracer_of(*args, **kwargs)
    return lambda *operands: trace(*(x.view_as(x) if isinstance(x, torch.Tensor) else x for x in operands))


def _aliases_and_writes(find: Any, *args: Any, **kwargs: Any) -> Any:
    (among_inputs, *others), written = find(*args, **kwargs)
    return (among_inputs if written else {}, *others), written

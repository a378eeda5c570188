"""Has Dynamo trace into a function of PyTorch's that leads to a user's patch.

As one node it would run the patch once, on fake tensors. The patch would lose its side effects, and
nothing would guard what it reads.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.variables import TorchInGraphFunctionVariable, UserFunctionVariable

from fuseline.compiler.guards.callees import Callees, is_patch
from fuseline.compiler.patches.replacing import wrapped


def inlined() -> AbstractContextManager[None]:
    leads_to_patch = functools.cache(_leads_to_patch)  # for this trace only
    return wrapped(TorchInGraphFunctionVariable, "call_function", functools.partial(_call, leads_to_patch))


def _call(
    leads_to_patch: Callable[[Any], Any], call: Any, callee: Any, tracer: Any, args: Any, kwargs: Any
) -> Any:
    if type(callee.value) is FunctionType and (callees := leads_to_patch(callee.value)):
        callees.guard()
        return UserFunctionVariable(callee.value, source=callee.source).call_function(tracer, args, kwargs)
    return call(callee, tracer, args, kwargs)


def _leads_to_patch(function: FunctionType) -> Callees | None:
    """What the function calls, if that includes a patch. Patched methods of tensors do not count."""
    callees = Callees()
    if is_patch(function):
        members = (*vars(torch).values(), *vars(torch.nn.functional).values())
        return callees if any(member is function for member in members) else None
    callees.add_call(function)
    values = (lookup.value for lookup in callees.reached if lookup.owner is not torch.Tensor)
    return callees if any(isinstance(value, FunctionType) and is_patch(value) for value in values) else None

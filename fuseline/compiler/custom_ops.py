"""The lowerings that users give their own ops."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, overload

import torch
from torch._ops import OpOverload, OpOverloadPacket

from fuseline.compiler.suggestions import unknown_name
from fuseline.errors import Error
from fuseline.plan.program import BUILT_IN, OpName, resolved

Function = TypeVar("Function", bound=Callable[..., Any])


# The key is the op, not its name: an op that is defined again is a new one, and has no lowering yet.
lowerings: dict[OpOverload, Callable[..., Any]] = {}


@overload
def register_lowering(op: Any, function: Function, /) -> Function: ...
@overload
def register_lowering(op: Any, /) -> Callable[[Function], Function]: ...
def register_lowering(op: Any, function: Any = None, /) -> Any:
    """Says how a `torch.library` op is computed from other ops, so that it fuses with its neighbours.

    Without `function`, returns a decorator. A later lowering replaces an earlier one, also in code
    that is compiled already.

    Args:
        op: what `torch.library.custom_op` returned, `torch.ops.mylib.my_op`, or "mylib::my_op".
        function: takes the op's arguments, and gives its results by way of PyTorch's functions. It
            may return `NotImplemented` to leave a call to the op itself.
    """
    found = _overload_of(op)
    schema = found._schema
    if any(argument.alias_info for argument in (*schema.arguments, *schema.returns)):
        raise Error(f"{found} changes or aliases an argument: only functional ops can have a lowering.")
    if not schema.returns or not all("Tensor" in str(result.type) for result in schema.returns):
        raise Error(f"{found} must return only tensors to have a lowering, but it is {schema}.")
    return partial(_register, found) if function is None else _register(found, function)


def _register(op: OpOverload, function: Function) -> Function:
    if not callable(function):
        raise Error(f"The lowering of {op} must be a function, not {function!r}.")
    lowerings[op] = function
    return function


def _overload_of(op: Any) -> OpOverload:
    op = getattr(op, "_opoverload", op)  # of a `custom_op`
    name = str(op).strip().removeprefix("torch.ops.").replace("::", ".").removesuffix(".default")
    if name.partition(".")[0].lower() in BUILT_IN:
        raise Error(f"{name} is not a custom op. To replace one of PyTorch's ops, use passes=.")
    if isinstance(op, str):
        op = _named(name)
    if isinstance(op, OpOverloadPacket):
        overloads = op.overloads()
        if len(overloads) > 1:
            raise Error(f"{op} has several overloads: pass one, such as torch.ops.{op}.{overloads[0]}.")
        op = getattr(op, overloads[0])
    if not isinstance(op, OpOverload):
        raise Error(f"{op!r} is not an op: define one with torch.library.custom_op, and pass that.")
    return op


def _named(wanted: str) -> Any:
    known = {name.replace("::", "."): name for name in torch._C._dispatch_get_all_op_names()}
    matches = [wanted] if wanted in known else [name for name in known if name.lower() == wanted.lower()]
    if len(matches) != 1:
        raise unknown_name("op", wanted, known, "register_lowering")
    return resolved(OpName(*(*matches[0].split("."), "default")[:3]))

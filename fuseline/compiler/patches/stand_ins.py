"""Has Dynamo trace a function of ours in place of one of PyTorch's. Eager code keeps the original."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch._dynamo.variables import UserFunctionVariable

from fuseline.compiler.patches.replacing import wrapped

StandIns = Mapping[Callable[..., Any], Any]


def traced(stand_ins: StandIns) -> AbstractContextManager[None]:
    """A stand-in may call the function that it stands in for."""
    return wrapped(UserFunctionVariable, "call_function", partial(_call, stand_ins))


def _call(stand_ins: StandIns, call: Callable[..., Any], callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    stand_in = stand_ins.get(callee.fn)
    if stand_in is None or tx.f_code is stand_in.__code__:
        return call(callee, tx, args, kwargs)
    return call(UserFunctionVariable(stand_in), tx, [*callee.self_args(), *args], kwargs)

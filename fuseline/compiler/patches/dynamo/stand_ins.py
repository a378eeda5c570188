"""Has Dynamo trace a function of ours in place of one of PyTorch's. Eager code keeps the original."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch._dynamo.variables import UserFunctionVariable

from fuseline.compiler.patches.replacing import wrapped

StandIns = Mapping[Callable[..., Any], Any]


def traced(stand_ins: StandIns, callers: str = "") -> AbstractContextManager[None]:
    """Applies to calls from modules whose names start with `callers`. A stand-in may call the original."""
    return wrapped(UserFunctionVariable, "call_function", partial(_call, stand_ins, callers))


def _call(
    stand_ins: StandIns, callers: str, call: Callable[..., Any], callee: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    stand_in: Any = stand_ins.get(callee.fn)
    is_wanted = stand_in is not None and str(tx.f_globals.get("__name__")).startswith(callers)
    if not is_wanted or tx.f_code is stand_in.__code__:
        return call(callee, tx, args, kwargs)
    return call(UserFunctionVariable(stand_in), tx, [*callee.self_args(), *args], kwargs)

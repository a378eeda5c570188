"""Has Dynamo trace a function of ours in place of one of PyTorch's. Eager code keeps the original."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch._dynamo.variables import SkipFunctionVariable, TorchInGraphFunctionVariable, UserFunctionVariable

from fuseline.compiler.patches.replacing import wrapped

StandIns = Mapping[Any, Any]


_KINDS = (UserFunctionVariable, TorchInGraphFunctionVariable, SkipFunctionVariable)


class _StandIn(NamedTuple):
    function: Any
    callers: str
    suits: Callable[[Any], bool] | None


# One table for all patches. A wrapper for each would deepen the stack in every call that Dynamo traces.
_active: ChainMap[Any, _StandIn] = ChainMap()


@contextmanager
def traced(
    stand_ins: StandIns, callers: str = "", suits: Callable[[Any], bool] | None = None
) -> Iterator[None]:
    """Applies to calls from modules whose names start with `callers`. A stand-in may call the original.

    `suits` is asked about Dynamo's variable for the first argument. It sets no guard.
    """
    with ExitStack() as stack:
        for kind in () if _active else _KINDS:
            stack.enter_context(wrapped(kind, "call_function", _call))
        _active.maps.append({theirs: _StandIn(ours, callers, suits) for theirs, ours in stand_ins.items()})
        stack.callback(_active.maps.pop)
        yield


def _call(original: Callable[..., Any], callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    is_inlined = isinstance(callee, UserFunctionVariable)
    function = callee.fn if is_inlined else callee.value
    ours = _active.get(function) if isinstance(function, Hashable) else None
    if (
        not ours
        or not str(tx.f_globals.get("__name__")).startswith(ours.callers)
        or tx.f_code is ours.function.__code__
    ):
        return original(callee, tx, args, kwargs)
    given = [*(callee.self_args() if is_inlined else ()), *args]
    if ours.suits and not (given and ours.suits(given[0])):
        return original(callee, tx, args, kwargs)
    return UserFunctionVariable(ours.function).call_function(tx, given, kwargs)

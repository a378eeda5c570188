"""Has Dynamo trace a function of ours in place of one of PyTorch's. Eager code keeps the original."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch._dynamo.variables import SkipFunctionVariable, TorchInGraphFunctionVariable, UserFunctionVariable

from fuseline.compiler.patches.replacing import wrapped

StandIns = Mapping[Any, Any]


@contextmanager
def traced(
    stand_ins: StandIns, callers: str = "", suits: Callable[[Any], bool] | None = None
) -> Iterator[None]:
    """Applies to calls from modules whose names start with `callers`. A stand-in may call the original.

    `suits` is asked about Dynamo's variable for the first argument. It sets no guard.
    """

    def call(original: Callable[..., Any], callee: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_inlined = isinstance(callee, UserFunctionVariable)
        function = callee.fn if is_inlined else callee.value
        stand_in: Any = stand_ins.get(function) if isinstance(function, Hashable) else None
        is_wanted = stand_in is not None and str(tx.f_globals.get("__name__")).startswith(callers)
        if not is_wanted or tx.f_code is stand_in.__code__:
            return original(callee, tx, args, kwargs)
        given = [*(callee.self_args() if is_inlined else ()), *args]
        if suits and not (given and suits(given[0])):
            return original(callee, tx, args, kwargs)
        return UserFunctionVariable(stand_in).call_function(tx, given, kwargs)

    with (
        wrapped(UserFunctionVariable, "call_function", call),
        wrapped(TorchInGraphFunctionVariable, "call_function", call),
        wrapped(SkipFunctionVariable, "call_function", call),
    ):
        yield

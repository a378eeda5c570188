"""The trial call of `explain`, which leaves no trace in the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import torch

from fuseline.compiler import modules
from fuseline.compiler.capture import frames
from fuseline.compiler.optimizers import steps
from fuseline.compiler.options import is_disabled
from fuseline.diagnostics.explain.reachable import reachable
from fuseline.diagnostics.explain.recorder import clock, recording
from fuseline.diagnostics.explain.snapshot import Snapshot
from fuseline.diagnostics.report.report import Report
from fuseline.plan.program import Fallback


def explain_call(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    compile_plain: Callable[[Any], Callable[..., Any]],
) -> Report:
    found = list(reachable([model, *args, *kwargs.values()]))
    uses_compiled_code = callable(model) and any(_is_compiled(value) for value, _ in found)
    function = model if uses_compiled_code else compile_plain(model)
    with Snapshot() as snapshot, recording(_name(model), snapshot) as report:
        snapshot.keep(found)
        if is_disabled():
            report.fallbacks.append(Fallback("everything", "FUSELINE_DISABLE is set"))
        start = clock()
        function(
            *map(_without_history, args), **{key: _without_history(value) for key, value in kwargs.items()}
        )
        seconds_outside = clock() - start
    return replace(report, _seconds_outside=seconds_outside)


def _is_compiled(thing: Any) -> bool:
    if isinstance(thing, torch.nn.Module):
        return modules.runs_compiled(thing)
    return isinstance(thing, FunctionType | MethodType) and (
        frames.is_compiled(thing) or steps.is_compiled(thing)
    )


def _name(model: Any) -> str:
    return str(getattr(model, "__qualname__", type(model).__name__)).rpartition("<locals>.")[2]


def _without_history(argument: Any) -> Any:
    """A write to a computed tensor would change its autograd history, and a backward pass would free it."""
    if type(argument) is not torch.Tensor or argument.is_leaf:
        return argument
    with torch.inference_mode(False), torch.enable_grad():
        return _Restart.apply(torch.empty(0, requires_grad=True), [argument])


class _Restart(torch.autograd.Function):
    """Gives a tensor's memory a new history, so that it needs a gradient and is no leaf."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0].data

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[None, None]:
        return None, None

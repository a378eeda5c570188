"""A graph that is ready to run, and the ways in which compiling one can fail."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from fuseline.compiler.report import current_report, refusal
from fuseline.errors import Error, Unsupported
from fuseline.runtime.program import Fallback, KernelReport


@dataclass(eq=False)
class CompiledGraph:
    """Strictness is enforced when the graph runs, so that `explain` can run the same graph."""

    load: Callable[[], Callable[..., Any]]
    kernels: Sequence[KernelReport]
    fallbacks: Sequence[Fallback]
    strict: bool
    fault: Exception | None = None
    launch: Callable[..., Any] | None = None  # what `load` gave; may be dropped at any time

    def run(self, *inputs: Any) -> Any:
        if (report := current_report.get()) is not None:
            report.kernels.extend(self.kernels)
            report.fallbacks.extend(self.fallbacks)
        elif self.strict and self.fallbacks:
            raise Unsupported(refusal("strict", self.fallbacks)) from self.fault
        if (launch := self.launch) is None:
            launch = self.launch = self.load()
        return launch(*inputs)


def after_fault(run_in_pytorch: Callable[..., Any], fault: Exception, strict: bool) -> CompiledGraph:
    reason = f"Fuseline failed to compile a graph: {type(fault).__name__}: {fault}"
    if not strict:
        message = f"{reason}\nThe graph runs in PyTorch. Pass strict=True to see the traceback."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return CompiledGraph(lambda: run_in_pytorch, (), (Fallback("whole graph", reason),), strict, fault)


def raising(error: Error) -> Callable[..., NoReturn]:
    """Dynamo wraps what a back end raises, but not what its result raises."""
    traceback = error.__traceback__

    def fail(*inputs: Any) -> NoReturn:
        raise error.with_traceback(traceback)

    return fail

"""A graph that is ready to run, and the ways in which compiling one can fail."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from torch.autograd import profiler
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule

from fuseline.compiler.patches.python.failed_graphs import LeftToPythonError, undoing_writes
from fuseline.diagnostics.explain import compilations
from fuseline.diagnostics.explain.measuring import Load, Source
from fuseline.diagnostics.explain.recorder import current_recorder
from fuseline.errors import Error, Unsupported
from fuseline.plan.program import Fallback, Program
from fuseline.runtime import profiling
from fuseline.runtime.binding import Binding


@dataclass(eq=False)
class CompiledGraph:
    """Strictness is enforced when the graph runs, so that `explain` can run the same graph."""

    load: Callable[[], Callable[..., Any]]
    fallbacks: Sequence[Fallback]
    strict: bool
    fault: Exception | None = None
    launch: Callable[..., Any] | None = None  # what `load` gave; may be dropped at any time
    source: Source | None = None  # unless all of it runs in PyTorch
    profiled: Callable[..., Any] | None = None  # as `launch`, with each kernel under its name
    bindings: weakref.WeakSet[Binding] = field(default_factory=weakref.WeakSet)

    @staticmethod
    def of(program: Program, load: Load, fallbacks: Sequence[Fallback], strict: bool) -> "CompiledGraph":
        whole, source = partial(load, program, None), Source(program, load, compilations.current())
        return CompiledGraph(whole, fallbacks, strict, launch=whole(), source=source)

    def run(self, *inputs: Any) -> Any:
        if (recorder := current_recorder.get()) is not None:
            recorder.report.fallbacks.extend(self.fallbacks)
            if self.source is not None:
                return recorder.run(self.source, inputs)
        elif self.strict and self.fallbacks:
            raise Unsupported(refusal("strict", self.fallbacks)) from self.fault
        if profiler._is_profiler_enabled and self.source and profiling.is_unnamed(self.source.program):
            if (launch := self.profiled) is None:
                program = self.source.program
                launch = self.profiled = self.source.load(program, profiling.naming(program))
        elif (launch := self.launch) is None:
            launch = self.launch = self.load()
        return launch(*inputs)

    def runs_plainly(self) -> bool:
        """Whether `run` would now do nothing but launch the program."""
        is_watched = current_recorder.get() is not None or profiler._is_profiler_enabled
        return not is_watched and not (self.strict and self.fallbacks)

    def unload(self) -> None:
        self.launch = self.profiled = None
        for binding in list(self.bindings):
            binding.unload()


def in_pytorch(captured: GraphModule | None, reason: str, strict: bool) -> Callable[..., Any]:
    """A frame from the cache has no captured graph, and runs its own Python instead."""
    fallbacks = (Fallback("whole graph", reason),)
    if captured is None:
        return CompiledGraph(lambda: _leave_to_python, fallbacks, strict).run
    _LazyGraphModule.force_recompile(captured)  # called as a module, it would print each error it raises
    return CompiledGraph(lambda: undoing_writes(captured), fallbacks, strict).run


def _leave_to_python(*inputs: Any) -> NoReturn:
    raise LeftToPythonError


def after_fault(run_in_pytorch: Callable[..., Any], fault: Exception, strict: bool) -> CompiledGraph:
    reason = f"Fuseline failed to compile a graph: {type(fault).__name__}: {fault}"
    if not strict:
        message = f"{reason}\nThe graph runs in PyTorch. Pass strict=True to see the traceback."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return CompiledGraph(lambda: run_in_pytorch, (Fallback("whole graph", reason),), strict, fault)


def raising(error: Error) -> Callable[..., NoReturn]:
    """Dynamo wraps what a back end raises, but not what its result raises."""
    traceback = error.__traceback__

    def fail(*inputs: Any) -> NoReturn:
        raise error.with_traceback(traceback)

    return fail


def refusal(option: str, fallbacks: Iterable[Fallback]) -> str:
    """The message of the `Unsupported` error that `option` raises."""
    lines = "".join(f"\n  {fallback.op}: {fallback.reason}" for fallback in dict.fromkeys(fallbacks))
    return f"{option}=True, but this would run in PyTorch:{lines}\nDrop {option}=True to allow that."

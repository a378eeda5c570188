"""Breaks the graph with a reason of ours: where tracing stands, or at an instruction that it has passed."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NoReturn

from torch._dynamo import exc
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase

from fuseline.compiler.patches.replacing import wrapped

Site = tuple[CodeType, int | None]


@contextmanager
def explained() -> Iterator[None]:
    with (
        wrapped(InstructionTranslator, "run", _refusing_what_it_cannot_evaluate),
        wrapped(InstructionTranslatorBase, "log_graph_break", _remembering_the_cause),
        wrapped(OutputGraph, "compile_subgraph", _naming_the_cause),
    ):
        yield


def refuse(reason: str) -> NoReturn:
    raise exc.Unsupported(reason)


def site_of(output: OutputGraph) -> Site:
    """The instruction that is being traced. It is refused if an earlier attempt asked for a break there."""
    site = output.current_tx.f_code, output.current_tx.instruction_pointer
    if reason := _refused_sites(output).get(site):
        refuse(reason)
    return site


def trace_again_with_break(output: OutputGraph, site: Site, reason: str) -> NoReturn:
    _refused_sites(output)[site] = reason
    raise exc.RestartAnalysis(restart_reason=reason)


def _refused_sites(output: OutputGraph) -> dict[Site, str]:
    return _kept_between_attempts(output).setdefault("refused_sites", {})


def _kept_between_attempts(output: OutputGraph) -> dict[str, Any]:
    return vars(output.root_tx.speculation_log)


def _refusing_what_it_cannot_evaluate(run: Any, tracer: Any) -> None:
    """Dynamo crashes on some valid Python, most often where it takes a symbolic size for a constant."""
    try:
        run(tracer)
    except (NotImplementedError, TypeError, ValueError, ImportError) as error:
        if isinstance(error, exc.TorchDynamoException):
            raise
        raise exc.Unsupported(f"Dynamo cannot evaluate it ({type(error).__name__}: {error})") from error


def _remembering_the_cause(log: Any, tracer: Any, code_options: Any, reason: str, exc: Any) -> None:
    cause = getattr(exc, "msg", str(exc)), getattr(exc, "real_stack", None)
    _kept_between_attempts(tracer.output)["last_cause"] = cause
    log(tracer, code_options, reason, exc)


def _naming_the_cause(compile_graph: Any, output: Any, tracer: Any, reason: Any, **options: Any) -> Any:
    """A break that Dynamo cannot resume from would be reported only as "step_unsupported"."""
    if reason.reason == "step_unsupported" and (cause := _kept_between_attempts(output).get("last_cause")):
        reason.reason, reason.user_stack = cause[0], cause[1] or reason.user_stack
    return compile_graph(output, tracer, reason=reason, **options)

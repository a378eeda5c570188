"""Has a frame with a graph break inside a loop call its outlined twin, where Dynamo would abandon it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

from torch._dynamo import exc
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables.misc import NullVariable

from fuseline.compiler.patches.python import graph_breaks
from fuseline.compiler.patches.python.failed_graphs import load_frame
from fuseline.compiler.patches.replacing import wrapped

_PROLOGUE = ("COPY_FREE_VARS", "MAKE_CELL", "RESUME")
_FAILED_LINE = "line_of_last_restart"
# Older releases keep this module's functions in the tracer.
_COMPREHENSIONS = sys.modules.get("torch._dynamo.comprehension_graph_break", InstructionTranslatorBase)


@contextmanager
def outlined(broken_loops: Any) -> Iterator[None]:
    with (
        wrapped(InstructionTranslator, "run", partial(_run, broken_loops)),
        wrapped(InstructionTranslatorBase, "step_graph_break", partial(_leave_the_rest, broken_loops)),
        wrapped(InstructionTranslatorBase, "maybe_has_backedge", _is_in_a_loop),
        wrapped(_COMPREHENSIONS, "_analyze_comprehension", _unless_it_hides_a_variable),
    ):
        yield


def _is_in_a_loop(is_in_a_loop: Callable[[Any], bool], tracer: Any) -> bool:
    """In Python 3.11 a `while` ends in its test. Dynamo would resume from it, a frame deeper each time."""
    return is_in_a_loop(tracer) or tracer.current_instruction.opname.startswith("POP_JUMP_BACKWARD")


def _unless_it_hides_a_variable(analyze: Callable[[Any], Any], tracer: Any) -> Any:
    """From Python 3.12 Dynamo resumes after a comprehension, but loses the variables that its own hid."""
    analysis = analyze(tracer)
    hidden = tracer.stack[-1 - len(analysis.iterator_vars) : -1]
    if not all(type(value) is NullVariable for value in hidden):
        graph_breaks.refuse("a comprehension with a graph break reuses a variable's name")
    return analysis


def _run(loops: Any, run: Callable[[Any], None], tracer: Any) -> None:
    if tracer.one_graph:
        return run(tracer)
    if function := loops.outlined(tracer.f_code):
        return _call(function, tracer)
    try:
        run(tracer)
    except exc.RestartAnalysis:
        vars(tracer.speculation_log)[_FAILED_LINE] = tracer.lineno
        raise
    except (exc.Unsupported, exc.UserError) as error:
        if not tracer.error_on_graph_break:
            cause: Any = (
                error.__cause__ if isinstance(error.__cause__, exc.Unsupported | exc.UserError) else error
            )
            stack = getattr(cause, "real_stack", None)
            _note(loops, tracer, tracer.lineno, getattr(cause, "msg", str(cause)), stack)
        raise


def _leave_the_rest(loops: Any, leave: Callable[..., None], tracer: Any, *args: Any) -> None:
    """Dynamo compiles the frame up to its last checkpoint, and the rest runs in Python."""
    kept = vars(tracer.speculation_log)
    if tracer is tracer.output.root_tx and _FAILED_LINE in kept:
        _note(loops, tracer, kept[_FAILED_LINE], *kept.get("last_cause", ("it is in a loop", None)))
    leave(tracer, *args)


def _note(loops: Any, tracer: Any, line: int, reason: str, stack: Any) -> None:
    loops.note_break(
        tracer.f_code, tracer.f_globals, line, lambda: (reason, stack or [tracer.frame_summary()])
    )
    if loops.outlined(tracer.f_code):
        raise exc.RestartAnalysis(restart_reason="a graph break inside a loop")


def _call(function: Any, tracer: Any) -> None:
    output, codegen = tracer.output, PyCodegen(tracer)
    output.mark_bytecode_tracing_stop()
    output.compile_subgraph_reason = GraphCompileReason(*function.cause)  # which Dynamo's statistics record
    codegen.extend_output(list(takewhile(lambda step: step.opname in _PROLOGUE, tracer.instructions)))
    codegen.extend_output(codegen.load_function_name(output.install_global("__outlined", function.run), True))
    load_frame(codegen)
    codegen.call_function(2, False)
    codegen.append_output(create_instruction("RETURN_VALUE"))
    output.add_output_instructions(codegen.get_instructions())
    output.cleanup()

"""Turns off work of Dynamo's that only costs time or makes noise."""

from contextlib import AbstractContextManager
from typing import Any

from torch._dynamo import convert_frame, guards, symbolic_convert
from torch._subclasses import fake_tensor

from fuseline.compiler.patches.replacing import replaced, wrapped


def without_tokenizing() -> AbstractContextManager[None]:
    """Dynamo tokenizes each source file, only to word messages for its debug log."""
    return replaced(symbolic_convert, "get_funcname", lambda filename, line: None)


def without_underlining() -> AbstractContextManager[None]:
    """Each node records a traceback. To underline the call in it, Python parses each of its lines anew."""

    def without_columns(summarize: Any, tracer: Any) -> Any:
        frame = summarize(tracer)
        frame.colno = frame.end_colno = None
        return frame

    return wrapped(symbolic_convert.InstructionTranslatorBase, "frame_summary", without_columns)


def without_timing_guards() -> AbstractContextManager[None]:
    """Dynamo flushes the processor's caches, only to log how long the guards take."""
    return replaced(guards, "profile_guard_manager", lambda *_: 0.0)


def without_tracebacks() -> AbstractContextManager[None]:
    """Fake tensors log a traceback for a bad input, before the call raises its own error."""
    return replaced(fake_tensor.log, "exception", fake_tensor.log.debug)


def breaking_at_once() -> AbstractContextManager[None]:
    """Breaks the graph at `requires_grad_()`, which checkpointed models call on their embeddings.

    Dynamo would find that it must break there only at the end of the model, and again in each outer frame.
    """
    make_log: Any = symbolic_convert.SpeculationLog
    make_log.graph_break_on_requires_grad_  # noqa: B018  (raises if the field is gone)
    return replaced(convert_frame, "SpeculationLog", lambda: make_log(graph_break_on_requires_grad_=True))

"""Captures the ops whose result has a size that comes from data, such as `nonzero`.

Nothing can be guarded on such a size. If Python asks about it, the graph breaks there. If tracing or
compiling fails in any other way, the frame is traced again, and breaks at the op itself.
"""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._dynamo import exc, symbolic_convert
from torch._dynamo.symbolic_convert import InstructionTranslator

from fuseline.compiler.patches.replacing import wrapped

_CAPTURES = "captures_data_sizes"


def captured() -> AbstractContextManager[None]:
    return wrapped(InstructionTranslator, "run", _run)


def can_trace_without() -> bool:
    """Whether the frame that is being traced has a size from data, and could break the graph instead."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer is not None and _has_optional_sizes(tracer, tracer.output.shape_env)


def _has_optional_sizes(tracer: Any, shapes: Any) -> bool:
    return bool(vars(tracer.speculation_log).get(_CAPTURES) and shapes.size_like)


def _run(run: Callable[[Any], None], tracer: Any) -> None:
    shapes, log = tracer.output.shape_env, tracer.speculation_log  # the log outlives an attempt
    if not shapes.allow_dynamic_output_shape_ops and vars(log).setdefault(_CAPTURES, True):
        shapes.settings = dataclasses.replace(shapes.settings, allow_dynamic_output_shape_ops=True)
    try:
        run(tracer)
    except exc.RestartAnalysis:
        raise
    except Exception as error:
        if not _has_optional_sizes(tracer, shapes):
            raise
        vars(log)[_CAPTURES] = False
        log.clear()
        raise exc.RestartAnalysis(restart_reason="a size from data cannot be captured") from error

"""Gives the frames that `torch.compile` traces for our back end the same patches as our own."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._dynamo.convert_frame import ConvertFrameAssert


def trace_within(patches: Callable[[], AbstractContextManager[None]], backend: Callable[..., Any]) -> None:
    """A back end is called only after tracing, so this patch has to stay. It leaves other back ends alone."""
    trace = ConvertFrameAssert.__call__

    @functools.wraps(trace)
    def trace_frame(converter: Any, *args: Any, **kwargs: Any) -> Any:
        if not _leads_to(converter, backend):
            return trace(converter, *args, **kwargs)
        with patches():
            return trace(converter, *args, **kwargs)

    ConvertFrameAssert.__call__ = trace_frame  # type: ignore[method-assign, assignment]


def _leads_to(wrapper: Any, backend: Callable[..., Any]) -> bool:
    while (inner := getattr(wrapper, "_torchdynamo_orig_backend", None)) is not None:
        wrapper = inner
    # Under DistributedDataParallel, Dynamo puts the splitter of its graphs in between.
    if (splitter := getattr(wrapper, "__self__", None)) is not None:
        return _leads_to(getattr(splitter, "backend_compile_fn", None), backend)
    return getattr(wrapper, "compiler_fn", None) is backend

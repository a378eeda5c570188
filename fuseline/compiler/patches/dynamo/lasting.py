"""The changes to PyTorch that stay for the life of the process. All supported releases need them."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.convert_frame import ConvertFrameAssert
from torch._dynamo.types import FrameAction, FrameExecStrategy

from fuseline.compiler.patches.replacing import replaced
from fuseline.compiler.torch_internals import relied_on, spelled

_INNER_BACKEND = spelled("_torchdynamo_orig_backend", "_dynamo/convert_frame.py", "self.{} =")
_SPLITTERS_BACKEND = spelled("backend_compile_fn", "_dynamo/backends/distributed.py", "self.{} =")
_WRAPPED_BACKEND = spelled("compiler_fn", "__init__.py", "self.{} =")


@functools.cache
def prepare_torch() -> None:
    """Makes the changes that Dynamo needs, except the one that stops distributions from validating."""
    with relied_on(), replaced(torch.distributions.Distribution, "set_default_validate_args", lambda _: None):
        eval_frame.TorchPatcher.patch.__wrapped__()  # not through its cache, so torch.compile still does all


def never_capture(function: Any) -> None:
    """Dynamo may inline this function of ours, but will not compile it as a frame of its own."""
    eval_frame.skip_code(function.__code__)


def never_capture_within(function: Any) -> None:
    """Dynamo will compile neither this function of ours nor any that it calls."""
    eval_frame.set_code_exec_strategy(
        function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    )


def always_capture(code: CodeType) -> None:
    """Dynamo will trace this copy of a user's code even if it finds no tensor in the frame."""
    eval_frame.always_optimize_code_objects[code] = True


def trace_within(patches: Callable[[], AbstractContextManager[None]], backend: Callable[..., Any]) -> None:
    """Applies the patches whenever `torch.compile` traces a frame for this back end, and for no other.

    A back end is called only after tracing, which is too late for it to apply them itself.
    """
    trace = ConvertFrameAssert.__call__

    @functools.wraps(trace)
    def trace_frame(converter: Any, *args: Any, **kwargs: Any) -> Any:
        if not _leads_to(converter, backend):
            return trace(converter, *args, **kwargs)
        with patches():
            return trace(converter, *args, **kwargs)

    ConvertFrameAssert.__call__ = trace_frame  # type: ignore[method-assign, assignment]


def _leads_to(wrapper: Any, backend: Callable[..., Any]) -> bool:
    while (inner := getattr(wrapper, _INNER_BACKEND, None)) is not None:
        wrapper = inner
    # Under DistributedDataParallel, Dynamo puts the splitter of its graphs in between.
    if (splitter := getattr(wrapper, "__self__", None)) is not None:
        return _leads_to(getattr(splitter, _SPLITTERS_BACKEND, None), backend)
    return getattr(wrapper, _WRAPPED_BACKEND, None) is backend

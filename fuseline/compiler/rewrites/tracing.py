"""Traces a function into ATen ops on the fake values of a graph that is being compiled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from fuseline.compiler.patches.ops import constants


@contextmanager
def fake_mode_of(values: Sequence[Any]) -> Iterator[None]:
    mode = detect_fake_mode(values)
    assert mode is not None, "graphs are compiled within Dynamo's tracing context"
    with mode, constants.allowed_in(mode):
        yield


def trace(
    function: Callable[..., Any], values: Sequence[Any], decompositions: Mapping[Any, Any] | None = None
) -> GraphModule:
    """Call it within `fake_mode_of(values)`."""
    with torch.no_grad(), torch._C._DisableAutocast(), enable_python_dispatcher():
        return make_fx(lambda *inputs: function(*inputs), decompositions)(*values)

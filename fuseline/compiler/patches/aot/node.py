"""Lets Fuseline build the autograd nodes of a compiled graph, where AOTAutograd would build one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper

from fuseline.compiler.patches.replacing import wrapped


def handed_over(take_node: Callable[[Any], Callable[..., Any]]) -> AbstractContextManager[None]:
    """`take_node` gets AOTAutograd's `autograd.Function`, and gives what to call in place of its `apply`."""

    def post_compile(original: Any, wrapper: Any, run: Any, *args: Any, **kwargs: Any) -> Any:
        return original(wrapper, take_node(run.__self__) if wrapper.trace_joint else run, *args, **kwargs)

    return wrapped(RuntimeWrapper, "post_compile", post_compile)

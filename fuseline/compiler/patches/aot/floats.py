"""Keeps a Python float that has changed between calls as a run-time value of the graph."""

from contextlib import AbstractContextManager, nullcontext

from torch._functorch._aot_autograd import graph_compile

from fuseline.compiler.patches.replacing import replaced


def at_run_time(floats_vary: bool) -> AbstractContextManager[None]:
    """AOTAutograd makes a float constant unless plain arithmetic takes it. All of our rules can take one."""
    if not floats_vary:
        return nullcontext()
    return replaced(graph_compile, "tensorify_python_scalars", lambda *_: None)

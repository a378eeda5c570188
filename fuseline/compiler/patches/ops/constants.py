"""Lets the rewrites trace ops on a graph's constants, which are real tensors among fake ones."""

from contextlib import AbstractContextManager

from torch._subclasses.fake_tensor import FakeTensorMode

from fuseline.compiler.patches.replacing import replaced


def allowed_in(mode: FakeTensorMode) -> AbstractContextManager[None]:
    """This changes only one graph's fake mode. It is not in the catalog, as rewrites may follow tracing."""
    return replaced(mode, "allow_non_fake_inputs", True)

"""Keeps AOTAutograd from donating saved tensors to the backward graph, which never overwrites one."""

from contextlib import AbstractContextManager

from torch._functorch._aot_autograd import graph_compile

from fuseline.compiler.patches.replacing import replaced


def turned_off() -> AbstractContextManager[None]:
    """Donation forbids `retain_graph`. Its setting will not do, as `backward()` reads that again later."""
    return replaced(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: [])

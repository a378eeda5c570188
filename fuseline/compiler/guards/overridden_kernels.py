"""The kernels of PyTorch's own ops that a user has replaced through `torch.library`."""

import os
import re
from typing import Any

import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

# A kernel that was registered from `torch.library`'s own files is a user's.
_TORCHS_OWN = re.compile(re.escape(os.path.dirname(torch.__file__) + os.sep) + "(?!_?library)")
_KERNEL = re.compile(r"^(\w+)(?:\[alias\])?: registered at (.*):\d+ ::", re.MULTILINE)


def current() -> frozenset[tuple[str, str]]:
    """The op and the dispatch key of each overridden kernel. Meta kernels do not count."""
    entries = [entry.split("/") for entry in list(torch.library._impls) if entry.startswith("aten/")]
    kernels = {
        (f"aten::{name}", key or "CompositeImplicitAutograd") for _, name, key in entries if key != "Meta"
    }
    return frozenset(
        (name, key)
        for name, key in kernels
        for found, file in _KERNEL.findall(torch._C._dispatch_dump(name))
        if found == key and not _TORCHS_OWN.match(file)
    )


def guard() -> None:
    """From now on, Dynamo compiles the frame again if the set of overridden kernels changes."""
    install_guard(GlobalStateSource().make_guard(guard_unchanged))


def guard_unchanged(builder: Any, guard: Any) -> None:
    registered, known = torch.library._impls, current()
    count = len(registered)

    def is_unchanged(_: Any) -> bool:
        nonlocal count
        if len(registered) != count or known:
            if current() != known:
                return False
            count = len(registered)
        return True

    builder.guard_manager.root.add_lambda_guard(is_unchanged, ["no kernel of PyTorch's was overridden"], None)


def leave_to_pytorch(graph: Graph) -> None:
    """Denies each op whose kernel is overridden, since our rule would compute what the original does."""
    overridden = current()
    for node in graph.nodes if overridden else ():
        if isinstance(node.target, torch._ops.OpOverload):
            results = (
                value for value in tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)
            )
            keys = {"CompositeExplicitAutograd", *(result.device.type.upper() for result in results)}
            if any((node.target.name(), key) in overridden for key in keys):
                node.meta["denied"] = "its kernel was overridden through torch.library"

"""A functional graph assumes that its inputs do not overlap. A call in which they do runs in PyTorch."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule

from fuseline.compiler.compiled_graph import in_pytorch
from fuseline.runtime.tensor_memory import elements_spanned, read_address

_MOST_REMEMBERED = 256  # sets of addresses
_MOST_WORK = 10_000  # for NumPy to decide whether two strided tensors share an element


def unless_overlapping(
    run: Callable[..., Any],
    captured: GraphModule,
    examples: Sequence[Any],
    written: Sequence[int],
    strict: bool,
) -> Callable[..., Any]:
    """Wraps `run`, so that PyTorch takes the calls in which a written input shares elements with another."""
    tensors = [at for at, value in enumerate(examples) if _is_in_memory(value)]
    if len(tensors) < 2 or not (changing := [tensors.index(at) for at in written if at in tensors]):
        return run
    sizes = [at for at, value in enumerate(examples) if isinstance(value, torch.SymInt)]
    reason = "an input that it writes shares elements with another input"
    exactly = cache(partial(in_pytorch, captured, reason, strict))
    chosen: dict[tuple[int, ...], Callable[..., Any]] = {}

    def choose_and_run(*inputs: Any) -> Any:
        key = (*[read_address(inputs[at]) for at in tensors], *[inputs[at] for at in sizes])
        if (found := chosen.get(key)) is None:
            if len(chosen) >= _MOST_REMEMBERED:
                chosen.clear()
            found = chosen[key] = exactly() if _overlap([inputs[at] for at in tensors], changing) else run
        return found(*inputs)

    return choose_and_run


def _is_in_memory(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and torch._C._has_storage(value)
        and not value.is_nested
    )


def _overlap(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> bool:
    changing, reaching = set(written), list[tuple[int, int]]()
    starts = ((read_address(x), at) for at, x in enumerate(tensors) if x.numel() and read_address(x))
    for start, at in sorted(starts):
        reaching = [(end, other) for end, other in reaching if end > start]
        rivals = (tensors[other] for _, other in reaching if at in changing or other in changing)
        if any(_share_elements(tensors[at], rival) for rival in rivals):
            return True
        reaching.append((start + elements_spanned(tensors[at]) * tensors[at].itemsize, at))
    return False


def _share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    try:
        return a.device == b.device and np.shares_memory(_layout(a), _layout(b), _MOST_WORK)  # type: ignore[arg-type]
    except Exception:  # TooHardError, which NumPy has moved between versions
        return True


def _layout(x: torch.Tensor) -> np.ndarray:
    """An array at the same addresses. It is never read."""
    layout = {"shape": tuple(x.shape), "strides": tuple(step * x.itemsize for step in x.stride())}
    interface = {"data": (read_address(x), True), "typestr": f"|V{x.itemsize}", "version": 3, **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))

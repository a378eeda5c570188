"""A functional graph assumes that its inputs do not overlap. A call in which they do runs in PyTorch."""

from collections.abc import Callable, Mapping, Sequence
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


class OverlapCheck:
    """Leaves to PyTorch the calls in which an input that is written shares elements with another."""

    def __init__(
        self, captured: GraphModule, examples: Sequence[Any], written: Sequence[int], strict: bool
    ) -> None:
        self._count = len(examples)
        self._tensors = [at for at, value in enumerate(examples) if _is_in_memory(value)]
        self._written = [self._tensors.index(at) for at in written if at in self._tensors]
        self._sizes = [at for at, value in enumerate(examples) if isinstance(value, torch.SymInt)]
        reason = "an input that it writes shares elements with another input"
        self._in_pytorch = cache(partial(in_pytorch, captured, reason, strict)) if self._written else None

    def around(self, run: Callable[..., Any], bound: Mapping[int, torch.Tensor]) -> Callable[..., Any]:
        """`run` takes the inputs that are not bound, and so does the result."""
        if len(self._tensors) < 2 or (eager := self._in_pytorch) is None:
            return run
        passed = {at: place for place, at in enumerate(at for at in range(self._count) if at not in bound)}
        tensors, sizes = (
            [passed[at] for at in kind if at in passed] for kind in (self._tensors, self._sizes)
        )
        overlaps: dict[tuple[int, ...], bool] = {}

        def merged(inputs: Sequence[Any]) -> list[Any]:
            return [bound[at] if at in bound else inputs[passed[at]] for at in range(self._count)]

        def choose_and_run(*inputs: Any) -> Any:
            key = (*[read_address(inputs[at]) for at in tensors], *[inputs[at] for at in sizes])
            if (overlap := overlaps.get(key)) is None:
                if len(overlaps) >= _MOST_REMEMBERED:
                    overlaps.clear()
                every = merged(inputs)
                overlap = overlaps[key] = _overlap([every[at] for at in self._tensors], self._written)
            return eager()(*merged(inputs)) if overlap else run(*inputs)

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

"""A functional graph assumes that its inputs do not overlap. A call in which they do runs in PyTorch."""

from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols

from fuseline.runtime import separate_storages
from fuseline.runtime.tensor_memory import elements_spanned, read_address

_MOST_REMEMBERED = 256  # sets of addresses
_MOST_WORK = 10_000  # for NumPy to decide whether two strided tensors share an element

_Span = tuple[int, int, int, torch.Tensor]  # its first address, its position among the inputs, and its end


class OverlapCheck:
    """Leaves to PyTorch the calls in which an input that is written shares elements with another."""

    def __init__(
        self,
        examples: Sequence[Any],
        written: Sequence[int],
        sizes: Sequence[int],
        in_pytorch: Callable[[str], Callable[..., Any]],
    ) -> None:
        """`sizes` are from `sizes_in_layouts`. `in_pytorch` takes a reason, and gives what runs instead."""
        self._count = len(examples)
        self._tensors = [at for at, value in enumerate(examples) if _is_in_memory(value)]
        self._written = frozenset(written).intersection(self._tensors)
        self._sizes = sizes
        reason = "an input that it writes shares elements with another input"
        self._in_pytorch = cache(partial(in_pytorch, reason)) if self._written else None

    def around(self, run: Callable[..., Any], bound: Mapping[int, torch.Tensor]) -> Callable[..., Any]:
        """`run` takes the inputs that are not bound, and so does the result. No bound one is written."""
        if len(self._tensors) < 2 or (eager := self._in_pytorch) is None:
            return run
        passed = {at: place for place, at in enumerate(at for at in range(self._count) if at not in bound)}
        tensors = {at: passed[at] for at in self._tensors if at in passed}
        places, sizes = list(tensors.values()), [passed[at] for at in self._sizes if at in passed]
        bound_spans = sorted(_spans((at, bound[at]) for at in self._tensors if at in bound))
        starts = [start for start, *_ in bound_spans]
        reaches = list(accumulate((end for _, _, end, _ in bound_spans), max, initial=0))
        are_separate = separate_storages.checker(
            places, {tensors.get(at, -1) for at in self._written}, list(zip(starts, reaches[1:], strict=True))
        )
        overlaps: dict[tuple[int, ...], bool] = {}

        def merged(inputs: Sequence[Any]) -> list[Any]:
            return [bound[at] if at in bound else inputs[passed[at]] for at in range(self._count)]

        def choose_and_run(*inputs: Any) -> Any:
            if are_separate(inputs):
                return run(*inputs)
            key = (*[read_address(inputs[at]) for at in places], *[inputs[at] for at in sizes])
            if (overlap := overlaps.get(key)) is None:
                if len(overlaps) >= _MOST_REMEMBERED:
                    overlaps.clear()
                spans = _spans((at, inputs[place]) for at, place in tensors.items())
                # Inputs that share a storage come here in each call, which must not walk the model's weights.
                if any(reaches[bisect_left(starts, end)] > start for start, _, end, _ in spans):
                    spans += bound_spans
                overlap = overlaps[key] = _overlap(spans, self._written)
            return eager()(*merged(inputs)) if overlap else run(*inputs)

        return choose_and_run


def _is_in_memory(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and torch._C._has_storage(value)
        and not value.is_nested
    )


def sizes_in_layouts(captured: GraphModule) -> list[int]:
    """The positions of the numbers that say how far a tensor reaches. Others, such as a counter, do not."""
    values = [node.meta.get("example_value") for node in captured.graph.find_nodes(op="placeholder")]
    layouts = set(free_symbols([value for value in values if isinstance(value, torch.Tensor)]))
    sizes = ((at, value) for at, value in enumerate(values) if isinstance(value, torch.SymInt))
    return [at for at, size in sizes if not layouts.isdisjoint(free_symbols(size))]


def _spans(tensors: Iterable[tuple[int, torch.Tensor]]) -> list[_Span]:
    starts = ((read_address(x), at, x) for at, x in tensors if x.numel())
    return [(start, at, start + elements_spanned(x) * x.itemsize, x) for start, at, x in starts if start]


def _overlap(spans: Iterable[_Span], written: Container[int]) -> bool:
    reaching, furthest = list[_Span](), 0
    for span in sorted(spans):
        start, at, end, tensor = span
        if start < furthest:
            reaching = [earlier for earlier in reaching if earlier[2] > start]
            rivals = (rival for _, other, _, rival in reaching if at in written or other in written)
            if any(_share_elements(tensor, rival) for rival in rivals):
                return True
        else:
            reaching.clear()
        reaching.append(span)
        furthest = max(furthest, end)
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

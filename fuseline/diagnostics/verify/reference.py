"""What PyTorch computes for a part of an ATen graph, and how far rounding alone may move that.

No fixed tolerance suits a sum that cancels, a near tie or a threshold. So the ops are run again with a
little noise in each that may round, and an element may differ by as much as the noise moves it.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fuseline.native.constants import ROUNDED_BLOCK, ROUNDED_NORM

aten = torch.ops.aten

_TRIALS = 12  # pairs, with opposite noise
_NOISE = 64  # in units of the last place of float32 or float64
_FLOOR = 8  # last places of a typical element, since a tiny result may be the difference of two large ones
_MARGIN = 2

# These only move, select or compare elements. To leave one out merely makes its check more lenient.
_EXACT = frozenset(
    {
        *("clone", "copy", "copy_", "_to_copy", "_unsafe_view", "cat", "constant_pad_nd", "flip", "roll"),
        *("repeat", "tril", "triu", "slice_scatter", "select_scatter", "index", "index_select", "gather"),
        *("embedding", "where", "masked_fill", "relu", "clamp", "neg", "abs", "floor", "ceil", "trunc"),
        *("eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum", "amax", "amin", "max", "min"),
        *("argmax", "argmin", "cummax", "cummin", "max_pool2d_with_indices", "threshold_backward"),
        *("full", "full_like", "zeros", "zeros_like", "ones", "ones_like", "scalar_tensor"),
    }
)
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div"})


def _zeroed(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: allocate(*args, **kwargs).zero_()


_STAND_INS: dict[Any, Callable[..., Any]] = {
    aten.copy_.default: aten.copy.default,
    # Tracing may have predicted other strides than an op gives.
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), aten.reshape.default),
    **{
        op: _zeroed(op)
        for op in (
            *(aten.empty.memory_format, aten.empty_like.default, aten.empty_strided.default),
            *(aten.empty_permuted.default, aten.new_empty.default, aten.new_empty_strided.default),
        )
    },
}

Run = Callable[[Node, tuple[Any, ...], dict[str, Any]], Any]


def _plainly(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _STAND_INS.get(node.target, node.target)(*args, **kwargs)  # type: ignore[operator]


@dataclass(frozen=True)
class Segment:
    """The nodes that lead from values that are known to `results`, operands first."""

    given: Mapping[Node, Any]
    nodes: Sequence[Node]
    results: Sequence[Node]

    @staticmethod
    def leading_to(results: Sequence[Node], known: Mapping[Node, Any]) -> "Segment":
        found, waiting = set(results), list(results)
        while waiting:
            node = waiting.pop()
            new = (
                [] if node in known else [operand for operand in node.all_input_nodes if operand not in found]
            )
            found.update(new)
            waiting += new
        order = sorted(found)
        given = {node: known[node] for node in order if node in known}
        return Segment(given, [node for node in order if node not in given], results)

    def evaluate(self, run: Run = _plainly) -> list[Tensor]:
        values = dict(self.given)
        for node in self.nodes:
            values[node] = run(node, *map_arg((node.args, node.kwargs), values.__getitem__))
        return [values[node] for node in self.results]

    def allowances(self, expected: Sequence[Tensor], is_fast: bool) -> Iterator[list[Tensor]]:
        """How far each element of each result may be off: first a quick bound, then ever wider ones."""
        allowed = list(map(_last_places, expected))
        if any("attention" in _name(node) for node in self.nodes):  # a masked block is skipped, NaNs and all
            allowed = [
                bound.masked_fill(e.isnan(), math.inf) for bound, e in zip(allowed, expected, strict=True)
            ]
        yield allowed
        noises: list[Run] = [_Noise(seed, sign, is_fast) for seed in range(_TRIALS) for sign in (1, -1)]
        for run in [*noises, _more_precisely]:
            with contextlib.suppress(RuntimeError, IndexError):  # noise may push an index out of range
                moved = map(_spread, self.evaluate(run), expected)
                allowed = list(map(torch.maximum, allowed, moved))
            yield allowed


def distance(actual: Tensor, expected: Tensor) -> Tensor:
    """The absolute difference. It is zero between two NaNs, and infinite between a NaN and a number."""
    if not expected.is_floating_point():
        return (actual.double() - expected.double()).abs().clamp_min(1) * (actual != expected)
    wide = torch.promote_types(expected.dtype, torch.float32)
    gap = (actual.to(wide) - expected.to(wide)).abs().nan_to_num(math.inf, math.inf)
    return gap.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0)


def _last_places(expected: Tensor) -> Tensor:
    if not expected.is_floating_point():
        return torch.zeros_like(expected, dtype=torch.float64)
    limits = torch.finfo(expected.dtype)
    size = expected.to(torch.promote_types(expected.dtype, torch.float32)).nan_to_num(0, 0, 0).abs()
    return size * _noise_level(expected.dtype) + limits.tiny


def _spread(moved: Tensor, expected: Tensor) -> Tensor:
    gap = distance(moved, expected)
    # An integer that rounding decides, such as the position of a tied maximum, may be any other.
    return gap * _MARGIN if expected.is_floating_point() else gap.masked_fill(gap > 0, math.inf)


def _noise_level(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (1 if dtype.itemsize < 4 else _NOISE)


def _name(node: Node) -> str:
    return getattr(node.target, "overloadpacket", node.target).__name__  # type: ignore[union-attr]


def _may_round(node: Node) -> bool:
    op = node.target
    return (
        isinstance(op, torch._ops.OperatorBase)
        and not getattr(op, "is_view", False)
        and _name(node) not in _EXACT
    )


def _floats(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _more_precisely(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Shows PyTorch's own error, which is large where it adds up many terms one by one."""
    result = _plainly(node, args, kwargs)
    if _may_round(node):
        wide = tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, kwargs))
        with contextlib.suppress(RuntimeError):  # not every op has a wider form
            precise = _plainly(node, *wide)
            return tree_map(lambda a, b: a.to(b.dtype) if isinstance(b, Tensor) else b, precise, result)
    return result


class _Noise:
    """Runs an op on slightly wrong operands, and makes its results slightly wrong."""

    def __init__(self, seed: int, sign: int, is_fast: bool) -> None:
        self._generator, self._sign, self._is_fast = torch.Generator().manual_seed(seed), sign, is_fast

    def __call__(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _may_round(node):
            return _plainly(node, args, kwargs)
        is_product = bool(re.search("(mm|mv)$|attention|convolution", _name(node)))
        is_coarse = is_product and (self._is_fast or torch.backends.cuda.matmul.fp32_precision == "tf32")
        least = torch.finfo(torch.float16).eps if is_coarse else 0

        def moved(x: Tensor) -> Tensor:
            return self._moved(x, least, _rounding_error(x) if is_product and self._is_fast else 0)

        try:
            noisy = tree_map_only(Tensor, moved, (args, kwargs))
            result = _plainly(node, *noisy)
        except RuntimeError:  # the noise has left the op's domain
            result = _plainly(node, args, kwargs)
        if "upsample" in _name(node) and "nearest" not in _name(node) and result.dtype == torch.uint8:
            return result + self._sign % 256  # PyTorch's weights for bytes are rounded
        return tree_map_only(Tensor, lambda x: self._moved(x, 0, _cancelling_error(node, x, args)), result)

    def _moved(self, x: Tensor, least: float, floor: float) -> Tensor:
        """The noise is at least `least` times each element, plus `floor`."""
        if not x.is_floating_point() or x.layout != torch.strided:
            return x
        wide = torch.promote_types(x.dtype, torch.float32)
        draws = torch.empty(x.shape, dtype=wide, device="cpu").uniform_(-0.4, 0.4, generator=self._generator)
        factors = (draws + draws.sign() * 0.6).to(x.device) * self._sign
        size = x.to(wide).nan_to_num(0, 0, 0).abs() * max(_noise_level(x.dtype), least)
        return torch.empty_like(x).copy_(x + factors * (size + floor))


def _rounding_error(x: Tensor) -> float:
    """Half the largest step that a block of this operand could have, if it is rounded to 16 bits."""
    if not x.is_floating_point() or x.dtype == torch.float64 or x.layout != torch.strided or not x.numel():
        return 0
    return x.nan_to_num(0, 0, 0).abs().max().item() * math.sqrt(ROUNDED_BLOCK) / ROUNDED_NORM / 2


def _cancelling_error(node: Node, result: Tensor, args: Iterable[Any]) -> float:
    wide = torch.float64 if result.dtype == torch.float64 else torch.float32
    return _typical(node, result, args) * _FLOOR * torch.finfo(wide).eps


def _typical(node: Node, result: Tensor, args: Iterable[Any]) -> float:
    """The size of the terms that may cancel inside an op, where noise in its operands does not show them."""
    if _name(node) in _ARITHMETIC or not result.is_floating_point() or not result.numel():
        return 0
    if "convolution" in _name(node):  # Winograd's tiles mix their neighbours' errors
        return result.nan_to_num(0, 0, 0).abs().max().item()
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return max(_mean_size(result), min(map(_mean_size, _floats(args) if is_pointwise else ()), default=0))


def _mean_size(x: Tensor) -> float:
    return x.nan_to_num(0, 0, 0).abs().mean(dtype=torch.float64).item()
